//! The stream on a busy node: what it folds, `-q`, SIGUSR1, and changes to a target.

use std::time::Duration;

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use serde_json::json;
use viptrace_tests::capture::Folder;
use viptrace_tests::lab::{Attachment, DEADLINE, Lab, Role};
use viptrace_tests::proxy::Rules;
use viptrace_tests::tracer::Tracer;
use viptrace_tests::traffic::Client;

use crate::{Test, case, fetch, lab};

pub(crate) fn tests() -> Vec<Test> {
    vec![
        case!(three_hundred_connections_and_a_fault_fit_sixty_lines),
        case!(a_failing_flow_on_a_known_way_is_shown),
        case!(quiet_leaves_findings_and_the_summary),
        case!(a_signal_gives_the_summary_so_far),
        case!(a_change_of_endpoints_is_told),
    ]
}

fn two_backends(lab: &Lab) -> Result<()> {
    lab.routed()?;
    lab.add_pod(Role::Spare, Attachment::Routed)?;
    lab.sync(Rules::to(&["{api}", "{spare}"]))
}

fn fail_from(lab: &Lab, port: u16) -> Result<()> {
    let client = Client::new(lab.host(Role::Client), Duration::from_millis(1500)).port(port);
    ensure!(client.fetch("{shop}:443").is_err(), "the call worked");
    Ok(())
}

fn three_hundred_connections_and_a_fault_fit_sixty_lines() -> Result<()> {
    let lab = lab(two_backends)?;
    lab.iptables("filter", "-I FORWARD -p tcp --sport 21000:21001 -j DROP")?;
    let folder = Folder::new(&lab)?;
    let mut tracer = Tracer::start_text(&lab, &format!("{{shop}} {}", folder.write("trace")))?;
    for port in [21000, 21001] {
        (0..150).try_for_each(|_| fetch(&lab))?;
        fail_from(&lab, port)?;
    }
    tracer.read_until(DEADLINE, |trace| trace.screen().contains("error[rule-drop]"));
    let trace = tracer.signal(Signal::SIGINT)?;
    let screen = trace.screen();
    trace.check(trace.lines_but_sequels() <= 60, "it takes more than 60 lines")?;
    trace.check(screen.matches("   run: ").count() == 1, "the remedy is not there just once")?;
    trace.check(
        screen.contains(":21000 → retail/shop") && !screen.contains(":21001 → retail/shop"),
        "wanted the first failing flow alone",
    )?;
    let counts =
        screen.lines().filter_map(|line| line.strip_prefix("… and ")?.split_once(" more flow"));
    let counted: u64 = counts.filter_map(|(count, _)| count.parse::<u64>().ok()).sum();
    trace.check(counted == 300 && screen.contains("in 302 flows"), "the flows do not add up")?;

    let verbose = folder.run(&format!(
        "{} read -v {}",
        Tracer::binary()?.display(),
        folder.path("trace").display()
    ))?;
    ensure!(verbose.contains("#302 tcp") && verbose.lines().count() > 3000, "-v folds");
    let replay = folder.read("trace")?;
    ensure!(replay.matching(&json!({"step": "dnat", "flags": "SYN"})).len() >= 302, "JSON folds");
    Ok(())
}

fn a_failing_flow_on_a_known_way_is_shown() -> Result<()> {
    let lab = lab(Lab::direct)?;
    lab.block_in_backbone("tcp sport 21000")?;
    let mut tracer = Tracer::start_text(&lab, "{shop}")?;
    (0..3).try_for_each(|_| fetch(&lab))?;
    fail_from(&lab, 21000)?;
    tracer.read_until(DEADLINE, |trace| trace.screen().contains("[no-reply]"));
    let trace = tracer.signal(Signal::SIGINT)?;
    let screen = trace.screen();
    let order = [screen.find("#4 tcp"), screen.find("[no-reply]")];
    trace.check(
        order[0].is_some() && order.is_sorted() && !screen.contains("#3 tcp"),
        "wanted flow 4 before its finding",
    )
}

fn quiet_leaves_findings_and_the_summary() -> Result<()> {
    let lab = lab(Lab::routed)?;
    lab.iptables("filter", "-I FORWARD -p tcp --sport 21000 -j REJECT")?;
    let (mut json, mut text) =
        (Tracer::start(&lab, "{shop} -q")?, Tracer::start_text(&lab, "{shop} -q")?);
    fail_from(&lab, 21000)?;
    json.call_until_seen(&json!({"type": "resolved"}), || fetch(&lab))?;
    text.read_until(DEADLINE, |trace| trace.screen().contains("resolved[rule-"));
    let (json, text) = (json.stop()?, text.signal(Signal::SIGINT)?);
    let mut kinds = Vec::from_iter(json.records().map(|record| &record["type"]));
    // A finding is written again if its culprit comes after it.
    kinds.dedup_by(|one, other| one == other && **one == "finding");
    json.check(json.findings().len() == 1, "wanted one finding")?;
    json.check(kinds == ["ready", "finding", "resolved", "summary"], "there are other records")?;
    json.has(json!({"type": "summary", "backends": [{"failed": 1}]}))?;
    let screen = text.screen();
    text.check(
        screen.contains("error[rule-") && screen.contains("attempts") && !screen.contains("#1"),
        "wanted no flow",
    )
}

fn a_signal_gives_the_summary_so_far() -> Result<()> {
    let lab = lab(Lab::routed)?;
    let mut tracer = Tracer::start(&lab, "{shop}")?;
    fetch(&lab)?;
    tracer.wait_for(&json!({"flags": "FIN"}))?;
    tracer.send(Signal::SIGUSR1)?;
    tracer.wait_for(&json!({"type": "summary", "running": true, "backends": [{"answered": 1}]}))?;
    fetch(&lab)?;
    let trace = tracer.stop()?;
    trace.has(json!({"type": "summary", "running": null, "ending": "finished", "backends": [{"answered": 2}]})).map(drop)
}

fn a_change_of_endpoints_is_told() -> Result<()> {
    let lab = lab(two_backends)?;
    let folder = Folder::new(&lab)?;
    let mut tracer = Tracer::start(&lab, &format!("{{shop}} {}", folder.write("trace")))?;
    fetch(&lab)?;
    tracer.wait_for(&json!({"flags": "FIN"}))?;
    lab.sync(Rules::to(&["{api}", "{spare}"]))?;
    lab.sync(Rules::to(&["{spare}"]))?;
    tracer.wait_for(&json!({"type": "change", "subject": "svc/retail/shop", "before": ["{api}:8443", "{spare}:8443"]}))?;
    let trace = tracer.stop()?;
    trace.lacks(json!({"type": "change", "after": ["{api}:8443"]}))?;
    trace.check(
        trace.matching(&json!({"type": "change"})).len() == 1,
        "it tells of what is not traced, or did not change",
    )?;
    let text = folder.run(&format!(
        "{} read {}",
        Tracer::binary()?.display(),
        folder.path("trace").display()
    ))?;
    ensure!(text.contains(&lab.family.expand("change: svc/retail/shop lost {api}:")), "{text}");
    folder.replays_as("trace", &trace)
}
