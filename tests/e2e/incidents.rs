//! Findings over time, and the counts behind them.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use viptrace_tests::capture::Folder;
use viptrace_tests::lab::{Attachment, Lab, Role};
use viptrace_tests::proxy::Rules;
use viptrace_tests::trace::Trace;
use viptrace_tests::tracer::Tracer;
use viptrace_tests::traffic::{Client, Load, Server, dns};

use crate::{Test, case, fetch, lab};

const STEP: Duration = Duration::from_millis(250);

pub(crate) fn tests() -> Vec<Test> {
    vec![
        case!(a_warning_does_not_hide_a_later_error),
        case!(one_way_udp_is_judged_again),
        case!(two_outages_are_two_findings),
        case!(a_steady_rate_of_failures_is_one_finding),
        case!(others_resolve_a_clients_fault_only_once_it_has_gone),
        case!(others_resolve_a_servers_fault),
        case!(a_late_answer_withdraws_the_error),
        case!(a_scan_is_one_finding),
        case!(a_few_closed_ports_are_a_finding_each),
        case!(a_dead_backend_is_given_no_answers),
        case!(a_drop_inside_a_pod_is_one_row),
        case!(a_storm_gives_a_finding_and_true_counts),
    ]
}

fn count(record: &Value, name: &str) -> u64 {
    record[name].as_u64().unwrap_or_default()
}

/// The summary's backends, each of whose attempts has to be accounted for.
fn backends(trace: &Trace) -> Result<&[Value]> {
    let rows = trace.has(json!({"type": "summary"}))?["backends"].as_array().context("no table")?;
    for row in rows {
        let sum = count(row, "answered") + count(row, "failed") + count(row, "open");
        trace.check(count(row, "attempts") == sum, format_args!("{row} does not add up"))?;
    }
    Ok(rows)
}

fn a_warning_does_not_hide_a_later_error() -> Result<()> {
    let lab = lab(Lab::routed)?;
    let first_syn = "-p tcp --syn -m statistic --mode nth --every 1000 --packet 0";
    lab.iptables("filter", &format!("-I FORWARD {first_syn} -j DROP"))?;
    let mut tracer = Tracer::start(&lab, "{shop} --fail-on-finding")?;
    let mut connection = lab.client().connect("{shop}:443")?;
    connection.exchange(100)?;
    tracer.wait_for(&json!({"code": "rule-drop", "evidence": ["*in the end*"]}))?;

    lab.iptables("filter", "-I FORWARD -p tcp --dport 8443 -j DROP")?;
    connection.set_patience(STEP)?;
    ensure!(connection.exchange(100).is_err(), "the second rule dropped nothing");
    tracer.wait_for(&json!({"code": "rule-drop", "severity": "error"}))?;
    let trace = tracer.signal(Signal::SIGINT)?;
    trace.has_exit_code(3)?;
    trace.lacks(json!({"severity": "error", "evidence": ["*in the end*"]}))
}

fn one_way_udp_is_judged_again() -> Result<()> {
    let lab = lab(Lab::routed)?;
    lab.iptables("filter", "-I FORWARD -p udp --dport 5514 -j DROP")?;
    let mut tracer = Tracer::start(&lab, "{shop}")?;
    let log = lab.client().datagrams("{shop}:514")?;
    log.send(b"first")?;
    tracer.wait_for(&json!({"code": "rule-drop", "severity": "error"}))?;
    lab.node().ip("route replace blackhole {api}")?;
    thread::sleep(STEP);
    log.send(b"second")?;
    tracer.wait_for(&json!({"code": "no-route", "severity": "error"}))?;
    let trace = tracer.stop()?;
    trace.has(json!({"code": "no-route", "flows": [1]}))?;
    trace.lacks(json!({"type": "finding", "fix": "*--node-ip*"}))
}

fn two_outages_are_two_findings() -> Result<()> {
    const RULE: &str = "FORWARD -p udp --dport 53 -j DROP";
    let lab = lab(Lab::routed)?;
    let folder = Folder::new(&lab)?;
    let tracer = Tracer::start(&lab, &format!("{{resolver}} {}", folder.write("trace")))?;
    let outage = || {
        lab.iptables("filter", &format!("-I {RULE}"))?;
        for _ in 0..12 {
            let answer = Client::new(lab.host(Role::Client), STEP).resolve("{resolver}:53", 1);
            ensure!(answer.is_err(), "the rule dropped nothing");
        }
        lab.iptables("filter", &format!("-D {RULE}"))
    };
    outage()?;
    for _ in 0..48 {
        lab.client().resolve("{resolver}:53", 1)?;
        thread::sleep(STEP);
    }
    outage()?;
    let trace = tracer.stop()?;

    let alarms = trace.alarms();
    let [first, second] = alarms[..] else { return trace.check(false, "wanted two findings") };
    let resolved = trace.has(json!({"type": "resolved", "id": first["id"], "count": 12}))?;
    trace.has(json!({"type": "finding", "id": second["id"], "code": "rule-drop"}))?;
    trace.lacks(json!({"type": "resolved", "id": second["id"]}))?;
    let times =
        [&first["first_seen"], &first["last_seen"], &resolved["time"], &second["first_seen"]];
    let times = times.map(Value::as_str);
    trace.check(times[0].is_some() && times.is_sorted(), "the times are out of order")?;
    folder.replays_as("trace", &trace)
}

