//! Culprits that take more than one failing call on one node to find.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use viptrace_tests::capture::Folder;
use viptrace_tests::lab::{Lab, Role};
use viptrace_tests::proxy::Rules;
use viptrace_tests::scenario;
use viptrace_tests::tracer::Tracer;
use viptrace_tests::traffic::Symptom;

use crate::{Test, case, lab};

pub(crate) fn tests() -> Vec<Test> {
    vec![
        case!(a_failing_call_is_compared_with_a_working_one),
        case!(the_culprit_is_on_another_node_than_the_drop),
        case!(the_clients_node_need_not_have_seen_the_call),
        case!(a_tunnels_address_is_put_back_with_its_route),
        case!(two_faults_are_both_named),
        case!(a_queue_is_not_blamed_for_another_rules_drop),
        case!(a_queue_is_not_blamed_for_a_race),
        case!(a_failing_request_is_not_compared_with_a_reply),
        case!(a_silent_server_outside_has_no_culprit),
        case!(a_refusal_from_outside_is_not_blamed_on_a_missing_ip_rule),
    ]
}

fn fails(lab: &Lab, to: &str) -> Result<()> {
    fails_from(lab, Role::Client, to)
}

fn fails_from(lab: &Lab, from: Role, to: &str) -> Result<()> {
    lab.patience.set(Duration::from_millis(1500));
    ensure!(Symptom::of(lab.from(from).fetch(to))? != Symptom::Works, "the call worked");
    Ok(())
}

/// The service's backends take calls in turn, and the one behind the tunnel is lost on its own node.
fn a_failing_call_is_compared_with_a_working_one() -> Result<()> {
    let lab = lab(Lab::flannel)?;
    lab.sync(Rules::to(&["{api}", "{far}"]))?;
    lab.host(Role::Peer).sysctl("ipv4/ip_forward=0")?;
    let mut tracer = Tracer::start(&lab, "{shop}")?;
    lab.patience.set(Duration::from_millis(1500));
    let symptoms: Result<Vec<_>> =
        (0..3).map(|_| Symptom::of(lab.client().fetch("{shop}:443"))).collect();
    ensure!(symptoms?.contains(&Symptom::Works), "no call worked");
    let difference = "*to {api}:8443 is answered; the two first differ where*this one takes the route {peer_pods}*";
    tracer.wait_for(&json!({"type": "finding", "culprit": null, "evidence": [difference]}))?;
    tracer.stop().map(drop)
}

fn the_culprit_is_on_another_node_than_the_drop() -> Result<()> {
    let lab = lab(Lab::flannel)?;
    lab.node().ip("neigh replace {peer_vtep} lladdr 0a:72:09:00:0b:ad dev flannel.7")?;
    lab.node().run("bridge fdb add 0a:72:09:00:0b:ad dev flannel.7 dst {peer}")?;
    let folder = Folder::new(&lab)?;
    let near = folder.record(&lab, Role::Node, "near", "{shop}")?;
    let mut far = folder.record(&lab, Role::Peer, "far", "{far}")?;
    fails(&lab, "{shop}:443")?;
    far.wait_for(&json!({"type": "finding"}))?;
    near.stop()?;
    far.stop()?;
    let story = folder.read("near.pcapng far.pcapng")?;
    let remedy = json!({"node": "near", "commands": ["ip neigh replace {peer_vtep} dev flannel.7 lladdr 0a:72:09:00:be:ef *"]});
    story.has(json!({"node": "far", "culprit": {"kind": "neighbour", "node": "near"}, "remedy": remedy})).map(drop)
}

/// A trace that has seen no packet ends with a snapshot.
fn the_clients_node_need_not_have_seen_the_call() -> Result<()> {
    let lab = lab(Lab::direct)?;
    lab.host(Role::Peer).ip("route add blackhole {client}")?;
    let folder = Folder::new(&lab)?;
    folder.record(&lab, Role::Node, "near", "{vacant}")?.stop()?;
    let mut far = folder.record(&lab, Role::Peer, "far", "{far}")?;
    fails(&lab, "{shop}:443")?;
    far.wait_for(&json!({"culprit": {"kind": "route"}}))?;
    far.stop()?;
    let remedy = json!({"node": "far", "commands": ["ip route del blackhole {client}*"]});
    folder.read("near.pcapng far.pcapng")?.has(json!({"remedy": remedy})).map(drop)
}

/// With the address alone, the call would leave by the default route, and that gateway knows no pods.
fn a_tunnels_address_is_put_back_with_its_route() -> Result<()> {
    let lab = lab(Lab::flannel)?;
    lab.node().ip("addr flush dev flannel.7")?;
    let folder = Folder::new(&lab)?;
    let mut near = folder.record(&lab, Role::Node, "near", "{shop}")?;
    let mut far = folder.record(&lab, Role::Peer, "far", "{far}")?;
    // A node takes a snapshot only for a call that fails.
    fails_from(&lab, Role::Far, "{api}:8443")?;
    fails(&lab, "{shop}:443")?;
    near.wait_for(&json!({"type": "finding"}))?;
    far.wait_for(&json!({"type": "finding"}))?;
    near.stop()?;
    far.stop()?;
    let story = folder.read("near.pcapng far.pcapng")?;
    let commands = [
        "ip address add {node_vtep}/32 dev flannel.7",
        "ip route add {peer_pods} via {peer_vtep} *",
    ];
    story.has(json!({"service": {"address": "{shop}:443"}, "remedy": {"node": "near", "commands": commands}})).map(drop)
}

