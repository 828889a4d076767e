//! The packets of one flow, each across every node that saw it.

use std::collections::VecDeque;

use tracer_model::{
    facts::Facts,
    net::{Endpoint, Tuple},
    packet::Transport,
    time::Time,
};

use super::{
    clip,
    station::{self, Station},
};
use crate::{
    analysis::Passage,
    flow::{Direction, Fate, PacketId},
    render::label,
};

/// Of a longer flow, the first packets are kept, the last, and between them those that came to harm.
const MAX_JOURNEYS: usize = 24;
const HEAD: usize = 10;
const TAIL: usize = 8;
const MAX_LEGS: usize = 4;
const MAX_STATIONS: usize = 16;

/// How a packet's time on a node ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    ToPod,
    ToNode,
    /// For another machine.
    Left,
    /// It reached its receiver, which threw it away.
    Discarded(Station),
    Dropped(Station),
    /// A reply went on from this address, which is not the one that the client called.
    Astray(Endpoint),
    Stuck,
}

/// A packet's time on one node.
#[derive(Clone, PartialEq, Eq)]
pub struct Leg {
    pub node: String,
    /// As it came in. None if the node sent it.
    pub arriving: Option<Tuple>,
    pub from_pod: bool,
    pub leaving: Tuple,
    /// The kind of tunnel that it left in.
    pub tunnel: Option<&'static str>,
    pub stations: Vec<Station>,
    pub outcome: Outcome,
}

pub struct Journey {
    id: PacketId,
    pub time: Time,
    pub direction: Direction,
    pub label: &'static str,
    /// What it says, if it is DNS or an ICMP error.
    pub content: String,
    /// What it has in common with its retransmissions: a TCP sequence number, or a query's identifier.
    serial: Option<u32>,
    /// It was sent again for want of an answer.
    pub is_repeat: bool,
    /// It is an ICMP error.
    pub is_notice: bool,
    /// It is that, a reset or an abort.
    pub refuses: bool,
    /// Never empty.
    pub legs: Vec<Leg>,
    /// How many packets before it are left out.
    pub skipped: u64,
}

impl Journey {
    pub fn is_broken(&self) -> bool {
        let is_broken = |leg: &Leg| matches!(leg.outcome, Outcome::Dropped(_) | Outcome::Astray(_));
        self.legs.iter().any(is_broken)
    }
}

#[derive(Default)]
pub struct Journeys(pub VecDeque<Journey>);

impl Journeys {
    pub fn see(&mut self, passage: &Passage, node: &str, facts: &Facts) {
        let known = self.0.iter_mut().rfind(|journey| journey.id == passage.packet_id);
        let Some(Journey { legs, .. }) = known else {
            return self.push(Self::begin(passage, leg(passage, node, Vec::new(), facts)));
        };
        match legs.iter_mut().rfind(|leg| passage.resumed && leg.node == node) {
            Some(known) => {
                let stations = std::mem::take(&mut known.stations);
                *known = Leg { arriving: known.arriving, ..leg(passage, node, stations, facts) };
            }
            None => {
                legs.push(leg(passage, node, Vec::new(), facts));
                legs.truncate(MAX_LEGS);
            }
        }
        // The nodes' clocks may differ by more than the packet took between them.
        legs.sort_by_key(|leg| {
            (leg.arriving.is_some() && !leg.from_pod, leg.outcome != Outcome::Left)
        });
    }

    fn begin(passage: &Passage, leg: Leg) -> Journey {
        let Passage { trip, packet, .. } = passage;
        let error = packet.first().headers.error().map(|error| clip(error.meaning));
        let serial = match (trip.transport, &packet.dns) {
            (Transport::Tcp { seq, flags, .. }, _) => {
                (flags.syn() || packet.first().headers.payload > 0).then_some(seq)
            }
            (_, dns) => dns.as_ref().filter(|dns| dns.is_query()).map(|dns| dns.id.into()),
        };
        Journey {
            id: passage.packet_id,
            time: trip.time,
            direction: trip.direction,
            label: label(passage),
            is_notice: error.is_some(),
            refuses: error.is_some()
                || trip.transport.tcp_flags().rst()
                || trip.transport == Transport::SCTP_ABORT,
            content: packet.dns.as_ref().map(clip).or(error).unwrap_or_default(),
            serial,
            is_repeat: false,
            legs: vec![leg],
            skipped: 0,
        }
    }

    fn push(&mut self, mut journey: Journey) {
        let key = |it: &Journey| Some((it.direction, it.serial?));
        let repeats =
            |earlier: &Journey| key(earlier) == key(&journey) && earlier.content == journey.content;
        journey.is_repeat = journey.serial.is_some() && self.0.iter().any(repeats);
        self.0.push_back(journey);
        if self.0.len() > MAX_JOURNEYS {
            let last = self.0.len() - TAIL - 1;
            let at = (HEAD..last).find(|&at| !self.0[at].is_broken()).unwrap_or(last);
            self.0[at + 1].skipped += self.0[at].skipped + 1;
            self.0.remove(at);
        }
    }
}

fn leg(passage: &Passage, node: &str, mut stations: Vec<Station>, facts: &Facts) -> Leg {
    let Passage { trip, packet, .. } = passage;
    station::extend(&mut stations, passage, facts);
    stations.truncate(MAX_STATIONS);
    let first = packet.first();
    Leg {
        node: clip(node),
        arriving: trip.entry.map(|_| first.headers.tuple),
        from_pod: trip.entry.is_some_and(|link| facts.is_pod_link(link)),
        leaving: trip.tuple,
        tunnel: trip.tunnel.map(|tunnel| tunnel.kind.name()),
        stations,
        outcome: outcome(passage, facts),
    }
}

fn outcome(Passage { trip, packet, flow, .. }: &Passage, facts: &Facts) -> Outcome {
    let headers = &packet.first().headers;
    let is_astray = trip.direction == Direction::Reply
        && headers.error().is_none()
        && !headers.fragment.is_later()
        && trip.tuple.source() != flow.service();
    match &trip.fate {
        Fate::Local => Outcome::ToNode,
        Fate::Inside => Outcome::Stuck,
        Fate::Dropped(loss) if !trip.arrived() => Outcome::Dropped(station::of_loss(loss)),
        _ if is_astray => Outcome::Astray(trip.tuple.source()),
        Fate::Dropped(loss) => Outcome::Discarded(station::of_loss(loss)),
        Fate::Left(link) if facts.is_pod_link(*link) => Outcome::ToPod,
        Fate::Left(_) => Outcome::Left,
    }
}
