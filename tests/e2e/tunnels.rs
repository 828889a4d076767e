//! Every common tunnel in one flow, when a tunnel is to blame, and the pods that have no interface on the node.

use std::fs;
use std::time::Duration;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use viptrace_tests::capture::Folder;
use viptrace_tests::environment::{Environment, Need};
use viptrace_tests::lab::{Action, IPSEC_KEYS, Lab, Role, WIREGUARD_KEYS};
use viptrace_tests::trace::Trace;
use viptrace_tests::tracer::Tracer;
use viptrace_tests::traffic::Client;

use crate::check::check;
use crate::{Test, case, fetch, lab, trace};

pub(crate) fn tests() -> Vec<Test> {
    vec![
        case!(geneve).needs(&[Need::Modules]),
        case!(gre).needs(&[Need::Modules]),
        case!(external_vxlan).needs(&[Need::Modules]),
        case!(wireguard).needs(&[Need::Modules]).also(Environment::EVERY_GUEST),
        case!(ipsec).needs(&[Need::Modules]).also(Environment::EVERY_GUEST),
        case!(a_tunnel_that_carries_answers_is_not_blamed),
        case!(later_answers_withdraw_the_tunnel_as_a_cause),
        case!(a_blocked_tunnel_is_blamed_and_then_resolved),
        case!(macvlan).also(&[Environment::Linux5_10]),
        case!(ipvlan).needs(&[Need::Modules]),
        case!(a_new_macvlan_pod_is_found),
    ]
}

/// Traces a large transfer. `tunnel` is what its `encap` and `decap` steps have. Returns all that viptrace wrote.
fn one_flow(layout: Action, tunnel: Value, described: Value) -> Result<Vec<u8>> {
    let lab = lab(layout)?;
    let folder = Folder::new(&lab)?;
    let arguments = format!("{{shop}} --snaplen 2000 {}", folder.write("trace.pcapng"));
    let trace = trace(&lab, &arguments, |lab| lab.client().transfer("{shop}:443", 20_000))?;
    let step = |name, flags, outer| {
        let mut step = tunnel.clone();
        (step["step"], step["flags"], step["outer"], step["peer"]) =
            (json!(name), json!(flags), outer, json!("{peer}"));
        step
    };
    trace.has_path(&[
        json!({"step": "dnat", "dst": "{far}"}),
        step("encap", "SYN", json!({"src": "{node}", "dst": "{peer}"})),
        step("decap", "SYN-ACK", json!({"src": "{peer}", "dst": "{node}"})),
        json!({"step": "undo-dnat", "flags": "SYN-ACK", "src": "{shop}"}),
    ])?;
    trace.has(json!({"type": "summary", "flows": 1, "backends": [{"backend": "{far}:8443", "answered": 1}]}))?;
    trace.lacks(json!({"step": "drop", "function": "skb_release_data"}))?;
    trace.has_no_alarm()?;
    folder.replays_as("trace.pcapng", &trace)?;
    let checked = check(&lab)?;
    checked.has(described)?;
    Ok([fs::read(folder.path("trace.pcapng"))?, trace.screen().into(), checked.screen().into()]
        .concat())
}

fn geneve() -> Result<()> {
    let described =
        json!({"tunnels": [{"kind": "geneve", "vni": 77, "port": 16081, "external": false}]});
    one_flow(Lab::geneve, json!({"tunnel": "geneve", "vni": 77, "port": 16081}), described)
        .map(drop)
}

fn gre() -> Result<()> {
    one_flow(Lab::gre, json!({"tunnel": "gre"}), json!({"tunnels": [{"kind": "gre"}]})).map(drop)
}

fn external_vxlan() -> Result<()> {
    let described = json!({"tunnels": [{"kind": "vxlan", "external": true}]});
    one_flow(Lab::external_vxlan, json!({"tunnel": "vxlan", "vni": 77}), described).map(drop)
}

