//! The flow table, which finds a flow by any tuple that it has had.
//!
//! It evicts by second chance (CLOCK), since unlike an LRU it must keep every flow that has an open exchange.

use std::{collections::VecDeque, time::Duration};

use rustc_hash::FxHashMap;
use tracer_model::{
    finding::FlowId,
    net::{Direction, Tuple},
    packet::Transport,
    record::Point,
    time::Time,
};

use super::{key::TupleKey, numbered::Numbered, packet::ProbeHit, state::Flow};

/// Beyond this many, the least recently used flows are forgotten.
const MAX_FLOWS: usize = 20_000;
/// A flow with more tuples than this is found by its first ones.
const MAX_KEYS: usize = 8;
/// A flow that is evicted this soon after its last packet is reported to the user as lost.
const ACTIVE: Duration = Duration::from_secs(5);
/// Whether a flow's first packet comes from the server, going by the packet alone.
fn looks_like_reply(hit: &ProbeHit) -> bool {
    let Tuple { sport, dport, .. } = hit.headers.tuple;
    match hit.headers.transport {
        // A call that has failed may have no source port.
        _ if hit.at.point == Point::Unsent => false,
        Transport::Tcp { flags, .. } if flags.syn() => flags.ack(),
        Transport::Tcp { .. } => sport < dport,
        Transport::Udp { .. } => hit.headers.is_dns() && sport < dport,
        Transport::Echo { request, .. } => !request,
        Transport::Error(error) => error.about.is_some(),
        other => other == Transport::SCTP_INIT_ACK,
    }
}

#[derive(Default)]
pub(crate) struct FlowTable {
    flows: Numbered<FlowId, Box<Flow>>,
    /// The flag says whether a packet from the key's lower end to its higher travels forward.
    keys: FxHashMap<TupleKey, (FlowId, bool)>,
    queue: VecDeque<FlowId>,
    last_id: u64,
}

impl FlowTable {
    pub(crate) fn get(&mut self, id: FlowId) -> Option<&mut Flow> {
        self.flows.get_mut(id).map(AsMut::as_mut)
    }

    pub(crate) fn peek(&self, id: FlowId) -> Option<&Flow> {
        self.flows.get(id).map(AsRef::as_ref)
    }

    /// The flow with this tuple, and whether a packet with it travels forward.
    pub(super) fn find(&self, tuple: Tuple) -> Option<(FlowId, bool)> {
        let (key, is_reversed) = TupleKey::of(&tuple);
        self.keys.get(&key).map(|&(id, forward)| (id, forward != is_reversed))
    }

    pub(crate) fn with_tuple(&self, tuple: Tuple) -> Option<&Flow> {
        self.peek(self.find(tuple)?.0)
    }

    pub(super) fn create(&mut self, hit: &ProbeHit) -> FlowId {
        let direction = if looks_like_reply(hit) { Direction::Reply } else { Direction::Original };
        self.create_in_direction(hit, direction)
    }

    pub(super) fn create_in_direction(&mut self, hit: &ProbeHit, direction: Direction) -> FlowId {
        self.last_id += 1;
        let id = FlowId(self.last_id);
        let flow = Flow::new(id, hit, direction);
        self.flows.insert(id, Box::new(flow));
        self.queue.push_back(id);
        id
    }

    /// Makes the flow the one that is found by this tuple.
    pub(crate) fn add_key(&mut self, id: FlowId, tuple: Tuple, forward: bool) {
        let (key, is_reversed) = TupleKey::of(&tuple);
        if let Some(flow) = self.flows.get_mut(id)
            && !flow.keys.contains(&key)
            && flow.keys.len() < MAX_KEYS
        {
            flow.keys.push(key);
            self.keys.insert(key, (id, forward != is_reversed));
        }
    }

    /// Notes that watch mode has stopped sampling a flow. A later packet with any of its tuples starts a new flow.
    pub(crate) fn stop_sampling(&mut self, tuple: Tuple) {
        let Some(flow) = self.find(tuple).and_then(|(id, _)| self.flows.get_mut(id)) else {
            return;
        };
        // The probes know flows by their tuples, so they stop sampling both sides of a transparent proxy at once.
        for id in [Some(flow.id), flow.other_side].into_iter().flatten() {
            let Some(flow) = self.flows.get_mut(id) else { continue };
            flow.progress.is_unsampled = true;
            let keys = std::mem::take(&mut flow.keys);
            self.remove_keys(id, &keys);
        }
    }

    fn remove_keys(&mut self, id: FlowId, keys: &[TupleKey]) {
        for key in keys {
            if matches!(self.keys.get(key), Some((owner, _)) if *owner == id) {
                self.keys.remove(key);
            }
        }
    }

    /// Removes a flow that has just been made, for a packet that turns out to be another's.
    pub(super) fn remove_new(&mut self, id: FlowId) -> Option<Box<Flow>> {
        let flow = self.flows.remove(id)?;
        self.remove_keys(id, &flow.keys);
        self.queue.remove(self.queue.iter().rposition(|queued| *queued == id)?);
        Some(flow)
    }

    /// Removes the flows that have had no packet since this time, and have nothing left to judge.
    pub(crate) fn forget_idle(&mut self, since: Time) {
        self.flows.retain(|flow| flow.last_seen >= since || flow.progress.open_exchanges > 0);
        self.keys.retain(|_, (id, _)| self.flows.get(*id).is_some());
        self.queue.retain(|id| self.flows.get(*id).is_some());
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Flow> {
        self.flows.values().map(AsRef::as_ref)
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Flow> {
        self.flows.values_mut().map(AsMut::as_mut)
    }

    /// Removes a flow if there are too many, and says whether it was still active. A flow with an open
    /// exchange stays until that has been judged, and there are fewer of those than flows are kept.
    pub(crate) fn evict(&mut self, now: Time) -> Option<(Box<Flow>, bool)> {
        while self.flows.len() > MAX_FLOWS {
            let id = self.queue.pop_front()?;
            let flow = self.flows.get_mut(id)?;
            let was_used = flow.last_seen > flow.queued_at && !flow.progress.closed;
            if was_used || flow.progress.open_exchanges > 0 {
                flow.queued_at = flow.last_seen;
                self.queue.push_back(id);
                continue;
            }
            let flow = self.flows.remove(id)?;
            self.remove_keys(id, &flow.keys);
            let active = now.since(flow.last_seen) < ACTIVE && !flow.progress.closed;
            return Some((flow, active));
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use tracer_model::{
        packet::Headers,
        record::{Context, SkbId},
    };

    use super::*;

    #[test]
    fn the_oldest_flow_makes_room_though_all_but_the_newest_were_seen_again() {
        let datagram = [
            0x45, 0, 0, 28, 0, 1, 0, 0, 64, 17, 0, 0, 192, 0, 2, 1, 192, 0, 2, 2, 4, 0, 0, 9, 0, 8,
            0, 0,
        ];
        let at = Context::bare(Time(1), Point::Ingress, SkbId(1));
        let hit = ProbeHit::new(at, Headers::parse(&datagram, None, 0).expect("it is a packet"));
        let mut table = FlowTable::default();
        for _ in 0..MAX_FLOWS {
            let id = table.create(&hit);
            table.get(id).expect("it was just made").last_seen = Time(2);
        }
        table.create(&hit);
        assert_eq!(table.evict(Time(3)).map(|(flow, _)| flow.id), Some(FlowId(1)));
    }
}
