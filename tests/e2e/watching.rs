//! viptrace only watches: it changes nothing, hinders nobody and leaves nothing behind.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use viptrace_tests::environment::{Environment, Need};
use viptrace_tests::lab::Lab;
use viptrace_tests::tracer::Tracer;
use viptrace_tests::traffic::Symptom;

use crate::{Test, case, fetch, lab, trace};

/// The guests whose tc attachments are filters, which outlive a process.
const WITHOUT_TCX: &[Environment] = &[Environment::Linux6_1, Environment::Linux5_10];
const LINKS: [&str; 4] = ["ens5", "cbr0", "vethclient", "vethapi"];

pub(crate) fn tests() -> Vec<Test> {
    vec![
        case!(node_is_unchanged_after, Signal::SIGINT).also(Environment::EVERY_GUEST),
        case!(node_is_unchanged_after, Signal::SIGTERM).also(&[Environment::Linux6_1]),
        case!(node_is_unchanged_after, Signal::SIGHUP).also(&[Environment::Linux6_1]),
        case!(another_tc_program_keeps_working).also(&[Environment::Linux6_1]),
        case!(two_tracers_at_once).also(&[Environment::Linux6_1]),
        case!(only_a_dead_runs_filters_are_removed).needs(&[Need::TcFilters]).also(WITHOUT_TCX),
    ]
}

/// The node's rules, sysctls and promiscuous flags, which hold during a trace too.
fn configuration(lab: &Lab) -> Result<BTreeSet<String>> {
    let node = lab.node();
    let mut facts: BTreeSet<_> =
        node.run("nft --stateless --handle list ruleset")?.lines().map(String::from).collect();
    let links: Vec<Value> = serde_json::from_str(&node.run("ip -json -details link")?)?;
    facts.extend(
        links
            .iter()
            .map(|link| format!("{} {} {}", link["ifname"], link["flags"], link["promiscuity"])),
    );
    node.enter(|| {
        for legacy in ["ip_tables_names", "ip6_tables_names"] {
            let tables = fs::read_to_string(format!("/proc/thread-self/net/{legacy}"));
            facts.insert(format!("{legacy}: {}", tables.unwrap_or_default()));
        }
        for directory in ["bridge", "netfilter", "ipv4", "ipv4/conf/all", "ipv4/conf/cbr0"] {
            for entry in fs::read_dir(format!("/proc/sys/net/{directory}"))? {
                let path = entry?.path();
                let is_counter = path.ends_with("nf_conntrack_count");
                if let (false, Ok(value)) = (is_counter, fs::read_to_string(&path)) {
                    facts.insert(format!("{} = {value}", path.display()));
                }
            }
        }
        Ok(())
    })?;
    Ok(facts)
}

/// The lines of `tc filter show` that stand for a filter, each with its interface and direction.
fn filters(lab: &Lab) -> Result<BTreeSet<String>> {
    let places = LINKS
        .iter()
        .flat_map(|link| ["ingress", "egress"].map(|direction| format!("{link} {direction}")));
    let mut filters = BTreeSet::new();
    for place in places {
        let shown = lab.node().run(&format!("tc filter show dev {place}"))?;
        let lines = shown.lines().filter(|line| line.contains("handle"));
        filters.extend(lines.map(|line| format!("{place}: {line}")));
    }
    Ok(filters)
}

fn traffic_control(lab: &Lab) -> Result<BTreeSet<String>> {
    let mut facts = filters(lab)?;
    facts.extend(lab.node().run("tc qdisc show")?.lines().map(String::from));
    Ok(facts)
}

fn ensure_same(before: &BTreeSet<String>, after: &BTreeSet<String>, when: &str) -> Result<()> {
    let (gone, new) = (before - after, after - before);
    ensure!(before == after, "{when}, the node has lost {gone:#?} and gained {new:#?}");
    Ok(())
}

fn node_is_unchanged_after(signal: Signal) -> Result<()> {
    let lab = lab(Lab::kubenet)?;
    fetch(&lab)?;
    let (before, attachments) = (configuration(&lab)?, traffic_control(&lab)?);
    let mut tracer = Tracer::start(&lab, "{shop}")?;
    fetch(&lab)?;
    tracer.wait_for(&json!({"step": "undo-dnat"}))?;
    ensure_same(&before, &configuration(&lab)?, "during the trace")?;
    tracer.signal(signal)?.check_complete()?;
    ensure_same(&before, &configuration(&lab)?, "after the trace")?;
    ensure_same(&attachments, &traffic_control(&lab)?, "after the trace")
}

fn another_tc_program_keeps_working() -> Result<()> {
    let lab = lab(Lab::kubenet)?;
    // A program of one instruction, first in line as a CNI's is, that drops every packet.
    lab.node().feed(
        "tc -batch -",
        r#"qdisc add dev vethclient clsact
        filter add dev vethclient ingress pref 1 protocol ip bpf da bytecode "1,6 0 0 2""#,
    )?;
    let before = traffic_control(&lab)?;
    let trace = trace(&lab, "{shop}", |lab| {
        lab.patience.set(Duration::from_millis(1500));
        ensure!(Symptom::of(fetch(lab))? == Symptom::Silence, "the other program was bypassed");
        Ok(())
    })?;
    trace.has(json!({"step": "ingress", "interface": "vethclient", "flags": "SYN"}))?;
    trace.lacks(json!({"step": "egress"}))?;
    ensure_same(&before, &traffic_control(&lab)?, "after the trace")
}

fn two_tracers_at_once() -> Result<()> {
    let lab = lab(Lab::kubenet)?;
    let before = filters(&lab)?;
    let (first, second) = (Tracer::start(&lab, "{shop}")?, Tracer::start(&lab, "{client}")?);
    let answer = |port: u16| json!({"step": "egress", "interface": "vethclient", "dport": port});
    lab.client().port(43001).fetch("{shop}:443")?;
    first.stop()?.has(answer(43001))?;
    lab.client().port(43002).fetch("{shop}:443")?;
    let trace = second.stop()?;
    trace.has(answer(43001))?;
    trace.has(answer(43002))?;
    ensure_same(&before, &filters(&lab)?, "after both traces")
}

fn only_a_dead_runs_filters_are_removed() -> Result<()> {
    let lab = lab(Lab::kubenet)?;
    let live = Tracer::start(&lab, "{shop}")?;
    let of_the_live = filters(&lab)?;
    Tracer::start(&lab, "{shop}")?.signal(Signal::SIGKILL)?;
    ensure!(filters(&lab)?.len() > of_the_live.len(), "the killed run left no filter to remove");
    Tracer::start(&lab, "{shop}")?.stop()?;
    ensure_same(&of_the_live, &filters(&lab)?, "after the next run")?;
    fetch(&lab)?;
    live.stop()?.has(json!({"step": "egress", "interface": "vethapi"}))?;
    ensure_same(&BTreeSet::new(), &filters(&lab)?, "after the last run")
}
