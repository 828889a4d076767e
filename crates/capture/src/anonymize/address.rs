//! IP and MAC addresses.
//!
//! Whether a bit of an address is flipped depends on the key and on the bits before it. Two addresses
//! therefore share as long a prefix afterwards as before, and every route and subnet holds what it held.
//! No bit is flipped on the way down to a range that is kept, so nothing else lands in one, and the
//! classes around them (link-local, multicast) keep their members.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;
use tracer_model::net::{Endpoint, Mac, Tuple};

use super::{Anonymizer, key::HashDomain};

/// An address at the top of 128 bits, and the length of its prefix.
type KeptPrefix = (u128, u32);

const fn v4(a: u8, b: u8, length: u32) -> KeptPrefix {
    ((Ipv4Addr::new(a, b, 0, 0).to_bits() as u128) << 96, length)
}

/// Addresses that mean the same on every machine.
const KEPT_V4: &[KeptPrefix] =
    &[v4(0, 0, 8), v4(127, 0, 8), v4(169, 254, 16), v4(224, 0, 24), v4(255, 0, 8)];
const KEPT_V6: &[KeptPrefix] = &[(0, 127), (0xfe80 << 112, 120), (0xff02 << 112, 111)];

impl Anonymizer {
    pub(super) fn address(&self, address: IpAddr) -> IpAddr {
        *self.addresses.borrow_mut().get_or_insert(address, || match address {
            IpAddr::V4(address) => self.ipv4(address.octets()).into(),
            IpAddr::V6(address) => self.ipv6(address).into(),
        })
    }

    fn ipv4(&self, octets: [u8; 4]) -> [u8; 4] {
        let bits = self.permute(u128::from(u32::from_be_bytes(octets)) << 96, 32, KEPT_V4);
        ((bits >> 96) as u32).to_be_bytes()
    }

    /// An address that is made from an IPv4 or MAC address is made from that one's replacement.
    fn ipv6(&self, address: Ipv6Addr) -> [u8; 16] {
        let mut octets = address.octets();
        match (address.segments(), octets) {
            ([0, 0, 0, 0, 0, 0xffff, ..] | [0x64, 0xff9b, 0, 0, 0, 0, ..], [.., a, b, c, d]) => {
                octets[12..].copy_from_slice(&self.ipv4([a, b, c, d]));
            }
            ([0xfe80, 0, 0, 0, ..], [.., a, b, c, 0xff, 0xfe, d, e, f]) => {
                let Mac([a, b, c, d, e, f]) = self.mac(Mac([a ^ 2, b, c, d, e, f]));
                octets[8..].copy_from_slice(&[a ^ 2, b, c, 0xff, 0xfe, d, e, f]);
            }
            // A solicited-node group ends as the address that is looked for.
            ([0xff02, 0, 0, 0, 0, 1, ..], [.., 0xff, a, b, c]) => {
                octets[13..].copy_from_slice(&self.group([a, b, c]));
            }
            _ => octets = self.permute(address.to_bits(), 128, KEPT_V6).to_be_bytes(),
        }
        octets
    }

    fn group(&self, [a, b, c]: [u8; 3]) -> [u8; 3] {
        let bits = self.permute(u128::from(u32::from_be_bytes([a, b, c, 0])) << 96, 24, &[]);
        let [a, b, c, ..] = bits.to_be_bytes();
        [a, b, c]
    }

    fn permute(&self, bits: u128, width: u32, kept: &[KeptPrefix]) -> u128 {
        let shared = |&(range, _): &KeptPrefix| (bits ^ range).leading_zeros();
        if kept.iter().any(|range| shared(range) >= range.1) {
            return bits;
        }
        let first = kept.iter().map(|range| shared(range) + 1).max().unwrap_or(0);
        (first..width).fold(bits, |result, at| {
            let before = (bits & !(u128::MAX >> at)).to_be_bytes();
            let hash = self.key.hash(HashDomain::Address, &[&[width as u8, at as u8], &before]);
            // The first is always flipped, so that no address or network is left as it was by chance.
            result ^ u128::from(at == first || hash & 1 == 1) << (127 - at)
        })
    }

    /// A network stays a network, and an address with its subnet's length an address.
    pub(super) fn network(&self, net: IpNet) -> IpNet {
        let whole = self.host_in(net);
        if net == net.trunc() { whole.trunc() } else { whole }
    }

    pub(super) fn networks(&self, nets: Vec<IpNet>) -> Vec<IpNet> {
        nets.into_iter().map(|net| self.network(net)).collect()
    }

    pub(super) fn host_in(&self, net: IpNet) -> IpNet {
        let address = self.address(net.addr());
        IpNet::new(address, net.prefix_len()).unwrap_or(address.into())
    }

    pub(super) fn mac(&self, mac: Mac) -> Mac {
        match mac.0 {
            [0, 0, 0, 0, 0, 0] | [0xff, 0xff, 0xff, 0xff, 0xff, 0xff] => mac,
            [_, _, _, 0, 0, _] if mac.is_multicast() => mac,
            [a, b, c, d, e, f] if mac.is_multicast() => {
                let [d, e, f] = self.group([d, e, f]);
                Mac([a, b, c, d, e, f])
            }
            // Locally administered, so that it names no vendor.
            _ => {
                let [a, b, c, d, e, f, ..] =
                    self.key.hash(HashDomain::Mac, &[&mac.0]).to_be_bytes();
                Mac([a & !1 | 2, b, c, d, e, f])
            }
        }
    }

