//! Chooses the flows that a document shows, in bounded memory.
//!
//! A finding comes seconds after the packets that it is about. So recent flows that may yet come to harm
//! are held on to, as are the first few of the trace, for a reader to compare with.

use std::{collections::BTreeMap, io, time::Duration};

use serde::Serialize;
use tracer_analysis::{Summary, TracedPacket};
use tracer_model::{
    facts::Facts,
    finding::{Code, Finding, FlowId, Severity},
    time::Time,
};

use super::{
    ends::NamedEnds,
    excerpt::Excerpt,
    findings::ranked,
    packets::PacketPaths,
    path::{self, PathDiagram},
    sequence::Sequence,
    transcript::Transcript,
};

pub(super) const MAX_HELD: usize = 1024;
const MAX_PINNED: usize = 128;
const MAX_SHOWN: usize = 24;
/// A flow that has been quiet for this long has been judged.
const JUDGED_WITHIN: Duration = Duration::from_secs(10);

struct HeldFlow {
    proto: String,
    ends: NamedEnds,
    packets: PacketPaths,
    transcript: Transcript,
    last_seen: Time,
    is_pending: bool,
    is_answered: bool,
    is_pinned: bool,
}

/// A flow, ready to be shown.
#[derive(Serialize)]
pub(super) struct FlowCard {
    pub id: FlowId,
    proto: String,
    ends: NamedEnds,
    /// The gravest finding that names it.
    pub finding: Option<(Severity, Code)>,
    answered: bool,
    pub paths: Vec<PathDiagram>,
    pub sequence: Sequence,
    pub text: String,
}

#[derive(Default)]
pub(super) struct ReportFlows {
    held: BTreeMap<FlowId, HeldFlow>,
    pinned: usize,
}

impl ReportFlows {
    pub(super) fn see(
        &mut self,
        traced: &TracedPacket,
        node: &str,
        facts: &Facts,
    ) -> io::Result<()> {
        let TracedPacket { flow, hop, .. } = traced;
        if self.held.len() >= MAX_HELD {
            self.evict(hop.time);
        }
        let is_first = self.held.len() < MAX_SHOWN;
        let held = self.held.entry(traced.flow_id).or_insert_with(|| HeldFlow {
            proto: flow.ends.original.proto.to_string(),
            ends: NamedEnds::default(),
            packets: PacketPaths::default(),
            transcript: Transcript::new(),
            last_seen: hop.time,
            is_pending: true,
            is_answered: false,
            is_pinned: is_first,
        });
        held.ends.learn(flow, facts);
        held.last_seen = hop.time;
        held.is_pending = flow.progress.open_exchanges > 0;
        held.is_answered |= flow.progress.answered;
        held.packets.see(traced, node, facts);
        held.transcript.see(traced, facts)
    }

    /// Of too many flows in trouble, the first are kept, because those are the ones that findings name.
    fn evict(&mut self, now: Time) {
        let mut room = MAX_HELD / 2;
        self.held.retain(|_, held| {
            let waits = held.is_pending && now.since(held.last_seen) < JUDGED_WITHIN && room > 0;
            room -= usize::from(waits);
            waits || held.is_pinned
        });
    }

    #[cfg(test)]
    pub(super) fn held(&self) -> usize {
        self.held.len()
    }

    pub(super) fn pin(&mut self, finding: &Finding) {
        let first = finding.flows.first().and_then(|id| self.held.get_mut(id));
        if let Some(held) = first.filter(|_| finding.severity > Severity::Info)
            && self.pinned < MAX_PINNED
        {
            held.is_pinned = true;
            self.pinned += 1;
        }
    }

    /// One flow for each finding, a second for each, and then the others in order.
    pub(crate) fn cards(mut self, summary: &Summary) -> io::Result<Excerpt<FlowCard>> {
        let findings = ranked(&summary.findings);
        let nth = |n| {
            let held = |id: &&FlowId| self.held.contains_key(id);
            findings.iter().filter_map(move |finding| finding.flows.iter().filter(held).nth(n))
        };
        let order: Vec<_> = nth(0).chain(nth(1)).chain(self.held.keys()).copied().collect();
        let chosen = order.into_iter().filter_map(|id| self.held.remove_entry(&id));
        let card = |(id, held): (FlowId, HeldFlow)| {
            let finding = findings.iter().find(|finding| finding.flows.contains(&id));
            held.card(id, finding.map(|finding| (finding.severity, finding.code())))
        };
        let shown: Vec<_> = chosen.take(MAX_SHOWN).map(card).collect::<Result<_, _>>()?;
        Ok(Excerpt { more: summary.counts.flows.saturating_sub(shown.len() as u64), shown })
    }
}

impl HeldFlow {
    fn card(self, id: FlowId, finding: Option<(Severity, Code)>) -> io::Result<FlowCard> {
        let packets = Vec::from(self.packets.0);
        let has_failed = finding.is_some_and(|(severity, _)| severity == Severity::Error);
        Ok(FlowCard {
            paths: path::paths(&packets, &self.ends, has_failed),
            sequence: Sequence::new(&packets, &self.ends),
            text: self.transcript.finish()?,
            answered: self.is_answered,
            proto: self.proto,
            ends: self.ends,
            id,
            finding,
        })
    }
}
