//! Reads the cluster's objects once, for `why` and `check`.

use std::{collections::BTreeSet, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use tokio::runtime::Runtime;
use tracer_intent::{SYNC_TIME, services::lacks_endpoints};
use tracer_kube::{Cluster, ClusterOptions, Update};
use tracer_model::{
    cluster::{Directory, Service, Target, Unresolved},
    facts::Facts,
    record::{Fact, StaleServices},
};
use tracer_netfilter::Ruleset;

use crate::{
    clock::TraceClock,
    collector::Notify,
    live::sentence,
    netfilter::{LiveRuleset, services::services},
    stale_services::ProxyAudit,
};

/// Of the services that lack endpoints, `check` finds the reason for so many.
const MAX_EMPTY_SERVICES: usize = 16;
const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct ReadRequest {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    /// This machine is no node, so it has no container runtime to ask.
    pub api_only: bool,
    /// What the API server is asked about.
    pub targets: Vec<Target>,
    pub node_port: Option<u16>,
    /// The pods and policies of these are read too.
    pub namespaces: BTreeSet<String>,
    /// The names among those have to exist, so a slow server is waited for.
    pub needs_targets: bool,
    /// All of the node's pods and all services are read too.
    pub is_whole_node: bool,
}

pub struct ClusterReading {
    cluster: Cluster,
    /// It is `None` only while this is dropped.
    runtime: Option<Runtime>,
    notify: Notify,
    /// Why a target that is needed was not found.
    pub unresolved: Option<Unresolved>,
}

impl ClusterReading {
    /// `from_rules` are the services that kube-proxy's rules name.
    pub fn start(
        request: &ReadRequest,
        from_rules: impl Iterator<Item = Service>,
        notify: Notify,
    ) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .context("cannot start a runtime")?;
        let options = ClusterOptions {
            kubeconfig: request.kubeconfig.clone(),
            context: request.context.clone(),
            api_only: request.api_only,
            targets: request.targets.clone(),
            node_name: Some(crate::sysctls::host_name()),
            ..ClusterOptions::default()
        };
        let tell = notify.clone();
        let (cluster, unresolved) = runtime.block_on(async {
            let cluster = Cluster::start(options, move |update| {
                if let Update::Notice(line) = update {
                    tell(sentence(line));
                }
            });
            cluster.offer_services(from_rules);
            let unresolved =
                if request.needs_targets { cluster.resolve().await.err() } else { None };
            cluster.settle().await;
            request.node_port.into_iter().for_each(|port| cluster.follow_node_port(port));
            for namespace in &request.namespaces {
                cluster.fetch_namespace(namespace).await;
            }
            cluster.settle().await;
            (cluster, unresolved)
        });
        Ok(Self { cluster, runtime: Some(runtime), notify, unresolved })
    }

    pub fn has_api(&self) -> bool {
        self.cluster.has_api()
    }

    pub fn directory(&self) -> Directory {
        self.cluster.directory()
    }

    /// The clients run only while this does.
    fn wait_for(&self, work: impl Future<Output = ()>) {
        self.runtime.iter().zip([work]).for_each(|(runtime, work)| runtime.block_on(work));
    }

    /// Holds the node's services against the cluster's. A difference that may be a sync in progress is waited out.
    pub(crate) fn stale_services(&self, node: &mut Facts, is_whole: bool) -> Option<StaleServices> {
        if !self.cluster.is_answering() {
            return None;
        }
        self.directory().nodes().for_each(|it| {
            node.apply(&Fact::Cluster(tracer_model::cluster::ClusterFact::Node(it.clone())))
        });
        let (mut audit, clock) =
            (ProxyAudit::new(self.cluster.clone(), is_whole), TraceClock::start());
        audit.follow_node(node);
        self.wait_for(self.cluster.settle());
        let (began, mut is_told) = (clock.now(), false);
        let mut stale = audit.compare(node, began);
        while stale.is_some() && audit.history.is_undecided(clock.now(), began) {
            if clock.now().since(began) > 2 * LOOK_AGAIN_AFTER
                && !std::mem::replace(&mut is_told, true)
            {
                let most = SYNC_TIME.as_secs();
                (self.notify)(format!(
                    "The node's services differ from the API server's. Waiting up to {most} s for a sync."
                ));
            }
            self.wait_for(async { tokio::time::sleep(LOOK_AGAIN_AFTER).await });
            if let Ok(ruleset) = LiveRuleset::read().map(Ruleset::from) {
                self.cluster.offer_services(services(ruleset.services()));
            }
            stale = audit.compare(node, clock.now());
        }
        if is_whole {
            self.follow_empty_services();
        }
        self.wait_for(self.cluster.settle());
        stale.filter(|it| it.count > 0)
    }

    fn follow_empty_services(&self) {
        let mut empty = Vec::new();
        self.cluster.each_declared_service(&mut |it| {
            empty.extend(lacks_endpoints(it).then(|| it.name.clone()))
        });
        empty.sort();
        empty.iter().take(MAX_EMPTY_SERVICES).for_each(|name| self.cluster.follow_service(name));
    }
}

impl Drop for ClusterReading {
    /// A request that is still under way is not waited for.
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