/// Calls four times a second for a second longer than it takes to resolve an outage.
fn keep_calling(mut call: impl FnMut() -> Result<()>) -> Result<()> {
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(6) {
        call()?;
        thread::sleep(STEP);
    }
    Ok(())
}

fn a_steady_rate_of_failures_is_one_finding() -> Result<()> {
    let lab = lab(Lab::routed)?;
    lab.iptables("filter", "-I FORWARD -p tcp --sport 21000:21001 -j REJECT")?;
    let tracer = Tracer::start(&lab, "{shop}")?;
    fetch(&lab)?;
    for port in [21000, 21001] {
        ensure!(lab.client().port(port).fetch("{shop}:443").is_err(), "the rule rejected nothing");
        keep_calling(|| fetch(&lab))?;
    }
    let trace = tracer.stop()?;
    trace.lacks(json!({"type": "resolved"}))?;
    trace.has(json!({"type": "summary", "findings": [{"id": 1, "flows": 2}]})).map(drop)
}

fn others_resolve_a_clients_fault_only_once_it_has_gone() -> Result<()> {
    let lab = lab(Lab::routed)?;
    lab.add_pod(Role::Spare, Attachment::Routed)?;
    lab.iptables("filter", "-I FORWARD -s {spare} -j REJECT")?;
    let mut tracer = Tracer::start(&lab, "{shop}")?;
    ensure!(lab.from(Role::Spare).fetch("{shop}:443").is_err(), "the rule rejected nothing");
    keep_calling(|| fetch(&lab))?;
    tracer.wait_for(&json!({"code": "rule-drop", "severity": "error"}))?;
    tracer.so_far().lacks(json!({"type": "resolved"}))?;
    lab.node().ip("link del calispare")?;
    tracer.wait_for(&json!({"type": "resolved", "code": "rule-drop"}))?;
    tracer.stop().map(drop)
}

fn others_resolve_a_servers_fault() -> Result<()> {
    let lab = lab(Lab::with_empty_backend)?;
    let mut tracer = Tracer::start(&lab, "{shop}")?;
    ensure!(lab.from(Role::Api).fetch("{shop}:443").is_err(), "the port is open");
    tracer.wait_for(&json!({"code": "port-closed"}))?;
    lab.serve(Role::Spare)?;
    tracer.call_until_seen(&json!({"type": "resolved", "code": "port-closed"}), || fetch(&lab))?;
    tracer.stop().map(drop)
}

fn a_late_answer_withdraws_the_error() -> Result<()> {
    let lab = lab(Lab::with_empty_backend)?;
    lab.keep(Server::udp(lab.host(Role::Spare), "{any}:53", |query| {
        thread::sleep(Duration::from_millis(4500));
        dns::response(query)
    })?);
    let mut tracer = Tracer::start(&lab, "{resolver} --fail-on-finding")?;
    Client::new(lab.host(Role::Client), 120 * STEP).resolve("{resolver}:53", 1)?;
    tracer.wait_for(&json!({"type": "withdrawn", "code": "no-reply"}))?;
    let trace = tracer.stop()?;
    trace.has(json!({"severity": "warning", "evidence": ["it was answered in the end*"]}))?;
    trace.has(json!({"type": "summary", "findings": [{"id": 1, "severity": "warning"}]})).map(drop)
}

fn a_scan_is_one_finding() -> Result<()> {
    let lab = lab(Lab::with_empty_backend)?;
    lab.iptables("filter", "-I FORWARD -p udp --dport 7105:7109 -j DROP")?;
    let folder = Folder::new(&lab)?;
    let mut tracer = Tracer::start(&lab, &format!("{{client}} {}", folder.write("trace")))?;
    for port in 7100..7115 {
        for pod in ["api", "spare"] {
            let to = format!("{{{pod}}}:{port}");
            ensure!(lab.client().fetch(&to).is_err(), "{to} is open");
            lab.client().datagrams(&to)?.send(b"probe")?;
        }
    }
    tracer.wait_for(&json!({"type": "finding", "message": "*as in a scan*"}))?;
    // The same source's calls to a service, and to an address that it needs, are no part of that.
    ensure!(fetch(&lab).is_err(), "the service answered");
    ensure!((0..4).all(|_| lab.client().fetch("{api}:5432").is_err()), "the port is open");
    tracer.wait_for(&json!({"code": "port-closed", "message": "*{api}:5432*"}))?;
    let trace = tracer.stop()?;
    let scan = "calls from {client} to 61 ports of 2 addresses failed*";
    trace.has(json!({"type": "summary", "findings": [{"message": scan}]}))?;
    trace.has(json!({"type": "summary", "findings": [{"message": "nothing*{spare}:8443*"}]}))?;
    trace.check(trace.alarms().len() == 3, "wanted three findings")?;
    folder.replays_as("trace", &trace)
}

