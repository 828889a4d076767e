//! The promise that every release opens version 1. The files are never to be made again.

use std::collections::BTreeMap;

use serde_json::json;
use tracer_model::{record::*, time::Time};

use crate::{read, records, unpacked};

#[test]
fn every_kind_of_record_is_read() {
    let mut counts = BTreeMap::new();
    for record in records("version1") {
        let kind = match record {
            Record::Start(_) => "start",
            Record::Observation(_) => "observation",
            Record::NatChoice(_) => "nat-choice",
            Record::Call(_) | Record::SamplingEnd(_) | Record::FailedRequest(_) => "call",
            Record::Neighbour(_) => "neighbour",
            Record::Fact(..) => "fact",
            Record::Snapshot(..) => "snapshot",
            Record::Lost(_) => "lost",
            Record::Tick(_) => "tick",
            Record::End(_) => "end",
        };
        *counts.entry(kind).or_insert(0) += 1;
    }
    let wanted = [
        ("start", 1),
        ("observation", 116),
        ("nat-choice", 2),
        ("fact", 56),
        ("lost", 1),
        ("tick", 81),
        ("end", 1),
    ];
    assert_eq!(counts, wanted.into());
    let Some(Record::End(end)) = records("near").pop() else { panic!("it has no end") };
    assert!(end.ending == Ending::Finished && end.offered > 0 && end.offered == end.delivered);
}

#[test]
fn a_observations_fields_are_where_they_were() {
    let observations: Vec<_> = records("version1")
        .into_iter()
        .filter_map(|record| if let Record::Observation(it) = record { Some(it) } else { None })
        .collect();
    let Observation { context: first, headers, .. } = &observations[0];
    assert_eq!((first.time, &first.point), (Time(1_798_191_202_133_196_106), &Point::Ingress));
    assert_eq!(first.macs.map(|macs| macs.src.to_string()).as_deref(), Some("ba:71:4d:44:ce:7d"));
    assert_eq!(headers.tuple.to_string(), "100.72.5.34:42447 → 172.28.9.9:443");

    let entry = observations
        .iter()
        .find_map(|it| it.context.tracking.entry().filter(|it| it.is_reply))
        .unwrap();
    assert_eq!(
        (entry.state, entry.confirmed, entry.original),
        (CtEntryState::Established, true, headers.tuple)
    );
    assert_eq!(entry.reply.to_string(), "100.72.9.73:8443 → 100.72.5.34:42447");
}

#[test]
fn it_replays() {
    let run = read("a -o json", &[("a", &unpacked("version1"))]);
    assert_eq!((run.code, &run.lines("ready")[0]["node"]), (Some(0), &json!("worker-1")));
    let events = run.lines("event");
    for (pointer, value) in [
        ("/rule/comment", json!("retail/shop:https")),
        ("/rule/basis", json!("observed")),
        ("/dst_name", json!("retail/shop")),
        ("/interface", json!("flannel.7")),
        ("/vni", json!(7)),
        ("/dns/answers/0", json!("172.28.9.9")),
        ("/reason", json!("invalid tcp flag combination")),
        ("/reason", json!("NETFILTER_DROP")),
        ("/ipvs/scheduler", json!("rr")),
    ] {
        assert!(events.iter().any(|event| event.pointer(pointer) == Some(&value)), "{pointer}");
    }
    assert!(run.lines("finding").iter().any(|finding| finding["code"] == "rule-drop"));
    assert_eq!(run.lines("summary")[0]["lost"], 63_030);
}
