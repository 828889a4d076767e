//! TCP, UDP, SCTP and ICMP headers.

use super::{IcmpError, field::field};
use crate::net::Proto;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Tcp {
        seq: u32,
        ack: u32,
        flags: TcpFlags,
        /// As it is on the wire, without the connection's scale.
        window: u16,
    },
    Udp {
        length: u16,
    },
    /// With the type of its first chunk.
    Sctp {
        chunk: u8,
    },
    Echo {
        request: bool,
        seq: u16,
    },
    Error(IcmpError),
    /// Another protocol, a later fragment, or a header that is cut short.
    Other,
}

impl Transport {
    pub const SCTP_INIT: Self = Self::Sctp { chunk: 1 };
    pub const SCTP_INIT_ACK: Self = Self::Sctp { chunk: 2 };
    pub const SCTP_ABORT: Self = Self::Sctp { chunk: 6 };

    pub fn tcp_flags(&self) -> TcpFlags {
        match self {
            Self::Tcp { flags, .. } => *flags,
            _ => TcpFlags(0),
        }
    }

    /// A word for what kind of packet it is.
    pub fn label(&self) -> &'static str {
        match *self {
            Self::Tcp { flags, .. } => flags.label(),
            Self::Udp { .. } => "UDP",
            Self::SCTP_INIT => "INIT",
            Self::SCTP_INIT_ACK => "INIT-ACK",
            Self::SCTP_ABORT => "ABORT",
            Self::Sctp { .. } => "SCTP",
            Self::Echo { request: true, .. } => "ping",
            Self::Echo { request: false, .. } => "pong",
            Self::Error(_) => "ICMP",
            Self::Other => "IP",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TcpFlags(pub u8);

impl TcpFlags {
    pub const SYN: Self = Self(0x02);

    pub fn fin(self) -> bool {
        self.0 & 0x01 != 0
    }

    pub fn syn(self) -> bool {
        self.0 & 0x02 != 0
    }

    pub fn rst(self) -> bool {
        self.0 & 0x04 != 0
    }

    pub fn ack(self) -> bool {
        self.0 & 0x10 != 0
    }

    /// The first packet of a connection.
    pub fn opens(self) -> bool {
        self.syn() && !self.ack()
    }

    fn label(self) -> &'static str {
        match (self.rst(), self.syn(), self.fin(), self.ack()) {
            (true, ..) => "RST",
            (_, true, _, true) => "SYN-ACK",
            (_, true, ..) => "SYN",
            (_, _, true, _) => "FIN",
            (.., true) => "ACK",
            _ => "TCP",
        }
    }
}

/// The header, its two ports and its length. An ICMP error quotes as few as eight bytes of it.
pub(super) fn parse(proto: Proto, bytes: Option<&[u8]>) -> (Transport, u16, u16, usize) {
    let Some((bytes, head)) = bytes.and_then(|bytes| Some((bytes, field::<8>(bytes, 0)?))) else {
        return (Transport::Other, 0, 0, 0);
    };
    let word = |at: usize| u16::from_be_bytes([head[at], head[at + 1]]);
    let (transport, length) = match (proto, head[0]) {
        (Proto::TCP, _) => tcp(bytes).unwrap_or((Transport::Other, head.len())),
        (Proto::UDP, _) => (Transport::Udp { length: word(4) }, 8),
        // The common header, and the header of the first chunk.
        (Proto::SCTP, _) => {
            (bytes.get(12).map_or(Transport::Other, |&chunk| Transport::Sctp { chunk }), 16)
        }
        (Proto::ICMP, kind @ (0 | 8)) | (Proto::ICMP6, kind @ (128 | 129)) => {
            let echo = Transport::Echo { request: kind == 8 || kind == 128, seq: word(6) };
            return (echo, word(4), word(4), 8);
        }
        (Proto::ICMP | Proto::ICMP6, _) => {
            let error = IcmpError::parse(proto, head);
            return (error.map_or(Transport::Other, Transport::Error), 0, 0, 8);
        }
        _ => return (Transport::Other, 0, 0, 0),
    };
    (transport, word(0), word(2), length)
}

fn tcp(bytes: &[u8]) -> Option<(Transport, usize)> {
    let [offset, flags] = field(bytes, 12)?;
    let seq = u32::from_be_bytes(field(bytes, 4)?);
    let ack = u32::from_be_bytes(field(bytes, 8)?);
    let window = u16::from_be_bytes(field(bytes, 14)?);
    let length = usize::from(offset >> 4).max(5) * 4;
    Some((Transport::Tcp { seq, ack, flags: TcpFlags(flags), window }, length))
}
