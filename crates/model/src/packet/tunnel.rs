//! The headers of tunnels: VXLAN (RFC 7348), Geneve (RFC 8926), GRE (RFC 2784 and 2890) and IP in IP.

use std::ops::Range;

use serde::Serialize;

use super::{
    Ip,
    field::{field, word},
};
use crate::net::{Mac, Proto, Tuple};

/// UDP's header, and the part that VXLAN's and Geneve's both have.
const UDP_TUNNEL_HEADERS: usize = 16;
const ETHERNET_HEADER: usize = 14;
/// What Geneve and GRE say that they carry: a whole frame, IPv4 or IPv6.
const ETHERNET: u16 = 0x6558;
const BARE_IP: [u16; 2] = [0x0800, 0x86dd];

/// The packet around a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tunnel {
    pub outer: Tuple,
    pub kind: TunnelKind,
    /// The bytes that it adds, or 0 if that is not known.
    pub overhead: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum TunnelKind {
    Vxlan {
        vni: u32,
        to_mac: Mac,
    },
    Geneve {
        vni: u32,
    },
    Gre {
        key: Option<u32>,
    },
    Ipip,
    /// No header of a packet gives these two, since what they carry is encrypted.
    WireGuard,
    Ipsec {
        spi: u32,
    },
}

impl TunnelKind {
    /// As JSON has it.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// As a sentence has it.
    pub fn title(self) -> &'static str {
        match self {
            Self::Vxlan { .. } => "VXLAN",
            Self::Geneve { .. } => "Geneve",
            Self::Gre { .. } => "GRE",
            Self::Ipip => "IPIP",
            Self::WireGuard => "WireGuard",
            Self::Ipsec { .. } => "IPsec",
        }
    }

    pub fn vni(self) -> Option<u32> {
        match self {
            Self::Vxlan { vni, .. } | Self::Geneve { vni } => Some(vni),
            _ => None,
        }
    }
}

/// What lies between a tunnel's outer IP header and its inner one. Offsets count from the end of the outer.
pub struct TunnelHeader {
    pub kind: TunnelKind,
    /// Geneve's options, or GRE's checksum.
    pub extras: Range<usize>,
    /// The two MAC addresses of the frame inside, if there is one.
    pub macs: Option<Range<usize>>,
}

impl TunnelHeader {
    /// Where a packet's inner IP header starts, going by the ports that tunnels usually have.
    pub fn find_inner(packet: &[u8]) -> Option<u16> {
        /// VXLAN's own, the one that Linux and flannel give it, and Geneve's.
        const PORTS: [u16; 3] = [4789, 8472, 6081];
        /// With Geneve's longest options.
        const LONGEST: usize = UDP_TUNNEL_HEADERS + 252 + ETHERNET_HEADER;
        let outer = Ip::parse(packet).filter(|ip| !ip.fragment.is_later())?;
        let rest = packet.get(outer.header_length..)?;
        let is_tunnel = match outer.proto {
            Proto::UDP => PORTS.contains(&word(rest, 2)?),
            other => matches!(other, Proto::IPIP | Proto::IPV6 | Proto::GRE),
        };
        if !is_tunnel {
            return None;
        }
        let fits = |&length: &usize| match Self::parse(outer.proto, &rest[..length]) {
            Some(Self { macs: Some(macs), .. }) => {
                word(rest, macs.end).is_some_and(|kind| BARE_IP.contains(&kind))
            }
            found => found.is_some(),
        };
        let length = (0..=LONGEST.min(rest.len())).step_by(2).find(fits)?;
        Ip::parse(&rest[length..])?;
        (outer.header_length + length).try_into().ok()
    }

    /// `None` unless `bytes` are the headers of a tunnel, and no more.
    pub fn parse(proto: Proto, bytes: &[u8]) -> Option<Self> {
        match proto {
            Proto::IPIP | Proto::IPV6 if bytes.is_empty() => {
                Some(Self { kind: TunnelKind::Ipip, extras: 0..0, macs: None })
            }
            Proto::UDP => Self::geneve(bytes).or_else(|| Self::vxlan(bytes)),
            Proto::GRE => Self::gre(bytes),
            _ => None,
        }
    }

    fn vxlan(bytes: &[u8]) -> Option<Self> {
        let kind =
            TunnelKind::Vxlan { vni: vni(bytes)?, to_mac: Mac(field(bytes, UDP_TUNNEL_HEADERS)?) };
        Self::carrying(kind, 0..0, ETHERNET, UDP_TUNNEL_HEADERS, bytes)
    }

    /// VXLAN's first byte would give a length of 32 bytes of options, so neither passes for the other.
    fn geneve(bytes: &[u8]) -> Option<Self> {
        let end = UDP_TUNNEL_HEADERS + usize::from(bytes.get(8)? & 0x3f) * 4;
        let kind = TunnelKind::Geneve { vni: vni(bytes)? };
        Self::carrying(kind, UDP_TUNNEL_HEADERS..end, word(bytes, 10)?, end, bytes)
    }

    fn gre(bytes: &[u8]) -> Option<Self> {
        let flags = *bytes.first()?;
        let [checksum, key, sequence] =
            [0x80, 0x20, 0x10].map(|bit| if flags & bit == 0 { 0 } else { 4 });
        let key_at = 4 + checksum;
        let end = key_at + key + sequence;
        let key = field(bytes, key_at).filter(|_| key > 0).map(u32::from_be_bytes);
        Self::carrying(TunnelKind::Gre { key }, 4..key_at, word(bytes, 2)?, end, bytes)
    }

    /// `end` is where the tunnel's own header ends.
    fn carrying(
        kind: TunnelKind,
        extras: Range<usize>,
        carried: u16,
        end: usize,
        bytes: &[u8],
    ) -> Option<Self> {
        let macs = match bytes.len().checked_sub(end)? {
            ETHERNET_HEADER if carried == ETHERNET => Some(end..end + 12),
            0 if BARE_IP.contains(&carried) => None,
            _ => return None,
        };
        Some(Self { kind, extras, macs })
    }
}

fn vni(bytes: &[u8]) -> Option<u32> {
    Some(u32::from_be_bytes(field(bytes, 12)?) >> 8)
}
