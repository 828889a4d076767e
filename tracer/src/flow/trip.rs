//! What became of one packet, in a form small enough to keep until its flow is judged.

use std::sync::Arc;

use tracer_model::{
    facts::Facts,
    net::{IfIndex, Mac, Tuple},
    packet::{Transport, Tunnel},
    record::{Dropped, Point, Tracking},
    rule::{Action, Explanation},
    time::Time,
};

use super::{Direction, Flow, Hop, Packet};

#[derive(Clone, Debug)]
pub struct Trip {
    pub time: Time,
    pub direction: Direction,
    pub transport: Transport,
    /// On the wire: for a packet that will be segmented, the length of a segment.
    pub length: u32,
    /// At its first observation.
    pub ttl: u8,
    /// The link that it came in by.
    pub entry: Option<IfIndex>,
    /// The link that it came in on last, and the MAC address that it was sent to there.
    pub addressed: Option<(IfIndex, Mac)>,
    /// The last link that it was sent on, and the MAC address that it was sent to.
    pub sent: Option<(IfIndex, Option<Mac>)>,
    /// As it was at the end of its way.
    pub tuple: Tuple,
    pub mark: u32,
    pub tracking: Tracking,
    /// The tunnel that it was in at the end of its way.
    pub tunnel: Option<Tunnel>,
    /// It went from a bridge's port to a port of the same bridge, and was not routed.
    pub switched: bool,
    /// Conntrack's words, if it then gave the packet no entry.
    pub objection: Option<Arc<str>>,
    pub clashed: bool,
    /// How many times it reached its receiver.
    pub copies: u8,
    pub fate: Fate,
}

#[derive(Clone, Debug)]
pub enum Fate {
    /// It left by this link, for a pod or another machine.
    Left(IfIndex),
    /// It reached the node's own stack.
    Local,
    Dropped(Box<Loss>),
    /// It was not seen to leave, nor dropped.
    Inside,
}

#[derive(Clone, Debug)]
pub struct Loss {
    pub dropped: Arc<Dropped>,
    pub rule: Option<Arc<Explanation>>,
    pub link: Option<IfIndex>,
    pub in_link: Option<IfIndex>,
    pub route_link: Option<IfIndex>,
    /// Its place among the packet's hops.
    pub hop: usize,
}

impl Trip {
    pub fn new(packet: &Packet, direction: Direction, flow: &Flow, facts: &Facts) -> Self {
        let hops = &packet.hops[..];
        let first = packet.first();
        let (fate, end, copies) = fate(packet, direction, flow, facts);
        // Inside a pod, the node's conntrack state is gone.
        let way = || hops[..=end].iter().rev().filter(|hop| !hop.in_pod());
        let last = way().next().unwrap_or(first);
        let tracking = way()
            .find(|hop| hop.headers.tunnel.is_none())
            .map_or(Tracking::None, |hop| hop.at.tracking);
        let entry = first.at.link.filter(|_| first.is_ingress()).or(first.at.in_link);
        let sent = way().find(|hop| hop.is_egress());
        let bridge = |link: Option<IfIndex>| facts.bridge_of(link?).map(|bridge| bridge.index);
        let headers = &first.headers;
        let segment = u32::from(first.at.gso_size);
        Self {
            time: first.at.time,
            direction,
            transport: headers.transport,
            length: headers.length
                - if segment == 0 { 0 } else { headers.payload.saturating_sub(segment) },
            ttl: headers.ttl,
            entry,
            addressed: way()
                .filter(|hop| hop.is_ingress())
                .find_map(|hop| Some((hop.at.link?, hop.at.macs?.dst))),
            sent: sent.and_then(|hop| Some((hop.at.link?, hop.at.macs.map(|macs| macs.dst)))),
            tuple: last.headers.tuple,
            mark: last.at.mark,
            tracking,
            tunnel: last.headers.tunnel,
            switched: sent.is_some_and(|hop| {
                hop.headers.ttl == headers.ttl
                    && bridge(entry).is_some()
                    && bridge(entry) == bridge(hop.at.link)
            }),
            objection: hops.iter().filter(|_| tracking.entry().is_none()).find_map(|hop| {
                if let Point::Objection(words) = &hop.at.point { Some(words.clone()) } else { None }
            }),
            clashed: hops.iter().any(|hop| matches!(hop.at.point, Point::Clash)),
            copies,
            fate,
        }
    }

