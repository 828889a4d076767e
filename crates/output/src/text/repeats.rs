//! Folds the flows that take paths which have been shown.
//!
//! A path is the same whichever pod and port the flow is from, and whichever of the service's pods it goes to. The
//! lines of a flow that repeats one are held back. They are shown after all if a later packet of it takes a new
//! path, or if it is the first flow of a finding.

use std::{
    hash::{Hash, Hasher},
    time::Duration,
};

use rustc_hash::FxHasher;
use tracer_analysis::{Disposition, StepKind, TracedPacket};
use tracer_model::{
    bounded_map::BoundedMap, facts::Facts, finding::FlowId, net::Endpoint, time::Time,
};

use super::{
    packet::{PacketDetail, is_teardown_drop, named},
    path_lines::PathLines,
};
use crate::wording::{counted, list};

/// Forgetting a path only shows it once more. Forgetting a flow's lines leaves them out of its finding.
const MAX_PATHS: usize = 2048;
const MAX_HELD: usize = 4096;
const MAX_HELD_BYTES: usize = 4096;
/// The count is first shown when it is this old, and then ever more seldom.
const COUNT_FOR: Duration = Duration::from_secs(5);
const COUNT_FOR_AT_MOST: Duration = Duration::from_secs(60);
/// The services that are counted one by one, and those of them that are named.
const COUNTED_SERVICES: usize = 64;
const NAMED_SERVICES: usize = 2;

/// What has been written of a flow that is held back.
#[derive(Default)]
pub(super) struct HeldLines {
    pub lines: PathLines,
    /// The node that was last named in it.
    pub node: String,
}

pub(super) enum FoldAction<'a> {
    /// With what was held back of its flow until now.
    Show(Option<HeldLines>),
    Hold(&'a mut HeldLines),
    /// It adds nothing.
    Skip,
    /// Its flow has ended well, and was never shown.
    Forget,
}

#[derive(Default)]
pub(super) struct FlowFolds {
    paths: BoundedMap<u64, (), MAX_PATHS>,
    shown: BoundedMap<FlowId, (), MAX_HELD>,
    held: BoundedMap<FlowId, HeldLines, MAX_HELD>,
    count: FoldedFlows,
}

#[derive(Default)]
struct FoldedFlows {
    /// Each flow that has been counted, with the number of the line that it is counted in.
    flows: BoundedMap<FlowId, (u32, Endpoint), 32_768>,
    lines: u32,
    since: Option<Time>,
    total: u64,
    services: Vec<(Endpoint, String, u64)>,
}

impl FlowFolds {
    pub(super) fn see(
        &mut self,
        traced: &TracedPacket,
        detail: PacketDetail,
        facts: &Facts,
    ) -> FoldAction<'_> {
        let (id, path) = (traced.flow_id, path_hash(traced, facts));
        let is_new_path = self.paths.get(&path).is_none();
        if is_new_path {
            self.paths.insert(path, ());
        }
        let is_shown = self.shown.get(&id).is_some();
        // A retry that is given another of the service's pods takes the same path.
        let is_retry =
            detail == PacketDetail::Path && traced.hop.is_retransmission && !traced.resumed;
        if is_shown && !is_new_path && is_retry {
            return FoldAction::Skip;
        }
        if is_new_path || is_shown {
            return FoldAction::Show(self.reveal(id));
        }
        self.count.add(traced, facts);
        let progress = &traced.flow.progress;
        let has_ended_well = progress.closed
            && progress.answered
            && !progress.turns.tracker.is_waiting()
            && progress.open_exchanges == 0;
        if has_ended_well {
            self.held.remove(&id);
            return FoldAction::Forget;
        }
        let held = self.held.get_or_insert_mut(id, HeldLines::default);
        if held.lines.size() < MAX_HELD_BYTES { FoldAction::Hold(held) } else { FoldAction::Skip }
    }

    pub(super) fn is_shown(&self, flow: FlowId) -> bool {
        self.shown.peek(&flow).is_some()
    }

    /// One of a finding's flows to show, unless one has been.
    pub(super) fn reveal_one(&mut self, flows: &[FlowId]) -> Option<(FlowId, HeldLines)> {
        if flows.iter().any(|flow| self.is_shown(*flow)) {
            return None;
        }
        let flow = *flows.iter().find(|flow| self.held.contains(*flow))?;
        Some((flow, self.reveal(flow)?))
    }

    /// The line that counts the flows which were left out, if it is due by this time or there is none.
    pub(super) fn take_count(&mut self, now: Option<Time>) -> Option<String> {
        let count = &mut self.count;
        let wait =
            COUNT_FOR.saturating_mul(2u32.saturating_pow(count.lines)).min(COUNT_FOR_AT_MOST);
        let since = count.since?;
        if count.total == 0 || matches!(now, Some(now) if now.since(since) < wait) {
            return None;
        }
        let mut services = std::mem::take(&mut count.services);
        let total = std::mem::take(&mut count.total);
        (count.since, count.lines) = (None, count.lines.saturating_add(1));
        services.retain(|(.., flows)| *flows > 0);
        services.sort_by_key(|(.., flows)| std::cmp::Reverse(*flows));
        let flows = counted(total, "more flow");
        Some(match &services[..] {
            [(_, name, _)] => format!("… and {flows} to {name}, on paths shown above"),
            _ => {
                let most = services.iter().take(NAMED_SERVICES);
                let most = list(most.map(|(_, name, flows)| format!("{flows} to {name}")));
                format!("… and {flows} on paths shown above, {most}")
            }
        })
    }

    fn reveal(&mut self, flow: FlowId) -> Option<HeldLines> {
        self.shown.insert(flow, ());
        self.count.remove(flow);
        self.held.remove(&flow)
    }
}

