//! Addresses and flow keys, in a shape that is cheap for a probe to compare.

use core::net::{IpAddr, Ipv6Addr};

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The bytes of an IPv6 address, or of an IPv4 address mapped into IPv6.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
pub struct Address {
    pub head: u64,
    pub tail: u64,
}

impl Address {
    /// From the four bytes of an IPv4 address, as they lie in a packet.
    #[inline(always)]
    pub const fn v4(bytes: u32) -> Self {
        Self { head: 0, tail: (bytes as u64) << 32 | 0xffff_0000 }
    }

    #[inline(always)]
    pub const fn is_loopback(self) -> bool {
        let is_v4 = self.tail as u32 == 0xffff_0000;
        self.head == 0 && (self.tail == 1 << 56 || (is_v4 && self.last_word() as u8 == 127))
    }

    /// The last four bytes, as they lie in a packet.
    #[inline(always)]
    pub const fn last_word(self) -> u32 {
        (self.tail >> 32) as u32
    }
}

impl From<IpAddr> for Address {
    fn from(address: IpAddr) -> Self {
        let wide = match address {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        };
        zerocopy::transmute!(wide.octets())
    }
}

impl From<Address> for IpAddr {
    fn from(address: Address) -> Self {
        let octets: [u8; 16] = zerocopy::transmute!(address);
        Ipv6Addr::from(octets).to_canonical()
    }
}

/// One direction of a flow. Ports are in network order; an ICMP echo has its identifier in both.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
pub struct Tuple {
    pub src: Address,
    pub dst: Address,
    pub sport: u16,
    pub dport: u16,
    /// The IP protocol, or [`Tuple::FRAGMENTS`].
    pub proto: u32,
}

impl Tuple {
    /// In place of a protocol: the key stands for the fragments of one datagram, and both ports hold
    /// their identifier.
    pub const FRAGMENTS: u32 = 256;
}

/// The same for IPv4 alone.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, Immutable)]
pub struct ShortTuple {
    pub src: u32,
    pub dst: u32,
    pub sport: u16,
    pub dport: u16,
    pub proto: u32,
}

impl From<ShortTuple> for Tuple {
    fn from(ShortTuple { src, dst, sport, dport, proto }: ShortTuple) -> Self {
        Self { src: Address::v4(src), dst: Address::v4(dst), sport, dport, proto }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_probe_knows_the_loopback_as_user_space_does() {
        for text in ["127.0.0.1", "127.9.0.6", "1.0.0.127", "::1", "::127", "1::1", "::"] {
            let address: IpAddr = text.parse().unwrap();
            assert_eq!(Address::from(address).is_loopback(), address.is_loopback(), "{text}");
        }
    }

    #[test]
    fn a_probe_and_user_space_spell_an_address_alike() {
        let address = IpAddr::from([192, 0, 2, 7]);
        let in_probe = Address::v4(u32::from_ne_bytes([192, 0, 2, 7]));
        assert_eq!(Address::from(address), in_probe);
        assert_eq!(IpAddr::from(in_probe), address);
        assert_eq!(in_probe.last_word().to_ne_bytes(), [192, 0, 2, 7]);
    }
}
