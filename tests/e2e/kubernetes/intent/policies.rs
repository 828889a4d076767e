//! Network policies. No CNI's agent runs here, so the tests write the chains that Calico's would.

use std::{fs, thread, time::Duration};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use viptrace_cluster_lab::{ProxyMode, objects, wait_for};
use viptrace_tests::capture::Folder;
use viptrace_tests::lab::{Family, Role};
use viptrace_tests::tracer::Tracer;
use viptrace_tests::traffic::Client;

use super::{Access, Shop, WEB_80, has_alarms, has_answer, replica, selecting};
use crate::check::warns_of;
use crate::kubernetes::cluster::shows;

/// Longer than viptrace gives an agent to act on a policy.
const AGENTS_TIME: Duration = Duration::from_secs(3);

/// Isolates the pods of `app`, and lets in only `from`.
fn allowing(app: &str, from: Value) -> Value {
    json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"namespace": "shop", "name": format!("to-{app}")},
        "spec": {"podSelector": {"matchLabels": {"app": app}}, "ingress": [{"from": [from], "ports": [{"port": "http"}]}]},
    })
}

fn pods_of(app: &str) -> Value {
    json!({"podSelector": {"matchLabels": {"app": app}}})
}

fn apply(shop: &Shop, finding: &Value) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, finding["manifest"].as_str().context("the finding has no manifest")?)?;
    shop.cluster.api.kubectl(&["apply", "-f", &file.path().to_string_lossy()]).map(drop)
}

pub(super) fn a_denial_is_explained_and_held_against_the_rules() -> Result<()> {
    let shop = Shop::start(ProxyMode::Iptables)?;
    let (cluster, node) = (&shop.cluster, shop.cluster.lab.node());
    let friend = cluster.add_pod_as(&replica("checkout", "bcdfg", "node1"))?;
    let second = cluster.add_pod_as(&replica("cart", "hjklm", "node1"))?;
    cluster.api.create(&[allowing("web", pods_of("checkout"))])?;
    thread::sleep(AGENTS_TIME);

    // Nothing enforces it yet.
    let passes = json!({"code": "policy-mismatch", "severity": "warning", "message": "the dataplane passes tcp 8443 from shop/cart-*"});
    let mut tracer = cluster.informed_trace("svc/web -n shop")?;
    friend.client(Family::V4).fetch(WEB_80)?;
    tracer.call_until_seen(&passes, || shop.cart.client(Family::V4).fetch(WEB_80))?;
    has_alarms(&tracer.stop()?, &["policy-mismatch"])?;
    let trace = shop.why("deploy/cart svc/web")?;
    has_answer(&trace, "reachable", "denied")?;
    trace.has(passes)?;

    let chains = |web, allowed| {
        format!(
            "-N cali-tw-web\n-I FORWARD -d {web} -p tcp --syn -j cali-tw-web\n-A cali-tw-web -s {allowed} -j ACCEPT\n-A cali-tw-web -j DROP"
        )
    };
    node.iptables("filter", &chains(shop.web.address(Family::V4), friend.address(Family::V4)))?;
    let (web, allowed) = (shop.web.address(Family::V6), friend.address(Family::V6));
    node.feed(
        "ip6tables-nft-restore --noflush",
        &format!("*filter\n{}\nCOMMIT\n", chains(web, allowed)),
    )?;
    let denied = json!({
        "code": "rule-drop", "severity": "error", "message": "network policy denies tcp 8443 from shop/cart-* to shop/web-* at ingress",
        "evidence": ["nearest is ingress[0] of NetworkPolicy shop/to-web, but it wants app=checkout, and shop/cart-* has app=cart"],
        "culprit": {"kind": "object", "text": "NetworkPolicy shop/to-web isolates shop/web-* for ingress*"},
    });
    let captures = Folder::new(&cluster.lab)?;
    let mut tracer =
        cluster.informed_trace(&format!("svc/web -n shop {}", captures.write("denied")))?;
    friend.client(Family::V4).fetch(WEB_80)?;
    shop.fails(WEB_80)?;
    ensure!(second.hasty_client().fetch(WEB_80).is_err());
    tracer.wait_for(&denied)?;
    has_alarms(&tracer.stop()?, &["rule-drop"])?;
    captures.read("denied")?.has(denied.clone())?;
    captures.run(&format!("{} anonymize denied -w hidden", Tracer::binary()?.display()))?;
    let hidden = captures.read("hidden")?;
    hidden.has(
        json!({"code": "rule-drop", "evidence": ["nearest is ingress[0] of NetworkPolicy *"]}),
    )?;
    let bytes = String::from_utf8_lossy(&fs::read(captures.path("hidden"))?).into_owned()
        + &hidden.screen();
    ensure!(
        ["checkout", "to-web", "cart"].iter().all(|it| !bytes.contains(it)),
        "a label or a policy's name is left"
    );

    let mut watch = cluster.trace(Access::Kubeconfig, "watch")?;
    watch.call_until_seen(&denied, || shop.fails(WEB_80))?;
    has_alarms(&watch.stop()?, &["rule-drop"])?;
    has_answer(&shop.why("deploy/checkout svc/web")?, "reachable", "allowed")?;
    let blind = cluster.ask(Access::NodeOnly, "why deploy/cart svc/web -n shop -o json")?;
    blind.has(json!({"code": "rule-drop", "evidence": ["the policies' verdict is unknown: no API server*"]}))?;
    shop.why("deploy/cart svc/web --call")?.has(denied.clone())?;
    warns_of(&shop.check()?, &[])?;
    let trace = shop.why("deploy/cart svc/web")?;
    has_answer(&trace, "blocked", "denied")?;
    let finding = trace.has(denied)?;

    let draft = captures.path("draft.yaml");
    fs::write(&draft, finding["manifest"].as_str().unwrap_or_default())?;
    has_answer(
        &shop.why(&format!("deploy/cart svc/web --objects {}", draft.display()))?,
        "leaves",
        "allowed",
    )?;
    apply(&shop, finding)?;
    thread::sleep(AGENTS_TIME);

    // The rules are now behind the policies.
    let drops = json!({"code": "policy-mismatch", "severity": "error", "message": "the dataplane drops tcp 8443 from shop/cart-*"});
    let trace = shop.why("deploy/cart svc/web")?;
    has_answer(&trace, "blocked", "allowed")?;
    trace.has(drops.clone())?;
    warns_of(&shop.check()?, &["policy-mismatch"])?;
    let mut tracer = cluster.informed_trace("svc/web -n shop")?;
    shop.fails(WEB_80)?;
    tracer.wait_for(&drops)?;
    has_alarms(&tracer.stop()?, &["policy-mismatch"])
}

