//! Targets, filters, and the options that end a trace.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use serde_json::json;
use viptrace_tests::lab::{Lab, Role};
use viptrace_tests::scenario;
use viptrace_tests::tracer::Tracer;

use crate::{Test, case, fetch, lab, trace};

/// The four flows of [`mixed_traffic`], by their client's port.
const SHOP: u16 = 42001;
const DNS: u16 = 42002;
const OUTWARD: u16 = 42003;
const BETWEEN_PODS: u16 = 42004;

/// Arguments, and the flows that they select.
const SELECTIONS: &[(&str, &str, &[u16])] = &[
    ("address", "{shop}", &[SHOP]),
    ("address_and_port", "{api}:53", &[DNS]),
    ("network", "172.28.0.0/16", &[SHOP, DNS]),
    ("two_targets", "{shop} {outsider}", &[SHOP, OUTWARD]),
    ("src", "--src {client} --proto tcp", &[SHOP, OUTWARD]),
    ("dst", "--dst {outsider}", &[OUTWARD]),
    ("port", "--port 7007", &[BETWEEN_PODS]),
    ("proto", "--proto udp", &[DNS, BETWEEN_PODS]),
    ("interface", "--interface ens5", &[OUTWARD]),
    ("target_narrowed", "{client} --port 53", &[DNS]),
    ("port_range", "--port 42002-42003", &[DNS, OUTWARD]),
    ("not_port", "--port !53,!7000-7999", &[SHOP, OUTWARD]),
    ("not_proto", "{client} --proto !udp", &[SHOP, OUTWARD]),
    ("not_src", "--src !{client}", &[BETWEEN_PODS]),
    ("not_dst", "--proto tcp --dst !172.28.0.0/16", &[OUTWARD]),
    ("any_interface", "-i any", &[SHOP, DNS, OUTWARD, BETWEEN_PODS]),
    ("tcpdumps_n", "-n {outsider} --port 8443", &[OUTWARD]),
    ("bare_expression", "-nn udp and not port 7007", &[DNS]),
    ("bare_protocol", "udp", &[DNS, BETWEEN_PODS]),
    ("all", "--all", &[SHOP, DNS, OUTWARD, BETWEEN_PODS]),
];

pub(crate) fn tests() -> Vec<Test> {
    let selections = SELECTIONS.iter().map(|&(name, arguments, flows)| {
        Test::new(format!("filters::by_{name}"), move || selects(arguments, flows))
    });
    let others = [
        case!(other_traffic_gives_no_event),
        case!(drops_only),
        case!(count),
        case!(duration),
        case!(fail_on_finding),
    ];
    selections.chain(others).collect()
}

fn mixed_traffic(lab: &Lab) -> Result<()> {
    lab.client().port(SHOP).fetch("{shop}:443")?;
    lab.client().port(DNS).resolve("{resolver}:53", 1)?;
    lab.client().port(OUTWARD).fetch("{outsider}:8443")?;
    lab.from(Role::Api).port(BETWEEN_PODS).echo("{client}:7007", 10)
}

fn selects(arguments: &str, wanted: &[u16]) -> Result<()> {
    let trace = trace(&lab(Lab::with_outsider)?, arguments, mixed_traffic)?;
    let is_seen = |port: &u16| {
        [json!({"sport": port}), json!({"dport": port})]
            .iter()
            .any(|end| !trace.matching(end).is_empty())
    };
    let seen: Vec<_> = [SHOP, DNS, OUTWARD, BETWEEN_PODS].into_iter().filter(is_seen).collect();
    trace.check(seen == wanted, format_args!("wanted the flows {wanted:?}, got {seen:?}"))
}

fn other_traffic_gives_no_event() -> Result<()> {
    let trace = trace(&lab(Lab::with_outsider)?, "{departed} {shop}:444", mixed_traffic)?;
    let summary = trace.has(json!({"type": "summary", "packets": 0, "events": 0, "flows": 0}))?;
    let counts = summary["probes"].as_object().context("the summary counts no probes")?;
    trace.check(counts.values().all(|count| count == 0), "an event left the kernel")
}

fn drops_only() -> Result<()> {
    let lab = lab(Lab::routed)?;
    lab.iptables("filter", "-I FORWARD -p udp --dport 5514 -j DROP")?;
    let trace = trace(&lab, "{shop} --drops", |lab| {
        lab.client().datagrams("{shop}:514")?.send(b"never arrives")?;
        lab.client().echo("{shop}:7", 10)
    })?;
    let drop = trace.has(json!({"step": "drop", "dport": 5514, "reason": "NETFILTER_DROP"}))?;
    trace.has_only(json!({"packet": drop["packet"]}))
}

fn count() -> Result<()> {
    let lab = lab(Lab::routed)?;
    let tracer = Tracer::start(&lab, "{shop} --count 3")?;
    fetch(&lab)?;
    let trace = tracer.finish()?;
    trace.check_complete()?;
    let packets: BTreeSet<_> =
        trace.events().iter().map(|event| event["packet"].as_u64()).collect();
    trace.check(packets.len() == 3, format_args!("it shows {} packets", packets.len()))?;
    trace.has(json!({"type": "summary", "packets": 3})).map(drop)
}

fn duration() -> Result<()> {
    Tracer::start(&lab(Lab::routed)?, "{shop} --duration 1s")?.finish()?.check_complete()
}

fn fail_on_finding() -> Result<()> {
    let fault = scenario::named("same_node_reply").context("no such scenario")?;
    let lab = fault.lab()?;
    let mut tracer = Tracer::start(&lab, "{shop} --fail-on-finding")?;
    fault.provoke(&lab)?;
    // This also shows that a finding appears while the trace runs.
    tracer.wait_for(&json!({"type": "finding", "severity": "error"}))?;
    tracer.signal(Signal::SIGINT)?.has_exit_code(3)?;

    fault.mend(&lab)?;
    trace(&lab, "{shop} --fail-on-finding", fetch)?.has_exit_code(0)
}
