//! One file of tcpdump's: what is read of it, and what its copies hold.

use serde_json::json;

use crate::{
    Run, copy, decode, holds,
    pcap::{self, COOKED2, ETHERNET, RAW, SECOND, Traffic, cooked, dns, ethernet},
    read,
};

const CLIENT: pcap::End = (2, 40_000);
const RESOLVER: pcap::End = (3, 53);

fn replay(file: &[u8]) -> Run {
    read("a -o json", &[("a", file)])
}

#[test]
fn a_copy_has_dns_and_no_other_payload() {
    const SECRET: &[u8] = b"password=hunter2";
    let mut traffic = Traffic::default();
    traffic.udp(0, [CLIENT, RESOLVER], &[&dns([1, 0]), SECRET].concat());
    traffic.udp(100, [RESOLVER, CLIENT], &dns([0x81, 0x80]));
    traffic.udp(200, [(2, 40_001), RESOLVER], &[&dns([1, 0])[..12], SECRET].concat());
    traffic.call(300, 100, [(2, 40_002), RESOLVER], [SECRET, SECRET]);
    traffic.call(2000, 100, [(2, 40_003), (3, 80)], [SECRET, SECRET]);
    let file = pcap::file(RAW, &traffic.frames());

    let written = copy("read - -w -", &file);
    assert!(!holds(&written, "hunter2") && holds(&written, "\x03web\0"));
    assert_eq!(replay(&written).unnamed_events(), replay(&file).unnamed_events());
    assert!(!holds(&copy("anonymize - --output -", &file), "hunter2"));
    assert!(holds(&copy("read - -w - --snaplen 0", &file), "hunter2"));
}

#[test]
fn an_anonymized_copy_has_the_same_dns_finding() {
    let prefixed = |message: Vec<u8>| [vec![0, message.len() as u8], message].concat();
    let over_udp = |query: Vec<u8>, refusal: Vec<u8>| {
        let mut traffic = Traffic::default();
        traffic.udp(0, [CLIENT, RESOLVER], &query);
        traffic.udp(100, [RESOLVER, CLIENT], &refusal);
        traffic
    };
    let over_tcp = |query: Vec<u8>, refusal: Vec<u8>| {
        let mut traffic = Traffic::default();
        traffic.call(0, 100, [CLIENT, RESOLVER], [&query, &refusal]);
        traffic
    };
    let (query, refusal) = (|| dns([1, 0]), || dns([0x81, 5]));
    for (what, traffic) in [
        ("a query", over_udp(query(), refusal())),
        ("an update", over_udp(dns([0x28, 0]), dns([0xa8, 5]))),
        ("a notification", over_udp(dns([0x20, 0]), dns([0xa0, 5]))),
        ("bytes after its end", over_udp(query(), [refusal(), vec![9; 5]].concat())),
        ("TCP", over_tcp(prefixed(query()), prefixed(refusal()))),
        ("TCP, with the length elsewhere", over_tcp(query(), refusal())),
    ] {
        let file = pcap::file(RAW, &traffic.frames());
        let totals = replay(&file).totals();
        assert_eq!(totals["findings"], json!([["dns-error", 1]]), "{what}");
        assert_eq!(replay(&copy("anonymize - --output -", &file)).totals(), totals, "{what}");
    }
}

#[test]
fn a_copy_of_a_sparse_file_has_its_ticks_and_stays_small() {
    let mut traffic = Traffic::default();
    for seq in 0..100 {
        let time = u64::from(seq) * 10 * SECOND;
        traffic.echo(time, [2, 3], true, seq);
        traffic.echo(time + 100, [3, 2], false, seq);
    }
    let file = pcap::file(RAW, &traffic.frames());
    let times = |file: &[u8]| Vec::from_iter(decode(file).unwrap().iter().map(|it| it.time()));
    let anonymized = copy("anonymize - --output -", &file);
    assert!(times(&file).len() > 9000 && times(&anonymized) == times(&file));
    for written in [anonymized, copy("read - -w -", &file)] {
        assert!(written.len() < 8 * file.len(), "{} from {}", written.len(), file.len());
    }
}

