//! Several files of tcpdump's: the parts of a rotation, and the two ends of a call.

use serde_json::{Value, json};

use crate::{
    Run, gzip,
    pcap::{self, COOKED2, Frame, RAW, SECOND, Traffic, cooked, dns},
    read,
};

type Files = Vec<(String, Vec<u8>)>;

const CLIENT: u8 = 2;
const SERVER: u8 = 3;
const TRANSIT: u64 = 200;
const HOUR: u64 = 3600 * SECOND;

/// Over ten seconds: five slow calls, a lookup, a ping, and three calls to a port that does not answer.
fn traffic() -> Vec<Frame> {
    let mut traffic = Traffic::default();
    for call in 0..5 {
        let ends = [(CLIENT, 40_000 + call), (SERVER, 80)];
        traffic.call(u64::from(call) * 1_900_000, 400_000, ends, [b"ask", b"tell"]);
    }
    traffic.udp(10_000, [(CLIENT, 41_000), (SERVER, 53)], &dns([1, 0]));
    traffic.udp(20_000, [(SERVER, 53), (CLIENT, 41_000)], &dns([0x81, 0x80]));
    traffic.echo(30_000, [CLIENT, SERVER], true, 1);
    traffic.echo(40_000, [SERVER, CLIENT], false, 1);
    for call in 0..3 {
        let ends = [(CLIENT, 42_000 + call), (SERVER, 81)];
        traffic.unanswered_call(50_000 + u64::from(call) * 133_000, ends);
    }
    traffic.frames()
}

fn totals() -> Value {
    json!({"packets": 51, "flows": 10, "attempts": 10, "failed": 3, "findings": [["no-reply", 3]]})
}

/// The traffic as one of its two hosts has it, whose clock is so far ahead.
fn seen_by(host: u8, link_type: u32, lead: u64) -> Vec<Frame> {
    let seen = traffic().into_iter().map(|(time, packet)| {
        let is_outgoing = packet[15] == host;
        let time = time + lead + if is_outgoing { 0 } else { TRANSIT };
        (time, if link_type == COOKED2 { cooked(2, is_outgoing, &packet) } else { packet })
    });
    let mut frames: Vec<_> = seen.collect();
    frames.sort();
    frames
}

/// A file for every two seconds.
fn rotated(link_type: u32, frames: &[Frame], name: impl Fn(usize) -> String) -> Files {
    let parts = frames.chunk_by(|one, next| one.0 / (2 * SECOND) == next.0 / (2 * SECOND));
    parts.enumerate().map(|(number, part)| (name(number), pcap::file(link_type, part))).collect()
}

fn replay(files: &Files) -> Run {
    let names: Vec<_> = files.iter().map(|(name, _)| name.as_str()).collect();
    let files: Vec<_> = files.iter().map(|(name, bytes)| (name.as_str(), &bytes[..])).collect();
    read(&format!("{} -o json", names.join(" ")), &files)
}

fn whole(link_type: u32, frames: &[Frame]) -> Run {
    replay(&vec![("whole".to_owned(), pcap::file(link_type, frames))])
}

fn results(run: &Run) -> (Option<i32>, usize, Vec<Value>, Value) {
    (run.code, run.nodes().len(), run.unnamed_events(), run.totals())
}

#[test]
fn the_parts_give_what_the_whole_gives() {
    let namings: [fn(usize) -> String; 6] = [
        |number| format!("d.pcap{number}").replace("pcap0", "pcap"),
        // -W has gone round its ring.
        |number| format!("d.pcap{:02}", (number + 3) % 6),
        |number| format!("d-{}.pcap", 1_700_000_000 + 2 * number),
        |number| format!("node1-23:59:{:02}.pcap", (56 + 2 * number) % 60),
        |number| format!("{number}/d.pcap"),
        |number| format!("{}.pcap", ["mon", "tue", "wed", "thu", "fri", "sat"][number]),
    ];
    for link_type in [RAW, COOKED2] {
        let frames = seen_by(CLIENT, link_type, 0);
        let wanted = whole(link_type, &frames);
        assert_eq!(wanted.totals(), totals());
        for name in namings {
            let mut files = rotated(link_type, &frames, name);
            files[1] = (format!("{}.gz", files[1].0), gzip(&files[1].1));
            files.reverse();
            files.swap(1, 3);
            assert_eq!(results(&replay(&files)), results(&wanted), "{}", name(1));
        }
    }
}

#[test]
fn a_rotation_may_have_gaps_copies_and_empty_parts() {
    let mut frames = seen_by(CLIENT, RAW, 0);
    frames.retain(|(time, _)| !(4 * SECOND..6 * SECOND).contains(time));
    let mut files = rotated(RAW, &frames, |number| format!("d.pcap{number}"));
    files.push(("d.pcap8".to_owned(), pcap::file(RAW, &[])));
    files.push(("d.pcap1.gz".to_owned(), gzip(&files[1].1)));
    let run = replay(&files);
    assert_eq!(results(&run), results(&whole(RAW, &frames)));
    assert!(!run.err.contains("warning"), "{}", run.err);

    let joined = files[..files.len() - 1].iter().flat_map(|(_, bytes)| bytes.clone()).collect();
    assert_eq!(results(&replay(&vec![("-".to_owned(), joined)])), results(&run));
}

