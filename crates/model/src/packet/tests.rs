use std::net::{IpAddr, Ipv6Addr};

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};

use super::*;
use crate::net::{Mac, Proto, Tuple};

const SRC: [u8; 4] = [192, 0, 2, 1];
const DST: [u8; 4] = [198, 51, 100, 2];
const SRC6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1);
const DST6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 2);

fn v4_with(proto: u8, fragment: u16, options: &[u8], payload: &[u8]) -> Vec<u8> {
    let header = 20 + options.len();
    let words = [(header + payload.len()) as u16, 0x1234, fragment].map(u16::to_be_bytes);
    let first = [0x40 | (header / 4) as u8, 0];
    [&first[..], words.as_flattened(), &[64, proto, 0, 0], &SRC, &DST, options, payload].concat()
}

fn v4(proto: u8, payload: &[u8]) -> Vec<u8> {
    v4_with(proto, 0, &[], payload)
}

fn v6(next: u8, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u16).to_be_bytes();
    [&[0x60, 0, 0, 0][..], &length, &[next, 64], &SRC6.octets(), &DST6.octets(), payload].concat()
}

fn udp(sport: u16, dport: u16, payload: &[u8]) -> Vec<u8> {
    let words = [sport, dport, 8 + payload.len() as u16, 0].map(u16::to_be_bytes);
    [words.as_flattened(), payload].concat()
}

fn tcp(ports: [u16; 2], numbers: [u32; 2], flags: u8, option_words: u8, payload: &[u8]) -> Vec<u8> {
    let (ports, numbers) = (ports.map(u16::to_be_bytes), numbers.map(u32::to_be_bytes));
    let rest = vec![0; 6 + 4 * usize::from(option_words)];
    let middle = [(5 + option_words) << 4, flags];
    [ports.as_flattened(), numbers.as_flattened(), &middle, &rest, payload].concat()
}

fn vxlan(vni: u8, inner: &[u8]) -> Vec<u8> {
    let frame = [&[8, 0, 0, 0, 0, 0, vni, 0][..], &[2; 6], &[4; 6], &[8, 0], inner].concat();
    v4(17, &udp(50_000, 4789, &frame))
}

fn parse(bytes: &[u8]) -> Headers {
    Headers::parse(bytes, None, 0).unwrap()
}

/// A response with one question and these answers, each a type and its data.
fn response(labels: &[&[u8]], answers: &[(u8, &[u8])]) -> Vec<u8> {
    let mut message = vec![0, 7, 0x81, 0x80, 0, 1, 0, answers.len() as u8, 0, 0, 0, 0];
    for label in labels {
        message.extend([&[label.len() as u8], *label].concat());
    }
    message.extend([0, 0, 1, 0, 1]);
    for (kind, data) in answers {
        message.extend([0xc0, 12, 0, *kind, 0, 1, 0, 0, 0, 30, 0, data.len() as u8]);
        message.extend(*data);
    }
    message
}

#[test]
fn each_protocol_gives_its_ports_label_and_lengths() {
    let syn = tcp([1000, 80], [1, 0], 0x02, 5, b"abc");
    let init = [&[3, 232, 0, 80][..], &[0; 8], &[1, 0, 0, 20], &[0; 16]].concat();
    let hop_by_hop = [&[17, 0, 0, 0, 0, 0, 0, 0][..], &udp(1000, 80, b"ab")].concat();
    for (bytes, ports, label, end, payload) in [
        (v4(6, &syn), (1000, 80), "SYN", 60, 3),
        (v6(6, &syn), (1000, 80), "SYN", 80, 3),
        (v4_with(17, 0, &[1; 8], &udp(1000, 80, b"ab")), (1000, 80), "UDP", 36, 2),
        (v6(0, &hop_by_hop), (1000, 80), "UDP", 56, 2),
        (v4(132, &init), (1000, 80), "INIT", 36, 16),
        (v4(1, &[8, 0, 0, 0, 0, 9, 0, 1]), (9, 9), "ping", 28, 0),
        (v6(58, &[129, 0, 0, 0, 0, 9, 0, 1]), (9, 9), "pong", 48, 0),
        (v4(47, &[0; 12]), (0, 0), "IP", 20, 12),
    ] {
        let Headers { tuple, transport, .. } = parse(&bytes);
        assert_eq!(((tuple.sport, tuple.dport), transport.label()), (ports, label));
        assert_eq!((parse(&bytes).end, parse(&bytes).payload), (end, payload), "{label}");
    }
}

