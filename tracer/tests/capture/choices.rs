//! Choosing a part of a capture, to write, report on or anonymize.

use std::{collections::BTreeSet, fs, process::Command};

use serde_json::Value;
use tempfile::TempDir;

use crate::{Run, unpacked};

/// A folder with the two nodes' captures, in which DNS works and then a connection fails.
struct Desk(TempDir);

impl Desk {
    fn new() -> Self {
        let folder = TempDir::new().expect("there is room");
        for name in ["near", "far"] {
            fs::write(folder.path().join(name), unpacked(name)).expect("there is room");
        }
        Self(folder)
    }

    fn run(&self, arguments: &str) -> Run {
        let mut command = Command::new(env!("CARGO_BIN_EXE_viptrace"));
        let output = command
            .args(arguments.split(' '))
            .current_dir(&self.0)
            .output()
            .expect("viptrace runs");
        let [out, err] =
            [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
        Run { code: output.status.code(), out, err }
    }

    /// The replay of what is written with this choice.
    fn cut(&self, choice: &str) -> Run {
        let written = self.run(&format!("read {choice} -w cut.pcapng --force"));
        assert_eq!(written.code, Some(0), "{choice}: {}", written.err);
        self.run("read cut.pcapng -o json")
    }

    fn size(&self, name: &str) -> Option<u64> {
        fs::metadata(self.0.path().join(name)).ok().map(|file| file.len())
    }
}

/// Each flow by its client's port.
fn flows(events: &[Value]) -> BTreeSet<u64> {
    let mut seen = BTreeSet::new();
    events
        .iter()
        .filter(|it| seen.insert(it["flow"].as_u64()))
        .filter_map(|it| it["sport"].as_u64())
        .collect()
}

fn messages(run: &Run) -> Vec<Value> {
    run.lines("finding").iter().map(|it| it["message"].clone()).collect()
}

fn of_flow(run: &Run, flow: &Value) -> Vec<Value> {
    run.lines("event").into_iter().filter(|it| it["flow"] == *flow).collect()
}

#[test]
fn the_failed_flows_keep_their_finding_and_nothing_else() {
    let desk = Desk::new();
    for files in ["near", "near far"] {
        let whole = desk.run(&format!("read {files} -o json"));
        let failed = flows(&of_flow(&whole, &whole.lines("finding")[0]["flows"][0]));
        assert!(flows(&whole.lines("event")).len() > failed.len());

        let cut = desk.cut(&format!("{files} --failed"));
        assert_eq!(flows(&cut.lines("event")), failed, "{files}");
        assert_eq!(messages(&cut), messages(&whole), "{files}");
        assert_eq!(cut.lines("summary")[0]["lost"], 0);
    }
}

#[test]
fn a_flow_is_chosen_by_number_or_by_target() {
    let desk = Desk::new();
    let whole = desk.run("read near -o json");
    let (second, cut) = (of_flow(&whole, &2.into()), desk.cut("near --flow 2"));
    assert_eq!(
        (flows(&cut.lines("event")), cut.lines("event").len()),
        (flows(&second), second.len())
    );
    assert!(desk.size("cut.pcapng") < desk.size("near"));

    let events = desk.cut("near 172.28.0.53:53").lines("event");
    assert!(!events.is_empty() && events.iter().all(|it| it["proto"] == "udp"));
    assert_eq!(events, desk.run("-r near 172.28.0.53:53 -o json").lines("event"));
}

#[test]
fn two_times_part_the_packets() {
    let desk = Desk::new();
    let times = |run: Run| -> Vec<String> {
        run.lines("event").iter().filter_map(|it| Some(it["time"].as_str()?.to_owned())).collect()
    };
    let whole = desk.run("read near -o json");
    let failing = of_flow(&whole, &whole.lines("finding")[0]["flows"][0]);
    let begun =
        failing[0]["time"].as_str().expect("a time").parse::<jiff::Timestamp>().expect("a time");
    let middle = begun - jiff::SignedDuration::from_micros(5);

    let [before, after] =
        ["until", "since"].map(|end| times(desk.cut(&format!("near --{end} {middle}"))));
    assert!(!before.is_empty() && !after.is_empty());
    assert_eq!([before, after].concat(), times(whole));
}

#[test]
fn a_report_and_an_anonymized_copy_take_the_same_choices() {
    let desk = Desk::new();
    assert!(desk.run("report near").out.contains("172.28.0.53"));
    let report = desk.run("report near --failed").out;
    assert!(report.contains("tunnel-no-reply") && !report.contains("172.28.0.53"), "{report}");

    assert_eq!(desk.run("anonymize near --failed --output public.pcapng").code, Some(0));
    let public = desk.run("read public.pcapng -o json");
    assert_eq!(flows(&public.lines("event")), flows(&desk.cut("near --failed").lines("event")));
}

#[test]
fn a_refusal_leaves_no_file() {
    let desk = Desk::new();
    fs::write(desk.0.path().join("junk.pcapng"), "no capture").expect("there is room");
    for (arguments, cause) in [
        ("read near --flow 99 -w out", "no flow 99"),
        ("read near --since 2001-01-01T00:00Z --until 2001-01-02T00:00Z -w out", "which runs from"),
        ("read near 203.0.113.9 -w out", "no flow"),
        ("read near -w near --force", "also an input"),
        ("anonymize junk.pcapng --output out", "junk.pcapng"),
    ] {
        let run = desk.run(arguments);
        assert!(run.code != Some(0) && run.err.contains(cause), "{arguments}: {}", run.err);
        assert_eq!(desk.size("out"), None, "{arguments}");
    }
}