#[test]
fn a_broken_part_is_named_and_the_later_ones_are_read() {
    let files = rotated(RAW, &seen_by(CLIENT, RAW, 0), |number| format!("d.pcap{number}"));
    let damage = [1, 0, 5 << 20, 1].map(u32::to_le_bytes);
    for (tail, code, message) in [
        (&[1; 5][..], 0, "warning: cannot read d.pcap1: it ends in the middle of a frame"),
        (damage.as_flattened(), 1, "error: cannot read d.pcap1: it is damaged at byte"),
    ] {
        let mut files = files.clone();
        files[1].1.extend(tail);
        let run = replay(&files);
        assert_eq!((run.code, run.totals()), (Some(code), totals()));
        assert!(run.err.contains(message), "{}", run.err);
    }
}

#[test]
#[cfg(unix)]
fn parts_may_outnumber_the_descriptors() {
    let folder = tempfile::tempdir().unwrap();
    for (number, frame) in seen_by(CLIENT, RAW, 0).into_iter().enumerate() {
        let path = folder.path().join(format!("d.pcap{number}"));
        std::fs::write(path, pcap::file(RAW, &[frame])).unwrap();
    }
    let script = r#"ulimit -n 16 && exec "$0" read d.pcap* -q -o json"#;
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", script, env!("CARGO_BIN_EXE_viptrace")]).current_dir(&folder);
    let output = shell.output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert_eq!(Run { code: output.status.code(), out, err }.totals(), totals());
}

#[test]
fn two_ends_stay_two_nodes_and_count_each_call_once() {
    let namings: [fn(u8, usize) -> String; 5] = [
        |host, number| format!("node{host}-{}.pcap", 1_700_000_000 + 2 * number),
        |host, number| format!("{}-10.0.0.1{host}.pcap", 1_700_000_000 + 2 * number),
        |host, number| format!("{host}/d.pcap{number}"),
        |host, number| format!("n{host}-part{number}.pcap"),
        |host, number| format!("n{host}{number}"),
    ];
    for types in [[RAW, RAW], [COOKED2, COOKED2], [RAW, COOKED2], [COOKED2, RAW]] {
        for lead in [0, 700_000, HOUR] {
            let ends = [(CLIENT, types[0], 0), (SERVER, types[1], lead)];
            let ends = ends.map(|(host, kind, lead)| (host, kind, seen_by(host, kind, lead)));
            let unrotated = ends.iter().map(|(host, kind, frames)| {
                (format!("10.0.0.1{host}.pcap"), pcap::file(*kind, frames))
            });
            let rotations = namings.map(|name| {
                let parts = ends.iter().map(|(host, kind, frames)| {
                    rotated(*kind, frames, |number| name(*host, number))
                });
                parts.flatten().collect::<Files>()
            });
            for files in rotations.into_iter().chain([unrotated.collect()]) {
                let run = replay(&files);
                let case = format!("{types:?} {lead} {}", files[0].0);
                assert_eq!((run.nodes().len(), run.totals()), (2, totals()), "{case}");
                assert_eq!(run.err.contains("clock"), lead > 0, "{case}: {}", run.err);
            }
        }
    }
}

#[test]
fn a_call_through_a_service_counts_once() {
    let mut at_client = seen_by(CLIENT, RAW, 0);
    for (_, packet) in &mut at_client {
        let server_at = if packet[15] == SERVER { 15 } else { 19 };
        packet[server_at] = 96;
    }
    let files = [("client", at_client), ("server", seen_by(SERVER, RAW, 0))];
    let files = files.map(|(name, frames)| (name.to_owned(), pcap::file(RAW, &frames)));
    assert_eq!(replay(&files.into()).totals(), totals());
}

#[test]
fn a_fault_is_one_finding_though_one_end_stops_first() {
    let mut traffic = Traffic::default();
    for call in 0..2 {
        let ends = [(CLIENT, 42_000 + call), (SERVER, 81)];
        traffic.tcp(u64::from(call) * 20 * SECOND, ends, [u32::from(call) + 7, 0], 0x02, b"");
    }
    let until = |end: u64| {
        let mut frames = traffic.frames();
        let mut other = Traffic::default();
        other.udp(end, [(CLIENT, 41_000), (SERVER, 9)], &end.to_be_bytes());
        frames.extend(other.frames());
        pcap::file(RAW, &frames)
    };
    for ends in [[30 * SECOND, 30 * SECOND], [30 * SECOND, 21 * SECOND + 50_000]] {
        let files = ["client", "server"].map(str::to_owned).into_iter().zip(ends.map(until));
        let mut files: Files = files.collect();
        // The server's first packet has a time of its own, or the file would pass for a copy.
        files[1].1[28] = 50;
        assert_eq!(replay(&files).totals()["findings"], json!([["no-reply", 2]]), "{ends:?}");
    }
}

#[test]
fn unrelated_files_are_different_nodes() {
    let call = |time, client| {
        let mut traffic = Traffic::default();
        traffic.call(time, 100, [(client, 40_000 + u16::from(client)), (SERVER, 80)], [b"a", b"b"]);
        pcap::file(RAW, &traffic.frames())
    };
    for (names, later) in [(["a.pcap", "b.pcap"], HOUR), (["d.pcap0", "d.pcap1"], 50)] {
        let files = vec![(names[0].to_owned(), call(0, 7)), (names[1].to_owned(), call(later, 8))];
        let run = replay(&files);
        assert_eq!((run.nodes().len(), &run.totals()["attempts"]), (2, &json!(2)), "{names:?}");
    }
}