pub(super) fn a_denial_on_the_far_node_is_told_from_this_one() -> Result<()> {
    const FAR: &str = "10.96.0.20:80";
    let shop = Shop::start(ProxyMode::Nftables)?;
    let (cluster, lab) = (&shop.cluster, &shop.cluster.lab);
    lab.add_outsider()?;
    // The backbone discards what is sent there.
    lab.node().ip("route add {peer_pods} via {router}")?;
    let (far, mut service) =
        (replica("far", "bcdfg", "node2"), selecting("far", "10.96.0.20", "far"));
    (service["spec"]["type"], service["spec"]["ports"][0]["nodePort"]) =
        (json!("NodePort"), json!(30020));
    let outsiders = json!({"ipBlock": {"cidr": lab.family.expand("{outsider}/32")}});
    let node2 = objects::node("node2", "198.18.4.2", &[&lab.family.expand("{peer_pods}")]);
    cluster.api.create(&[node2, far.clone(), service, allowing("far", outsiders)])?;
    cluster.api.patch_status(&far, &objects::running(&[lab.family.address("{far}")?]))?;
    shop.wait_for_rules("the far pod's rule", |rules| rules.contains(&lab.family.expand("{far}")))?;

    let from_pod = json!({"code": "rule-drop", "basis": "inferred", "message": "network policy denies tcp 8443 from shop/cart-* to shop/far-* at ingress"});
    let masqueraded = json!({
        "code": "rule-drop", "fix": "*externalTrafficPolicy: Local*",
        "evidence": ["after SNAT, the policies see node node1 ({node}) as the source, and not {outsider}; with its own source it would be allowed"],
    });
    let mut tracer = cluster.informed_trace("svc/far -n shop")?;
    shop.fails(FAR)?;
    ensure!(
        Client::new(lab.host(Role::Outsider), Duration::from_millis(200))
            .fetch("{node}:30020")
            .is_err()
    );
    tracer.wait_for(&from_pod)?;
    tracer.wait_for(&masqueraded)?;
    has_alarms(&tracer.stop()?, &["rule-drop", "rule-drop"])?;
    shop.why("{outsider} node:30020")?.has(masqueraded)?;
    let trace = shop.why("deploy/cart svc/far")?;
    has_answer(&trace, "blocked", "denied")?;
    apply(&shop, trace.has(from_pod)?)?;

    // With the policies on its side, the silence has no known cause.
    has_answer(&shop.why("deploy/cart svc/far")?, "leaves", "allowed")?;
    let mut tracer = cluster.informed_trace("svc/far -n shop")?;
    shop.fails(FAR)?;
    tracer.wait_for(&json!({"code": "no-reply"}))?;
    has_alarms(&tracer.stop()?, &["no-reply"])
}

