//! The packets of one flow, each across every node that saw it.

use std::collections::VecDeque;

use tracer_analysis::{Disposition, PacketId, TracedPacket};
use tracer_model::{
    facts::Facts,
    net::{Direction, Endpoint, Tuple},
    packet::Transport,
    time::Time,
};

use super::{
    element::{self, Icon, PathElement},
    excerpt::clip,
};
use crate::{step::explain_call, text::label};

/// Of a longer flow, the first packets are kept, the last, and between them those that came to harm.
const MAX_PACKETS: usize = 24;
const HEAD: usize = 10;
const TAIL: usize = 8;
const MAX_HOPS: usize = 4;

/// How a packet's time on a node ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum HopEnd {
    ToPod,
    ToNode,
    /// A proxy in the caller's own pod took the call.
    InPod,
    /// For another machine.
    Left,
    /// It reached its receiver, which threw it away.
    Discarded(PathElement),
    Dropped(PathElement),
    /// A reply went on from this address, which is not the one that the client called.
    Untranslated(Endpoint),
    Stuck,
}

/// A packet's time on one node.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct NodeHop {
    pub node: String,
    /// As it came in. None if the node sent it.
    pub arriving: Option<Tuple>,
    pub from_pod: bool,
    pub leaving: Tuple,
    /// The kind of tunnel that it left in.
    pub tunnel: Option<&'static str>,
    pub elements: Vec<PathElement>,
    pub outcome: HopEnd,
}

pub(super) struct PacketPath {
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
    pub is_icmp_error: bool,
    /// It is that, a reset or an abort.
    pub refuses: bool,
    /// Never empty.
    pub hops: Vec<NodeHop>,
    /// How many packets before it are left out.
    pub skipped: u64,
}

impl PacketPath {
    pub(crate) fn is_broken(&self) -> bool {
        self.hops
            .iter()
            .any(|it| matches!(it.outcome, HopEnd::Dropped(_) | HopEnd::Untranslated(_)))
    }
}

#[derive(Default)]
pub(super) struct PacketPaths(pub VecDeque<PacketPath>);

impl PacketPaths {
    pub(super) fn see(&mut self, traced: &TracedPacket, node: &str, facts: &Facts) {
        let new = node_hop(traced, node, facts);
        let known = self.0.iter_mut().rfind(|it| it.id == traced.packet_id);
        let Some(PacketPath { hops, .. }) = known else {
            return self.push(Self::begin(traced, new));
        };
        match hops.iter_mut().rfind(|node_hop| traced.resumed && node_hop.node == node) {
            Some(known) => {
                let mut elements = std::mem::take(&mut known.elements);
                element::extend(&mut elements, traced, facts);
                *known = NodeHop { arriving: known.arriving, elements, ..new };
            }
            None => {
                hops.push(new);
                hops.truncate(MAX_HOPS);
            }
        }
        // The nodes' clocks may differ by more than the packet took between them.
        hops.sort_by_key(|it| (it.arriving.is_some() && !it.from_pod, it.outcome != HopEnd::Left));
    }

    fn begin(traced: &TracedPacket, node_hop: NodeHop) -> PacketPath {
        let TracedPacket { hop, packet, .. } = traced;
        let error = packet.first().headers.error().map(|error| clip(error.meaning));
        let serial = match (hop.transport, &packet.dns) {
            (Transport::Tcp { seq, flags, .. }, _) => {
                (flags.syn() || packet.first().headers.payload > 0).then_some(seq)
            }
            (_, dns) => dns.as_ref().filter(|dns| dns.is_query()).map(|dns| dns.id.into()),
        };
        PacketPath {
            id: traced.packet_id,
            time: hop.time,
            direction: hop.direction,
            label: label(traced),
            is_icmp_error: error.is_some(),
            refuses: error.is_some()
                || hop.transport.tcp_flags().rst()
                || hop.transport == Transport::SCTP_ABORT,
            content: packet.dns.as_ref().map(clip).or(error).unwrap_or_default(),
            serial,
            is_repeat: false,
            hops: vec![node_hop],
            skipped: 0,
        }
    }

    fn push(&mut self, mut packet_path: PacketPath) {
        let key = |it: &PacketPath| Some((it.direction, it.serial?));
        let repeats = |earlier: &PacketPath| {
            key(earlier) == key(&packet_path) && earlier.content == packet_path.content
        };
        packet_path.is_repeat = packet_path.serial.is_some() && self.0.iter().any(repeats);
        self.0.push_back(packet_path);
        if self.0.len() > MAX_PACKETS {
            let last = self.0.len() - TAIL - 1;
            let at = (HEAD..last).find(|&at| !self.0[at].is_broken()).unwrap_or(last);
            self.0[at + 1].skipped += self.0[at].skipped + 1;
            self.0.remove(at);
        }
    }
}

fn node_hop(traced: &TracedPacket, node: &str, facts: &Facts) -> NodeHop {
    let TracedPacket { hop, packet, .. } = traced;
    let mut elements = Vec::new();
    element::extend(&mut elements, traced, facts);
    NodeHop {
        node: clip(node),
        arriving: hop.in_link.map(|_| packet.first().headers.tuple),
        from_pod: hop.in_link.is_some_and(|link| facts.is_pod_link(link)),
        leaving: hop.tuple,
        tunnel: hop.tunnel.map(|tunnel| tunnel.kind.title()),
        elements,
        outcome: outcome(traced, facts),
    }
}

fn outcome(TracedPacket { hop, packet, flow, .. }: &TracedPacket, facts: &Facts) -> HopEnd {
    let headers = &packet.first().headers;
    let is_untranslated = hop.direction == Direction::Reply
        && headers.error().is_none()
        && !headers.fragment.is_later()
        && hop.tuple.source() != flow.ends.service();
    match &hop.disposition {
        Disposition::Local => HopEnd::ToNode,
        Disposition::Inside => HopEnd::Stuck,
        Disposition::Unsent(state) if state.has_failed() => {
            HopEnd::Dropped(PathElement::new(Icon::Drop, "never sent", explain_call(*state)))
        }
        Disposition::Unsent(_) => HopEnd::InPod,
        Disposition::Dropped(drop) if !hop.arrived() => HopEnd::Dropped(element::of_drop(drop)),
        _ if is_untranslated => HopEnd::Untranslated(hop.tuple.source()),
        Disposition::Dropped(drop) => HopEnd::Discarded(element::of_drop(drop)),
        Disposition::Left(link) if facts.is_pod_link(*link) => HopEnd::ToPod,
        Disposition::Left(_) => HopEnd::Left,
    }
}
