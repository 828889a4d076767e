//! What a rule can read from a packet. Key numbers are those of `linux/netfilter/nf_tables.h`.

use tracer_model::rule::Family;

use super::Word;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layer {
    Link,
    Network,
    Transport,
    Inner,
}

/// One end of a packet or of a conntrack tuple.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PacketEnd {
    Source,
    Destination,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CtDirection {
    Original,
    Reply,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Meta(pub u8);

impl Meta {
    pub(crate) const LENGTH: Self = Self(0);
    pub(crate) const PROTOCOL: Self = Self(1);
    pub(crate) const MARK: Self = Self(3);
    pub(crate) const IIF: Self = Self(4);
    pub(crate) const OIF: Self = Self(5);
    pub(crate) const IIFNAME: Self = Self(6);
    pub(crate) const OIFNAME: Self = Self(7);
    pub(crate) const IIFTYPE: Self = Self(8);
    pub(crate) const OIFTYPE: Self = Self(9);
    pub(crate) const NFTRACE: Self = Self(12);
    pub(crate) const NFPROTO: Self = Self(15);
    pub(crate) const L4PROTO: Self = Self(16);
    pub(crate) const IBRNAME: Self = Self(17);
    pub(crate) const OBRNAME: Self = Self(18);
    pub(crate) const PKTTYPE: Self = Self(19);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ct(pub u8);

impl Ct {
    pub(crate) const STATE: Self = Self(0);
    pub(crate) const DIRECTION: Self = Self(1);
    pub(crate) const STATUS: Self = Self(2);
    pub(crate) const MARK: Self = Self(3);
    pub(crate) const HELPER: Self = Self(6);
    pub(crate) const L3PROTO: Self = Self(7);
    pub(crate) const SRC: Self = Self(8);
    pub(crate) const DST: Self = Self(9);
    pub(crate) const PROTOCOL: Self = Self(10);
    pub(crate) const SRC_PORT: Self = Self(11);
    pub(crate) const DST_PORT: Self = Self(12);
    pub(crate) const SRC_IP: Self = Self(19);
    pub(crate) const DST_IP: Self = Self(20);
    pub(crate) const SRC_IP6: Self = Self(21);
    pub(crate) const DST_IP6: Self = Self(22);
}

/// Bits of [`Ct::STATE`] and [`Ct::STATUS`].
pub(crate) mod ct_bits {
    pub(crate) const INVALID: u32 = 1;
    pub(crate) const ESTABLISHED: u32 = 2;
    pub(crate) const RELATED: u32 = 4;
    pub(crate) const NEW: u32 = 8;
    pub(crate) const UNTRACKED: u32 = 64;

    pub(crate) const STATUS_SNAT: u32 = 0x10;
    pub(crate) const STATUS_DNAT: u32 = 0x20;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FibResult {
    Oif,
    OifName,
    Type,
}

/// The inputs of a route lookup.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FibFlags(pub u8);

impl FibFlags {
    pub(crate) const SADDR: u8 = 1;
    pub(crate) const DADDR: u8 = 2;
    pub(crate) const IIF: u8 = 8;
    pub(crate) const OIF: u8 = 16;
    pub(crate) const PRESENT: u8 = 32;

    pub(crate) fn has(self, any_of: u8) -> bool {
        self.0 & any_of != 0
    }
}

/// How a load balancing rule picks a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Picker {
    Random,
    Increment,
    Hash,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PacketField {
    Payload {
        layer: Layer,
        offset: u16,
        len: u8,
    },
    Meta(Meta),
    /// An interface that the rule gives by index, compared here by name.
    Interface(PacketEnd),
    Ct(Ct, Option<CtDirection>),
    Fib(FibResult, FibFlags),
    Pick {
        by: Picker,
        modulus: u32,
        offset: u32,
    },
    BridgePort(PacketEnd),
    Bridged,
}

impl PacketField {
    pub(crate) const MARK: Self = Self::Meta(Meta::MARK);
    pub(crate) const L4PROTO: Self = Self::Meta(Meta::L4PROTO);
    pub(crate) const CT_STATE: Self = Self::Ct(Ct::STATE, None);
    pub(crate) const CT_STATUS: Self = Self::Ct(Ct::STATUS, None);
    pub(crate) const TCP_FLAGS: Self =
        Self::Payload { layer: Layer::Transport, offset: 13, len: 1 };
    pub(crate) const ICMP_TYPE: Self = Self::Payload { layer: Layer::Transport, offset: 0, len: 1 };
    pub(crate) const FRAGMENT: Self = Self::Payload { layer: Layer::Network, offset: 6, len: 2 };

    pub(crate) fn address(side: PacketEnd, ipv6: bool) -> Self {
        let (first, len) = if ipv6 { (8, 16) } else { (12, 4) };
        let offset = if side == PacketEnd::Source { first } else { first + u16::from(len) };
        Self::Payload { layer: Layer::Network, offset, len }
    }

    /// The protocol byte of the IP header.
    pub(crate) fn protocol(ipv6: bool) -> Self {
        Self::Payload { layer: Layer::Network, offset: if ipv6 { 6 } else { 9 }, len: 1 }
    }

    pub(crate) fn port(side: PacketEnd) -> Self {
        let offset = if side == PacketEnd::Source { 0 } else { 2 };
        Self::Payload { layer: Layer::Transport, offset, len: 2 }
    }

    /// The IP version that a packet has if this field equals `word`.
    pub(crate) fn selects_family(self, word: &Word) -> Option<Family> {
        const ETHER_TYPE: PacketField =
            PacketField::Payload { layer: Layer::Link, offset: 12, len: 2 };
        match (self, word.as_port()) {
            (Self::Meta(Meta::NFPROTO), _) => Family::from_nfproto(word.as_byte()),
            (Self::Meta(Meta::PROTOCOL) | ETHER_TYPE, 0x0800) => Some(Family::Ip),
            (Self::Meta(Meta::PROTOCOL) | ETHER_TYPE, 0x86dd) => Some(Family::Ip6),
            _ => None,
        }
    }

    /// The address that this is, or is the leading bytes of.
    pub(crate) fn as_address(self, ipv6: bool) -> Option<PacketEnd> {
        let Self::Payload { layer: Layer::Network, offset, len } = self else { return None };
        match (ipv6, offset, len) {
            (false, 12, ..=4) | (true, 8, _) => Some(PacketEnd::Source),
            (false, 16, ..=4) | (true, 24, _) => Some(PacketEnd::Destination),
            _ => None,
        }
    }

    /// Its width in bytes.
    pub(crate) fn len(self, ipv6: bool) -> usize {
        match self {
            Self::Payload { len, .. } => len.into(),
            Self::Meta(Meta::IIFNAME | Meta::OIFNAME | Meta::IBRNAME | Meta::OBRNAME)
            | Self::Ct(Ct::SRC_IP6 | Ct::DST_IP6 | Ct::HELPER, _)
            | Self::Fib(FibResult::OifName, _)
            | Self::Interface(_)
            | Self::BridgePort(_) => 16,
            Self::Ct(Ct::SRC | Ct::DST, _) if ipv6 => 16,
            Self::Meta(Meta::PROTOCOL | Meta::IIFTYPE | Meta::OIFTYPE)
            | Self::Ct(Ct::SRC_PORT | Ct::DST_PORT, _) => 2,
            Self::Meta(Meta::NFPROTO | Meta::L4PROTO | Meta::PKTTYPE | Meta::NFTRACE)
            | Self::Ct(Ct::DIRECTION | Ct::L3PROTO | Ct::PROTOCOL, _)
            | Self::Bridged => 1,
            _ => 4,
        }
    }
}
