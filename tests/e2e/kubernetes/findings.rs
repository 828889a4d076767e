//! What the API server adds to findings.

use anyhow::Result;
use serde_json::{Value, json};
use viptrace_cluster_lab::{ProxyMode, objects};
use viptrace_tests::lab::{Family, PEER_VTEP_MAC};
use viptrace_tests::traffic::Symptom;

use super::cluster::{Access, Cluster, EMPTY, service, slice};

/// The backbone discards what is sent to these.
const NODE2: &str = "198.18.4.2";
const NODE2_LATER: &str = "198.18.4.3";

const CLOSED: &str = "10.96.0.31";
const STRAY: &str = "10.96.0.32";
const FAR: &str = "10.96.0.33";

pub(super) fn findings_use_the_cluster() -> Result<()> {
    let cluster = Cluster::start()?;
    let (lab, api) = (&cluster.lab, &cluster.api);
    let (client, backend) = (cluster.add_pod("client")?, cluster.add_pod("web-0")?);
    cluster.add_services(&backend)?;
    let node2 = |address| objects::node("node2", address, &[&lab.family.expand("{peer_pods}")]);
    api.create(&[node2(NODE2), objects::service("shop", "closed", CLOSED)])?;
    api.create(&[objects::slice("shop", "closed", &[backend.endpoint(Family::V4)])])?;
    for (name, vip, address) in [("stray", STRAY, "{stray}"), ("far", FAR, "100.72.9.80")] {
        let (pod, address) = (format!("{name}-0"), lab.family.address(address)?);
        api.create_pod("shop", &pod, "node2", &[address])?;
        api.create(&[
            service(name, vip),
            slice(name, &[objects::endpoint(&pod, address, "node2")]),
        ])?;
    }
    lab.node().ip(&format!(
        "link add flannel.7 up type vxlan id 7 dstport 8472 local {{node}} dev ens5 nolearning
         addr add {{node_vtep}} dev flannel.7
         neigh add {{peer_vtep}} lladdr {PEER_VTEP_MAC} dev flannel.7
         route add {{peer_pods}} via {{peer_vtep}} dev flannel.7 onlink"
    ))?;
    lab.set_fdb_entry("flannel.7", NODE2)?;
    let _proxy = cluster.start_proxy(ProxyMode::Nftables)?;

    // Addresses, unlike names, leave the tracer to find out by itself what they are.
    let mut tracer = cluster.informed_trace(&format!("{CLOSED} {STRAY} {FAR} {EMPTY}"))?;
    let mut expect = |vip: &str, finding: Value| {
        Symptom::of(client.hasty_client().fetch(&format!("{vip}:80")))?;
        tracer.wait_for(&finding)
    };
    let identity = "it is pod shop/stray-0 on node node2, whose podCIDR is {peer_pods}";
    expect(STRAY, json!({"code": "endpoint-outside-pod-network", "evidence": [identity]}))?;
    let to_node2 = format!("*node node2 ({NODE2})*");
    expect(
        FAR,
        json!({"code": "tunnel-no-reply", "message": to_node2, "fix": "allow UDP port 8472*"}),
    )?;
    expect(EMPTY, json!({"code": "no-endpoints", "evidence": ["not ready: shop/sick-0 ({far})"]}))?;
    let mapping = "shop/closed maps port 80 to targetPort 8080";
    expect(
        CLOSED,
        json!({"code": "port-closed", "message": "*shop/web-0*", "evidence": [mapping]}),
    )?;

    api.patch_status(&node2(NODE2), &json!({"status": node2(NODE2_LATER)["status"]}))?;
    let change = format!("the InternalIP of node node2 changed from {NODE2} to {NODE2_LATER}");
    tracer.wait_for(
        &json!({"code": "node-address-changed", "severity": "warning", "message": change}),
    )?;
    let trace = tracer.stop()?;
    let first = trace.has(json!({"step": "dnat", "dst": "100.72.9.80"}))?;
    trace.check(first["dst_name"] == "shop/far-0", "another node's pod has no name at first")?;
    trace.check(trace.alarms().len() == 5, "wanted five findings")?;

    // The tunnel still leads to the node's old address.
    let call = || Symptom::of(client.hasty_client().fetch(&format!("{FAR}:80"))).map(drop);
    let mismatch = format!("node2, whose InternalIP is {NODE2_LATER}");
    cluster.says(Access::Kubeconfig, "svc/far -n shop", call, &["[tunnel-no-reply]", &mismatch])
}
