use proptest::prelude::*;
use tracer_model::packet::{Transport, TunnelKind};

use super::{checksum::checksum, *};
use crate::anonymize::{dns::tests::answer, keyed, seeded};

/// Every address in these packets holds this, as does the DNS answer.
const MARK: [u8; 3] = [10, 20, 30];
const V4: [u8; 4] = [10, 20, 30, 40];
const V6: [u8; 16] = [0xfd, 0, 10, 20, 30, 0, 0, 0, 0, 0, 0, 0, 10, 20, 30, 1];

fn ipv4(proto: u8, options: &[u8], body: &[u8]) -> Vec<u8> {
    let [high, low] = ((20 + options.len() + body.len()) as u16).to_be_bytes();
    let start = [0x45 + options.len() as u8 / 4, 0, high, low, 0, 7, 0, 0, 64, proto, 0, 0];
    let mut header = [&start[..], &V4, &[10, 20, 30, 41], options].concat();
    checksum::set_ipv4(&mut header, true);
    [&header, body].concat()
}

fn ipv6(next: u8, body: &[u8]) -> Vec<u8> {
    let [high, low] = (body.len() as u16).to_be_bytes();
    [&[0x60, 0, 0, 0, high, low, next, 64][..], &V6, &V6, body].concat()
}

fn udp(port: u16, body: &[u8]) -> Vec<u8> {
    let header = [port, 40000, 8 + body.len() as u16, 0x1234].map(u16::to_be_bytes);
    [header.as_flattened(), body].concat()
}

fn tcp(port: u8, options: &[u8], body: &[u8]) -> Vec<u8> {
    let offset = (5 + options.len() as u8 / 4) << 4;
    let header =
        [0, port, 0x9c, 0x40, 0, 0, 0, 1, 0, 0, 0, 2, offset, 0x18, 1, 0, 0x12, 0x34, 0, 0];
    [&header, options, body].concat()
}

fn vxlan(inner: &[u8]) -> Vec<u8> {
    let header = [8, 0, 0, 0, 0, 0, 7, 0, 2, 10, 20, 30, 0, 1, 2, 10, 20, 30, 0, 2, 8, 0];
    ipv4(17, &[], &udp(8472, &[&header, inner].concat()))
}

fn icmp(header: [u8; 8], quote: &[u8]) -> Vec<u8> {
    ipv4(1, &[], &[&header, quote].concat())
}

/// Packets, each with where its inner packet starts.
fn samples() -> Vec<(Vec<u8>, Option<u16>)> {
    let dns = ipv4(17, &[], &udp(53, &answer()));
    let data = ipv4(6, &[], &tcp(80, &[], b"secret"));
    let unreachable = [3, 3, 0, 0, 0, 0, 0, 0];
    let routed = [&[60, 2, 4, 1, 0, 0, 0, 0][..], &V6, &[17, 2, 0xc9, 16], &V6, &[0; 4]].concat();
    let prefixed = [&[0, answer().len() as u8], &answer()[..]].concat();
    let update = [&answer()[..2], &[0xa8, 5], &answer()[4..]].concat();
    vec![
        (dns.clone(), None),
        (ipv4(17, &[], &udp(53, &update)), None),
        (ipv4(17, &[], &udp(53, &[&answer()[..], b"secret"].concat())), None),
        (ipv4(17, &[], &udp(53, b"key=\0\x01secret\0pass and more")), None),
        (ipv4(6, &[], &tcp(53, &[], &answer())), None),
        (ipv4(6, &[], &tcp(53, &[], &[&prefixed[..], &prefixed, b"secret"].concat())), None),
        (ipv6(6, &tcp(53, &[], &prefixed)), None),
        (
            ipv4(6, &[7, 7, 8, 10, 20, 30, 40, 0], &tcp(80, &[254, 8, 0, 0, 10, 20, 30, 40], &V4)),
            None,
        ),
        (ipv6(43, &[routed, udp(9, b"secret")].concat()), None),
        (vxlan(&dns), Some(50)),
        (vxlan(&data), None),
        (ipv4(4, &[], &data), Some(20)),
        (ipv4(47, &[], &data), None),
        (ipv4(132, &[], &[&[1; 16][..], &V4].concat()), None),
        (icmp(unreachable, &dns), None),
        (icmp(unreachable, &vxlan(&data)), Some(78)),
        (icmp([5, 1, 0, 0, 10, 20, 30, 40], &data), None),
        (ipv6(58, &[&[2, 0, 0, 0, 0, 0, 5, 0], &ipv6(17, &udp(9, &V6))[..]].concat()), None),
        (ipv6(58, &[&[135, 0, 0, 0, 0, 0, 0, 0][..], &V6].concat()), None),
    ]
}