fn wireguard() -> Result<()> {
    let described = json!({"tunnels": [{"kind": "wireguard", "port": 51871, "peers": 1, "peers_without_handshake": 0}]});
    let written =
        one_flow(Lab::wireguard, json!({"tunnel": "wireguard", "port": 51871}), described)?;
    let public = lab(|_| Ok(()))?.node().feed("wg pubkey", WIREGUARD_KEYS[1])?;
    let mut keys = WIREGUARD_KEYS.into_iter().chain([public.trim()]);
    keys.try_for_each(|key| has_no_trace_of(&BASE64_STANDARD.decode(key)?, &written))
}

fn ipsec() -> Result<()> {
    let written = one_flow(
        Lab::ipsec,
        json!({"tunnel": "ipsec"}),
        json!({"ipsec": {"policies": 2, "states": 2}}),
    )?;
    IPSEC_KEYS.into_iter().try_for_each(|key| has_no_trace_of(key.as_bytes(), &written))
}

/// Looks for a part of a key as bytes, in hexadecimal, as a JSON array, and in base64 at each alignment.
fn has_no_trace_of(key: &[u8], written: &[u8]) -> Result<()> {
    let part = &key[1..13];
    let mut spellings = vec![
        part.to_vec(),
        part.iter().flat_map(|byte| format!("{byte:02x}").into_bytes()).collect(),
        part.iter().flat_map(|byte| format!("{byte},").into_bytes()).collect(),
    ];
    spellings
        .extend((1..4).map(|start| BASE64_STANDARD.encode(&key[start..start + 12]).into_bytes()));
    for spelling in spellings {
        ensure!(!written.windows(spelling.len()).any(|it| it == spelling), "a key was written");
    }
    Ok(())
}

/// VXLAN works, and the other node drops two ports of its pod.
pub(crate) fn filtered_behind_vxlan(lab: &Lab) -> Result<()> {
    lab.flannel()?;
    lab.host(Role::Peer).iptables("filter", "-I FORWARD -p tcp --dport 9090:9091 -j DROP")
}

/// Sends one SYN, which viptrace goes on waiting for.
pub(crate) fn call_in_vain(lab: &Lab, to: &str) -> Result<()> {
    let attempt = Client::new(lab.host(Role::Client), Duration::from_millis(100)).fetch(to);
    ensure!(attempt.is_err(), "{to} answered");
    Ok(())
}

fn a_tunnel_that_carries_answers_is_not_blamed() -> Result<()> {
    let lab = lab(filtered_behind_vxlan)?;
    let folder = Folder::new(&lab)?;
    let mut tracer = Tracer::start(&lab, &format!("{{far}} {}", folder.write("trace")))?;
    fetch(&lab)?;
    call_in_vain(&lab, "{far}:9090")?;
    tracer.call_until_seen(&json!({"type": "finding", "severity": "error"}), || fetch(&lab))?;
    // The other calls pause, which says nothing new of this one.
    call_in_vain(&lab, "{far}:9090")?;
    tracer.read_until(Duration::from_millis(1300), |_| false);
    let trace = tracer.stop()?;
    trace.lacks(json!({"code": "tunnel-no-reply"}))?;
    trace.has(json!({"code": "no-reply", "evidence": ["*the tunnel to {peer} are answered"]}))?;
    trace.has(json!({"type": "summary", "findings": [{"code": "no-reply", "flows": 2}]}))?;
    folder.replays_as("trace", &trace)
}

