//! The captures of two nodes, read as one story.

use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use viptrace_tests::capture::Folder;
use viptrace_tests::lab::{Action, DEADLINE, Family, Lab, Role};
use viptrace_tests::proxy::Proxy;
use viptrace_tests::trace::Trace;
use viptrace_tests::tracer::Tracer;
use viptrace_tests::traffic::Symptom;

use crate::{Test, case, fetch, lab};

/// As they are, with the far clock behind or ahead, and merged into one file.
const READINGS: [(&str, &str); 4] = [
    ("true", "near.pcapng far.pcapng"),
    ("editcap -t -7 far.pcapng behind.pcapng", "behind.pcapng near.pcapng"),
    ("editcap -t 3 far.pcapng ahead.pcapng", "near.pcapng ahead.pcapng near.pcapng"),
    ("mergecap -w both.pcapng near.pcapng ahead.pcapng", "both.pcapng"),
];

pub fn tests() -> Vec<Test> {
    vec![
        case!(a_packet_is_followed_through_vxlan, Family::V4),
        case!(a_packet_is_followed_through_vxlan, Family::V6),
        case!(a_packet_is_followed_through_snat),
        case!(a_blocked_tunnel_never_reaches_the_peer),
        case!(a_blocked_reply_never_reaches_the_client),
        case!(the_sender_goes_on_after_the_receiver_has_stopped),
        case!(a_stale_mac_is_dropped_by_the_peer),
        case!(a_rule_on_the_peer_is_named),
        case!(a_peer_that_could_not_see_it_settles_nothing),
    ]
}

/// Traces both nodes while the client fetches from the shop.
fn record(lab: &Lab, far_target: &str, symptom: Symptom) -> Result<Folder> {
    let (folder, far) = record_near(lab, far_target, symptom)?;
    far.stop()?;
    Ok(folder)
}

/// The same, but leaves the far node's trace running.
fn record_near(lab: &Lab, far_target: &str, symptom: Symptom) -> Result<(Folder, Tracer)> {
    let folder = Folder::new(lab)?;
    let mut near = folder.record(lab, Role::Node, "near", "{shop}")?;
    let far = folder.record(lab, Role::Peer, "far", far_target)?;
    if symptom == Symptom::Silence {
        lab.patience.set(Duration::from_millis(1500));
    }
    let seen = Symptom::of(fetch(lab))?;
    anyhow::ensure!(seen == symptom, "the client saw {seen:?}");
    near.read_until(Duration::from_millis(1300), |_| false);
    near.stop()?;
    Ok((folder, far))
}

fn each_reading(folder: &Folder, check: impl Fn(&Trace) -> Result<()>) -> Result<()> {
    READINGS.iter().try_for_each(|(command, files)| {
        folder.run(command)?;
        let story = folder.read(files)?;
        story.check_complete().and_then(|()| check(&story)).context(*files)
    })
}

fn has_only_finding(story: &Trace, finding: Value) -> Result<()> {
    story.has(finding)?;
    story.check(story.alarms().len() == 1, "wanted one finding")
}

fn has_joined_handshake(story: &Trace) -> Result<()> {
    let ends = [("SYN", "near", "far"), ("SYN-ACK", "far", "near")].map(|(flags, from, to)| {
        let first = story.has(json!({"flags": flags, "node": from, "step": "ingress"}))?;
        let last =
            json!({"packet": first["packet"], "flags": flags, "node": to, "step": "deliver"});
        let is_later = story.has(last.clone())?["time"].as_str() > first["time"].as_str();
        story.check(is_later, format_args!("the {flags} arrives before it leaves"))?;
        Ok([first.clone(), last])
    });
    story.has_path(ends.into_iter().collect::<Result<Vec<_>>>()?.as_flattened())?;
    story.has_no_alarm()?;
    let summary = story.has(
        json!({"type": "summary", "flows": 1, "backends": [{"attempts": 1, "answered": 1}]}),
    )?;
    story.check(summary["backends"][1].is_null(), "the flow is counted twice")
}

fn a_packet_is_followed_through_vxlan(family: Family) -> Result<()> {
    let folder = record(
        &Lab::build(family, Proxy::IptablesNft, Lab::flannel)?,
        "{far}:8443",
        Symptom::Works,
    )?;
    each_reading(&folder, has_joined_handshake)?;
    // The far node never sees the service's address.
    has_joined_handshake(&folder.read("near.pcapng ahead.pcapng {shop}:443")?)
}

