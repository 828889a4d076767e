//! All that the analysis keeps for one node.

use std::{net::IpAddr, sync::Arc, time::Duration};

use tracer_model::{
    bounded_map::BoundedMap,
    facts::{Facts, RouteQuery},
    finding::{Cause, FlowId, MissingName, NameLikeness, NoAnswerClaim, ObjectFault, Severity},
    net::{Endpoint, Tuple},
    record::{
        Call, End, FailedRequest, LinkKind, LossCause, LostEvents, MISSED_PROBES_READ_EVERY,
        Observation, Start,
    },
    snapshot::Snapshot,
    time::Time,
};

use super::{
    calls::Calls, clients::Clients, diagnoser::Diagnoser, peers::Peers, sidecars::Sidecars,
};
use crate::{
    backends::Backends,
    changes::Announcement,
    diagnosis::{ExchangeResult, TrafficEvidence},
    exchange::{ExchangeEvent, Exchanges},
    failed_lookups::FailedLookups,
    flow::Tracker,
    gaps::Gaps,
    losses::Losses,
    neighbours::Neighbours,
    objects::ObjectState,
    output::Counts,
    select::Selection,
    servers::Servers,
};

/// A packet that left for a node this shortly before its trace ended may have arrived after it.
const IN_FLIGHT: Duration = Duration::from_millis(50);

/// Its times are by its own clock.
#[derive(Default)]
pub(crate) struct NodeState {
    /// Its name, made unique.
    pub label: String,
    pub start: Option<Start>,
    pub end: Option<End>,
    /// The time of its first record, and of its latest. A later file of a rotation begins long after the
    /// trace's start.
    pub since: Time,
    pub now: Time,
    /// Its end record has come, but its last packets are yet to be emitted, in time order with the other nodes'.
    pub is_closing: bool,
    /// The user has been told that its clock differs.
    pub is_clock_told: bool,
    pub selection: Selection,
    pub facts: Facts,
    /// The latest, with its time.
    pub snapshot: Option<(Time, Arc<Snapshot>)>,
    pub calls: Calls,
    pub(super) sidecars: Sidecars,
    pub neighbours: Neighbours,
    pub tracker: Tracker,
    pub exchanges: Exchanges,
    pub backends: Backends,
    pub servers: Servers,
    /// By the tuples of the flows whose packets are yet to be emitted.
    pub failed_requests: BoundedMap<Tuple, FailedRequest, 256>,
    pub diagnoser: Diagnoser,
    pub gaps: Gaps,
    /// When the kernel skipped a probe. That loses no packet on an interface, since tc programs are never skipped.
    pub(super) missed_probes: Gaps,
    pub clients: Clients,
    pub objects: ObjectState,
    pub(super) failed_lookups: FailedLookups,
    /// Only lost events, evictions and unjudged flows are counted here.
    pub counts: Counts,
    /// What has been concluded since the driver last took it.
    pub results: Vec<ExchangeResult>,
    pub evidence: Vec<TrafficEvidence>,
    /// The same for the changes to the node, with their times.
    pub announcements: Vec<(Time, Announcement)>,
    /// Flows that were forgotten since the driver last announced some.
    pub evicted: u64,
    pub(super) losses: Losses,
    pub(super) peers: Peers,
    /// The tunnel that each of a watch's flows has been answered through, by the flow's tuples.
    pub(super) tunnel_flows: BoundedMap<Tuple, NoAnswerClaim, 1024>,
    pub(super) last_tick: Time,
    pub(super) last_sweep: Time,
    pub(super) exchange_events: Vec<ExchangeEvent>,
}

impl NodeState {
    pub(crate) fn observe(&mut self, observation: &Observation, call: Option<Box<Call>>) {
        let now = observation.context.time;
        self.neighbours.requests.note_packet(observation);
        self.tracker.observation(observation, call, &self.facts);
        while let Some((_, was_active)) = self.tracker.flows.evict(now) {
            self.evicted += u64::from(was_active);
        }
    }

    pub(crate) fn is_watch(&self) -> bool {
        self.start.as_ref().is_some_and(|start| start.is_watch)
    }

    /// The severity that the objects' fault gives to a failure, if it bears on that.
    pub(crate) fn severity_of(&self, fault: &ObjectFault, cause: &Cause) -> Option<Severity> {
        match fault {
            // With a low `ndots`, a service's name is tried bare first, and a watch may have missed the query that then found it.
            ObjectFault::NameNotFound(MissingName {
                nearest: Some(it), bypassed: None, ..
            }) if it.likeness == NameLikeness::Exact && self.is_watch() => Some(Severity::Info),
            _ => fault.severity(cause),
        }
    }

    pub(crate) fn note_loss(&mut self, lost: &LostEvents) {
        let count = match lost.cause {
            LossCause::RingBuffer | LossCause::Capture => {
                // The counters are read with each tick, so a loss is no older than the last one.
                let from = lost.within.map_or(self.last_tick, |within| lost.time - within);
                self.gaps.add(from, lost.time);
                &mut self.counts.lost
            }
            LossCause::FlowTable => &mut self.counts.evicted_flows,
            LossCause::ProbeTable => &mut self.counts.evicted_tuples,
            LossCause::MissedProbe => {
                let within = lost.within.unwrap_or_default() + MISSED_PROBES_READ_EVERY;
                self.missed_probes.add(lost.time - within, lost.time);
                &mut self.counts.missed_probes
            }
            LossCause::Output => return,
        };
        *count = count.saturating_add(lost.count);
    }

    /// Whether a flow's service would no longer send new flows to this backend.
    pub(crate) fn has_lost_backend(&self, flow: FlowId, backend: Endpoint) -> bool {
        let Some(flow) = self.tracker.flows.peek(flow) else { return false };
        if let Some((_, offered)) = flow.offered_backends(&self.facts) {
            return !offered.contains(&backend);
        }
        let Some(service) = self.facts.service_at(flow.ends.service()) else { return false };
        !service.endpoints.iter().any(|it| it.ready && it.address == backend.address)
    }

    /// The last time at which a packet could leave for this node and be in its records so far.
    pub(crate) fn arrival_cutoff(&self) -> Time {
        self.now - IN_FLIGHT
    }

    /// An address that tells it from a node of the same name: one on an uplink, if it has any.
    pub(crate) fn address(&self) -> Option<IpAddr> {
        let own = self.facts.addresses().filter(|own| !own.net.addr().is_loopback());
        let is_inner = |link| !self.facts.is_exit(link) || self.facts.is_pod_link(link);
        Some(own.min_by_key(|own| (is_inner(own.link), own.link, own.net.addr()))?.net.addr())
    }

    /// Whether the address is the node's, or one that it routes to its own pods.
    pub(crate) fn owns(&self, address: IpAddr) -> bool {
        let facts = &self.facts;
        // IPVS keeps every service's address on a dummy interface of every node.
        let mut links = facts.addresses_like(address).iter().map(|own| Some(own.link));
        let link = facts.route(RouteQuery::to(address)).link();
        links.any(|link| !facts.link_is(link, |kind| *kind == LinkKind::Dummy))
            || facts.pod_links().iter().any(|&pod| Some(facts.routed_link(pod)) == link)
    }
}
