//! Names and changes from the real API server.

use anyhow::Result;
use serde_json::json;
use tracer_kube::ClusterOptions;
use tracer_model::cluster::{Origin, PortRef, Unresolved};
use viptrace_cluster_lab::{
    ControlPlane, KubeProxy, Netns, ProxyMode, User,
    objects::{endpoint, node, pod, service, slice},
};

use crate::tracer::{TCP, Tracer, ip, options, shop};

/// Starts a control plane with two nodes and `shop/web`, and enters its namespace.
pub(crate) fn small_cluster() -> Result<ControlPlane> {
    let netns = Netns::node()?;
    netns.enter()?;
    let api = ControlPlane::start(&netns)?;
    api.create_pod("shop", "web-a", "node2", &[ip("10.244.2.2")])?;
    api.create(&[
        node("node1", Netns::NODE_ADDRESS, &["10.244.1.0/24"]),
        node("node2", "192.0.2.12", &["10.244.2.0/24", "fd00:2::/64"]),
        service("shop", "web", "10.96.0.10"),
        slice("shop", "web", &[endpoint("web-a", ip("10.244.2.2"), "node2")]),
    ])?;
    Ok(api)
}

pub(crate) fn as_user(
    api: &ControlPlane,
    user: User,
    namespace: &str,
    targets: &str,
) -> Result<ClusterOptions> {
    let kubeconfig = Some(api.kubeconfig(user, namespace)?);
    Ok(ClusterOptions { kubeconfig, node_only: false, ..options(targets) })
}

fn admin(api: &ControlPlane, targets: &str) -> Result<Tracer> {
    Tracer::without_rules(as_user(api, User::Admin, "default", targets)?)
}

#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn targets_resolve_and_follow_changes() -> Result<()> {
    let api = small_cluster()?;
    let mut edge = service("shop", "edge", "10.96.0.20");
    edge["spec"] = json!({
        "type": "LoadBalancer", "ipFamilyPolicy": "RequireDualStack", "externalTrafficPolicy": "Local",
        "clusterIP": "10.96.0.20", "clusterIPs": ["10.96.0.20", "fd00:96::20"], "externalIPs": ["198.51.100.1"],
        "ports": [{"port": 443, "targetPort": "tls", "nodePort": 30443}],
    });
    let db = |address| slice("data", "db", &[endpoint("db-0", ip(address), "node2")]);
    api.create(&[edge.clone(), service("blog", "web", "10.96.0.11")])?;
    api.create(&[service("data", "db", "None"), db("10.244.2.7")])?;
    let ingress = json!([{"ip": "203.0.113.1"}, {"hostname": "lb.example"}]);
    api.patch_status(&edge, &json!({"status": {"loadBalancer": {"ingress": ingress}}}))?;

    let tracer = admin(&api, "svc/edge")?;
    let all = ["node", "10.96.0.20", "198.51.100.1", "203.0.113.1", "fd00:96::20"];
    let all = all.map(|host| format!("{host} {}", if host == "node" { 30443 } else { 443 }));
    assert_eq!(tracer.resolve()?, all);
    tracer.until("the target's fact", |seen| seen.directory.service(&shop("edge")).is_some())?;
    let edge = tracer.seen().directory.service(&shop("edge")).cloned().unwrap();
    assert!(edge.external_local && !edge.internal_local);
    assert_eq!(edge.ports[0].target_port, Some(PortRef::Name("tls".into())));

    assert!(matches!(admin(&api, "svc/web")?.resolve(), Err(Unresolved::Ambiguous { .. })));
    let in_blog = Tracer::without_rules(as_user(&api, User::Admin, "blog", "web")?)?;
    assert_eq!(in_blog.resolve()?, ["10.96.0.11 80"]);
    let slip = admin(&api, "pod/web-b")?.resolve().unwrap_err().to_string();
    assert!(slip.contains("did you mean pod/shop/web-a"), "{slip}");

    let tracer = admin(&api, "pod/web-a, db-0.db.data.svc.cluster.local")?;
    assert_eq!(tracer.resolve()?, ["10.244.2.2", "10.244.2.7"]);
    api.update(&db("10.244.2.8"))?;
    api.delete(&pod("shop", "web-a", "node2"))?;
    tracer.until_selecting(&["10.244.2.8"])?;
    api.create_pod("shop", "web-a", "node1", &[ip("10.244.1.9")])?;
    tracer.until_selecting(&["10.244.1.9", "10.244.2.8"])?;
    assert_eq!(tracer.seen().notices(), [""; 0]);
    Ok(())
}

