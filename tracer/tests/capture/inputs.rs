//! Files as people pass them on, and arguments as they type them.

use tracer_model::record::{Ending, LossCause, Record};

use crate::{blocks, decode, encode, gzip, holds, read, records, replaced, unpacked, word};

/// As a big-endian machine would save it.
fn big_endian(bytes: &[u8]) -> Vec<u8> {
    let turn = |block: &[u8]| {
        let (fields, data): (&[usize], _) = match word(block, 0) {
            1 => (&[4, 4, 2, 2, 4], 0),
            6 => (&[4; 7], word(block, 20).next_multiple_of(4)),
            _ => (&[4, 4, 4, 2, 2, 8], 0),
        };
        let (mut turned, mut at) = (block.to_vec(), 0);
        for size in fields {
            turned[at..at + size].reverse();
            at += size;
        }
        at += data;
        while at < block.len() - 4 {
            turned[at..at + 4].chunks_mut(2).for_each(<[u8]>::reverse);
            at += 4 + (word(block, at) >> 16).next_multiple_of(4);
        }
        turned[at..].reverse();
        turned
    };
    blocks(bytes).into_iter().flat_map(turn).collect()
}

#[test]
fn every_form_of_a_file_gives_the_same() {
    let file = unpacked("near");
    let wanted = read("a -o json", &[("a", &file)]);
    assert!(wanted.code == Some(0) && wanted.lines("event").len() > 50);
    let (first, second) = file.split_at(5000);
    let mut shuffled = blocks(&file);
    let packets = shuffled.iter().position(|block| word(block, 0) == 6).unwrap();
    shuffled[packets..].chunks_mut(7).for_each(<[_]>::reverse);
    let unknown_block = [0xad, 0xb, 0, 0, 16, 0, 0, 0, 1, 2, 3, 4, 16, 0, 0, 0];
    for (form, arguments, bytes) in [
        ("gzipped", "b", gzip(&file)),
        ("gzipped in pieces", "b", [gzip(first), gzip(second)].concat()),
        ("on standard input", "-", file.clone()),
        ("gzipped on standard input", "-", gzip(&file)),
        ("named twice", "a a ./a", Vec::new()),
        ("with a copy", "a b", gzip(&file)),
        ("after a copy that is cut short", "b a", file[..file.len() / 2].to_vec()),
        ("joined to itself", "b", file.repeat(2)),
        ("big-endian", "b", big_endian(&file)),
        ("out of order", "b", shuffled.concat()),
        ("with zeros after it", "b", [&file[..], &[0; 4096]].concat()),
        ("with an unknown block", "b", blocks(&file).join(&unknown_block[..])),
        ("with an added field", "b", replaced(&file, r#""hairpin":null"#, r#""novelty":null"#)),
    ] {
        let name = if arguments == "-" { "-" } else { "b" };
        assert_eq!(
            read(&format!("{arguments} -o json"), &[("a", &file), (name, &bytes)]),
            wanted,
            "{form}"
        );
    }
}

#[test]
fn a_file_that_is_no_capture_is_refused_with_the_cause() {
    let file = unpacked("near");
    let without = |text: &str| {
        blocks(&file).into_iter().filter(|it| !holds(it, text)).collect::<Vec<_>>().concat()
    };
    let mut oversized = file.clone();
    oversized[word(&file, 4) + 4..][..4].copy_from_slice(&0x7fff_fff0_u32.to_le_bytes());
    let through_a_terminal =
        file.split(|&byte| byte == b'\n').collect::<Vec<_>>().join(&b"\r\n"[..]);
    for (bytes, cause) in [
        (Vec::new(), "it is empty"),
        (
            b"\xd4\xc3\xb2\xa1\x02\0\x04\0\0\0\0\0\0\0\0\0\0\0\x04\0\x01\0\0\0".to_vec(),
            "no IP packet",
        ),
        (replaced(&file, "viptrace1:", "elsewhere "), "lost its packet comments"),
        (replaced(&file, "viptrace1:", "viptrace2:"), "version 2 of the capture format"),
        (br#"{"type":"ready","format":1}"#.to_vec(), "it is JSON"),
        (b"PK\x03\x04 and so on".to_vec(), "zip archive"),
        (gzip(&gzip(&file)), "compressed twice"),
        (through_a_terminal, "passed on as text"),
        (file[..600].to_vec(), "cut short before the trace began"),
        (without("note: "), "display filter"),
        (oversized, "claims 2147483632 bytes"),
        (replaced(&file, r#"{"fact":"#, r#"{"fact";"#), "a note cannot be read"),
    ] {
        let run = read("x.pcapng", &[("x.pcapng", &bytes)]);
        assert_eq!((run.code, &*run.out), (Some(1), ""), "{cause}");
        assert!(
            run.err.starts_with("error: cannot read x.pcapng: ") && run.err.contains(cause),
            "{}",
            run.err
        );
    }
}

#[test]
fn a_file_cut_anywhere_gives_what_came_before() {
    let (file, whole) = (unpacked("near"), records("near"));
    let started = blocks(&file)
        .into_iter()
        .take_while(|block| !holds(block, "note: tick"))
        .map(<[u8]>::len)
        .sum();
    for length in (started..file.len()).step_by(397) {
        let mut got = decode(&file[..length]).unwrap();
        assert!(matches!(got.pop(), Some(Record::End(end)) if end.ending == Ending::CutShort));
        assert_eq!(got, whole[..got.len()]);
    }
    assert_eq!(decode(&file[..file.len() - 1]).unwrap().len(), whole.len());
    let packed = gzip(&file);
    let run = read("a", &[("a", &packed[..packed.len() * 9 / 10])]);
    assert!(
        run.code == Some(0) && run.out.contains("dnat") && run.err.contains("cut short"),
        "{run:?}"
    );
}

#[test]
fn damage_late_in_a_file_loses_nothing_before_it() {
    let mut file = unpacked("near");
    let last = file.len() - blocks(&file).last().unwrap().len();
    file[last + 4] ^= 1;
    let run = read("a", &[("a", &file)]);
    assert!(run.code == Some(1) && run.out.contains("dnat"), "{run:?}");
    assert!(run.err.contains(&format!("damaged at byte {last}")), "{}", run.err);
}

#[test]
fn frames_that_are_gone_or_too_new_count_as_lost() {
    let file = unpacked("near");
    let (gone, kept): (Vec<_>, Vec<_>) =
        blocks(&file).into_iter().partition(|it| holds(it, "egress cbr0"));
    let ticks = blocks(&file).into_iter().filter(|it| holds(it, "note: tick")).count();
    for (bytes, count) in
        [(kept.concat(), gone.len()), (replaced(&file, r#"{"tick""#, r#"{"tock""#), ticks)]
    {
        let losses = decode(&bytes).unwrap().into_iter().filter_map(|record| match record {
            Record::Lost(lost) if lost.cause == LossCause::Capture => Some(lost.count as usize),
            _ => None,
        });
        assert!(count > 0 && losses.sum::<usize>() == count);
    }
}

#[test]
fn a_strangers_names_stay_text() {
    let mut file = unpacked("near");
    for (old, new) in
        [("vethclient", r"\u001b[2Jx"), ("retail", r"\u009b"), ("KUBE-SEP", r"\u001b]0")]
    {
        file = replaced(&file, old, new);
    }
    let mut records = decode(&file).unwrap();
    for record in &mut records {
        if let Record::Start(start) = record {
            (start.node, start.kernel, start.subject) =
                ["\x1b[31m", "\r\x07", "\u{202e}\n"].map(String::from).into();
        }
    }
    let run = read("a far -v", &[("a", &encode(&records)), ("far", &unpacked("far"))]);
    assert!(run.out.contains(r"\u{1b}[2Jx") && run.out.contains(r"on \u{1b}[31m"), "{run:?}");
    let acts = |letter: char| (letter.is_control() && letter != '\n') || letter == '\u{202e}';
    assert!(!run.out.contains(acts) && !run.err.contains(acts));
}

#[test]
fn targets_and_files_are_told_apart() {
    let file = unpacked("near");
    let files = [("a", &file[..]), ("172.28.0.53", &file), ("shop", b"no capture")];
    let ports = |arguments: &str| {
        let events = read(&format!("{arguments} -o json"), &files).lines("event");
        let has = |port: u16| events.iter().any(|event| event["dport"] == port);
        [443, 8443, 53].into_iter().filter(|&port| has(port)).collect::<Vec<_>>()
    };
    for (arguments, wanted) in [
        ("a 172.28.9.9", &[443, 8443][..]),
        ("172.28.9.9 a", &[443, 8443]),
        ("a svc/shop -n retail", &[443, 8443]),
        ("a shop", &[443, 8443]),
        ("a shop.retail.svc.cluster.local", &[443, 8443]),
        ("172.28.0.53", &[443, 8443, 53]),
        ("172.28.0.53 172.28.0.53/32", &[53]),
        ("a --proto udp --port 53", &[53]),
        ("a 203.0.113.9", &[]),
    ] {
        assert_eq!(ports(arguments), wanted, "{arguments}");
    }
    for (arguments, code, cause) in [
        ("a svc/shoq", 1, "did you mean svc/retail/shop"),
        ("a pod/nothing-like-it", 1, "is not named in the capture"),
        ("a -i eth9", 2, "no interface \"eth9\""),
        ("a 172.28.9.300", 2, "172.28.9.300"),
        ("a b.pcapng", 1, "cannot read b.pcapng"),
        ("trace", 1, "cannot read trace"),
        (".", 1, "directory"),
    ] {
        let run = read(arguments, &files);
        assert!(run.code == Some(code) && run.err.contains(cause), "{arguments}: {run:?}");
    }
}

#[test]
fn one_bad_file_among_many_is_a_warning() {
    let file = unpacked("near");
    let wanted = read("a -o json", &[("a", &file)]);
    for bad in [&b""[..], b"no capture", &file[..600]] {
        let run = read("a b.pcapng -o json", &[("a", &file), ("b.pcapng", bad)]);
        assert_eq!((run.code, &run.out), (Some(0), &wanted.out), "{}", run.err);
        assert!(run.err.contains("warning") && run.err.contains("b.pcapng"), "{}", run.err);
    }
}

#[test]
fn a_mistake_in_an_expression_is_pointed_at() {
    let file = unpacked("near");
    for (expression, mark) in [
        ("tcp prot 80", "    ^^^^"),
        ("tcp port 80 and", "               ^"),
        ("tcp and and port 80", "        ^^^"),
        ("port nosuchport or udp", "     ^^^^^^^^^^"),
        ("( tcp or udp ) ) and port 1", "               ^"),
        ("tcp[13 = 2", "       ^"),
    ] {
        let run = read(&format!("a {expression}"), &[("a", &file)]);
        if cfg!(libpcap) {
            assert!(run.err.contains(&format!("\n  {expression}\n  {mark}\n")), "{}", run.err);
        } else {
            assert!(run.err.contains("install libpcap-dev"), "{}", run.err);
        }
        assert_eq!(run.code, Some(2));
    }
}