#[test]
fn only_a_first_fragment_has_ports() {
    let datagram = udp(1000, 80, &[0; 8]);
    let in_v6 = |word: u8| v6(44, &[&[17, 0, 0, word, 0, 0, 0, 5][..], &datagram].concat());
    for (bytes, fragment, dport) in [
        (v4_with(17, 0x4000, &[], &datagram), Fragment::Whole, 80),
        (v4_with(17, 0x2000, &[], &datagram), Fragment::First, 80),
        (v4_with(17, 0x2003, &[], &datagram), Fragment::Later(24), 0),
        (in_v6(1), Fragment::First, 80),
        (in_v6(24), Fragment::Later(24), 0),
    ] {
        assert_eq!((parse(&bytes).fragment, parse(&bytes).tuple.dport), (fragment, dport));
    }
}

#[test]
fn an_error_belongs_to_the_flow_that_it_quotes() {
    let segment = tcp([1000, 80], [1, 0], 0x02, 0, &[]);
    let (quoted, quoted6) = (v4(6, &segment), v6(6, &segment));
    for (bytes, meaning) in [
        (v4(1, &[&[3, 3, 0, 0, 0, 0, 0, 0], &quoted[..28]].concat()), IcmpMeaning::PortUnreachable),
        (
            v4(1, &[&[3, 4, 0, 0, 0, 0, 5, 0], &quoted[..]].concat()),
            IcmpMeaning::TooBig { mtu: 1280 },
        ),
        (v6(58, &[&[1, 1, 0, 0, 0, 0, 0, 0], &quoted6[..]].concat()), IcmpMeaning::Prohibited),
    ] {
        let headers = parse(&bytes);
        assert_eq!(headers.error().map(|error| error.meaning), Some(meaning));
        assert_eq!((headers.flow().sport, headers.flow().dport), (80, 1000));
    }
}

#[test]
fn a_tunnel_is_opened_only_where_the_probe_found_a_packet() {
    let inner = v6(17, &udp(1000, 80, &[]));
    let in_vxlan = TunnelKind::Vxlan { vni: 7, to_mac: Mac([2; 6]) };
    for (bytes, inner_at, kind) in [
        (vxlan(7, &inner), Some(50), Some(in_vxlan)),
        (v4(41, &inner), Some(20), Some(TunnelKind::Ipip)),
        (vxlan(7, &inner), None, None),
        (vxlan(7, &inner), Some(51), None),
        (vxlan(7, &inner[..10]), Some(50), None),
    ] {
        let headers = Headers::parse(&bytes, inner_at, 0).unwrap();
        assert_eq!(headers.tunnel.map(|tunnel| tunnel.kind), kind);
        assert_eq!(headers.tuple.src.is_ipv6(), kind.is_some());
    }
}

#[test]
fn a_packet_too_long_for_its_header_has_the_probes_length() {
    let mut bytes = v4(6, &tcp([1, 2], [0, 0], 0x10, 0, &[]));
    bytes[2..4].fill(0);
    assert_eq!(Headers::parse(&bytes, None, 100).unwrap().length, 102_400);
}

#[test]
fn dns_is_read_as_far_as_it_goes() {
    let message = response(&[b"web", b"shop"], &[(5, b"\x01x\0"), (1, &SRC), (28, &DST6.octets())]);
    let over_udp = v4(17, &udp(53, 1000, &message));
    let over_tcp = v4(6, &tcp([53, 1000], [0, 0], 0x10, 0, &[&[0, 99], &message[..]].concat()));
    for (bytes, text) in [
        (&over_udp[..], "A web.shop: NOERROR 192.0.2.1 2001:db8::2"),
        (&over_tcp[..], "A web.shop: NOERROR 192.0.2.1 2001:db8::2"),
        (&over_udp[..over_udp.len() - 1], "A web.shop: NOERROR 192.0.2.1"),
    ] {
        assert_eq!(parse(bytes).dns(bytes).unwrap().to_string(), text);
    }
    assert_eq!(Dns::parse(&response(&[b"\x1b[2J.a"], &[])).unwrap().name, r"\027[2J\046a");
    assert_eq!(Dns::parse(&message[..14]), None);
}

