//! What `kubectl viptrace check` makes of two real nodes' snapshots and echo requests. The plugin's own tests have the pods.

use anyhow::{Context, Result};
use serde_json::json;
use tracer_capture::Reader;
use tracer_model::record::OwnCall;
use tracer_reach::{ClusterAudit, KnownNode, KnownNodes, NodeOutline, NodePair, PairEchoes};
use viptrace_tests::capture::Folder;
use viptrace_tests::lab::{Action, Family, Lab, NODE_VTEP_MAC, Role};
use viptrace_tests::proxy::Proxy;
use viptrace_tests::trace::{Line, Trace};
use viptrace_tests::tracer::Tracer;

use crate::{Test, case, fetch, lab};

pub(crate) fn tests() -> Vec<Test> {
    vec![
        case!(healthy_nodes_agree, Family::V4),
        case!(healthy_nodes_agree, Family::V6),
        case!(what_only_the_peer_can_show),
        case!(a_node_that_differs_is_listed),
        case!(two_nodes_have_one_range),
        case!(the_network_between_is_placed),
        case!(a_nodes_own_filter_is_not_blamed_on_the_network),
    ]
}

fn outline(lab: &Lab, role: Role, name: &str) -> Result<NodeOutline> {
    let folder = Folder::new(lab)?;
    folder.snapshot(lab, role, name)?;
    let records =
        Reader::open(&folder.path(&format!("{name}.pcapng")))?.collect::<Result<Vec<_>, _>>()?;
    Ok(NodeOutline::of(
        KnownNodes::new(Vec::from_iter(KnownNode::read(&records)), None).context("no snapshot")?,
    ))
}

fn echoes(lab: &Lab, to: &NodeOutline) -> Result<PairEchoes> {
    let (pods, own) = to
        .echo_targets
        .in_pod_network
        .zip(to.echo_targets.own)
        .context("it answers on no address")?;
    let command = Tracer::subcommand(
        lab.family,
        &format!("_echo --call --small {pods} --small {own} --full-size {pods}"),
    )?;
    let said = Tracer::spawn(lab, command)?.finish()?.screen();
    let [small, underlay, full_size]: [OwnCall; 3] = serde_json::from_str(&said).context(said)?;
    Ok(PairEchoes { pair: NodePair::of("near", "far"), small, full_size, underlay: Some(underlay) })
}

fn check(lab: &Lab, calls: bool) -> Result<Trace> {
    let (near, far) = (outline(lab, Role::Node, "near")?, outline(lab, Role::Peer, "far")?);
    let echoes = Vec::from_iter(calls.then(|| echoes(lab, &far)).transpose()?);
    let (audit, mut json, mut text) =
        (ClusterAudit::of(vec![near, far], &echoes), Vec::new(), Vec::new());
    tracer_output::write_cluster_audit_json(&mut json, &audit)?;
    tracer_output::write_cluster_audit(&mut text, &audit, false)?;
    let (json, text, mut trace) =
        (String::from_utf8(json)?, String::from_utf8(text)?, Trace::new(lab.family));
    trace
        .lines
        .extend(json.lines().map(|it| Line::result(it.to_owned())).chain([Line::Status(text)]));
    Ok(trace)
}

/// Those of the nodes, and then those between them.
fn warns_of(trace: &Trace, wanted: &[&str]) -> Result<()> {
    let concerns = trace.records().flat_map(|it| it["concerns"].as_array().into_iter().flatten());
    let codes: Vec<_> =
        concerns.filter(|it| it["severity"] != "info").map(|it| &it["code"]).collect();
    trace.check(codes == wanted, format_args!("wanted warnings of {wanted:?}"))
}

fn healthy_nodes_agree(family: Family) -> Result<()> {
    [Lab::flannel as Action, Lab::calico_vxlan, Lab::direct].into_iter().try_for_each(|layout| {
        let trace = check(&synced(Lab::build(family, Proxy::IptablesNft, layout)?)?, true)?;
        warns_of(&trace, &[])?;
        trace.lacks(json!({"concerns": [{"code": "odd-node"}]}))?;
        trace.has(json!({"type": "cluster", "nodes": 2, "compared": 2, "unknown": 0, "called": 1, "answered": 1})).map(drop)
    })
}

/// The lab runs kube-proxy on one node only.
fn synced(lab: Lab) -> Result<Lab> {
    let rules = lab.node().run("{ip}tables-nft-save")?;
    lab.host(Role::Peer).feed("{ip}tables-nft-restore", &rules)?;
    Ok(lab)
}

