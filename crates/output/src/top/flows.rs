//! The flows that can be looked into. On a busy node the healthy ones make room first.

use std::collections::{BTreeMap, VecDeque};

use tracer_analysis::{FlowEnds, TracedPacket};
use tracer_model::{
    facts::Facts,
    finding::{FindingId, FlowId},
    net::Tuple,
    time::Time,
};

use crate::text::{FlowLines, named};

const MAX_RECENT: usize = 2048;
const MAX_TROUBLED: usize = 1024;
const MAX_TUPLES: usize = 8;

#[derive(Clone)]
pub(super) struct BoardFlow {
    pub began: Time,
    pub ends: FlowEnds,
    /// These are as they are shown.
    pub client: String,
    pub backend: String,
    pub packets: u64,
    pub is_answered: bool,
    pub finding: Option<FindingId>,
    pub lines: FlowLines,
    pub tuples: Vec<Tuple>,
}

#[derive(Clone, Default)]
pub(super) struct BoardFlows {
    pub all: BTreeMap<FlowId, BoardFlow>,
    recent: VecDeque<FlowId>,
    /// Older ones that have a finding, or may yet get one.
    troubled: VecDeque<FlowId>,
}

impl BoardFlows {
    pub(super) fn see(&mut self, traced: &TracedPacket, facts: &Facts) -> &mut BoardFlow {
        let (id, ends) = (traced.flow_id, traced.flow.ends);
        if !self.all.contains_key(&id) {
            self.evict();
            self.recent.push_back(id);
        }
        let flow = self.all.entry(id).or_insert_with(|| BoardFlow {
            began: traced.hop.time,
            ends,
            client: named(ends.original.source(), facts).to_string(),
            backend: named(ends.backend(), facts).to_string(),
            packets: 0,
            is_answered: false,
            finding: None,
            lines: FlowLines::default(),
            tuples: Vec::new(),
        });
        // A later node on its path knows nothing of the service.
        if ends.has_dnat() && ends != flow.ends {
            (flow.ends, flow.backend) = (ends, named(ends.backend(), facts).to_string());
        }
        flow.packets += u64::from(!traced.resumed && !traced.onward);
        flow.is_answered |= traced.flow.progress.answered;
        for tuple in traced.tuples() {
            if flow.tuples.len() < MAX_TUPLES && !flow.tuples.contains(&tuple) {
                flow.tuples.push(tuple);
            }
        }
        flow
    }

    fn evict(&mut self) {
        if self.recent.len() < MAX_RECENT {
            return;
        }
        let Some(oldest) = self.recent.pop_front() else { return };
        match self.all.get(&oldest) {
            Some(flow) if flow.finding.is_some() || !flow.is_answered => {
                self.troubled.push_back(oldest)
            }
            _ => drop(self.all.remove(&oldest)),
        }
        if self.troubled.len() > MAX_TROUBLED {
            let is_plain =
                |id: &FlowId| matches!(self.all.get(id), Some(it) if it.finding.is_none());
            let place = self.troubled.iter().take(MAX_TROUBLED / 2).position(is_plain);
            if let Some(id) = self.troubled.remove(place.unwrap_or(0)) {
                self.all.remove(&id);
            }
        }
    }
}