fn a_packet_is_followed_through_snat() -> Result<()> {
    let lab = lab(Lab::direct)?;
    lab.iptables("nat", "-I POSTROUTING -d {far} -j MASQUERADE --random-fully")?;
    each_reading(&record(&lab, "{far}", Symptom::Works)?, |story| {
        story.has(json!({"node": "far", "src": "{node}", "step": "deliver"}))?;
        has_joined_handshake(story)
    })
}

fn blocked(from: &str) -> Result<Lab> {
    let lab = lab(Lab::flannel)?;
    let chain = format!(
        "chain acl {{ type filter hook forward priority 0; ip saddr {from} udp dport 8472 drop; }}"
    );
    lab.host(Role::Backbone).feed("nft -f -", &format!("table bridge cloud {{\n{chain}\n}}"))?;
    Ok(lab)
}

fn a_blocked_tunnel_never_reaches_the_peer() -> Result<()> {
    let folder = record(&blocked("{node}")?, "{far}", Symptom::Silence)?;
    folder.read("near.pcapng far.pcapng")?.has(json!({"type": "finding", "basis": "observed"}))?;
    let message = "packets left near in VXLAN, and never reached far";
    each_reading(&folder, |story| {
        has_only_finding(
            story,
            json!({"code": "tunnel-no-reply", "message": message, "fix": "*8472*"}),
        )
    })
}

fn has_lost_reply(story: &Trace) -> Result<()> {
    let message = "packets left far in VXLAN, and never reached near";
    has_only_finding(
        story,
        json!({"code": "tunnel-no-reply", "message": message, "basis": "observed"}),
    )
}

fn a_blocked_reply_never_reaches_the_client() -> Result<()> {
    each_reading(&record(&blocked("{peer}")?, "{far}", Symptom::Silence)?, has_lost_reply)
}

fn the_sender_goes_on_after_the_receiver_has_stopped() -> Result<()> {
    let lab = blocked("{peer}")?;
    let (folder, mut far) = record_near(&lab, "{far}", Symptom::Silence)?;
    let stopped = jiff::Timestamp::now();
    let is_later = |event: &&Value| {
        let time = event["time"].as_str().and_then(|time| time.parse().ok());
        time.is_some_and(|time: jiff::Timestamp| time > stopped)
    };
    let reply = json!({"step": "encap", "flags": "SYN-ACK"});
    let repeated = far.read_until(DEADLINE, |trace| trace.matching(&reply).iter().any(is_later));
    far.stop()?.check(repeated, "the SYN-ACK was not sent again")?;
    each_reading(&folder, has_lost_reply)
}

fn reached_far_and(fault: Action, code: &str, evidence: &str) -> Result<()> {
    let lab = lab(Lab::flannel)?;
    fault(&lab)?;
    let folder = record(&lab, "{far}", Symptom::Silence)?;
    has_only_finding(
        &folder.read("near.pcapng")?,
        json!({"code": "tunnel-no-reply", "basis": "inferred"}),
    )?;
    let evidence = ["the SYN left near in VXLAN and reached far", evidence];
    each_reading(&folder, |story| {
        has_only_finding(story, json!({"code": code, "evidence": evidence, "flows": [1]}))
    })
}

fn a_stale_mac_is_dropped_by_the_peer() -> Result<()> {
    let fault: Action =
        |lab| lab.host(Role::Peer).ip("link set flannel.7 address 0a:72:09:00:0b:ad");
    reached_far_and(fault, "kernel-drop", "*0a:72:09:00:0b:ad*")
}

fn a_rule_on_the_peer_is_named() -> Result<()> {
    let fault: Action = |lab| {
        lab.host(Role::Peer)
            .run("iptables-nft -I FORWARD -d {far} -m comment --comment lockdown -j DROP")
            .map(drop)
    };
    reached_far_and(fault, "rule-drop", "*lockdown*")
}

fn a_peer_that_could_not_see_it_settles_nothing() -> Result<()> {
    let story =
        record(&blocked("{peer}")?, "{shop}", Symptom::Silence)?.read("near.pcapng far.pcapng")?;
    let evidence = ["far traced {shop}, which may not show this packet; trace {far} there"];
    has_only_finding(
        &story,
        json!({"message": "*nothing came back", "basis": "inferred", "evidence": evidence}),
    )
}