fn define(shop: &Shop, group: &str, version: &str, kind: &str, scope: &str) -> Result<()> {
    let plural = kind.to_lowercase().replace("policy", "policies");
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let name = format!("{plural}.{group}");
    shop.cluster.api.create(&[json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": name, "annotations": {"api-approved.kubernetes.io": "unapproved"}},
        "spec": {
            "group": group, "scope": scope, "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
        },
    })])?;
    wait_for(kind, || Ok(shop.cluster.api.kubectl(&["get", &name]).ok())).map(drop)
}

pub(super) fn other_kinds_of_policy_count() -> Result<()> {
    const ADMIN: &str = "policy.networking.k8s.io";
    let shop = Shop::start(ProxyMode::Nftables)?;
    let api = &shop.cluster.api;
    let why = || shop.why("deploy/cart svc/web");
    has_answer(&why()?, "reachable", "allowed")?;
    let everyone = json!({"namespaces": {}});
    for (kind, version, name, mut spec) in [
        ("BaselineAdminNetworkPolicy", "v1alpha1", "default", json!({})),
        ("AdminNetworkPolicy", "v1alpha1", "lockdown", json!({"priority": 50})),
        (
            "ClusterNetworkPolicy",
            "v1alpha2",
            "quarantine",
            json!({"priority": 10, "tier": "Admin"}),
        ),
    ] {
        define(&shop, ADMIN, version, kind, "Cluster")?;
        (spec["subject"], spec["ingress"]) =
            (everyone.clone(), json!([{"action": "Deny", "from": [everyone]}]));
        api.create(&[json!({"apiVersion": format!("{ADMIN}/{version}"), "kind": kind, "metadata": {"name": name}, "spec": spec})])?;
        let draft = tempfile::NamedTempFile::new()?;
        fs::write(&draft, objects::pod("shop", "unrelated", "node1").to_string())?;
        let trace =
            shop.why(&format!("deploy/cart svc/web --objects {}", draft.path().display()))?;
        has_answer(&trace, "blocked", "denied")?;
        apply(
            &shop,
            trace.has(
                json!({"culprit": {"text": format!("ingress[0] of {kind} {name} denies it")}}),
            )?,
        )?;
        has_answer(&why()?, "reachable", "allowed")?;
    }

    api.create(&objects::grant(None, &["pods", "services", "nodes", "endpointslices"]))?;
    wait_for("the grant", || {
        Ok(api.kubectl(&["auth", "can-i", "--as=limited", "list", "nodes"]).ok())
    })?;
    let limited = || shop.cluster.ask(Access::Limited, "why deploy/cart svc/web -n shop -o json");
    let trace = limited()?;
    has_answer(&trace, "reachable", "unknown")?;
    shows(&trace, &["the API server did not list NetworkPolicy"])?;

    define(&shop, "cilium.io", "v2", "CiliumNetworkPolicy", "Namespaced")?;
    let manifest = include_str!("../../../../deploy/viptrace.yaml")
        .split("\n---\n")
        .find(|it| it.contains("\nkind: ClusterRole\n"));
    apply(&shop, &json!({"manifest": manifest}))?;
    api.kubectl(&[
        "create",
        "clusterrolebinding",
        "shipped",
        "--clusterrole=viptrace-watch",
        "--user=limited",
    ])?;
    wait_for("the shipped role", || {
        Ok(api.kubectl(&["auth", "can-i", "--as=limited", "list", "namespaces"]).ok())
    })?;
    has_answer(&limited()?, "reachable", "allowed")?;
    api.create(&[json!({"apiVersion": "cilium.io/v2", "kind": "CiliumNetworkPolicy", "metadata": {"namespace": "shop", "name": "l7"}})])?;
    limited()?.has(json!({"policy": "unknown", "policy_message": "*does not evaluate CiliumNetworkPolicy shop/l7"})).map(drop)
}
