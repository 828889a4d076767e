//! The captures of two nodes, read as one story.

use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use viptrace_tests::capture::Folder;
use viptrace_tests::environment::Need;
use viptrace_tests::lab::{Action, DEADLINE, Family, Lab, Role};
use viptrace_tests::proxy::Proxy;
use viptrace_tests::trace::Trace;
use viptrace_tests::tracer::Tracer;
use viptrace_tests::traffic::Symptom;

use crate::{Test, case, lab};

/// As they are, with the far clock behind or ahead, and merged into one file.
const READINGS: [(&str, &str); 4] = [
    ("true", "near.pcapng far.pcapng"),
    ("editcap -t -7 far.pcapng behind.pcapng", "behind.pcapng near.pcapng"),
    ("editcap -t 3 far.pcapng ahead.pcapng", "near.pcapng ahead.pcapng near.pcapng"),
    ("mergecap -w both.pcapng near.pcapng ahead.pcapng", "both.pcapng"),
];

pub(super) fn tests() -> Vec<Test> {
    vec![
        case!(a_packet_is_followed_through_vxlan, Family::V4),
        case!(a_packet_is_followed_through_vxlan, Family::V6),
        case!(a_packet_is_followed_through_ipip).needs(&[Need::Ipip]),
        case!(a_packet_is_followed_through_snat),
        case!(a_packet_is_followed_through_three_nodes),
        case!(a_packet_goes_missing_after_the_second_node),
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
    call(lab, "{shop}:443", symptom, &mut near)?;
    near.stop()?;
    Ok((folder, far))
}

/// Has the client fetch, and where that meets silence, waits until its own node has judged it.
fn call(lab: &Lab, to: &str, symptom: Symptom, near: &mut Tracer) -> Result<()> {
    if symptom == Symptom::Silence {
        lab.patience.set(Duration::from_millis(1500));
    }
    let seen = Symptom::of(lab.client().fetch(to))?;
    anyhow::ensure!(seen == symptom, "the client saw {seen:?}");
    if symptom == Symptom::Silence { near.wait_for(&json!({"type": "finding"})) } else { Ok(()) }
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

fn a_packet_is_followed_through_ipip() -> Result<()> {
    let folder = record(&lab(Lab::calico_ipip)?, "{far}", Symptom::Works)?;
    let story = folder.read("near.pcapng far.pcapng")?;
    story.has(json!({"node": "far", "step": "decap", "tunnel": "ipip"}))?;
    has_joined_handshake(&story)
}

fn a_packet_is_followed_through_snat() -> Result<()> {
    let lab = lab(Lab::direct)?;
    lab.iptables("nat", "-I POSTROUTING -d {far} -j MASQUERADE --random-fully")?;
    each_reading(&record(&lab, "{far}", Symptom::Works)?, |story| {
        story.has(json!({"node": "far", "src": "{node}", "step": "deliver"}))?;
        has_joined_handshake(story)
    })
}

/// Checks the story of a call to the second node's own address, which that node passes on to a third, as it does
/// for a NodePort.
fn relayed(fault: Action, symptom: Symptom, check: fn(&Trace) -> Result<()>) -> Result<()> {
    let lab = lab(Lab::direct)?;
    lab.add_outsider()?;
    let peer = lab.host(Role::Peer);
    peer.run("iptables-nft -t nat -A PREROUTING -p tcp -d {peer} -j DNAT --to {outsider}:8443")?;
    peer.run("iptables-nft -t nat -A POSTROUTING -d {outsider} -j MASQUERADE")?;
    fault(&lab)?;
    lab.settle()?;
    let folder = Folder::new(&lab)?;
    let mut near = folder.record(&lab, Role::Node, "near", "{peer}:31443")?;
    let relay = folder.record(&lab, Role::Peer, "relay", "{peer}:31443")?;
    let far = folder.record(&lab, Role::Outsider, "far", "{outsider}:8443")?;
    call(&lab, "{peer}:31443", symptom, &mut near)?;
    [near, relay, far].into_iter().try_for_each(|tracer| tracer.stop().map(drop))?;
    folder.run("editcap -t 4 relay.pcapng ahead.pcapng")?;
    let orders = [["near", "far", "ahead"], ["far", "near", "ahead"], ["ahead", "far", "near"]];
    orders.into_iter().try_for_each(|names| {
        let files = names.map(|name| format!("{name}.pcapng")).join(" ");
        let story = folder.read(&files)?;
        story.check_complete().and_then(|()| check(&story)).context(files)
    })
}

fn a_packet_is_followed_through_three_nodes() -> Result<()> {
    relayed(|_| Ok(()), Symptom::Works, has_relayed_handshake)
}

fn has_relayed_handshake(story: &Trace) -> Result<()> {
    let packet = &story.has(json!({"node": "near", "flags": "SYN"}))?["packet"];
    story.has(json!({"node": "relay", "packet": packet, "step": "dnat", "dst": "{outsider}"}))?;
    story.has(json!({"node": "far", "packet": packet, "step": "deliver", "src": "{peer}"}))?;
    let packet = &story.has(json!({"node": "far", "flags": "SYN-ACK"}))?["packet"];
    story.has(json!({"node": "near", "packet": packet, "step": "deliver"}))?;
    story.has_only(json!({"flow": 1}))?;
    story.has_no_alarm()
}

fn a_packet_goes_missing_after_the_second_node() -> Result<()> {
    relayed(
        |lab| lab.block_in_backbone("ip daddr {outsider}"),
        Symptom::Silence,
        |story| {
            has_only_finding(story, json!({"message": "packets left relay, and never reached far"}))
        },
    )
}

fn blocked(from: &str) -> Result<Lab> {
    let lab = lab(Lab::flannel)?;
    lab.block_in_backbone(&format!("ip saddr {from} udp dport 8472"))?;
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
