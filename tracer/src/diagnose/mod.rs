//! Flows and facts to findings. Pure.
//!
//! A flow is diagnosed only once it has come to [`Harm`]. The detectors then run in the order of
//! [`DETECTORS`], causes before their consequences, and the first that recognises the case speaks for it.

mod case;
mod changes;
mod conntrack;
mod delivery;
mod finding;
mod hairpin;
mod mtu;
mod neighbour;
mod patterns;
mod pod_routes;
mod reasons;
mod routing;
mod rules;
mod service;
mod silence;
mod translation;
mod tunnel;

use std::{collections::HashMap, net::IpAddr};

use case::Case;
use changes::Usage;
pub use changes::may_touch_flows;
pub use finding::{Basis, Code, Evidence, Finding, Label, Severity, list};
pub use patterns::patterns;
pub use reasons::explain_drop;
pub use rules::{rule_path, rule_place};

use tracer_model::{facts::Facts, record::Fact, time::Time};

use crate::flow::{Backends, Direction, Fate, Flow, Harm, Trip};

const DETECTORS: &[fn(&Case) -> Option<Finding>] = &[
    delivery::duplicate,
    conntrack::expired,
    translation::invalid_reply,
    translation::untranslated_reply,
    hairpin::not_masqueraded,
    hairpin::blocked,
    conntrack::stale,
    rules::no_endpoints,
    conntrack::invalid,
    conntrack::full,
    routing::own_packet,
    conntrack::insert_failed,
    rules::dropped,
    routing::forwarding,
    silence::outside_pod_network,
    mtu::exceeded,
    neighbour::failed,
    routing::no_route,
    routing::reverse_path,
    delivery::port_closed,
    delivery::refused_elsewhere,
    delivery::dropped,
    mtu::black_hole,
    pod_routes::diverted,
    pod_routes::missing,
    tunnel::no_reply,
    silence::not_masqueraded,
    silence::no_reply,
];

/// Further causes are counted under their code alone.
const MAX_CAUSES: usize = 1000;
/// A finding names this many of its flows, and counts the rest.
const MAX_NAMED_FLOWS: usize = 64;

/// A finding, with every flow that it has hit so far.
pub struct Reported {
    pub finding: Finding,
    pub flows: u64,
}

#[derive(Default)]
pub struct Diagnosis {
    reported: Vec<Reported>,
    causes: HashMap<(Code, String), usize>,
    usage: Usage,
    /// When events were last lost.
    gap: Option<Time>,
    /// A pod's own address has been answered from outside the cluster.
    pods_routable: bool,
    /// The last address that was considered for that.
    last_peer: Option<IpAddr>,
}

impl Diagnosis {
    pub fn reported(&self) -> &[Reported] {
        &self.reported
    }

    pub fn note_gap(&mut self, time: Time) {
        self.gap = Some(time);
    }

    /// Learns from every packet what the traced flows depend on.
    pub fn observe(&mut self, flow: &Flow, trip: &Trip, facts: &Facts) {
        self.usage.observe(flow, trip);
        let from_outside = trip.direction == Direction::Reply
            && trip.entry.is_some_and(|link| silence::is_uplink(link, facts))
            && matches!(trip.fate, Fate::Left(link) if facts.is_pod_link(link));
        let peer = flow.original.dst;
        if from_outside
            && !self.pods_routable
            && flow.translated == flow.original
            && self.last_peer.replace(peer) != Some(peer)
        {
            self.pods_routable =
                !silence::may_be_in_cluster(peer, facts) && !facts.is_node_address(peer);
        }
    }

    /// Call before the fact is applied.
    pub fn change(&mut self, time: Time, fact: &Fact, facts: &Facts) -> Option<&Finding> {
        let finding = self.usage.change(time, fact, facts)?;
        let index = self.record(finding)?;
        Some(&self.reported[index].finding)
    }

    /// Finds the cause of a flow's harm. If no finding has that cause yet, returns the new one's index in
    /// [`Self::reported`].
    pub fn judge(
        &mut self,
        (flow, harm): (&mut Flow, Harm),
        backends: &mut Backends,
        facts: &Facts,
        now: Time,
    ) -> Option<usize> {
        let found = Case::new(flow, harm, facts, now, self.pods_routable)
            .filter(|case| self.gap.is_none_or(|gap| gap < case.since || case.is_proven()))
            .and_then(|case| {
                let finding = DETECTORS.iter().find_map(|detect| detect(&case))?;
                Some(self.usage.blame_change(service::explain(finding, &case), &case))
            });
        flow.progress.settle();
        let mut finding = found?;
        if matches!(harm, Harm::Delayed | Harm::Duplicated) {
            finding.severity = Severity::Warning;
        } else {
            backends.fail(flow);
        }
        // A flow that recovers and fails again for the same cause counts once.
        if flow.blamed.replace(finding.code.name()) == Some(finding.code.name()) {
            return None;
        }
        finding.flows = vec![flow.id];
        self.record(finding)
    }

    /// Adds what only other flows can show to a finding that is about to be announced.
    pub fn complete(&mut self, index: usize, backends: &Backends, facts: &Facts) -> &Finding {
        let finding = &mut self.reported[index].finding;
        if let Some(text) = finding.service.and_then(|s| patterns::pattern(s, backends, facts)) {
            finding.evidence.push(Evidence { label: Label::Also, text });
        }
        finding
    }

    fn record(&mut self, mut finding: Finding) -> Option<usize> {
        if self.causes.len() >= MAX_CAUSES {
            finding.cause.clear();
        }
        let next = self.reported.len();
        let index = *self.causes.entry((finding.code, finding.cause.clone())).or_insert(next);
        let Some(known) = self.reported.get_mut(index) else {
            self.reported.push(Reported { flows: finding.flows.len() as u64, finding });
            return Some(index);
        };
        known.flows += finding.flows.len() as u64;
        let room = MAX_NAMED_FLOWS.saturating_sub(known.finding.flows.len());
        known.finding.flows.extend(finding.flows.iter().take(room));
        // What was a warning is announced again when it becomes an error.
        let worse = finding.severity > known.finding.severity;
        known.finding.severity = known.finding.severity.max(finding.severity);
        worse.then_some(index)
    }
}
