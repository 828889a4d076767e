//! Services whose traffic policy is `Local` and whose only pod is on another node, in each of kube-proxy's modes.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use viptrace_cluster_lab::{ProxyMode, objects};
use viptrace_tests::lab::Role;
use viptrace_tests::traffic::Client;

use super::cluster::{Cluster, service, slice};

const INTERNAL: &str = "10.96.0.41";
const EXTERNAL: &str = "10.96.0.42";
const NODE_PORT: u16 = 30042;

fn cluster() -> Result<Cluster> {
    let cluster = Cluster::start()?;
    let (mut internal, mut external) = (service("inner", INTERNAL), service("outer", EXTERNAL));
    internal["spec"]["internalTrafficPolicy"] = json!("Local");
    external["spec"]["externalTrafficPolicy"] = json!("Local");
    external["spec"]["type"] = json!("NodePort");
    external["spec"]["ports"][0]["nodePort"] = json!(NODE_PORT);
    let far = [objects::endpoint("far-0", cluster.lab.family.address("{far}")?, "node2")];
    cluster.api.create(&[internal, external, slice("inner", &far), slice("outer", &far)])?;
    cluster.lab.add_outsider()?;
    Ok(cluster)
}

fn blames(service: &str, policy: &str) -> Value {
    json!({
        "code": "no-endpoints",
        "message": format!("shop/{service}* has no local endpoints, *"),
        "evidence": ["its ready pods run on node2", format!("its {policy} is Local")],
    })
}

pub(super) fn local_policies_in_mode(mode: ProxyMode) -> Result<()> {
    let cluster = cluster()?;
    let (client, backend) = (cluster.add_pod("client")?, cluster.add_pod("web-0")?);
    cluster.add_services(&backend)?;
    let _proxy = cluster.start_proxy(mode)?;
    let mut tracer = cluster.informed_trace("svc/inner svc/outer -n shop --no-rules")?;
    ensure!(client.hasty_client().fetch(&format!("{INTERNAL}:80")).is_err());
    tracer.wait_for(&blames("inner", "internalTrafficPolicy"))?;
    // IPVS mode gives a NodePort that has no local endpoint the other nodes' endpoints.
    if mode != ProxyMode::Ipvs {
        let outsider = Client::new(cluster.lab.host(Role::Outsider), Duration::from_millis(200));
        ensure!(outsider.fetch(&format!("{{node}}:{NODE_PORT}")).is_err());
        tracer.wait_for(&blames("outer", "externalTrafficPolicy"))?;
    }
    tracer.stop().map(drop)
}

/// An eBPF dataplane whose maps are out of reach refuses like this.
pub(super) fn a_refusal_in_the_services_name_is_no_firewall() -> Result<()> {
    let cluster = cluster()?;
    let (client, outsider) = (cluster.add_pod("client")?, cluster.lab.host(Role::Outsider));
    outsider
        .ip(&format!("addr add {INTERNAL} dev lo\nroute replace {{node_pods}} via {{node}}"))?;
    outsider.iptables("filter", &format!("-A INPUT -d {INTERNAL} -j REJECT"))?;
    cluster.lab.node().ip(&format!("route add {INTERNAL} via {{outsider}}"))?;
    cluster.lab.settle()?;
    let mut tracer = cluster.informed_trace("svc/inner -n shop")?;
    ensure!(client.hasty_client().fetch(&format!("{INTERNAL}:80")).is_err());
    tracer.wait_for(&blames("inner", "internalTrafficPolicy"))?;
    tracer.stop()?.lacks(json!({"code": "rule-drop"}))
}
