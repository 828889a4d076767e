//! How a packet that leaves one node is recognised on another.

use std::hash::BuildHasher;

use tracer_model::{
    facts::Facts,
    net::{Endpoint, Tuple},
    packet::{Fragment, Headers, Transport},
    record::{Context, LinkKind, Point},
    time::Time,
};

use crate::ids::NodeId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum WireDirection {
    Leaving,
    Arriving,
    /// The capture of a single interface does not say the direction of a packet.
    Undirected,
}

impl WireDirection {
    /// `None` for an observation that is not at the node's edge to other machines.
    pub(crate) fn of(at: &Context, facts: &Facts) -> Option<Self> {
        let side = match at.point {
            Point::Ingress => Self::Arriving,
            Point::Egress if facts.link_is(at.link, |kind| *kind == LinkKind::Undirected) => {
                Self::Undirected
            }
            Point::Egress => Self::Leaving,
            _ => return None,
        };
        at.link.filter(|&link| facts.is_exit(link) && !facts.is_pod_link(link)).map(|_| side)
    }

    /// Where another node can have seen the same packet.
    pub(crate) fn counterparts(self) -> &'static [Self] {
        match self {
            Self::Leaving => &[Self::Arriving, Self::Undirected],
            Self::Arriving => &[Self::Leaving, Self::Undirected],
            Self::Undirected => &[Self::Leaving, Self::Arriving, Self::Undirected],
        }
    }
}

/// A packet at a node's uplink, while it waits to be paired with its sighting on another node.
///
/// A sighting with another tuple has been through NAT, which may be that of a third traced node. So such a pairing
/// leaves this one in place, for that node to pair with exactly.
#[derive(Clone, Copy)]
pub(crate) struct WireSighting {
    pub node: NodeId,
    pub time: Time,
    tuple: Tuple,
    pub is_paired: bool,
}

impl WireSighting {
    pub(crate) fn new(node: NodeId, time: Time, headers: &Headers) -> Self {
        Self { node, time, tuple: headers.tuple, is_paired: false }
    }

    /// Tells the two directions between a pair of hosts apart, without saying which is which.
    pub(crate) fn is_from_lower_address(&self) -> bool {
        self.tuple.src < self.tuple.dst
    }

    pub(crate) fn fits_exactly(&self, other: &Self) -> bool {
        self.node != other.node && self.tuple == other.tuple
    }

    pub(crate) fn fits(&self, other: &Self) -> bool {
        self.fits_exactly(other) || (self.node != other.node && !self.is_paired)
    }
}

/// A hash of the headers that the network between nodes leaves alone; for a tunnel, of the inner ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct WireHash(pub u64);

impl WireHash {
    pub(crate) fn of(headers: &Headers) -> Self {
        let offset = if let Fragment::Later(offset) = headers.fragment { offset } else { 0 };
        let both = |tuple: Tuple| [Some(tuple.source()), Some(tuple.destination())];
        let (source, destination) = (headers.tuple.source(), headers.tuple.destination());
        let (ends, numbers): ([Option<Endpoint>; 2], _) = match headers.transport {
            // Sequence numbers tell flows apart even through a NAT between the nodes. Segmentation changes
            // the length and PSH.
            Transport::Tcp { seq, ack, flags, .. } => ([None; 2], (seq, ack, flags.0 & 0x17)),
            // With IPv4's identifier the client's end is enough, and a service's DNAT leaves that alone.
            Transport::Udp { length } if headers.id != 0 && source.port != destination.port => {
                let client = if source.port > destination.port { source } else { destination };
                ([Some(client), None], (length.into(), 0, (client == source).into()))
            }
            Transport::Udp { length } => (both(headers.tuple), (length.into(), 0, 0)),
            Transport::Echo { request, seq } if headers.id != 0 => {
                ([None; 2], (seq.into(), source.port.into(), request.into()))
            }
            Transport::Echo { request, seq } => {
                (both(headers.tuple), (seq.into(), 0, request.into()))
            }
            _ => (both(headers.flow()), (headers.length, 0, 0)),
        };
        Self(rustc_hash::FxBuildHasher.hash_one((ends, numbers, headers.id, offset)))
    }

    /// Whether only a retransmission has the same hash. Without IPv4's ID, a keep-alive or a datagram can look the
    /// same every time.
    pub(crate) fn is_distinctive(headers: &Headers) -> bool {
        let flags = headers.transport.tcp_flags();
        headers.id != 0
            || flags.syn()
            || flags.fin()
            || headers.is_dns()
            || match headers.transport {
                Transport::Tcp { .. } => headers.payload > 1,
                Transport::Echo { .. } | Transport::SCTP_INIT | Transport::SCTP_INIT_ACK => true,
                _ => false,
            }
    }
}
