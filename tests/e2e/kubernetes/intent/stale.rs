//! A node that has fallen behind the API server.

use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use viptrace_cluster_lab::{ControlPlane, Netns, ProxyMode, User, objects};
use viptrace_tests::lab::{Family, Lab, PEER_VTEP_MAC};
use viptrace_tests::tracer::Tracer;

use super::{Access, Cluster, Shop, WEB_80, has_alarms, replica, selecting};
use crate::check::warns_of;
use crate::kubernetes::cluster::{service, slice};

/// Longer than viptrace takes for a sync.
const LASTING: Duration = Duration::from_secs(90);

fn add_agent(cluster: &Cluster, name: &str, waiting: Option<&str>) -> Result<()> {
    let mut pod = objects::pod("kube-system", name, "node1");
    pod["spec"]["hostNetwork"] = json!(true);
    let mut status = objects::running(&[cluster.lab.family.address("{node}")?]);
    let state =
        waiting.map_or(json!({"running": {}}), |reason| json!({"waiting": {"reason": reason}}));
    status["status"]["containerStatuses"] = json!([{"name": "main", "ready": waiting.is_none(), "restartCount": 4, "image": "none", "imageID": "", "state": state}]);
    cluster.api.create(std::slice::from_ref(&pod))?;
    cluster.api.patch_status(&pod, &status)
}

pub(super) fn a_hung_proxy_is_told_from_a_sync(mode: ProxyMode) -> Result<()> {
    const NEW: &str = "10.96.0.30:80";
    let shop = Shop::start(mode)?;
    let cluster = &shop.cluster;
    add_agent(cluster, "kube-proxy-x7k2p", None)?;
    let mut watch = cluster.trace(Access::Kubeconfig, "watch")?;

    // A proxy that keeps up has a moment's difference at each change.
    let second = cluster.add_pod_as(&replica("web", "hjklm", "node1"))?;
    cluster.api.create(&[selecting("early", "10.96.0.29", "web")])?;
    warns_of(&shop.check()?, &[])?;
    watch.so_far().lacks(json!({"code": "stale-proxy-rules"}))?;

    shop.proxy.freeze(true)?;
    cluster.api.create(&[selecting("new", "10.96.0.30", "web")])?;
    cluster.api.delete(&replica("web", "hjklm", "node1"))?;
    let stale = json!({
        "code": "stale-proxy-rules", "message": "* have differed from the EndpointSlices for * s",
        "evidence": [
            "shop/new (10.96.0.30:80): the node has no entry for it, for * s",
            format!("shop/web (10.96.0.10:80): the node still has {}:8443, for * s", second.address(Family::V4)),
            "kube-system/kube-proxy-x7k2p: running and ready, 4 restarts",
        ],
    });
    let trace = shop.check()?;
    warns_of(&trace, &["stale-proxy-rules"])?;
    trace.has(json!({"concerns": [stale]}))?;
    let has_come = watch.saw_within(LASTING, &stale);
    watch.so_far().check(has_come, "the watch has not found the stale rules")?;
    let failure = json!({"code": "stale-proxy-rules", "severity": "error"});
    shop.why("deploy/cart svc/new")?.has(failure.clone())?;
    shop.fails(NEW)?;
    watch.wait_for(&failure)?;

    shop.proxy.freeze(false)?;
    shop.wait_until_answered(NEW)?;
    let is_over =
        watch.saw_within(LASTING, &json!({"type": "resolved", "code": "stale-proxy-rules"}));
    watch.so_far().check(is_over, "the finding was not resolved")?;
    shop.cart.client(Family::V4).fetch(WEB_80)?;
    has_alarms(&watch.stop()?, &["stale-proxy-rules"])
}

pub(super) fn routes_are_held_against_the_nodes() -> Result<()> {
    const NODE2: &str = "198.18.4.2";
    let cluster = Cluster::start()?;
    let lab = &cluster.lab;
    let _pod = cluster.add_pod("client")?;
    add_agent(&cluster, "kube-flannel-ds-4w9xz", Some("CrashLoopBackOff"))?;
    cluster.api.create(&[objects::node("node2", NODE2, &[&lab.family.expand("{peer_pods}")])])?;
    lab.node().ip(&format!(
        "link add flannel.1 up type vxlan id 1 dstport 8472 local {{node}} dev ens5 nolearning
         addr add {{node_vtep}} dev flannel.1
         neigh add {{peer_vtep}} lladdr {PEER_VTEP_MAC} dev flannel.1
         route add {{peer_pods}} via {{peer_vtep}} dev flannel.1 onlink"
    ))?;
    lab.set_fdb_entry("flannel.1", NODE2)?;
    let mut watch = cluster.trace(Access::Kubeconfig, "watch")?;
    cluster.api.create(&[objects::node("node3", "198.18.4.3", &["100.72.11.0/24"])])?;
    let check = || cluster.ask(Access::Kubeconfig, "check -o json");
    check()?.lacks(json!({"concerns": [{"code": "stale-node-routes"}]}))?;

    let stale = json!({
        "code": "stale-node-routes", "severity": "warning", "message": "the routes or FDB entries for node3 have differed*",
        "evidence": ["there is no route to 100.72.11.0/24, the podCIDR of node3", "kube-system/kube-flannel-ds-4w9xz: *CrashLoopBackOff*"],
    });
    let has_come = watch.saw_within(LASTING, &stale);
    watch.so_far().check(has_come, "the watch has not found the missing route")?;
    check()?.has(json!({"concerns": [stale]}))?;
    cluster.api.delete(&objects::node("node3", "", &[]))?;
    watch.wait_for(&json!({"type": "resolved", "code": "stale-node-routes"}))?;

    lab.set_fdb_entry("flannel.1", "198.18.4.99")?;
    let moved = json!({"concerns": [{"evidence": [format!("the FDB of flannel.1 sends {{peer_pods}} to 198.18.4.99, and node2 has {NODE2}")]}]});
    check()?.has(moved)?;
    watch.stop().map(drop)
}

pub(super) fn an_agents_map_is_held_against_the_slices() -> Result<()> {
    let lab = crate::lab(Lab::like_cilium)?;
    let api = ControlPlane::start(&Netns::existing(lab.node().path()))?;
    let backend = lab.family.socket_address("{api}:8443")?;
    for (name, cluster_ip, declared) in [
        ("web", "10.96.0.10", backend),
        ("moved", "10.96.0.11", lab.family.socket_address("{departed}:8443")?),
    ] {
        api.create(&[
            service(name, cluster_ip),
            slice(name, &[objects::endpoint("web-0", declared.ip(), "node1")]),
        ])?;
        lab.dataplane().add_service(format!("{cluster_ip}:80").parse()?, backend)?;
    }
    let check =
        format!("check -o json --kubeconfig {}", api.kubeconfig(User::Admin, "default")?.display());
    let trace = Tracer::spawn(&lab, Tracer::subcommand(lab.family, &check)?)?.finish()?;
    trace.has(json!({"concerns": [{
        "code": "stale-proxy-rules", "message": "Cilium's service maps have differed*",
        "evidence": ["shop/moved (10.96.0.11:80): the node lacks {departed}:8443, and still has {api}:8443, for * s"],
    }]}))?;
    trace.lacks(json!({"concerns": [{"code": "stale-proxy-rules", "evidence": ["shop/web *"]}]}))
}
