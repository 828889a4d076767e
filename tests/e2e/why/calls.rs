//! `--call`: what it finds, what it sends and what it leaves.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use serde_json::json;
use viptrace_tests::capture::Folder;
use viptrace_tests::environment::Environment;
use viptrace_tests::lab::{Attachment, DEADLINE, Family, Lab, Role};
use viptrace_tests::programs::Programs;
use viptrace_tests::proxy::{Proxy, Rules};
use viptrace_tests::scenario::{self, Expected};
use viptrace_tests::tracer::Tracer;
use viptrace_tests::traffic::Server;

use super::{SHOP, blames, has_verdict, run, why};
use crate::{Test, case, lab};

const CALL: &str = "{client} {shop}:443 --call";
/// Rows of the scenario table, each with what its client calls. The first five are the founding reports.
const FAULTS: &[(&str, &str)] = &[
    ("same_node_reply", "{shop}:443"),
    ("endpoint_on_the_runtime_bridge", "{shop}:443"),
    ("vxlan_blocked_between_nodes", "{resolver}:53"),
    ("no_ready_endpoint", "{shop}:443"),
    ("vxlan_peer_address_is_vacant", "{shop}:443"),
    ("switch_flow_drops", "{shop}:443"),
    ("switch_geneve_is_blocked", "{shop}:443"),
    ("tc_program_drops", "{shop}:443"),
    ("tc_program_does_not_translate_back", "{shop}:443"),
    ("cilium_map_has_no_backend", "{shop}:443"),
    ("socket_program_refuses", "{shop}:443"),
];

pub(super) fn tests() -> Vec<Test> {
    let of_row = |&(name, to): &(&'static str, &'static str)| {
        let needs = scenario::named(name).map_or(&[][..], |row| row.needs);
        Test::new(format!("why::calls::{name}"), move || is_named_until_it_is_repaired(name, to))
            .needs(needs)
    };
    let mut tests: Vec<_> = FAULTS.iter().map(of_row).collect();
    tests.extend([
        case!(healthy_calls, Family::V4).also(Environment::EVERY_GUEST),
        case!(healthy_calls, Family::V6),
        case!(half_the_replicas_fail),
        case!(only_handshakes_are_sent_and_only_to_what_was_named),
        case!(nothing_is_left_after_sigkill),
        case!(the_observation_overrules_the_prediction),
        case!(a_handshake_does_not_overrule_a_loss_of_data),
        case!(the_pods_other_calls_decide_nothing),
    ]);
    tests
}

fn is_named_until_it_is_repaired(name: &str, to: &str) -> Result<()> {
    let row = scenario::named(name).context("no such scenario")?;
    let Expected::Alarm(code) = row.expected else { anyhow::bail!("{name} is no fault") };
    let (lab, question) = (row.lab()?, format!("{{client}} {to} --call"));
    let trace = why(&lab, &question)?;
    has_verdict(&trace, "blocked", "observed")?;
    blames(&trace, code)?;
    row.mend(&lab)?;
    has_verdict(&why(&lab, &question)?, "reachable", "observed")
}

fn healthy_calls(family: Family) -> Result<()> {
    let lab = Lab::build(family, Proxy::IptablesNft, Lab::flannel)?;
    let trace = why(&lab, CALL)?;
    has_verdict(&trace, "reachable", "observed")?;
    trace.lacks(json!({"predicted": true}))?;
    trace.has_path(&[
        json!({"step": "dnat", "dst": "{far}"}),
        json!({"step": "encap"}),
        json!({"step": "undo-dnat"}),
    ])?;
    let once = json!({"answered": 1, "failed": 0});
    trace.has(json!({"observed": [{"backend": {"address": "{far}:8443"}, "calls": once, "direct_calls": once, "differs": false}]}))?;
    // A guest is slow to start each trace.
    let others = ["{client} {resolver}", "node {api}:8443", "{client} {far} --proto icmp"];
    let mut others = others.into_iter().filter(|_| Environment::current() == Environment::Host);
    others.try_for_each(|question| {
        has_verdict(&why(&lab, &format!("{question} --call"))?, "reachable", "observed")
    })
}

fn half_the_replicas_fail() -> Result<()> {
    let lab = lab(Lab::calico_vxlan)?;
    lab.sync(Rules::to(&["{far}", "{stray}"]))?;
    let trace = why(&lab, CALL)?;
    has_verdict(&trace, "partial", "observed")?;
    blames(&trace, "endpoint-outside-pod-network")?;
    let backend = |address, verdict| json!({"backend": {"address": address}, "verdict": verdict});
    trace.has(json!({"observed": [backend("{far}:8443", "reachable"), backend("{stray}:8443", "blocked")]}))?;
    let text = run(&lab, CALL)?;
    text.check(text.screen().lines().count() <= 50, "it does not fit a screen")
}