    pub fn loss(&self) -> Option<&Loss> {
        match &self.fate {
            Fate::Dropped(loss) => Some(loss),
            _ => None,
        }
    }

    /// Whether it got through the node. Its receiver may still have thrown it away.
    pub fn arrived(&self) -> bool {
        match &self.fate {
            Fate::Left(_) | Fate::Local => true,
            Fate::Dropped(loss) => loss.dropped.at_socket(),
            Fate::Inside => false,
        }
    }

    /// A word for it in a sentence.
    pub fn noun(&self) -> &'static str {
        match (self.transport, self.direction) {
            (Transport::Tcp { flags, .. }, _) if flags.syn() || flags.rst() => {
                self.transport.label()
            }
            (Transport::Tcp { .. }, _) => "segment",
            (_, Direction::Reply) => "reply",
            (Transport::Udp { .. }, _) => "datagram",
            (Transport::Echo { .. }, _) => "ping",
            _ => "packet",
        }
    }
}

/// The packet's fate, the hop that settles it, and how many copies reached the receiver.
fn fate(packet: &Packet, direction: Direction, flow: &Flow, facts: &Facts) -> (Fate, usize, u8) {
    let hops = &packet.hops[..];
    let is_dropped = |at: usize| {
        let next = hops[at + 1..].iter().find(|hop| hop.at.buffer == hops[at].at.buffer);
        next.is_some_and(|hop| hop.dropped().is_some())
    };
    let left = || (0..hops.len()).filter(|&at| hops[at].exits(facts) && !is_dropped(at));
    // A device on top of another, such as a VLAN or a bond, hands the same buffer down.
    let last_exit = hops.iter().rposition(|hop| hop.exits(facts));
    let handed_down = |at: usize| {
        last_exit.is_some_and(|last| last != at && hops[last].at.buffer == hops[at].at.buffer)
            && hops[at].at.link != last_exit.and_then(|last| hops[last].at.link)
    };
    if let Some(at) = left().rfind(|&at| !handed_down(at))
        && let Some(link) = hops[at].at.link
    {
        let copies = left().filter(|&other| hops[other].at.link == Some(link)).count();
        return (Fate::Left(link), at, copies as u8);
    }
    let drops = hops.iter().enumerate().filter_map(|(at, hop)| match &hop.at.point {
        // A sniffer's copy.
        Point::Drop(dropped) if dropped.freed_in(&["packet_rcv", "tpacket_rcv"]) => None,
        Point::Drop(dropped) => Some((at, hop, dropped)),
        _ => None,
    });
    let telling = drops.max_by_key(|(_, _, dropped)| (!dropped.misaddressed(), dropped.in_pod));
    if let Some((at, hop, dropped)) = telling {
        let Hop { at: context, .. } = hop;
        let loss = Loss {
            dropped: dropped.clone(),
            rule: dropping_rule(hops, at),
            link: context.link,
            in_link: context.in_link,
            route_link: context.route_link,
            hop: at,
        };
        return (Fate::Dropped(Box::new(loss)), at, 0);
    }
    // No probe sees the node's own stack take a packet. A request to a NodePort is addressed to the
    // node too, and may be waiting to be sent on, so one that expects an answer needs the answer.
    let first = &packet.first().headers;
    let asks = first.transport.tcp_flags().opens() || first.is_dns();
    // An ICMP error is addressed to whoever sent the packet, which for a tunnel's is the node.
    let receiver = if first.error().is_some() { first.tuple } else { flow.outgoing(direction) }.dst;
    let is_local = facts.is_local(receiver)
        && hops.iter().any(|hop| hop.is_ingress() && hop.headers.tunnel.is_none())
        && (flow.two_way || !asks);
    (if is_local { Fate::Local } else { Fate::Inside }, hops.len() - 1, is_local.into())
}

/// The rule behind the drop at this hop: the one that a probe saw, or else the one worked out.
pub(super) fn dropping_rule(hops: &[Hop], at: usize) -> Option<Arc<Explanation>> {
    let before = hops[..at].iter().rfind(|hop| hop.at.buffer == hops[at].at.buffer);
    match before.map(|hop| &hop.at.point) {
        Some(Point::Rule(rule)) if matches!(rule.trail.action, Action::Drop | Action::Reject) => {
            Some(rule.clone())
        }
        _ => hops[at].dropped()?.rule.clone().map(Arc::new),
    }
}