#[test]
fn a_ping_to_its_own_sender_is_answered_by_its_reply() {
    for (is_answered, findings) in [(true, json!([])), (false, json!([["no-reply", 1]]))] {
        let mut traffic = Traffic::default();
        traffic.echo(0, [2, 2], true, 1);
        if is_answered {
            traffic.echo(20, [2, 2], false, 1);
        }
        traffic.udp(9 * SECOND, [CLIENT, (3, 9)], b"later");
        let frames = traffic.frames();
        let on_loopback = frames.iter().map(|(time, it)| (*time, cooked(1, false, it)));
        for file in [pcap::file(COOKED2, &Vec::from_iter(on_loopback)), pcap::file(RAW, &frames)] {
            assert_eq!(replay(&file).totals()["findings"], findings);
        }
    }
}

#[test]
fn a_packet_is_found_under_tags_and_labels() {
    let mut traffic = Traffic::default();
    traffic.call(0, 100, [CLIENT, (3, 80)], [b"ask", b"tell"]);
    let wanted = replay(&pcap::file(RAW, &traffic.frames()));
    assert_eq!(wanted.totals()["packets"], 7);
    let inner = ethernet(0x0800, &[]);
    for (what, link_type, header) in [
        ("two VLANs", ETHERNET, ethernet(0x88a8, &[0, 1, 0x81, 0, 0, 2, 8, 0])),
        ("two labels", ETHERNET, ethernet(0x8847, &[0, 1, 0, 64, 0, 2, 1, 64])),
        ("a label in a VLAN", ETHERNET, ethernet(0x8100, &[0, 1, 0x88, 0x47, 0, 2, 1, 64])),
        (
            "a pseudowire",
            ETHERNET,
            ethernet(0x8847, &[&[0, 2, 1, 64, 0, 0, 0, 0], &inner[..]].concat()),
        ),
        ("802.1ah", ETHERNET, ethernet(0x88e7, &[&[0, 0, 0, 5], &inner[..]].concat())),
        ("PPPoE", ETHERNET, ethernet(0x8864, &[0x11, 0, 0, 1, 0, 50, 0, 0x21])),
        ("SNAP", ETHERNET, ethernet(60, &[0xaa, 0xaa, 3, 0, 0, 0, 8, 0])),
        ("PPP", 9, vec![0xff, 3, 0, 0x21]),
        ("Cisco's HDLC", 104, vec![0x0f, 0, 8, 0]),
    ] {
        let frames =
            traffic.frames().into_iter().map(|(time, it)| (time, [&header[..], &it].concat()));
        assert_eq!(replay(&pcap::file(link_type, &Vec::from_iter(frames))), wanted, "{what}");
    }
}

#[test]
fn every_frame_that_is_not_shown_is_told_of() {
    let mut traffic = Traffic::default();
    traffic.udp(0, [CLIENT, (3, 9)], b"hello");
    let packet = traffic.frames().remove(0).1;
    let told = |others: &[Vec<u8>]| {
        let frames = [ethernet(0x0800, &packet)].into_iter().chain(others.iter().cloned());
        let run = replay(&pcap::file(ETHERNET, &Vec::from_iter((0..).zip(frames))));
        assert_eq!((run.code, &run.totals()["packets"]), (Some(0), &json!(1)));
        run.err.lines().find(|line| line.contains("not shown")).map(str::to_owned)
    };
    let (arp, macsec) = (ethernet(0x0806, &[0; 28]), ethernet(0x88e5, &packet));
    assert_eq!(told(&[]), None);
    assert_eq!(
        told(&[arp.clone(), arp]).unwrap(),
        "In a, 2 frames are not shown: 2 with no IP packet, such as ARP."
    );
    assert_eq!(
        told(&[macsec, ethernet(0x0800, &packet[..10]), vec![1; 5]]).unwrap(),
        "warning: in a, 3 frames are not shown: 1 with an EtherType that is not read, such as 0x88e5; \
         2 with an IP header that is cut off or malformed"
    );
}

#[test]
fn a_file_of_unread_frames_is_not_said_to_lack_ip() {
    let refusal = |ether_type| {
        let run = replay(&pcap::file(ETHERNET, &[(0, ethernet(ether_type, &[0; 28]))]));
        assert_eq!(run.code, Some(1));
        run.err
    };
    assert!(refusal(0x0806).contains("it holds no IP packet; check the filter"));
    assert!(refusal(0x88e5).contains("1 with an EtherType that is not read, such as 0x88e5"));
}