fn only_handshakes_are_sent_and_only_to_what_was_named() -> Result<()> {
    let lab = lab(Lab::routed)?;
    lab.add_pod(Role::Spare, Attachment::Routed)?;
    lab.sync(Rules::to(&["{api}", "{spare}"]))?;
    lab.host(Role::Spare).iptables("filter", "-A INPUT -j DROP")?;
    // A SYN with its options is the longest that has no data.
    lab.host(Role::Client).feed(
        "nft -f -",
        "table ip count {
        counter syns {}
        counter others {}
        chain out { type filter hook output priority 0
        ip daddr . tcp dport != { {shop} . 443, {api} . 8443, {spare} . 8443 } counter name others accept
        tcp flags syn counter name syns accept
        tcp flags & psh == 0 ip length <= 52 accept
        counter name others; }; }",
    )?;
    has_verdict(&why(&lab, CALL)?, "partial", "observed")?;
    let packets = |name: &str| {
        let listed = lab.host(Role::Client).run(&format!("nft list counter ip count {name}"))?;
        anyhow::Ok(
            listed
                .split_whitespace()
                .skip_while(|it| *it != "packets")
                .nth(1)
                .context("no count")?
                .parse::<u32>()?,
        )
    };
    // There are 14 calls, and the kernel sends an unanswered SYN up to five times in 4 s.
    let (syns, others) = (packets("syns")?, packets("others")?);
    ensure!(
        (14..=14 * 5).contains(&syns) && others == 0,
        "it sent {syns} SYNs, and {others} packets that it should not have"
    );
    let sockets = lab.host(Role::Client).run("ss -Htn state connected")?;
    ensure!(sockets.is_empty(), "it left sockets in the pod: {sockets}");
    Ok(())
}

fn nothing_is_left_after_sigkill() -> Result<()> {
    let lab = lab(Lab::routed)?;
    lab.host(Role::Api).iptables("filter", "-A INPUT -j DROP")?;
    let sockets = || lab.host(Role::Client).run("ss -Htn state connected");
    let (before, start) = (lab.node().run("tc qdisc show")?, Instant::now());
    let tracer = Tracer::spawn(&lab, Tracer::subcommand(lab.family, &format!("why {CALL}"))?)?;
    // A program in the pod would be taken for its application, so the node is asked.
    while !lab.node().run("conntrack -L")?.contains("SYN_SENT") {
        if start.elapsed() > DEADLINE {
            return tracer.finish()?.check(false, "it made no call");
        }
        thread::sleep(Duration::from_millis(20));
    }
    ensure!(sockets()?.contains("SYN-SENT"), "the call has no socket in the pod");
    let programs = Programs::of(tracer.process())?;
    let trace = tracer.signal(Signal::SIGKILL)?;
    trace.check(trace.exit_code.is_none(), "it ended before the signal")?;
    programs.wait_until_gone()?;
    ensure!(
        sockets()?.is_empty() && lab.node().run("tc qdisc show")? == before,
        "it left {}",
        sockets()?
    );
    Ok(())
}

/// A full accept queue is no part of the model.
fn the_observation_overrules_the_prediction() -> Result<()> {
    let lab = lab(Lab::with_empty_backend)?;
    let _server = Server::stuck(lab.host(Role::Spare), "{any}:8443", 0)?;
    let _waiting = lab.client().connect("{shop}:443")?;
    has_verdict(&why(&lab, SHOP)?, "reachable", "predicted")?;
    let folder = Folder::new(&lab)?;
    let trace = why(&lab, &format!("{CALL} {}", folder.write("call.pcapng")))?;
    has_verdict(&trace, "blocked", "observed")?;
    blames(&trace, "accept-queue-full")?;
    trace.has(json!({"predicted": [{"verdict": "reachable"}], "observed": [{"verdict": "blocked", "differs": true}]}))?;
    folder.read("call.pcapng")?.has(json!({"code": "accept-queue-full"}))?;
    let text = run(&lab, CALL)?;
    let lines =
        ["; predicted:", "what was observed stands", "the reply comes back", "blocked (observed)"];
    text.check(lines.iter().all(|it| text.screen().contains(it)), format_args!("wanted {lines:?}"))
}

fn a_handshake_does_not_overrule_a_loss_of_data() -> Result<()> {
    let lab = lab(Lab::routed)?;
    lab.iptables("filter", "-I FORWARD -m length --length 900:9000 -j DROP")?;
    let trace = why(&lab, CALL)?;
    has_verdict(&trace, "blocked", "predicted")?;
    blames(&trace, "rule-drop")?;
    trace.has(json!({"observed": [{"calls": {"answered": 1}, "differs": false}]})).map(drop)
}

/// Those from one port are refused all the while.
fn the_pods_other_calls_decide_nothing() -> Result<()> {
    let lab = lab(Lab::routed)?;
    lab.iptables("filter", "-I FORWARD -p tcp --sport 21000 -j REJECT")?;
    let mut tracer =
        Tracer::spawn(&lab, Tracer::subcommand(lab.family, &format!("why {CALL} -o json"))?)?;
    let start = Instant::now();
    while !tracer.saw_within(Duration::from_millis(20), &json!({"type": "verdict"})) {
        ensure!(
            lab.client().port(21000).fetch("{shop}:443").is_err() && start.elapsed() < DEADLINE
        );
    }
    let trace = tracer.finish()?;
    has_verdict(&trace, "reachable", "observed")?;
    trace.lacks(json!({"sport": 21000}))
}
