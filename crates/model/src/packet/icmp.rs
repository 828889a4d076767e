//! ICMP errors (RFC 792, RFC 1812, RFC 4443).

use crate::net::{Proto, Tuple};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IcmpError {
    pub kind: u8,
    pub code: u8,
    pub meaning: IcmpMeaning,
    /// The packet that it quotes.
    pub about: Option<Tuple>,
    /// It was sent about the tunnel packet that carried that one.
    pub about_tunnel: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
pub enum IcmpMeaning {
    #[strum(to_string = "network unreachable")]
    NetworkUnreachable,
    #[strum(to_string = "host unreachable")]
    HostUnreachable,
    #[strum(to_string = "protocol unreachable")]
    ProtocolUnreachable,
    #[strum(to_string = "port unreachable")]
    PortUnreachable,
    #[strum(to_string = "administratively prohibited")]
    Prohibited,
    #[strum(to_string = "too big for MTU {mtu}")]
    TooBig { mtu: u32 },
    #[strum(to_string = "time to live exceeded")]
    TimeExceeded,
    #[strum(to_string = "reassembly timed out")]
    ReassemblyTimeout,
    #[strum(to_string = "bad header")]
    BadHeader,
}

impl IcmpError {
    /// `None` for a message that is no error.
    pub(super) fn parse(proto: Proto, header: [u8; 8]) -> Option<Self> {
        use IcmpMeaning::*;
        let [kind, code, _, _, a, b, c, d] = header;
        let meaning = match (proto == Proto::ICMP6, kind, code) {
            (false, 3, 2) | (true, 4, 1) => ProtocolUnreachable,
            (false, 3, 3) | (true, 1, 4) => PortUnreachable,
            (false, 3, 4) => TooBig { mtu: u16::from_be_bytes([c, d]).into() },
            (true, 2, _) => TooBig { mtu: u32::from_be_bytes([a, b, c, d]) },
            (false, 3, 9 | 10 | 13) | (true, 1, 1 | 5 | 6) => Prohibited,
            (false, 3, 1 | 7 | 12) | (true, 1, 3) => HostUnreachable,
            (false, 3, _) | (true, 1, _) => NetworkUnreachable,
            (false, 11, 0) | (true, 3, 0) => TimeExceeded,
            (false, 11, _) | (true, 3, _) => ReassemblyTimeout,
            (false, 12, _) | (true, 4, _) => BadHeader,
            _ => return None,
        };
        Some(Self { kind, code, meaning, about: None, about_tunnel: false })
    }
}
