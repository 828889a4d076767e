//! The captures in a watch's folder, read together.

use std::{path::Path, process::Command, time::Duration};

use serde_json::{Value, json};
use tracer_capture::{ExcerptFilter, History, TraceId};
use tracer_model::{
    net::Tuple,
    record::{Fact, Record},
    time::Time,
};

use crate::{Run, decode, encode, read, records};

/// A fixture, as if a watch on a node of this name had seen it.
fn watched(fixture: &str, node: &str) -> Vec<Record> {
    let mut records = records(fixture);
    for record in &mut records {
        if let Record::Start(start) = record {
            (start.is_watch, start.node) = (true, node.to_owned());
        }
    }
    records
}

/// The time and tuple of each flow's first packet: a call and a lookup that work, and a call that fails.
fn flows(records: &[Record]) -> Vec<(Time, Tuple)> {
    let mut flows = Vec::<(Time, Tuple)>::new();
    for record in records {
        if let Record::Observation(seen) = record
            && let Some(tuple) = seen.as_first_packet().filter(|it| [443, 53].contains(&it.dport))
            && flows.iter().all(|(_, known)| known.sport != tuple.sport)
        {
            flows.push((record.time(), tuple));
        }
    }
    flows
}

fn capture(records: &[Record], flows: &[(Time, Tuple)]) -> Vec<u8> {
    let mut history = History::new(records.len());
    records.iter().for_each(|record| history.push(TraceId::default(), record));
    let tuples = flows.iter().map(|(_, tuple)| tuple.either_direction()).collect();
    let excerpt = history.excerpt(&ExcerptFilter { tuples, ..ExcerptFilter::default() });
    excerpt.ok().flatten().expect("the flows are there")
}

fn together(captures: &[Vec<u8>]) -> Run {
    let names: Vec<_> = (0..captures.len()).map(|number| format!("f{number}")).collect();
    let files: Vec<_> = names.iter().zip(captures).map(|(name, it)| (&name[..], &it[..])).collect();
    read(&format!("{} -o json", names.join(" ")), &files)
}

#[test]
fn overlapping_captures_give_one_node_and_each_packet_once() {
    let records = watched("near", "near");
    let [first, second, third] = flows(&records)[..] else { panic!("there are three flows") };
    let wanted = together(&[capture(&records, &[first, second, third])]);
    assert_eq!(wanted.totals()["findings"], json!([["tunnel-no-reply", 1]]));
    let parts = [&[third][..], &[first, third], &[second, third], &[first], &[third]];
    let run = together(&parts.map(|flows| capture(&records, flows)));
    assert_eq!(run.nodes(), ["near"]);
    assert_eq!((run.totals(), run.lines("event")), (wanted.totals(), wanted.lines("event")));

    // The second pair begin with the same record.
    for one in [[second, third], [first, second]] {
        let run = together(&[[&[first, third], &one].map(|it| capture(&records, it)).concat()]);
        assert_eq!(run.nodes(), ["near"]);
        assert_eq!(run.totals()["packets"], wanted.totals()["packets"]);
    }
}

#[test]
fn a_request_at_the_end_of_a_capture_has_not_timed_out_by_the_next() {
    let records = watched("near", "near");
    let [first, _, third] = flows(&records)[..] else { panic!("there are three flows") };
    let is_sent =
        |it: &Record| matches!(it, Record::Observation(it) if it.headers.tunnel.is_some());
    let sent = records.iter().position(|it| it.time() >= first.0 && is_sent(it)).unwrap();
    let mut later = decode(&capture(&records, &[third])).unwrap();
    let end = later.pop().unwrap();
    later.extend([Record::Tick(end.time() + Duration::from_secs(5)), end]);
    let run = together(&[capture(&records[..=sent], &[first]), encode(&later)]);
    assert_eq!(run.totals()["findings"], json!([["tunnel-no-reply", 1]]));
    assert_eq!((&run.totals()["attempts"], &run.totals()["failed"]), (&json!(2), &json!(1)));
}

#[test]
fn what_a_later_capture_lacks_of_the_node_is_gone() {
    let records = watched("near", "near");
    let [first, _, third] = flows(&records)[..] else { panic!("there are three flows") };
    let route = records.iter().find_map(|record| match record {
        Record::Fact(_, Fact::Route(route)) => Some(route.clone()),
        _ => None,
    });
    let route = route.unwrap();
    let mut without = records.clone();
    without.retain(|it| !matches!(it, Record::Fact(_, Fact::Route(other)) if *other == route));
    let removals = |later: &[Record]| {
        let file = [capture(&records, &[first]), capture(later, &[third])].concat();
        let spliced =
            tracer_capture::splice(tracer_capture::Reader::new(std::io::Cursor::new(file)));
        let facts = spliced.filter_map(|item| match item.unwrap().record {
            Record::Fact(_, fact @ Fact::RouteGone(_)) => Some(fact),
            _ => None,
        });
        facts.collect::<Vec<_>>()
    };
    assert_eq!(removals(&records), []);
    assert_eq!(removals(&without), [Fact::RouteGone(route)]);
}

#[test]
fn watches_on_two_nodes_stay_apart_though_they_have_one_name() {
    let captures = ["near", "far"].map(|fixture| encode(&watched(fixture, "node1")));
    let run = together(&[&captures[..], &captures].concat());
    assert_eq!(run.nodes(), ["node1@192.168.77.21", "node1@192.168.77.42"]);
}

#[test]
fn a_folder_that_a_release_wrote_opens_whole() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/capture/data/watch-4b76547");
    let mut viptrace = Command::new(env!("CARGO_BIN_EXE_viptrace"));
    let listing = viptrace.args(["findings", "-o", "json"]).arg(&folder).output().unwrap();
    let rows = serde_json::Deserializer::from_slice(&listing.stdout).into_iter::<Value>();
    let rows: Vec<_> = rows.map(Result::unwrap).collect();
    let listed: Vec<_> = rows.iter().map(|row| json!([row["code"], row["flows"]])).collect();
    assert_eq!(listed, [json!(["port-closed", 3]), json!(["rule-drop", 3])]);

    let captures = rows.iter().map(|row| folder.join(row["capture"].as_str().unwrap()));
    let captures: Vec<_> = captures.map(|path| std::fs::read(path).unwrap()).collect();
    let wanted = json!({"packets": 12, "flows": 6, "attempts": 6, "failed": 6, "findings": listed});
    assert_eq!(together(&captures).totals(), wanted);
}
