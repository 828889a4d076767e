//! Gives a packet, and its flow, the same numbers on every node, and notes where each flow has been.

use std::{collections::VecDeque, time::Duration};

use rustc_hash::FxHashMap;
use tracer_model::{
    facts::Facts,
    net::{Endpoint, IfIndex, Tuple},
    packet::Headers,
    recent::Recent,
    time::Time,
};

use super::{
    node::NodeId,
    wire::{Crossing, Print, Side},
};
use crate::{
    analysis::Passage,
    flow::{Direction, Fate, FlowId, Hop, PacketId},
};

/// The most that a packet's two ends can be apart, once the clocks are compared.
const MAX_TRANSIT: Duration = Duration::from_millis(500);
/// Of packets that look the same, those this close are a burst and keep their order. Otherwise the
/// earlier was lost.
const BURST: Duration = Duration::from_millis(20);
const MAX_BURST: usize = 64;
const MAX_FLOWS: usize = 32_768;
const MAX_PACKETS: usize = 16_384;
/// As in the backend table.
const MAX_ROWS: usize = 4096;

#[derive(Clone, Copy)]
pub struct Ids {
    pub flow: FlowId,
    pub packet: PacketId,
}

/// A flow's way through the nodes.
#[derive(Default)]
pub struct Journey {
    pub visits: Vec<Visit>,
    pub shown: bool,
}

pub struct Visit {
    pub node: NodeId,
    /// The flow's number on that node.
    pub flow: FlowId,
    /// The node dropped a packet of it, short of its receiver.
    pub has_dropped: bool,
    /// For each direction, the last packet that left for another machine, and the last with data.
    last: [[Option<Departure>; 2]; 2],
    /// Those that were the last when some node's trace ended, since it cannot have seen a later one.
    earlier: Vec<Departure>,
    /// The last packet that came from another node.
    pub arrival: Option<Arrival>,
    /// Another node has counted it in the backend table: as an attempt, and as answered.
    counted: Option<bool>,
}

impl Visit {
    fn new(node: NodeId, flow: FlowId) -> Self {
        let (has_dropped, last, earlier, arrival, counted) = Default::default();
        Self { node, flow, has_dropped, last, earlier, arrival, counted }
    }

    /// The packets that another node may have missed.
    pub fn departures(&self) -> impl Iterator<Item = &Departure> {
        self.earlier.iter().chain(self.last.as_flattened().iter().flatten())
    }
}

#[derive(Clone, Copy)]
pub struct Departure {
    /// By the node's own clock.
    pub time: Time,
    pub noun: &'static str,
    pub link: Option<IfIndex>,
    pub headers: Headers,
}

#[derive(Clone, Copy)]
pub struct Arrival {
    pub from: NodeId,
    pub noun: &'static str,
    pub headers: Headers,
}

#[derive(Clone, Copy)]
struct End {
    crossing: Crossing,
    ids: Ids,
}

#[derive(Default)]
pub struct Join {
    last: (u64, u64),
    /// The numbers up to which a lone node had used its own, before a second came.
    kept: (u64, u64),
    flows: Recent<(NodeId, FlowId), FlowId, MAX_FLOWS>,
    packets: Recent<(NodeId, PacketId), PacketId, MAX_PACKETS>,
    pub journeys: Recent<FlowId, Journey, MAX_FLOWS>,
    ends: Recent<(Print, Side), VecDeque<End>, MAX_PACKETS>,
    /// The last flow to leave a node with each tuple, for packets that were cut or merged on the way.
    tuples: Recent<Tuple, (NodeId, FlowId), MAX_FLOWS>,
    /// For each trace that has ended, the last time at which a packet could leave and be in it.
    horizons: Vec<Time>,
    /// The attempts and answers at a node's backend that another node has counted too.
    pub counted: FxHashMap<(NodeId, Endpoint), (u64, u64)>,
}

impl Join {
    /// Notes the numbers of a lone node, which are shown as they are.
    pub fn keep(&mut self, passage: &Passage) {
        self.kept = (self.kept.0.max(passage.flow_id.0), self.kept.1.max(passage.packet_id.0));
        self.last = self.kept;
    }

    pub fn trace_ended(&mut self, horizon: Time) {
        self.horizons.push(horizon);
    }

    /// The story's number for one of a node's flows.
    pub fn flow(&self, node: NodeId, flow: FlowId) -> Option<FlowId> {
        let kept = (node.0 == 0 && flow.0 <= self.kept.0).then_some(flow);
        self.flows.peek(&(node, flow)).copied().or(kept)
    }

