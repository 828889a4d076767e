//! Two nodes' traces: a connection and a DNS query that work, and then a connection that the network
//! between them drops.

use std::{collections::BTreeMap, io, sync::mpsc, time::Duration};

use serde_json::{Value, json};
use tracer_analysis::DriverOptions;
use tracer_capture::Error;
use tracer_model::{
    record::{End, Ending, LossCause, LostEvents, Record, View},
    time::Time,
};
use tracer_output::Json;
use tracer_replay::RecordSource;

use crate::{Run, blocks, encode, read, records, unpacked, word};

const NEVER_REACHED: &str = "packets left near in VXLAN, and never reached far";

fn shifted(bytes: &[u8], millis: i64) -> Vec<u8> {
    let shift = |block: &[u8]| {
        let mut block = block.to_vec();
        if word(&block, 0) == 6 {
            let time =
                ((word(&block, 12) as i64) << 32 | word(&block, 16) as i64) + millis * 1_000_000;
            block[12..20].copy_from_slice(&time.rotate_left(32).to_le_bytes());
        }
        block
    };
    blocks(bytes).into_iter().flat_map(shift).collect()
}

fn story(far: &[u8], more: &str) -> Run {
    read(
        &format!("near far 172.28.0.0/16 -o json {more}"),
        &[("near", &unpacked("near")), ("far", far)],
    )
}

fn steps_by_node(run: &Run) -> Vec<[Value; 4]> {
    run.lines("event")
        .iter()
        .map(|event| ["flow", "packet", "node", "step"].map(|it| event[it].clone()))
        .collect()
}

/// Each finding as it was last written.
fn findings(run: &Run) -> Vec<Value> {
    let by_id = run.lines("finding").into_iter().map(|finding| (finding["id"].as_u64(), finding));
    by_id.collect::<BTreeMap<_, _>>().into_values().collect()
}

fn verdicts(run: &Run) -> Vec<Value> {
    findings(run).iter().map(|finding| json!([finding["message"], finding["basis"]])).collect()
}

#[test]
fn the_story_does_not_depend_on_the_clocks() {
    let wanted = story(&unpacked("far"), "");
    assert_eq!(verdicts(&wanted), [json!([NEVER_REACHED, "observed"])]);
    let mut first: Vec<_> = steps_by_node(&wanted)
        .into_iter()
        .filter(|step| step[1] == 1)
        .map(|step| step[2].clone())
        .collect();
    first.dedup();
    assert_eq!(first, ["near", "far"]);
    assert!(!wanted.err.contains("clock"));
    for (millis, notice) in
        [(-2500, "2.500 s behind"), (20, "0.020 s ahead of"), (3_600_000, "3600.000 s ahead of")]
    {
        let run = story(&shifted(&unpacked("far"), millis), "");
        assert_eq!(
            (steps_by_node(&run), verdicts(&run)),
            (steps_by_node(&wanted), verdicts(&wanted)),
            "{millis}"
        );
        assert!(run.err.contains(notice), "{}", run.err);
    }
}

#[test]
fn a_packet_counts_once() {
    let run = story(&unpacked("far"), "--count 2");
    assert_eq!(run.lines("summary")[0]["packets"], 2);
    let mut seen: Vec<_> =
        steps_by_node(&run).into_iter().map(|[_, packet, node, _]| json!([packet, node])).collect();
    seen.dedup();
    assert_eq!(
        seen,
        [json!([1, "near"]), json!([1, "far"]), json!([2, "far"]), json!([2, "near"])]
    );
}

#[test]
fn absence_proves_less_where_the_receiver_may_have_missed_it() {
    let mut far = records("far");
    let end = far.pop().unwrap();
    let lost = Record::Lost(LostEvents {
        time: end.time(),
        within: None,
        count: 1,
        cause: LossCause::RingBuffer,
    });
    let lossy = [&far[..], &[lost, end]].concat();
    assert_eq!(verdicts(&story(&encode(&lossy), "")), [json!([NEVER_REACHED, "inferred"])]);

    let is_answer =
        |record: &Record| matches!(record, Record::Observation(it) if it.headers.is_dns());
    far.truncate(far.iter().rposition(is_answer).unwrap() + 1);
    let finding = findings(&story(&encode(&far), "")).remove(0);
    assert!(finding["message"].as_str().unwrap().ends_with("nothing came back"));
    assert!(
        finding["evidence"].to_string().contains("far, was not being traced then"),
        "{finding}"
    );
}

/// When one of the story's flows took a step.
fn times(flow: u64, step: &str) -> Vec<Time> {
    let events = story(&unpacked("far"), "").lines("event");
    let events = events.iter().filter(|it| it["flow"] == flow && it["step"] == step);
    let parsed = events.filter_map(|it| it["time"].as_str()?.parse::<jiff::Timestamp>().ok());
    parsed.map(|time| Time(time.as_nanosecond() as u64)).collect()
}

/// A node's capture, had its trace been stopped then.
fn stopped(node: &str, end: Time) -> Vec<u8> {
    let mut records = records(node);
    records.retain(|record| record.time() < end);
    records.push(Record::End(End::early(end, Ending::Finished)));
    encode(&records)
}

