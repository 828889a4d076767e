//! How a packet that leaves one node is known again on another.

use std::hash::BuildHasher;

use tracer_model::{
    facts::Facts,
    net::Tuple,
    packet::{Fragment, Headers, Transport},
    record::{Context, Point},
    time::Time,
};

use crate::judgement::NodeId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Side {
    Leaving,
    Arriving,
}

impl Side {
    /// `None` for an observation that is not at the node's edge to other machines.
    pub(crate) fn of(at: &Context, facts: &Facts) -> Option<Self> {
        let side = match at.point {
            Point::Ingress => Self::Arriving,
            Point::Egress => Self::Leaving,
            _ => return None,
        };
        at.link.filter(|&link| facts.is_exit(link) && !facts.is_pod_link(link)).map(|_| side)
    }

    pub(crate) fn opposite(self) -> Self {
        match self {
            Self::Leaving => Self::Arriving,
            Self::Arriving => Self::Leaving,
        }
    }
}

/// A packet at a node's edge, while the other end of its way is awaited.
///
/// An end with another tuple has been through NAT, which may be that of a third traced node. So such a
/// pairing leaves the crossing in place, for that node to pair with exactly.
#[derive(Clone, Copy)]
pub(crate) struct Crossing {
    pub node: NodeId,
    pub time: Time,
    tuple: Tuple,
    pub is_paired: bool,
}

impl Crossing {
    pub(crate) fn new(node: NodeId, time: Time, headers: &Headers) -> Self {
        Self { node, time, tuple: headers.tuple, is_paired: false }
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
pub(crate) struct Print(pub u64);

impl Print {
    pub(crate) fn of(headers: &Headers) -> Self {
        let offset = if let Fragment::Later(offset) = headers.fragment { offset } else { 0 };
        let (tuple, numbers) = match headers.transport {
            // Sequence numbers tell flows apart even through a NAT between the nodes. Segmentation changes
            // the length and PSH.
            Transport::Tcp { seq, ack, flags, .. } => (None, (seq, ack, flags.0 & 0x17)),
            Transport::Udp { length } => (Some(headers.tuple), (length.into(), 0, 0)),
            Transport::Echo { request, seq } => {
                (Some(headers.tuple), (seq.into(), 0, request.into()))
            }
            _ => (Some(headers.flow()), (headers.length, 0, 0)),
        };
        Self(rustc_hash::FxBuildHasher.hash_one((tuple, numbers, headers.id, offset)))
    }

    /// Whether only a retransmission has the same print. Without IPv4's identifier, a keep-alive or a
    /// datagram can look the same every time.
    pub(crate) fn is_telling(headers: &Headers) -> bool {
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