    /// `common` brings the node's times to the story's clock.
    pub fn passage(
        &mut self,
        node: NodeId,
        passage: &Passage,
        facts: &Facts,
        common: impl Fn(Time) -> Time,
    ) -> Ids {
        let Passage { packet, trip, .. } = passage;
        let on = |side| move |hop: &&Hop| Side::of(&hop.at, facts) == Some(side);
        let arriving = packet.hops.iter().find(on(Side::Arriving)).filter(|_| !passage.resumed);
        let leaving = packet
            .hops
            .iter()
            .rfind(on(Side::Leaving))
            .filter(|_| matches!(trip.fate, Fate::Left(_)));
        let edges = [(Side::Arriving, arriving), (Side::Leaving, leaving)];
        let crossing = |hop: &Hop| Crossing::new(node, common(hop.at.time), &hop.headers);
        let [before, after] = edges.map(|(side, hop)| {
            hop.and_then(|hop| self.other_end((Print::of(&hop.headers), side), crossing(hop)))
        });
        let partner = before.as_ref().or(after.as_ref()).map(|end| end.ids);

        let by_tuple =
            arriving.and_then(|hop| self.tuples.peek(&hop.headers.flow().either_way()).copied());
        let by_tuple =
            by_tuple.filter(|(other, _)| *other != node && !trip.transport.tcp_flags().opens());
        let joined = partner.map(|ids| ids.flow).or(by_tuple.map(|(_, flow)| flow));
        let flow = self
            .flow(node, passage.flow.id)
            .or(joined)
            .unwrap_or_else(|| FlowId(next(&mut self.last.0)));
        let known = self.packets.peek(&(node, packet.id)).copied().filter(|_| passage.resumed);
        let id = known
            .or(partner.map(|ids| ids.packet))
            .unwrap_or_else(|| PacketId(next(&mut self.last.1)));
        let ids = Ids { flow, packet: id };
        self.flows.insert((node, passage.flow.id), flow);
        if matches!(trip.fate, Fate::Inside) {
            self.packets.insert((node, packet.id), id);
        }
        for ((side, hop), other) in edges.into_iter().zip([&before, &after]) {
            if let Some(hop) = hop.filter(|_| other.is_none()) {
                self.await_end(
                    (Print::of(&hop.headers), side),
                    End { crossing: crossing(hop), ids },
                );
            }
        }
        if let Some(hop) = leaving {
            self.tuples.insert(hop.headers.flow().either_way(), (node, flow));
        }
        let arrival = before.zip(arriving).map(|(end, hop)| Arrival {
            from: end.crossing.node,
            noun: trip.noun(),
            headers: hop.headers,
        });
        self.visit(node, flow, passage, arrival, leaving, common);
        ids
    }

    fn other_end(&mut self, (print, side): (Print, Side), own: Crossing) -> Option<End> {
        let ends = self.ends.get(&(print, side.opposite()))?;
        ends.retain(|end| own.time.since(end.crossing.time) <= MAX_TRANSIT);
        let is_exact = ends.iter().any(|end| end.crossing.fits_exactly(&own));
        let fits = if is_exact { Crossing::fits_exactly } else { Crossing::fits };
        let latest = ends.iter().rfind(|end| fits(&end.crossing, &own))?.crossing.time;
        let place = ends.iter().position(|End { crossing, .. }| {
            fits(crossing, &own) && latest.since(crossing.time) <= BURST
        })?;
        ends[place].crossing.is_paired = true;
        if is_exact { ends.remove(place) } else { Some(ends[place]) }
    }

    fn await_end(&mut self, key: (Print, Side), end: End) {
        match self.ends.get(&key) {
            Some(ends) => {
                ends.drain(..ends.len().saturating_sub(MAX_BURST));
                ends.push_back(end);
            }
            None => self.ends.insert(key, [end].into()),
        }
    }

    fn visit(
        &mut self,
        node: NodeId,
        id: FlowId,
        passage: &Passage,
        arrival: Option<Arrival>,
        leaving: Option<&Hop>,
        common: impl Fn(Time) -> Time,
    ) {
        let Passage { flow, trip, packet, .. } = passage;
        if self.journeys.peek(&id).is_none() {
            self.journeys.insert(id, Journey::default());
        }
        let Some(Journey { visits, .. }) = self.journeys.get(&id) else { return };
        let place = visits.iter().position(|visit| visit.node == node).unwrap_or(visits.len());
        if place == visits.len() {
            visits.reserve_exact(1);
            visits.push(Visit::new(node, flow.id));
        }
        let visit = &mut visits[place];
        visit.flow = flow.id;
        visit.has_dropped |=
            !trip.arrived() && trip.loss().is_some_and(|loss| !loss.dropped.misaddressed());
        visit.arrival = arrival.or(visit.arrival);
        if let Some(Hop { at, headers }) = leaving.filter(|hop| hop.headers.error().is_none()) {
            let has_data = packet.first().headers.payload > 0;
            let (time, link, noun) = (at.time, at.link, trip.noun());
            let last = &mut visit.last[usize::from(trip.direction == Direction::Reply)];
            let before = last[usize::from(has_data)].replace(Departure {
                time,
                noun,
                link,
                headers: *headers,
            });
            visit.earlier.extend(before.filter(|before| {
                let between = common(before.time)..common(time);
                self.horizons.iter().any(|horizon| between.contains(horizon))
            }));
        }
        let is_second = place > 0 && !flow.has_dnat();
        let key = (node, flow.service());
        let answered = flow.progress.answered;
        if is_second
            && visit.counted != Some(answered)
            && (self.counted.len() < MAX_ROWS || self.counted.contains_key(&key))
        {
            let (attempts, answers) = self.counted.entry(key).or_default();
            *attempts += u64::from(visit.counted.replace(answered).is_none());
            *answers += u64::from(answered);
        }
    }
}

fn next(last: &mut u64) -> u64 {
    *last += 1;
    *last
}