#[test]
fn a_packet_is_missed_though_its_retransmission_left_after_the_receiver_stopped() {
    let [first, _again] = times(3, "encap")[..] else { panic!("the SYN is sent twice") };
    let verdicts_if_stopped =
        |millis| verdicts(&story(&stopped("far", first + Duration::from_millis(millis)), ""));
    assert_eq!(verdicts_if_stopped(500), [json!([NEVER_REACHED, "observed"])]);
    // The first may still have been on its way.
    let too_soon = verdicts_if_stopped(1);
    assert!(too_soon.len() == 1 && too_soon[0][0] != NEVER_REACHED, "{too_soon:?}");
}

#[test]
fn the_last_packets_before_a_trace_ends_keep_their_order() {
    let of_first_flow =
        |run| Vec::from_iter(steps_by_node(&run).into_iter().filter(|step| step[0] == 1));
    let wanted = of_first_flow(story(&unpacked("far"), ""));
    let end = *times(1, "deliver").last().unwrap() + Duration::from_millis(5);
    let (near, far) = (stopped("near", end), stopped("far", end));
    for (near, far) in [(&near, &far), (&near, &unpacked("far")), (&unpacked("near"), &far)] {
        let run = read("near far 172.28.0.0/16 -o json", &[("near", near), ("far", far)]);
        assert_eq!(of_first_flow(run), wanted);
    }
}

#[test]
fn nodes_of_one_name_are_told_apart() {
    let mut far = records("far");
    far.iter_mut().for_each(|record| {
        if let Record::Start(start) = record {
            start.node = "near".into()
        }
    });
    let names: Vec<_> =
        story(&encode(&far), "").lines("ready").iter().map(|it| it["node"].clone()).collect();
    assert_eq!(names, ["near@192.168.77.21", "near@192.168.77.42"]);
}

#[test]
fn two_traces_in_one_file_give_the_story_of_two_files() {
    let joined = [unpacked("near"), unpacked("far")].concat();
    let run = read("a 172.28.0.0/16 -o json", &[("a", &joined)]);
    assert_eq!(steps_by_node(&run), steps_by_node(&story(&unpacked("far"), "")));
}

#[test]
fn a_trace_that_turns_up_late_in_a_file_gets_numbers_of_its_own() {
    let mut near = records("near");
    let end = near.pop().unwrap();
    let idle = (1..100).map(|seconds| Record::Tick(end.time() + Duration::from_secs(seconds)));
    let near = encode(&near.into_iter().chain(idle).chain([end.clone()]).collect::<Vec<_>>());
    let run = read("a -o json", &[("a", &[near, shifted(&unpacked("far"), 200_000)].concat())]);
    let mut flows: Vec<_> =
        steps_by_node(&run).into_iter().map(|[flow, _, node, _]| (flow.as_u64(), node)).collect();
    flows.sort_by_key(|(flow, _)| *flow);
    flows.dedup();
    let nodes: Vec<_> = flows.iter().map(|(_, node)| node.clone()).collect();
    assert_eq!(nodes, ["near", "near", "near", "far", "far"]);
    let summaries = run.lines("summary");
    assert_eq!((summaries.len(), &summaries[0]["flows"], findings(&run).len()), (1, &json!(5), 1));
}

#[test]
fn a_live_source_that_fails_or_stalls_leaves_the_others_be() {
    let (stall, stalled) = mpsc::channel();
    /// Lets the stalled source end only once packets of the others have been shown.
    struct Out(Vec<u8>, Option<mpsc::Sender<Result<Record, Error>>>);
    impl io::Write for Out {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0.write(bytes)
        }
        fn flush(&mut self) -> io::Result<()> {
            self.1.take_if(|_| crate::holds(&self.0, r#""dns""#));
            Ok(())
        }
    }
    let broken = [Err(Error::Io(io::Error::other("the pod is gone")))];
    let sources = vec![
        RecordSource::live("one", records("near").into_iter().map(Ok)),
        RecordSource::live("two", broken.into_iter()),
        RecordSource::live("three", stalled.into_iter()),
        RecordSource::live("four", records("far").into_iter().map(Ok)),
    ];
    let (mut out, mut notices) = (Out(Vec::new(), Some(stall)), Vec::new());
    let replayed = tracer_replay::run(
        sources,
        DriverOptions::default(),
        &mut Json::new(&mut out),
        &mut |message: tracer_replay::ReplayMessage| notices.push(message.to_string()),
    );
    assert!(replayed.is_ok_and(|replayed| (
        replayed.status.nodes,
        replayed.failed,
        replayed.status.has_error
    ) == (2, 2, true)));
    assert_eq!(
        notices,
        ["error: cannot read two: the pod is gone", "error: cannot read three: it is empty"]
    );
    assert!(crate::holds(&out.0, NEVER_REACHED));
}

/// The plugin notes its count in each node's start, for the capture's sake.
#[test]
fn a_count_ends_a_lone_live_source_that_has_the_same_count() {
    let view = View { limit: Some(2), ..View::default() };
    let mut records = records("near");
    for record in &mut records {
        if let Record::Start(start) = record {
            start.view = view;
        }
    }
    let never = [Err(Error::Io(io::Error::other("read to the end")))];
    records.pop_if(|record| matches!(record, Record::End(_))).unwrap();
    let source = RecordSource::live("near", records.into_iter().map(Ok).chain(never));
    let options = DriverOptions { view, ..DriverOptions::default() };
    let replayed =
        tracer_replay::run(vec![source], options, &mut Json::new(io::sink()), &mut |_| ());
    assert_eq!(replayed.unwrap().failed, 0);
}
