//! Sound files that are unusually large in some way, and pcapng's rarer blocks.

use serde_json::json;
use tracer_capture::{TraceId, Writer};
use tracer_model::{
    record::{Record, Start},
    time::Time,
};

use crate::{
    gzip,
    pcap::{self, RAW, Traffic},
    read,
};

fn block(kind: u32, words: &[u32], data: &[u8]) -> Vec<u8> {
    let mut body: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
    body.extend(data);
    body.resize(body.len().next_multiple_of(4), 0);
    let length = (body.len() as u32 + 12).to_le_bytes();
    [&kind.to_le_bytes()[..], &length, &body, &length].concat()
}

/// A section with one interface, whose options are given.
fn section(options: &[u8]) -> Vec<u8> {
    [block(0x0a0d_0d0a, &[0x1a2b_3c4d, 1, !0, !0], &[]), block(1, &[RAW, 0], options)].concat()
}

fn datagrams(count: u64, size: usize) -> Vec<pcap::Frame> {
    let mut traffic = Traffic::default();
    (0..count).for_each(|time| traffic.udp(time, [(2, 40_000), (3, 9)], &vec![0; size]));
    traffic.frames()
}

#[test]
fn a_sound_file_is_read_whole() {
    let [(_, first), (_, second)] = &datagrams(2, 10)[..] else { panic!("there are two") };
    let packet =
        |kind, data: &[u8]| block(kind, &[0, 0, 0, data.len() as u32, data.len() as u32], data);
    let long = [&first[..], &[0; 3 << 20]].concat();
    let then_second =
        |blocks: &[Vec<u8>]| [section(&[]), blocks.concat(), packet(6, second)].concat();
    let zeros = pcap::file(RAW, &datagrams(700, 65_000));
    let packed = gzip(&zeros);
    assert!(zeros.len() > 300 * packed.len());
    for (what, file, packets) in [
        ("a transfer of zeros, gzipped", packed, 700),
        ("a long packet in pcap", pcap::file(RAW, &[(0, long.clone()), (1, second.clone())]), 2),
        ("a long packet in pcapng", then_second(&[packet(6, &long)]), 2),
        ("a long block of another kind", then_second(&[block(10, &[], &long)]), 1),
        ("an obsolete packet block", then_second(&[packet(2, first)]), 2),
        ("a simple packet block", then_second(&[block(3, &[first.len() as u32], first)]), 2),
        ("a tiny unit of time", [section(&[9, 0, 1, 0, 21]), packet(6, first)].concat(), 1),
    ] {
        let run = read("a -q -o json", &[("a", &file)]);
        assert_eq!((run.code, &run.totals()["packets"]), (Some(0), &json!(packets)), "{what}");
        assert!(!run.err.contains("warning"), "{what}: {}", run.err);
    }
}

#[test]
fn a_length_beyond_the_file_is_damage() {
    let mut file = pcap::file(RAW, &datagrams(1, 10));
    let end = file.len();
    file.extend([1, 0, 5 << 20, 5 << 20].map(u32::to_le_bytes).as_flattened());
    let run = read("a", &[("a", &file)]);
    assert!(run.code == Some(1) && run.err.contains(&format!("damaged at byte {end}")), "{run:?}");
}

#[test]
fn a_file_over_a_limit_is_not_called_damaged() {
    let with_traces = |count| {
        let mut bytes = Vec::new();
        let mut writer = Writer::new(&mut bytes);
        for number in 0..count {
            let start = Start { time: Time(1), node: format!("n{number}"), ..Start::default() };
            writer.write_from(TraceId(number), &Record::Start(start)).unwrap();
        }
        drop(writer);
        read("a -q", &[("a", &bytes)])
    };
    assert_eq!(with_traces(256).code, Some(0));
    let run = with_traces(257);
    assert!(run.code == Some(1) && run.err.contains("limit of 256 traces"), "{}", run.err);
    assert!(!run.err.contains("damaged"), "{}", run.err);
}
