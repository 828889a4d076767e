//! The collector's non-blocking interface to the Open vSwitch and OVN daemons. It queues requests
//! for the worker thread, and caches verdicts and load balancers.

use std::{
    sync::{
        Arc,
        mpsc::{Receiver, SyncSender},
    },
    time::Duration,
};

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_model::{
    bounded_map::BoundedMap,
    net::Endpoint,
    record::{Fact, LoadBalancer, OvsVerdict},
    time::Time,
};

use super::{
    flow_key::{FlowLookup, TraceQuery, VerdictKey},
    worker::{self, OvsJob, OvsReply},
};
use crate::collector::RecordSink;

/// A cached verdict applies to packets seen up to this long after it arrived.
const VERDICT_TTL: Duration = Duration::from_secs(1);
/// While the worker's queue is full, a verdict up to this old is used.
const STALE_VERDICT_TTL: Duration = Duration::from_secs(30);
const PING_EVERY: Duration = Duration::from_millis(500);
const LIST_BALANCERS_EVERY: Duration = Duration::from_secs(10);

pub(super) enum TraceResult {
    Pending,
    /// The flows forward the packet, or it cannot be traced.
    None,
    Verdict(Arc<OvsVerdict>),
}

pub(super) struct OvsClient {
    jobs: SyncSender<OvsJob>,
    replies: Receiver<OvsReply>,
    verdicts: BoundedMap<VerdictKey, (Time, Option<Arc<OvsVerdict>>), 1024>,
    pending: FxHashSet<VerdictKey>,
    pinged: Time,
    load_balancers: FxHashMap<Endpoint, LoadBalancer>,
    listed: Time,
    /// Destinations of DNAT that match no known load balancer. They are tried again after the next
    /// listing.
    unnamed: BoundedMap<Endpoint, (), 4096>,
}

impl OvsClient {
    pub(super) fn start(time: Time) -> Self {
        let (jobs, replies) = worker::start();
        // The queue is still empty.
        let _ = jobs.try_send(OvsJob::LoadBalancers);
        let (verdicts, pending, pinged, load_balancers, unnamed) = Default::default();
        Self { jobs, replies, verdicts, pending, pinged, load_balancers, listed: time, unnamed }
    }

    pub(super) fn is_waiting(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Handles the worker's replies. It waits up to `timeout` for the first one only.
    pub(super) fn poll(&mut self, time: Time, mut timeout: Duration, sink: &mut RecordSink) {
        while let Ok(reply) = self.replies.recv_timeout(std::mem::take(&mut timeout)) {
            match reply {
                OvsReply::State(state) => sink.fact(time, Fact::Ovs(state)),
                OvsReply::Traced(verdict_key, verdict) => {
                    self.pending.remove(&verdict_key);
                    self.verdicts.insert(verdict_key, (time, verdict));
                }
                OvsReply::LoadBalancers(all) => {
                    self.load_balancers = all.into_iter().map(|it| (it.address, it)).collect();
                    while let Some((address, ())) = self.unnamed.pop_lru() {
                        if let Some(known) = self.load_balancers.get(&address) {
                            sink.fact(time, Fact::LoadBalancer(known.clone()));
                        }
                    }
                }
            }
        }
    }

    /// The cached result for this lookup. Without one, it queues an `ofproto/trace` unless one is
    /// pending.
    pub(super) fn trace(&mut self, lookup: &FlowLookup, sink: &RecordSink) -> TraceResult {
        let (verdict_key, at) = (lookup.verdict_key(), &lookup.observation.context);
        let known = self.verdicts.peek(&verdict_key).map(|(then, verdict)| {
            (at.time.since(*then), verdict.clone().map_or(TraceResult::None, TraceResult::Verdict))
        });
        let known = match known {
            Some((age, result)) if age < VERDICT_TTL => return result,
            _ if self.pending.contains(&verdict_key) => return TraceResult::Pending,
            other => other,
        };
        let (Some(link), Some(key)) = (at.link, lookup.key()) else { return TraceResult::None };
        let port = sink.facts.link_name(link).into_owned();
        let query = TraceQuery { verdict_key: verdict_key.clone(), port, key };
        if self.jobs.try_send(OvsJob::Trace(Box::new(query))).is_ok() {
            self.pending.insert(verdict_key);
            return TraceResult::Pending;
        }
        known
            .filter(|(age, _)| *age < STALE_VERDICT_TTL)
            .map_or(TraceResult::Pending, |(_, result)| result)
    }

    /// Checks that `ovs-vswitchd` responds. The result arrives as a [`Fact::Ovs`].
    pub(super) fn ping(&mut self, time: Time) {
        if time.since(self.pinged) >= PING_EVERY && self.jobs.try_send(OvsJob::Ping).is_ok() {
            self.pinged = time;
        }
    }

    /// Emits the OVN load balancer that has this VIP, now or after the next listing.
    pub(super) fn emit_load_balancer(
        &mut self,
        address: Endpoint,
        time: Time,
        sink: &mut RecordSink,
    ) {
        if let Some(known) = self.load_balancers.get(&address) {
            if sink.facts.load_balancer(address) != Some(known) {
                sink.fact(time, Fact::LoadBalancer(known.clone()));
            }
            return;
        }
        self.unnamed.insert(address, ());
        if time.since(self.listed) >= LIST_BALANCERS_EVERY
            && self.jobs.try_send(OvsJob::LoadBalancers).is_ok()
        {
            self.listed = time;
        }
    }
}