fn a_few_closed_ports_are_a_finding_each() -> Result<()> {
    let lab = lab(Lab::routed)?;
    let mut tracer = Tracer::start(&lab, "{api}")?;
    for port in 7100..7108 {
        ensure!(lab.client().fetch(&format!("{{api}}:{port}")).is_err(), "the port is open");
    }
    tracer.wait_for(&json!({"type": "finding", "id": 8}))?;
    let trace = tracer.stop()?;
    trace.lacks(json!({"message": "*scan*"}))?;
    trace.check(trace.alarms().len() == 8, "wanted eight findings")
}

fn a_dead_backend_is_given_no_answers() -> Result<()> {
    let lab = lab(|lab| {
        lab.direct()?;
        lab.add_pod(Role::Spare, Attachment::Routed)?;
        lab.sync(Rules::to(&["{api}", "{spare}", "{far}"]))
    })?;
    lab.iptables("filter", "-I FORWARD -d {spare} -j DROP")?;
    let tracer = Tracer::start(&lab, "{shop}")?;
    // The SYN that is sent again has no conntrack entry, and so is given the next backend.
    (0..6).try_for_each(|_| lab.client().fetch("{shop}:443"))?;
    let trace = tracer.stop()?;

    let dead = lab.family.expand("{spare}:8443");
    let rows = backends(&trace)?;
    let (dead, alive): (Vec<_>, Vec<_>) = rows.iter().partition(|row| row["backend"] == dead);
    let [dead] = dead[..] else { return trace.check(false, "wanted one row for the dead backend") };
    trace.check(count(dead, "answered") == 0 && count(dead, "failed") > 0, "it seems alive")?;
    let total = |name| alive.iter().map(|row| count(row, name)).sum::<u64>();
    trace.check(total("answered") == 6 && total("failed") == 0, "the others are miscounted")
}

fn a_drop_inside_a_pod_is_one_row() -> Result<()> {
    let lab = lab(Lab::routed)?;
    lab.host(Role::Api).run("iptables-nft -I INPUT -p tcp --dport 8443 -j DROP")?;
    let mut tracer = Tracer::start(&lab, "--drops")?;
    let attempt = Client::new(lab.host(Role::Client), 6 * STEP).fetch("{shop}:443");
    ensure!(attempt.is_err(), "the rule dropped nothing");
    tracer.wait_for(&json!({"type": "finding", "severity": "error"}))?;
    let trace = tracer.stop()?;
    let api = lab.family.expand("{api}:8443");
    let rows = backends(&trace)?.iter().filter(|row| row["backend"] == api);
    trace.check(rows.count() == 1, "the backend does not have exactly one row")
}

fn a_storm_gives_a_finding_and_true_counts() -> Result<()> {
    const QUERIES: u64 = 100_000;
    let lab = lab(Lab::direct)?;
    lab.host(Role::Peer).ip("route replace blackhole {far}")?;
    let load = Load::new(&lab)?;
    let tracer = Tracer::start(&lab, "{resolver} --drops")?;
    load.queries(QUERIES as usize, 10_000.0)?;
    thread::sleep(6 * STEP);
    // A machine that is busy with other tests loses events, and the counts must hold then too.
    let trace = tracer.signal(Signal::SIGINT)?;
    trace.has(json!({"code": "no-reply", "severity": "error"}))?;

    let summary = trace.has(json!({"type": "summary"}))?;
    let total = |name| backends(&trace).map(|rows| rows.iter().map(|row| count(row, name)).sum());
    let (attempts, failed): (u64, u64) = (total("attempts")?, total("failed")?);
    let is_whole = count(summary, "lost") == 0;
    trace.check(attempts == QUERIES || (attempts < QUERIES && !is_whole), "queries are missing")?;
    let unjudged = count(summary, "unjudged_flows");
    trace.check(failed + unjudged == attempts, "some were neither judged nor said not to be")?;
    trace.check(count(summary, "evicted_flows") <= attempts, "more evictions than flows")
}