    pub(super) fn socket(&self, socket: SocketAddr) -> SocketAddr {
        SocketAddr::new(self.address(socket.ip()), socket.port())
    }

    pub(super) fn endpoint(&self, Endpoint { address, port, proto }: Endpoint) -> Endpoint {
        Endpoint { address: self.address(address), port, proto }
    }

    pub(super) fn tuple(&self, Tuple { proto, src, sport, dst, dport }: Tuple) -> Tuple {
        Tuple { proto, src: self.address(src), sport, dst: self.address(dst), dport }
    }

    /// Replaces the address that these bytes are. Of any other length, they are zeroed.
    pub(super) fn address_bytes(&self, bytes: &mut [u8]) {
        let address = (<[u8; 4]>::try_from(&*bytes).map(IpAddr::from))
            .or_else(|_| <[u8; 16]>::try_from(&*bytes).map(IpAddr::from));
        match address.map(|address| self.address(address)) {
            Ok(IpAddr::V4(address)) => bytes.copy_from_slice(&address.octets()),
            Ok(IpAddr::V6(address)) => bytes.copy_from_slice(&address.octets()),
            Err(_) => bytes.fill(0),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::anonymize::{keyed, seeded};

    fn replaced(text: &str) -> String {
        keyed(1).address(text.parse().unwrap()).to_string()
    }

    #[test]
    fn addresses_that_mean_the_same_everywhere_are_kept() {
        let v4 = "0.0.0.0 127.0.0.53 169.254.1.1 224.0.0.18 255.255.255.255";
        for text in v4.split(' ').chain(["::", "::1", "fe80::1", "ff02::2", "ff02::1:2"]) {
            assert_eq!(replaced(text), text);
        }
        let default: IpNet = "::/0".parse().unwrap();
        assert_eq!(keyed(1).network(default), default);
    }

    #[test]
    fn an_embedded_address_follows_its_own_replacement() {
        assert_eq!(replaced("::ffff:10.1.2.3"), format!("::ffff:{}", replaced("10.1.2.3")));
        let Mac([a, b, c, d, e, f]) = keyed(1).mac(Mac([0x0a, 0x72, 5, 0, 0xbe, 0xef]));
        let link_local = replaced("fe80::872:5ff:fe00:beef").parse::<Ipv6Addr>().unwrap();
        assert_eq!(link_local.octets()[8..], [a ^ 2, b, c, 0xff, 0xfe, d, e, f]);
        let group = replaced("ff02::1:ff12:3456").parse::<Ipv6Addr>().unwrap().octets();
        assert_ne!(group[13..], [0x12, 0x34, 0x56]);
        assert_eq!(keyed(1).mac(Mac([0x33, 0x33, 0xff, 0x12, 0x34, 0x56])).0[2..], group[12..]);
    }

    #[test]
    fn another_key_gives_other_addresses() {
        let address = "10.1.2.3".parse().unwrap();
        assert_ne!(keyed(1).address(address), keyed(2).address(address));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn ipv4_keeps_prefixes_and_classes(seed: u8, a: u32, noise: u32, shift in 0..32u32) {
            let anonymizer = keyed(seed);
            let map = |bits: u32| Ipv4Addr::from(anonymizer.ipv4(bits.to_be_bytes()));
            let b = a ^ noise >> shift;
            let after = map(a).to_bits() ^ map(b).to_bits();
            prop_assert_eq!(after.leading_zeros(), (a ^ b).leading_zeros());
            let class = |it: Ipv4Addr| (it.is_loopback(), it.is_link_local(), it.is_multicast());
            prop_assert_eq!(class(map(a)), class(a.into()));
            prop_assert!(map(a).to_bits() != a || [0, 127, 169, 224, 255].contains(&(a >> 24)));
        }

        #[test]
        fn ipv6_keeps_prefixes_and_classes(
            top in prop::sample::select(vec![0x2001u128, 0xfd00, 0xfe80, 0xff05]),
            rest: u128,
            noise: u128,
            shift in 0..128u32,
        ) {
            let map = |bits: u128| Ipv6Addr::from(keyed(1).ipv6(bits.into()));
            let a = top << 112 | rest >> 16;
            let b = a ^ noise >> shift;
            let after = map(a).to_bits() ^ map(b).to_bits();
            prop_assert_eq!(after.leading_zeros(), (a ^ b).leading_zeros());
            let class = |it: Ipv6Addr| (it.is_unicast_link_local(), it.is_multicast());
            prop_assert_eq!(class(map(a)), class(a.into()));
            prop_assert_ne!(map(a).to_bits(), a);
        }

        #[test]
        fn a_mac_stays_unicast_or_multicast(bytes: [u8; 6]) {
            let (before, after) = (Mac(bytes), keyed(1).mac(Mac(bytes)));
            prop_assert_eq!(before.is_multicast(), after.is_multicast());
            prop_assert_ne!(before, after);
        }
    }
}
