//! Takes a snapshot of the node and its pods when a call seems to fail.
//!
//! `triggers` decides when, from the packets and calls that pass, and `pace` limits how often. `node` finds the
//! namespaces, and `netns`, `interfaces` and `tc` read each one. On a large node that takes tenths of a second, so it runs
//! on a thread of its own, and its result enters the stream at the next tick.

mod interfaces;
mod netns;
mod node;
mod pace;
mod tc;
mod triggers;

use std::{
    sync::{Arc, OnceLock, mpsc},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use node::{KernelFeatures, SnapshotRequest};
use pace::Pace;
use tracer_model::{
    facts::Facts,
    filter::Filter,
    net::Tuple,
    record::Record,
    snapshot::{Part, Snapshot},
    time::Time,
};
use tracer_netfilter::Ruleset;
use triggers::{Suspect, Triggers};

use crate::{
    collector::RecordSink,
    links::RtnetlinkMonitor,
    netfilter::LiveRuleset,
    probe::{self, KernelSupport},
    sockets::NetnsResolver,
    stacked::StackedScanner,
};

/// On a node with no more pods than this, a snapshot is waited for, though no longer than `QUICK`. It then precedes the
/// first finding about its call. On a larger node the wait would only hold up events.
const FEW_PODS: usize = 32;
const QUICK: Duration = Duration::from_millis(60);

struct Taken {
    snapshot: Result<Snapshot>,
    /// It keeps the paths of namespaces from one snapshot to the next.
    resolver: NetnsResolver,
    took: Duration,
}

pub(crate) struct SnapshotCollector {
    pub triggers: Triggers,
    features: KernelFeatures,
    resolver: NetnsResolver,
    /// The snapshot that is being taken, and until when it is waited for.
    running: Option<(Instant, mpsc::Receiver<Taken>)>,
    pace: Pace,
}

impl SnapshotCollector {
    pub(crate) fn new(support: &KernelSupport) -> Self {
        Self {
            triggers: Triggers::default(),
            features: KernelFeatures {
                modules: support.modules.clone(),
                has_sock_diag: support.has_sock_diag,
            },
            resolver: NetnsResolver::default(),
            running: None,
            pace: Pace::default(),
        }
    }

    /// If none of the filter's packets has come by the end, a snapshot is taken then. Read together with the
    /// sender's capture, it shows why.
    pub(crate) fn expect_packets_of(&mut self, filter: &Filter) {
        self.triggers.expects_packets = !filter.targets.is_empty();
    }

    pub(crate) fn is_due(&mut self, now: Time, is_end: bool) -> bool {
        let is_wanted = self.triggers.is_due(now, is_end) && self.running.is_none();
        is_wanted && (is_end || self.pace.allows(now, self.triggers.has_new_translated()))
    }

    pub(crate) fn begin(&mut self, now: Time, ruleset: Option<&Ruleset>, facts: &Facts) {
        let began = Instant::now();
        let request =
            SnapshotRequest::new(&self.triggers.take(now), ruleset, facts, self.features.clone());
        log::debug!("events waited {:.4} s for the rules' excerpt", began.elapsed().as_secs_f64());
        let (sender, receiver) = mpsc::channel();
        let mut resolver = std::mem::take(&mut self.resolver);
        thread::spawn(move || {
            let snapshot = request.read(&mut resolver);
            sender.send(Taken { snapshot, resolver, took: began.elapsed() })
        });
        let wait = if facts.pod_links().len() <= FEW_PODS { QUICK } else { Duration::ZERO };
        self.running = Some((began + wait, receiver));
    }

    /// Emits the snapshot that is being taken, if it is done within `wait`.
    pub(crate) fn collect(&mut self, now: Time, wait: Duration, sink: &mut RecordSink) {
        let Some((awaited_until, receiver)) = &self.running else { return };
        let wait = wait.max(awaited_until.saturating_duration_since(Instant::now()));
        let taken = match receiver.recv_timeout(wait) {
            Err(mpsc::RecvTimeoutError::Timeout) => return,
            taken => taken,
        };
        self.running = None;
        let Ok(Taken { snapshot, resolver, took }) = taken else { return };
        log::debug!("a snapshot took {:.4} s", took.as_secs_f64());
        self.resolver = resolver;
        self.pace.pay(now, took);
        match snapshot {
            Ok(snapshot) => sink.records.push(Record::Snapshot(now, Arc::new(snapshot))),
            Err(error) => log::warn!("cannot take a snapshot: {error:#}"),
        }
    }
}

/// Reading the kernel's types takes longer than a small node's snapshot.
fn kernel_features() -> Result<KernelFeatures> {
    static FEATURES: OnceLock<KernelFeatures> = OnceLock::new();
    if let Some(features) = FEATURES.get() {
        return Ok(features.clone());
    }
    let (modules, has_sock_diag) = probe::built_in()?;
    Ok(FEATURES.get_or_init(|| KernelFeatures { modules, has_sock_diag }).clone())
}

/// A snapshot of the calling thread's namespace and its pods, for these packets. It attaches no probe.
pub fn take_snapshot(calls: &[Tuple]) -> Result<Snapshot> {
    let features = kernel_features()?;
    let mut rtnetlink = RtnetlinkMonitor::open()?;
    rtnetlink.survey()?;
    let stacked = StackedScanner::new(features.modules.clone()).changes();
    stacked.iter().for_each(|fact| rtnetlink.facts.apply(fact));
    let suspects: Vec<_> = calls.iter().map(|&tuple| Suspect::of(tuple)).collect();
    let ruleset = LiveRuleset::read().ok();
    SnapshotRequest::new(&suspects, ruleset.as_deref(), &rtnetlink.facts, features)
        .read(&mut NetnsResolver::default())
}

/// A whole snapshot but for the node's own rules, which the caller reads meanwhile.
pub(crate) fn take_whole(facts: &Facts) -> Result<Snapshot> {
    // Every pod's namespace is open at once.
    probe::lift_limits();
    // Without the kernel's types, a feature counts as built in only if it shows as a module.
    let features = kernel_features().unwrap_or_default();
    SnapshotRequest::whole(Part::default(), facts, features).read(&mut NetnsResolver::default())
}
