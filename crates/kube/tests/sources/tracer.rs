//! A stand-in for the tracer, which knows only what the updates and its own questions tell it.

use std::{
    collections::BTreeSet,
    net::IpAddr,
    sync::{Arc, Mutex, MutexGuard},
};

use anyhow::Result;
use tokio::runtime::Runtime;
use tracer_kube::{Cluster, ClusterOptions, Update};
use tracer_model::cluster::{Directory, ObjectName, ResolvedTargets, Selector, Target, Unresolved};
use viptrace_cluster_lab::wait_for;

pub(crate) const TCP: u8 = 6;

#[derive(Default)]
pub(crate) struct Seen {
    pub directory: Directory,
    pub resolved_targets: ResolvedTargets,
    pub notices: Vec<String>,
}

impl Seen {
    pub(crate) fn pod_at(&self, address: &str) -> Option<String> {
        self.directory.pod_at(ip(address)).map(|pod| pod.name.to_string())
    }

    /// Those that are not about the sources that the test left out.
    pub(crate) fn notices(&self) -> Vec<String> {
        self.notices.iter().filter(|line| !line.contains(ABSENT)).cloned().collect()
    }
}

pub(crate) struct Tracer {
    pub cluster: Cluster,
    seen: Arc<Mutex<Seen>>,
    runtime: Runtime,
}

const ABSENT: &str = "/dev/null/absent";

/// Options with every source turned away from the machine's own.
pub(crate) fn options(targets: &str) -> ClusterOptions {
    ClusterOptions {
        targets: if targets.is_empty() {
            Vec::new()
        } else {
            Target::parse_list(targets, None).expect(targets)
        },
        node_only: true,
        cni_cache: Some(ABSENT.into()),
        cri_socket: Some(ABSENT.into()),
        ..ClusterOptions::default()
    }
}

impl Tracer {
    /// Runs in the calling thread's network namespace.
    pub(crate) fn start(options: ClusterOptions) -> Result<Self> {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let seen = Arc::new(Mutex::new(Seen::default()));
        let shared = Arc::clone(&seen);
        let record = move |update| {
            let mut seen = shared.lock().expect("no test thread panicked");
            match update {
                Update::Fact(fact) => seen.directory.apply(&fact),
                Update::ResolvedTargets(resolved_targets) => {
                    seen.resolved_targets = resolved_targets
                }
                Update::Notice(line) => seen.notices.push(line),
            }
        };
        let cluster = runtime.block_on(async { Cluster::start(options, record) });
        Ok(Self { cluster, seen, runtime })
    }

    /// As on a node that has no kube-proxy.
    pub(crate) fn without_rules(options: ClusterOptions) -> Result<Self> {
        Self::start(options).inspect(|tracer| tracer.cluster.offer_services(Vec::new()))
    }

    pub(crate) fn seen(&self) -> MutexGuard<'_, Seen> {
        self.seen.lock().expect("no test thread panicked")
    }

    pub(crate) fn resolve(&self) -> Result<Vec<String>, Unresolved> {
        self.runtime
            .block_on(self.cluster.resolve())
            .map(|resolved_targets| shown(&resolved_targets))
    }

    pub(crate) fn ask(&self, address: &str) {
        let mut seen = self.seen();
        let facts = self.cluster.facts_about(address.parse().expect(address), TCP);
        facts.iter().for_each(|fact| seen.directory.apply(fact));
    }

    pub(crate) fn until(&self, what: &str, holds: impl Fn(&Seen) -> bool) -> Result<()> {
        wait_for(what, || Ok(holds(&self.seen()).then_some(())))
    }

    pub(crate) fn until_named(&self, address: &str, pod: Option<&str>) -> Result<()> {
        self.until(&format!("{address} to be {pod:?}"), |seen| {
            seen.pod_at(address).as_deref() == pod
        })
    }

    pub(crate) fn until_selecting(&self, expected: &[&str]) -> Result<()> {
        self.until(&format!("selectors {expected:?}"), |seen| {
            shown(&seen.resolved_targets) == expected
        })
    }
}

fn shown(resolved_targets: &ResolvedTargets) -> Vec<String> {
    let selectors: BTreeSet<_> = resolved_targets.0.values().flatten().copied().collect();
    let show = |selector: &Selector| {
        let host = selector.net.map_or("node".into(), |net| net.addr().to_string());
        host + &selector.port.map(|port| format!(" {port}")).unwrap_or_default()
    };
    selectors.iter().map(show).collect()
}

pub(crate) fn ip(text: &str) -> IpAddr {
    text.parse().expect(text)
}

pub(crate) fn shop(name: &str) -> ObjectName {
    ObjectName::new("shop", name)
}
