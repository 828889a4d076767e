//! One socket, from either source.

use tracer_model::net::{Endpoint, Proto};

/// A namespace's table is read no further than this.
pub(super) const MAX_SOCKETS: usize = 20_000;

pub(super) struct Socket {
    pub at: Endpoint,
    pub state: State,
    pub inode: u32,
    pub queued: u32,
    pub limit: Option<u32>,
    pub ipv6_only: Option<bool>,
    pub is_on_one_link: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Listening,
    HalfOpen,
    Connected,
}

impl State {
    /// From the kernel's number for a TCP state. A UDP socket that is not connected counts as closed.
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
