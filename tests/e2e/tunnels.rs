//! Every common tunnel in one flow, and the pods that have no link on the node.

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

use crate::check::check;
use crate::{Test, case, lab, trace};

pub(crate) fn tests() -> Vec<Test> {
    vec![
        case!(geneve).needs(&[Need::Modules]),
        case!(gre).needs(&[Need::Modules]),
        case!(external_vxlan).needs(&[Need::Modules]),
        case!(wireguard).needs(&[Need::Modules]).also(Environment::EVERY_GUEST),
        case!(ipsec).needs(&[Need::Modules]).also(Environment::EVERY_GUEST),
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