fn later_answers_withdraw_the_tunnel_as_a_cause() -> Result<()> {
    let lab = lab(filtered_behind_vxlan)?;
    let folder = Folder::new(&lab)?;
    let mut tracer = Tracer::start(&lab, &format!("{{far}} {}", folder.write("trace")))?;
    call_in_vain(&lab, "{far}:9090")?;
    call_in_vain(&lab, "{far}:9091")?;
    tracer.wait_for(&json!({"code": "tunnel-no-reply", "severity": "error"}))?;
    tracer.read_until(Duration::from_millis(300), |_| false);
    fetch(&lab)?;
    let trace = tracer.stop()?;
    trace.has(json!({"type": "withdrawn", "id": 1, "code": "tunnel-no-reply"}))?;
    trace.lacks(json!({"type": "resolved"}))?;
    trace.lacks(json!({"type": "summary", "findings": [{"code": "tunnel-no-reply"}]}))?;
    for port in [9090, 9091] {
        let message = format!("nothing came back from {{far}}:{port}");
        let finding = json!({"message": message, "severity": "error", "flows": 1});
        trace.has(json!({"type": "summary", "findings": [finding]}))?;
    }
    folder.replays_as("trace", &trace)
}

fn a_blocked_tunnel_is_blamed_and_then_resolved() -> Result<()> {
    let lab = lab(Lab::flannel)?;
    let mut tracer = Tracer::start(&lab, "{client}")?;
    fetch(&lab)?;
    lab.block_in_backbone("udp dport 8472")?;
    call_in_vain(&lab, "{shop}:443")?;
    tracer.wait_for(&json!({"code": "tunnel-no-reply", "severity": "error", "fix": "*8472*"}))?;
    lab.host(Role::Backbone).run("nft flush ruleset")?;
    // Another call is the first to find the tunnel open.
    lab.client().resolve("{resolver}:53", 1)?;
    tracer
        .call_until_seen(&json!({"type": "resolved", "code": "tunnel-no-reply"}), || fetch(&lab))?;
    let trace = tracer.stop()?;
    trace.lacks(json!({"type": "withdrawn"}))?;
    trace.check(trace.alarms().len() == 1, "wanted one finding")
}

fn from_pod_to_pod_and_out(layout: Action, link: &str) -> Result<Trace> {
    let trace = trace(&lab(layout)?, "{node_alias}", |lab| {
        lab.client().fetch("{peer_alias}:8443")?;
        lab.client().fetch("{outsider}:8443")
    })?;
    trace.has_path(&[
        json!({"step": "connect", "dst": "{peer_alias}", "process": {"name": "e2e*"}}),
        json!({"step": "ingress", "interface": link, "flags": "SYN"}),
        json!({"step": "deliver", "interface": link, "flags": "SYN", "process": {"name": "e2e*"}}),
        json!({"step": "deliver", "interface": link, "flags": "SYN-ACK"}),
    ])?;
    trace.has_path(&[
        json!({"step": "ingress", "interface": link, "dst": "{outsider}"}),
        json!({"step": "egress", "interface": "ens5", "flags": "SYN"}),
        json!({"step": "ingress", "interface": "ens5", "flags": "SYN-ACK"}),
        json!({"step": "deliver", "interface": link, "flags": "SYN-ACK"}),
    ])?;
    trace.has(json!({"type": "summary", "flows": 2}))?;
    trace.has_no_alarm()?;
    Ok(trace)
}

fn macvlan() -> Result<()> {
    from_pod_to_pod_and_out(Lab::macvlan, "net1@macvlan")?.has_fired("net_dev_queue")?;
    check(&lab(Lab::macvlan)?)?
        .has(json!({"pods": [{"attachment": "macvlan", "count": 2}]}))
        .map(drop)
}

fn ipvlan() -> Result<()> {
    from_pod_to_pod_and_out(Lab::ipvlan, "net1@ipvlan").map(drop)
}

fn a_new_macvlan_pod_is_found() -> Result<()> {
    let lab = lab(Lab::with_outsider)?;
    let mut tracer = Tracer::start(&lab, "{outsider}")?;
    lab.add_stacked_pod(Role::Spare, "macvlan mode bridge", "{node_alias}")?;
    lab.settle()?;
    let sent = json!({"step": "ingress", "interface": "net1@macvlan"});
    tracer.call_until_seen(&sent, || lab.from(Role::Spare).fetch("{outsider}:8443"))?;
    tracer.read_until(Duration::from_millis(200), |_| false);
    tracer.stop().map(drop)
}