fn two_faults_are_both_named() -> Result<()> {
    let lab = lab(Lab::routed)?;
    lab.node().sysctl("ipv4/conf/caliclient/forwarding=0")?;
    lab.host(Role::Api).ip("route add blackhole {client}")?;
    let mut tracer = Tracer::start(&lab, "{shop}")?;
    fails(&lab, "{shop}:443")?;
    let commands = [
        "sysctl -w net.ipv4.conf.caliclient.forwarding=1",
        "nsenter * ip route del blackhole {client}",
    ];
    tracer.wait_for(&json!({"culprit": {"kind": "sysctl"}, "remedy": {"commands": commands}, "evidence": ["a second thing*"]}))?;
    tracer.stop().map(drop)
}

/// The model has to guess at both rules, and only the trace tells which of them dropped the packet.
fn a_queue_is_not_blamed_for_another_rules_drop() -> Result<()> {
    let lab = lab(Lab::routed)?;
    lab.iptables("filter", "-I FORWARD -p tcp --dport 8443 -m limit --limit 1000/s -j DROP")?;
    lab.iptables("mangle", "-A POSTROUTING -p tcp -j NFQUEUE --queue-num 9 --queue-bypass")?;
    let mut tracer = Tracer::start(&lab, "{shop}")?;
    fails(&lab, "{shop}:443")?;
    tracer.wait_for(&json!({"code": "rule-drop", "culprit": {"text": "*-m limit*"}, "remedy": {"commands": ["*-I FORWARD*"]}}))?;
    let trace = tracer.stop()?;
    trace.lacks(json!({"culprit": {"text": "*NFQUEUE*"}}))?;
    trace.lacks(json!({"remedy": {"commands": ["*-t mangle*"]}}))
}

/// The lab makes the race with an NFQUEUE. A second fault has a snapshot taken after it.
fn a_queue_is_not_blamed_for_a_race() -> Result<()> {
    let race = scenario::named("insert_race").context("no such scenario")?;
    let lab = race.lab()?;
    lab.iptables("filter", "-I FORWARD -p tcp --dport 8443 -j DROP")?;
    let mut tracer = Tracer::start(&lab, "{outsider}")?;
    race.provoke(&lab)?;
    fails(&lab, "{outsider}:8443")?;
    tracer.wait_for(&json!({"code": "rule-drop", "culprit": {"kind": "rule"}}))?;
    let trace = tracer.stop()?;
    trace.has(json!({"code": "conntrack-insert-failed", "fix": "*--random-fully*"}))?;
    trace.lacks(json!({"code": "conntrack-insert-failed", "culprit": {"node": "*"}}))
}

/// Undoing the masquerade rewrites a reply's destination, which is no DNAT of the call.
fn a_failing_request_is_not_compared_with_a_reply() -> Result<()> {
    let lab = lab(Lab::with_outsider)?;
    lab.nft("table ip late { chain after-nat { type filter hook postrouting priority 150; iifname caliclient drop; }; }")?;
    let mut tracer = Tracer::start(&lab, "{outsider}")?;
    lab.from(Role::Api).fetch("{outsider}:8443")?;
    fails(&lab, "{outsider}:8443")?;
    let difference = "*first differ where that one leaves the node, and this one gets no further";
    tracer.wait_for(&json!({"code": "rule-drop", "evidence": [difference]}))?;
    tracer.stop().map(drop)
}

/// The node has its oddities, and none of them is on the call's path.
fn a_silent_server_outside_has_no_culprit() -> Result<()> {
    let lab = lab(Lab::with_outsider)?;
    lab.node().ip("link add br-unused type bridge\nroute add blackhole {visitor}\nrule add pref 90 to {far} prohibit")?;
    lab.iptables("filter", "-I FORWARD -p tcp --dport 23 -j DROP")?;
    lab.host(Role::Outsider).run("iptables-nft -I INPUT -p tcp -j DROP")?;
    let mut tracer = Tracer::start(&lab, "{client}")?;
    fails(&lab, "{outsider}:8443")?;
    tracer.wait_for(&json!({"code": "no-reply", "severity": "error", "culprit": null}))?;
    tracer.stop()?.lacks(json!({"culprit": {"node": "*"}}))
}

/// The client lacks the ip rule that the other pod has, which would explain silence.
fn a_refusal_from_outside_is_not_blamed_on_a_missing_ip_rule() -> Result<()> {
    let lab = lab(Lab::with_outsider)?;
    lab.plug(Role::Node, "ens6", "wire-second")?;
    lab.node().ip("link set ens6 up
        addr add {node_alias}/32 dev ens6
        route add {outsider} dev ens6 table 2
        rule add from {api} lookup 2")?;
    let mut tracer = Tracer::start(&lab, "{client}")?;
    fails(&lab, "{outsider}:8444")?;
    tracer.wait_for(&json!({"code": "port-closed"}))?;
    tracer.stop()?.lacks(json!({"culprit": {"kind": "ip-rule"}}))
}