fn what_only_the_peer_can_show() -> Result<()> {
    let faults: [(Action, Action, &str); 5] = [
        (
            Lab::flannel,
            |lab| {
                lab.host(Role::Peer).ip("link set flannel.7 address 0a:72:09:00:0b:ad\nneigh replace {node_vtep} lladdr 0a:72:05:00:be:ef dev flannel.7")
            },
            "interface",
        ),
        (Lab::calico_vxlan, |lab| lab.set_fdb_entry("vxlan.calico", "{vacant}"), "fdb"),
        (
            Lab::flannel,
            |lab| {
                lab.host(Role::Peer)
                    .run(&format!("bridge fdb del {NODE_VTEP_MAC} dev flannel.7"))
                    .map(drop)
            },
            "fdb",
        ),
        (
            Lab::direct,
            |lab| lab.node().ip("route del {peer_pods}\nroute add 100.72.10.0/24 via {outsider}"),
            "route",
        ),
        (
            Lab::flannel,
            |lab| {
                lab.host(Role::Peer).ip(&format!(
                    "link del flannel.7
                    link add flannel.7 up address 0a:72:09:00:be:ef mtu 1400 type vxlan id 7 dstport 4789 local {{peer}} nolearning
                    addr add {{peer_vtep}} dev flannel.7
                    neigh add {{node_vtep}} lladdr {NODE_VTEP_MAC} dev flannel.7
                    route add {{node_pods}} via {{node_vtep}} dev flannel.7 onlink"
                ))?;
                lab.host(Role::Peer)
                    .run(&format!("bridge fdb add {NODE_VTEP_MAC} dev flannel.7 dst {{node}}"))
                    .map(drop)
            },
            "interface",
        ),
    ];
    faults.into_iter().try_for_each(|(layout, fault, kind)| {
        let lab = synced(lab(layout)?)?;
        fault(&lab)?;
        let trace = check(&lab, false)?;
        let found = trace.has(json!({"type": "cluster", "concerns": [{"severity": "warning", "culprit": {"kind": kind}}]}))?;
        trace.lacks(json!({"type": "node", "concerns": [{"severity": "warning"}]}))?;
        let remedy = &found["concerns"][0]["remedy"];
        let has_remedy = lab.paste_on(if remedy["node"] == "far" { Role::Peer } else { Role::Node }, remedy)?;
        // A VXLAN device's port cannot be changed.
let is_port = found["concerns"][0].to_string().contains("4789");
trace.check(has_remedy || is_port, "it has no remedy")?;
        if has_remedy {
            fetch(&lab)?;
            warns_of(&check(&lab, false)?, &[])?;
        }
        Ok(())
    })
}

fn a_node_that_differs_is_listed() -> Result<()> {
    let lab = synced(lab(Lab::flannel)?)?;
    lab.host(Role::Peer).ip("link set ens5 mtu 1460")?;
    lab.node().sysctl("ipv4/conf/all/rp_filter=2")?;
    let trace = check(&lab, false)?;
    warns_of(&trace, &[])?;
    let odd =
        |message, evidence| json!({"code": "odd-node", "message": message, "evidence": [evidence]});
    trace.has(json!({"concerns": [odd("*uplink's MTU", "near has 1500"), odd("*all.rp_filter", "near has 2")]})).map(drop)
}

fn two_nodes_have_one_range() -> Result<()> {
    let lab = synced(lab(Lab::flannel)?)?;
    lab.host(Role::Peer)
        .ip("route del {node_pods}\naddr flush dev cbr0\naddr add {node_bridge}/24 dev cbr0")?;
    lab.host(Role::Far).ip(
        "addr flush dev eth0\naddr add {spare}/24 dev eth0\nroute add default via {node_bridge}",
    )?;
    let concern = json!({"code": "duplicate-address", "evidence": ["far routes {node_pods}*", "near routes {node_pods}*"]});
    check(&lab, false)?.has(json!({"type": "cluster", "concerns": [concern]})).map(drop)
}

fn the_network_between_is_placed() -> Result<()> {
    let faults: [(Action, &str, &str); 2] = [
        (
            |lab| lab.block_in_backbone("udp dport 8472"),
            "tunnel-no-reply",
            "UDP port 8472 does not get through between near and far",
        ),
        (
            |lab| lab.host(Role::Backbone).ip("link set wire-peer mtu 1300"),
            "mtu-exceeded",
            "the network between near and far loses*",
        ),
    ];
    faults.into_iter().try_for_each(|(fault, code, message)| {
        let lab = synced(lab(Lab::flannel)?)?;
        fault(&lab)?;
        warns_of(&check(&lab, false)?, &[])?;
        let trace = check(&lab, true)?;
        warns_of(&trace, &[code])?;
        trace.has(json!({"called": 1, "answered": 0, "concerns": [{"message": message}]})).map(drop)
    })
}

/// The peer drops ICMP to itself, so one of its pods is called. Then it drops the tunnel's packets too.
fn a_nodes_own_filter_is_not_blamed_on_the_network() -> Result<()> {
    let lab = synced(lab(Lab::flannel)?)?;
    lab.host(Role::Peer).iptables("filter", "-I INPUT -p icmp -j DROP")?;
    let trace = check(&lab, true)?;
    warns_of(&trace, &[])?;
    trace.has(json!({"called": 1, "answered": 1}))?;
    lab.iptables("filter", "-I INPUT -p udp --dport 8472 -j DROP")?;
    warns_of(&check(&lab, true)?, &["rule-drop"])
}