#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn addresses_get_names_and_their_changes_follow() -> Result<()> {
    let api = small_cluster()?;
    api.create_pod("shop", "unasked", "node2", &[ip("10.244.2.3")])?;
    api.create_pod("shop", "dual", "node2", &[ip("10.244.2.4"), ip("fd00:2::4")])?;
    api.create_pod("shop", "job", "node2", &[ip("172.16.0.5")])?;
    api.patch_status(&pod("shop", "job", "node2"), &json!({"status": {"phase": "Succeeded"}}))?;
    api.create_pod("shop", "heir", "node2", &[ip("172.16.0.5")])?;

    let tracer = admin(&api, "")?;
    ["10.96.0.10:80", "[fd00:2::4]:1", "172.16.0.5:1"].into_iter().for_each(|it| tracer.ask(it));
    tracer.until_named("fd00:2::4", Some("shop/dual"))?;
    tracer.until_named("172.16.0.5", Some("shop/heir"))?;
    tracer.until_named("10.244.2.2", Some("shop/web-a"))?;
    let vip = "10.96.0.10:80".parse()?;
    let web = tracer.seen().directory.service_at(vip, TCP).cloned().unwrap();
    assert_eq!((web.origin, &web.endpoints[0].pod), (Origin::Api, &Some(shop("web-a"))));
    assert_eq!(web.endpoints[0].ports[0].port, 8080);

    let mut unready = endpoint("web-a", ip("10.244.2.2"), "node2");
    unready["conditions"]["ready"] = false.into();
    api.update(&slice("shop", "web", &[unready]))?;
    let not_ready = json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}});
    api.patch_status(&pod("shop", "web-a", "node2"), &not_ready)?;
    let moved = node("node2", "192.0.2.99", &[]);
    api.patch_status(&moved, &json!({"status": moved["status"]}))?;
    tracer.until("the changes", |seen| {
        let known = &seen.directory;
        known.service_at(vip, TCP).is_some_and(|it| !it.endpoints[0].ready)
            && known.pod(&shop("web-a")).is_some_and(|it| it.ready == Some(false))
            && known.node_at(ip("192.0.2.99")).is_some_and(|it| it.pod_cidrs.len() == 2)
    })?;
    assert_eq!(tracer.seen().directory.pod(&shop("unasked")), None);
    assert_eq!(tracer.seen().directory.services().count(), 1);
    assert_eq!(tracer.seen().notices(), [""; 0]);
    Ok(())
}

#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn a_target_selects_what_kube_proxy_programs() -> Result<()> {
    for (mode, dump) in [
        (ProxyMode::Iptables, "iptables-nft-save"),
        (ProxyMode::IptablesLegacy, "iptables-legacy-save"),
        (ProxyMode::Nftables, "nft list table ip kube-proxy"),
    ] {
        let api = small_cluster()?;
        let _proxy = KubeProxy::start(&api, mode, "node1", "10.244.0.0/16")?;
        assert_eq!(admin(&api, "web.shop")?.resolve()?, ["10.96.0.10 80", "10.244.2.2 8080"]);
        let rules = api.netns().shell(dump)?;
        let programmed = |line: &str| line.contains("10.96.0.10") && line.contains("shop/web");
        assert!(rules.lines().any(programmed), "{mode:?}: {rules}");
    }
    Ok(())
}
