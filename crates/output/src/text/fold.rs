//! Folds the packets that say nothing new into a count.

use std::{
    collections::BTreeMap,
    fmt,
    hash::{Hash, Hasher},
    time::Duration,
};

use rustc_hash::FxHasher;
use tracer_analysis::{StepKind, TracedPacket};
use tracer_model::{bounded_map::BoundedMap, finding::FlowId, time::Time};

use super::packet::{PacketDetail, is_teardown_drop, label};

/// A count is shown when it is this old.
const COUNT_FOR: Duration = Duration::from_secs(5);
/// What is remembered of each flow, and of how many flows. Forgetting only shows a path once more.
const MAX_PATHS: usize = 32;
const MAX_FLOWS: usize = 8192;

pub(super) struct FoldedPackets {
    since: Time,
    labels: Vec<(&'static str, u64)>,
}

impl fmt::Display for FoldedPackets {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("… and more on the same path")?;
        let marks = std::iter::once(':').chain(std::iter::repeat(','));
        (self.labels.iter().zip(marks))
            .try_for_each(|((label, count), mark)| write!(out, "{mark} {count} {label}"))
    }
}

#[derive(Default)]
pub(crate) struct PacketFolds {
    shown: BoundedMap<FlowId, Vec<u64>, MAX_FLOWS>,
    counts: BTreeMap<FlowId, FoldedPackets>,
}

impl PacketFolds {
    pub(super) fn see(&mut self, traced: &TracedPacket) -> PacketDetail {
        let mut hasher = FxHasher::default();
        (traced.hop.direction, traced.resumed, traced.node).hash(&mut hasher);
        for step in traced.steps.iter().filter(|step| !step.spare) {
            match step.kind {
                StepKind::Conntrack => {
                    traced.hop.ct_invalid.iter().for_each(|words| words.hash(&mut hasher))
                }
                StepKind::Connect if !traced.hop.has_failed() => {}
                StepKind::Dnat if step.in_pod && traced.hop.arrived() => {}
                StepKind::Dnat if step.is_of_call => {}
                StepKind::Upcall => {}
                StepKind::Drop if is_teardown_drop(traced) => {}
                StepKind::Drop => {
                    let dropped = traced.packet.hits[step.hit].dropped();
                    // The kernel reports a drop by a cached flow, and not the one before it.
                    match dropped.and_then(|dropped| dropped.ovs.as_ref()) {
                        Some(verdict) => (&verdict.bridge, verdict.table).hash(&mut hasher),
                        None => dropped.map(|it| (&it.reason, &it.function)).hash(&mut hasher),
                    }
                }
                StepKind::Function => step.function.hash(&mut hasher),
                StepKind::Ingress | StepKind::Egress | StepKind::Seen | StepKind::Deliver => {
                    (step.kind, step.link).hash(&mut hasher)
                }
                kind => {
                    (kind, step.tuple, step.tunnel.map(|tunnel| tunnel.outer.dst)).hash(&mut hasher)
                }
            }
        }
        let path = hasher.finish();
        let label = label(traced);
        let headers = &traced.packet.first().headers;
        // Acknowledgements and data are the steady middle.
        (if label == "data" { "ACK" } else { label }, headers.error().map(|error| error.meaning))
            .hash(&mut hasher);
        if let Some(dns) = &traced.packet.dns {
            (&dns.name, &dns.kind, &dns.rcode, &dns.answers).hash(&mut hasher);
        }
        let kind = hasher.finish();

        let shown = self.shown.get_or_insert_mut(traced.flow_id, Vec::new);
        let knows_path = shown.contains(&path);
        let is_middle = matches!(label, "ACK" | "data") && traced.packet.dns.is_none();
        if shown.contains(&kind) || (knows_path && is_middle) {
            let none = FoldedPackets { since: traced.hop.time, labels: Vec::new() };
            let count = self.counts.entry(traced.flow_id).or_insert(none);
            match count.labels.iter_mut().find(|(known, _)| *known == label) {
                _ if traced.resumed || traced.onward => {}
                Some((_, count)) => *count += 1,
                None => count.labels.push((label, 1)),
            }
            return PacketDetail::Folded;
        }
        if shown.len() >= MAX_PATHS {
            shown.clear();
        }
        shown.push(kind);
        if knows_path {
            return if traced.onward { PacketDetail::Folded } else { PacketDetail::OneLine };
        }
        shown.push(path);
        PacketDetail::Path
    }

    pub(super) fn forget_count(&mut self, flow: FlowId) {
        self.counts.remove(&flow);
    }

    pub(super) fn forget(&mut self, flow: FlowId) {
        self.shown.remove(&flow);
        self.forget_count(flow);
    }

    pub(super) fn take_due(&mut self, now: Time) -> Vec<(FlowId, FoldedPackets)> {
        let crowded = self.counts.len() >= MAX_FLOWS;
        self.take(|_, since| crowded || now.since(since) >= COUNT_FOR)
    }

    /// The counts of some flows.
    pub(super) fn take(
        &mut self,
        wanted: impl Fn(FlowId, Time) -> bool,
    ) -> Vec<(FlowId, FoldedPackets)> {
        let taken = self.counts.extract_if(.., |flow, count| wanted(*flow, count.since));
        taken.filter(|(_, count)| !count.labels.is_empty()).collect()
    }
}
