//! One socket, from sock_diag or from `/proc/net`.

use tracer_model::net::{Endpoint, Proto, Tuple};

/// A namespace's table is read no further than this.
pub(super) const MAX_SOCKETS: usize = 20_000;

pub(super) struct Socket {
    pub at: Endpoint,
    /// The other end, of a socket that is connected.
    pub peer: Endpoint,
    pub state: SocketState,
    pub inode: u32,
    /// Connections in the accept queue of a TCP listener, or else bytes in the receive queue.
    pub queued: u32,
    pub limit: Option<u32>,
    pub ipv6_only: Option<bool>,
    /// It is bound to an interface, as by `SO_BINDTODEVICE`.
    pub is_on_one_link: bool,
}

impl Socket {
    /// The tuple of the packets that a connected socket sends.
    pub(super) fn sends(&self) -> Tuple {
        let (own, peer) = (self.at, self.peer);
        Tuple {
            proto: own.proto,
            src: own.address,
            sport: own.port,
            dst: peer.address,
            dport: peer.port,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SocketState {
    Listening,
    HalfOpen,
    Connected,
}

impl SocketState {
    /// From the kernel's number for a TCP state. The kernel gives a UDP socket that is not connected `TCP_CLOSE`.
    pub(super) fn of(proto: Proto, number: u8) -> Option<Self> {
        const ESTABLISHED: u8 = 1;
        const SYN_RECV: u8 = 3;
        const CLOSE: u8 = 7;
        const CLOSE_WAIT: u8 = 8;
        const LISTEN: u8 = 10;
        match (proto, number) {
            (Proto::TCP, LISTEN) | (Proto::UDP, CLOSE) => Some(Self::Listening),
            (Proto::TCP, SYN_RECV) => Some(Self::HalfOpen),
            (Proto::TCP, ESTABLISHED | CLOSE_WAIT) => Some(Self::Connected),
            _ => None,
        }
    }
}
