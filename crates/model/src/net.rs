//! The nouns of networking.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    num::NonZeroU32,
    str::FromStr,
};

use serde::{Deserialize, Serialize};

/// An interface's index in the node's network namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct IfIndex(pub NonZeroU32);

impl IfIndex {
    /// The kernel uses 0 for none.
    pub fn new(index: u32) -> Option<Self> {
        NonZeroU32::new(index).map(Self)
    }

    pub fn get(self) -> u32 {
        self.0.get()
    }
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Mac(pub [u8; 6]);

impl Mac {
    pub fn from_slice(bytes: &[u8]) -> Option<Self> {
        bytes.try_into().ok().map(Self)
    }

    pub fn is_multicast(self) -> bool {
        self.0[0] & 1 != 0
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b, c, d, e, f] = self.0;
        write!(out, "{a:02x}:{b:02x}:{c:02x}:{d:02x}:{e:02x}:{f:02x}")
    }
}

/// An IP protocol number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Proto(pub u8);

impl Proto {
    pub const ICMP: Self = Self(1);
    pub const IPIP: Self = Self(4);
    pub const TCP: Self = Self(6);
    pub const UDP: Self = Self(17);
    pub const IPV6: Self = Self(41);
    pub const GRE: Self = Self(47);
    pub const ESP: Self = Self(50);
    pub const ICMP6: Self = Self(58);
    pub const SCTP: Self = Self(132);

    const NAMES: [(Self, &str); 6] = [
        (Self::TCP, "tcp"),
        (Self::UDP, "udp"),
        (Self::SCTP, "sctp"),
        (Self::ICMP, "icmp"),
        (Self::ICMP6, "icmpv6"),
        (Self::IPIP, "ipip"),
    ];

    pub fn has_ports(self) -> bool {
        matches!(self, Self::TCP | Self::UDP | Self::SCTP)
    }

    pub fn is_icmp(self) -> bool {
        matches!(self, Self::ICMP | Self::ICMP6)
    }
}

impl fmt::Display for Proto {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Self::NAMES.iter().find(|(proto, _)| proto == self) {
            Some((_, name)) => f.pad(name),
            None => self.0.fmt(f),
        }
    }
}

impl FromStr for Proto {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let word = text.trim().to_ascii_lowercase();
        let word = if matches!(&*word, "icmp6" | "ipv6-icmp") { "icmpv6" } else { &word };
        let named = Self::NAMES.iter().find(|(_, name)| *name == word).map(|(proto, _)| *proto);
        named.or_else(|| word.parse().ok().map(Self)).ok_or_else(|| {
            "not a protocol; use tcp, udp, sctp, icmp, icmpv6 or a number up to 255".to_owned()
        })
    }
}

pub fn is_link_local(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    }
}

/// Whether the Internet does not route to it: RFC 1918, RFC 6598 and RFC 4193.
pub fn is_private(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => {
            address.is_private() || matches!(address.octets(), [100, 64..128, ..])
        }
        IpAddr::V6(address) => address.is_unique_local(),
    }
}

/// As conntrack has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Direction {
    /// From the client.
    Original,
    Reply,
}

impl Direction {
    pub fn opposite(self) -> Self {
        match self {
            Self::Original => Self::Reply,
            Self::Reply => Self::Original,
        }
    }
}

/// One direction of a flow. An ICMP echo has its identifier in both ports; what has no ports has 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tuple {
    pub proto: Proto,
    pub src: IpAddr,
    pub sport: u16,
    pub dst: IpAddr,
    pub dport: u16,
}

impl Tuple {
    pub fn reversed(self) -> Self {
        Self { src: self.dst, sport: self.dport, dst: self.src, dport: self.sport, ..self }
    }

    /// The same for both directions of a flow.
    pub fn either_direction(self) -> Self {
        if (self.src, self.sport) > (self.dst, self.dport) { self.reversed() } else { self }
    }

    pub fn source(self) -> Endpoint {
        Endpoint::new(self.src, self.sport, self.proto)
    }

    pub fn destination(self) -> Endpoint {
        Endpoint::new(self.dst, self.dport, self.proto)
    }

    pub fn with_source(self, from: Self) -> Self {
        Self { src: from.src, sport: from.sport, ..self }
    }

    pub fn with_destination(self, from: Self) -> Self {
        Self { dst: from.dst, dport: from.dport, ..self }
    }
}

impl fmt::Display for Tuple {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} → {}", self.source(), self.destination())
    }
}

/// One end of a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: IpAddr,
    /// 0 where the protocol has none.
    pub port: u16,
    pub proto: Proto,
}

impl Endpoint {
    pub fn new(address: IpAddr, port: u16, proto: Proto) -> Self {
        Self { address, port: if proto.has_ports() { port } else { 0 }, proto }
    }

    /// What an echo request to the address goes to.
    pub fn echo(address: IpAddr) -> Self {
        Self::new(address, 0, if address.is_ipv6() { Proto::ICMP6 } else { Proto::ICMP })
    }

    pub fn socket(self) -> SocketAddr {
        SocketAddr::new(self.address, self.port)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address {
            _ if self.port == 0 => self.address.fmt(f),
            // Every line of a trace has some, and the standard library takes three times as long.
            IpAddr::V4(address) if f.width().is_none() && f.precision().is_none() => {
                let (mut text, mut length) = ([0; "255.255.255.255:65535".len()], 0);
                let mut put = |byte| (text[length], length) = (byte, length + 1);
                let mut digits = itoa::Buffer::new();
                for (octet, mark) in address.octets().into_iter().zip(*b"...:") {
                    digits.format(octet).bytes().chain([mark]).for_each(&mut put);
                }
                digits.format(self.port).bytes().for_each(put);
                f.write_str(str::from_utf8(&text[..length]).map_err(|_| fmt::Error)?)
            }
            _ => self.socket().fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn an_endpoint_reads_as_the_standard_library_has_it(address: IpAddr, port in 1..=u16::MAX) {
            let endpoint = Endpoint::new(address, port, Proto::TCP);
            prop_assert_eq!(endpoint.to_string(), endpoint.socket().to_string());
        }
    }
}