/// Checks that analysis reads the same from the packet afterwards, but for the addresses.
fn check_meaning(bytes: &[u8], inner_at: Option<u16>) {
    let it = keyed(1);
    let after = it.packet(bytes, inner_at);
    let Some(mut wanted) = Headers::parse(bytes, inner_at, 0) else {
        assert_eq!(after, [0; 0]);
        return;
    };
    let dns = wanted.dns(bytes).map(|dns| (dns.id, dns.kind, dns.rcode));
    wanted.tuple = it.tuple(wanted.tuple);
    if let Transport::Error(error) = &mut wanted.transport {
        error.about = error.about.map(|about| it.tuple(about));
    }
    if let Some(tunnel) = &mut wanted.tunnel {
        tunnel.outer = it.tuple(tunnel.outer);
        if let TunnelKind::Vxlan { to_mac, .. } = &mut tunnel.kind {
            *to_mac = it.mac(*to_mac);
        }
    }
    assert_eq!(Headers::parse(&after, inner_at, 0), Some(wanted), "{bytes:02x?}");
    let kept = wanted.dns(&after).map(|dns| (dns.id, dns.kind, dns.rcode));
    assert_eq!(kept, dns, "{bytes:02x?}");
}

#[test]
fn wherever_a_packet_is_cut_it_means_the_same_and_nothing_is_left() {
    for (packet, inner_at) in samples() {
        for length in 0..=packet.len() {
            check_meaning(&packet[..length], inner_at);
            let after = keyed(1).packet(&packet[..length], inner_at);
            assert!(!after.windows(3).any(|it| it == MARK || it == b"sec"), "{after:02x?}");
        }
    }
}

#[test]
fn checksums_hold_through_a_tunnel() {
    let after = keyed(1).packet(&vxlan(&ipv4(17, &[], &udp(53, &answer()))), Some(50));
    for packet in [&after[..], &after[50..]] {
        assert_eq!(checksum(&[&packet[..20]]), 0);
        assert_eq!(checksum(&[&packet[12..20], &[0, 17], &packet[24..26], &packet[20..]]), 0);
    }
}

#[test]
fn a_checksum_tells_nothing_of_the_old_one() {
    let mut packet = ipv4(6, &[], &tcp(80, &[2, 4, 5, 0xb4], b"secret"));
    let before = keyed(1).packet(&packet, None);
    packet[36] ^= 0xff;
    assert_eq!(keyed(1).packet(&packet, None), before);
    assert_eq!(before[40..], [2, 4, 5, 0xb4]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, ..seeded() })]

    #[test]
    fn a_damaged_packet_means_the_same(
        (mut packet, inner_at) in prop::sample::select(samples()),
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..5),
    ) {
        for (at, byte) in damage {
            *at.get_mut(&mut packet) = byte;
        }
        // No probe finds a tunnel in a later fragment.
        let is_later = |at| Ip::parse(&packet[at..]).is_some_and(|ip| ip.fragment.is_later());
        prop_assume!(inner_at.is_none() || !(is_later(0) || is_later(28)));
        check_meaning(&packet, inner_at);
    }
}