#[test]
fn only_headers_and_what_parses_as_dns_are_no_payload() {
    const SECRET: &[u8] = b"password=hunter2";
    let message = response(&[b"web"], &[(1, &SRC), (16, b"\x02ok")]);
    let (whole, question) = (message.len(), 21);
    let changed = |at: usize, byte| [&message[..at], &[byte], &message[at + 1..]].concat();
    let prefixed = [&[0, whole as u8], &message[..]].concat();
    let datagram = |payload: &[&[u8]]| v4(17, &udp(53, 1000, &payload.concat()));
    let segment = |payload: &[&[u8]]| v6(6, &tcp([1000, 53], [0, 0], 0x18, 3, &payload.concat()));
    let refusal = [0, 7, 0x81, 0x85, 0, 0, 0, 0, 0, 0, 0, 0];
    let quoting = |quote: Vec<u8>| v4(1, &[&[3, 3, 0, 0, 0, 0, 0, 0], &quote[..]].concat());
    for (what, bytes, kept) in [
        ("a message", datagram(&[&message]), whole),
        ("text", datagram(&[SECRET]), 0),
        ("text after a message", datagram(&[&message, SECRET]), whole),
        ("text after a header", datagram(&[&message[..12], SECRET]), 0),
        ("a name with no class", datagram(&[&message[..12], &[16], SECRET, &[0], SECRET]), 0),
        ("text for records", datagram(&[&message[..question], SECRET]), question),
        ("a long address", datagram(&[&response(&[b"web"], &[(1, SECRET)])]), question),
        ("an update", datagram(&[&changed(2, 0xa8)]), whole),
        ("an unassigned opcode", datagram(&[&changed(2, 0xf8)]), 0),
        ("a refusal with no question", datagram(&[&refusal]), 12),
        ("text after that", datagram(&[&refusal, SECRET]), 0),
        (
            "a trailer",
            [&datagram(&[&message[..question]]), &message[question..]].concat(),
            question,
        ),
        ("another port", v4(17, &udp(54, 1000, &message)), 0),
        ("a quote", quoting(datagram(&[SECRET])), 0),
        ("HTTP", segment(&[b"GET / HTTP/1.1\r\n", SECRET]), 0),
        ("two messages", segment(&[&prefixed, &prefixed]), 2 * (2 + whole)),
        ("text after a message over TCP", segment(&[&prefixed, SECRET]), 2 + whole),
        ("text within its length", segment(&[&[0, 200], &message, SECRET]), 2 + whole),
        ("a length alone", segment(&[&prefixed[..2]]), 0),
        ("a message after its length's segment", segment(&[&message, SECRET]), whole),
        ("a first segment", segment(&[&prefixed[..question + 9]]), 2 + question),
        ("a later segment", segment(&[&prefixed[question + 9..]]), 0),
    ] {
        for (bytes, inner_at) in [(vxlan(7, &bytes), Some(50)), (bytes, None)] {
            let headers = Headers::parse(&bytes, inner_at, 0).unwrap();
            let length = headers.length_without_payload(&bytes);
            assert_eq!(length - usize::from(headers.end), kept, "{what}");
            assert_eq!(headers.dns(&bytes[..length]), headers.dns(&bytes), "{what}");
            assert_eq!(headers.dns(&bytes).is_some(), kept >= question, "{what}");
        }
    }
}