impl FoldedFlows {
    fn add(&mut self, traced: &TracedPacket, facts: &Facts) {
        if self.flows.get(&traced.flow_id).is_some() {
            return;
        }
        let service = traced.flow.ends.service();
        self.flows.insert(traced.flow_id, (self.lines, service));
        self.since.get_or_insert(traced.hop.time);
        self.total += 1;
        if let Some((.., flows)) = self.services.iter_mut().find(|(at, ..)| *at == service) {
            *flows += 1;
        } else if self.services.len() < COUNTED_SERVICES {
            self.services.push((service, named(service, facts).to_string(), 1));
        }
    }

    fn remove(&mut self, flow: FlowId) {
        let Some(&(line, service)) = self.flows.peek(&flow) else { return };
        self.flows.remove(&flow);
        if line == self.lines {
            self.total -= 1;
            if let Some((.., flows)) = self.services.iter_mut().find(|(at, ..)| *at == service) {
                *flows -= 1;
            }
        }
    }
}

fn path_hash(traced: &TracedPacket, facts: &Facts) -> u64 {
    let TracedPacket { flow, packet, hop, .. } = traced;
    let mut hasher = FxHasher::default();
    let service = flow.ends.service();
    // Calls to many hosts outside differ in nothing but their address.
    let is_service = flow.ends.has_dnat() || facts.service_at(service).is_some();
    (service.proto, service.port, Some(service.address).filter(|_| is_service)).hash(&mut hasher);
    (hop.direction, traced.node, matches!(hop.disposition, Disposition::Inside)).hash(&mut hasher);
    let error = packet.first().headers.error().map(|error| error.meaning);
    (error, packet.dns.as_ref().and_then(|dns| dns.rcode)).hash(&mut hasher);
    for step in traced.steps.iter().filter(|step| !step.spare) {
        match step.kind {
            StepKind::Ingress | StepKind::Egress | StepKind::Seen | StepKind::Deliver => {
                let link = step.link.filter(|&link| !facts.is_pod_link(link));
                (step.kind, link).hash(&mut hasher);
            }
            StepKind::Drop if !is_teardown_drop(traced) => {
                let Some(drop) = hop.packet_drop() else { continue };
                let rule = drop.decision.rule.as_ref().map(|rule| &rule.rule_path.rule.text);
                (&drop.dropped.reason, drop.dropped.in_pod, rule).hash(&mut hasher);
            }
            // These come with some of the packets on a path, and not with others.
            StepKind::Drop | StepKind::Connect | StepKind::Conntrack | StepKind::Upcall => {}
            kind => (kind, &step.function).hash(&mut hasher),
        }
    }
    hasher.finish()
}