fn packets() -> impl Strategy<Value = Vec<u8>> {
    let datagram = v4(17, &udp(53, 1000, &response(&[b"web"], &[(1, &SRC)])));
    prop::sample::select(vec![
        v4(1, &[&[3, 4, 0, 0, 0, 0, 5, 0], &vxlan(7, &datagram)[..]].concat()),
        v6(
            0,
            &[&[44, 0, 0, 0, 0, 0, 0, 0, 6][..], &[0; 7], &tcp([53, 1], [1, 2], 2, 3, &[0; 30])]
                .concat(),
        ),
        vxlan(7, &datagram),
        datagram,
    ])
}

proptest! {
    #![proptest_config(Config { cases: 2000, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_segment_reads_as_it_was_built(
        ports: [u16; 2], numbers: [u32; 2], flags: u8, is_v6: bool, option_words in 0..=10u8, length in 0..200usize,
    ) {
        let segment = tcp(ports, numbers, flags, option_words, &vec![0; length]);
        let bytes = if is_v6 { v6(6, &segment) } else { v4(6, &segment) };
        let headers = parse(&bytes);
        let ([sport, dport], [seq, ack]) = (ports, numbers);
        let (src, dst): (IpAddr, IpAddr) = if is_v6 { (SRC6.into(), DST6.into()) } else { (SRC.into(), DST.into()) };
        prop_assert_eq!(headers.tuple, Tuple { proto: Proto::TCP, src, sport, dst, dport });
        prop_assert_eq!(headers.transport, Transport::Tcp { seq, ack, flags: TcpFlags(flags), window: 0 });
        prop_assert_eq!(headers.payload as usize, length);
        // A capture keeps no more than this.
        prop_assert_eq!(parse(&bytes[..headers.end.into()]), headers);
    }

    #[test]
    fn damaged_headers_end_within_their_bytes(
        mut bytes in packets(),
        changes in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..5),
        cut in 0..200usize,
        inner_at in prop::option::of(prop_oneof![Just(50u16), Just(78), any::<u16>()]),
        length_kib: u16,
    ) {
        changes.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
        bytes.truncate(cut);
        if let Some(headers) = Headers::parse(&bytes, inner_at, length_kib) {
            prop_assert!(usize::from(headers.end) <= bytes.len() && headers.payload <= headers.length);
            let name = headers.dns(&bytes).map(|dns| dns.name).unwrap_or_default();
            prop_assert!(name.bytes().all(|byte| byte.is_ascii_graphic()));
        }
    }

    #[test]
    fn any_label_becomes_printable_and_stays_one_label(label in prop::collection::vec(any::<u8>(), 1..64)) {
        let name = Dns::parse(&response(&[&label, b"svc"], &[])).unwrap().name;
        prop_assert!(name.bytes().all(|byte| byte.is_ascii_graphic()));
        prop_assert_eq!(name.split('.').count(), 2);
    }
}

#[test]
fn geneve_and_gre_are_read_through_their_optional_parts() {
    let inner = v4(17, &udp(1000, 80, b"ab"));
    let frame = [&[2; 12][..], &[8, 0]].concat();
    let geneve = |options: &[u8]| {
        let header = [options.len() as u8 / 4, 0, 0x65, 0x58, 0, 0, 7, 0];
        (17, udp(50_000, 6081, &[&header, options, &frame].concat()))
    };
    for ((proto, headers), kind) in [
        (geneve(&[]), TunnelKind::Geneve { vni: 7 }),
        // Its first byte is then VXLAN's.
        (geneve(&[1; 32]), TunnelKind::Geneve { vni: 7 }),
        ((47, vec![0, 0, 8, 0]), TunnelKind::Gre { key: None }),
        (
            (47, [&[0xb0, 0, 0x65, 0x58, 1, 1, 0, 0, 0, 0, 0, 9, 0, 0, 0, 1][..], &frame].concat()),
            TunnelKind::Gre { key: Some(9) },
        ),
    ] {
        let bytes = v4(proto, &[&headers[..], &inner].concat());
        let parsed = Headers::parse(&bytes, Some(20 + headers.len() as u16), 0).unwrap();
        assert_eq!((parsed.tunnel.map(|tunnel| tunnel.kind), parsed.tuple.dport), (Some(kind), 80));
    }
}
