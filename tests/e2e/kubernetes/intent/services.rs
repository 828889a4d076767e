//! Services that cannot serve a call.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;
use viptrace_cluster_lab::{ProxyMode, objects};
use viptrace_tests::lab::{Family, Role};
use viptrace_tests::traffic::Client;

use super::{Shop, WEB_80, replica, selecting};

const BALANCER: &str = "198.18.7.7";

pub(super) fn a_services_fault_is_named_by_its_field(mode: ProxyMode) -> Result<()> {
    let shop = Shop::start(mode)?;
    let (cluster, api) = (&shop.cluster, &shop.cluster.api);
    let with_target = |name, cluster_ip, target| {
        let mut service = selecting(name, cluster_ip, "web");
        service["spec"]["ports"][0]["targetPort"] = target;
        service
    };
    let mut guarded = selecting("guarded", "10.96.0.26", "web");
    (guarded["spec"]["type"], guarded["spec"]["loadBalancerSourceRanges"]) =
        (json!("LoadBalancer"), json!(["203.0.113.0/24"]));
    let (sick, leaving) = (replica("sick", "bcdfg", "node1"), replica("leaving", "bcdfg", "node1"));
    let pods = (cluster.add_pod_as(&sick)?, cluster.add_pod_as(&leaving)?);
    let not_ready = json!({"status": "False", "reason": "ContainersNotReady", "message": "containers with unready status: [main]", "type": "Ready"});
    api.patch_status(&sick, &json!({"status": {"conditions": [not_ready]}}))?;
    api.kubectl(&["delete", "-nshop", "pod", &pods.1.name, "--wait=false", "--grace-period=600"])?;
    api.create(&[
        selecting("slip", "10.96.0.21", "wbe"),
        with_target("named", "10.96.0.22", json!("htpp")),
        with_target("numbered", "10.96.0.23", json!(8080)),
        selecting("sick", "10.96.0.24", "sick"),
        selecting("leaving", "10.96.0.25", "leaving"),
        guarded.clone(),
        objects::service("shop", "last", "10.96.0.27"),
    ])?;
    api.patch_status(
        &guarded,
        &json!({"status": {"loadBalancer": {"ingress": [{"ip": BALANCER}]}}}),
    )?;
    cluster.lab.add_outsider()?;
    let outsider = cluster.lab.host(Role::Outsider);
    outsider.ip(&format!("route add {BALANCER} via {{node}}"))?;
    shop.wait_until_answered("10.96.0.25:80")?;
    shop.wait_until_answered("10.96.0.26:80")?;
    shop.wait_for_rules("the source range", |rules| rules.contains("203.0.113.0/24"))?;

    let mut tracer = cluster.informed_trace("svc/web svc/slip svc/named svc/numbered svc/sick svc/leaving svc/guarded 10.96.0.10 -n shop")?;
    // A pod that is terminating and still serving takes the calls, and is no fault.
    [WEB_80, "10.96.0.25:80"]
        .into_iter()
        .try_for_each(|to| shop.cart.client(Family::V4).fetch(to))?;
    let faults = [
        (
            "10.96.0.21:80",
            "no-endpoints",
            "the selector app=wbe of service shop/slip matches no pod",
            "nearest is shop/web-*: it wants app=wbe, and that pod has app=web",
        ),
        (
            "10.96.0.22:80",
            "no-endpoints",
            "service shop/named has the targetPort htpp, *",
            "shop/web-* declares tcp 8443 (http)",
        ),
        (
            "10.96.0.23:80",
            "port-closed",
            "service shop/numbered has the targetPort 8080 *",
            "shop/web-* declares tcp 8443 (http)",
        ),
        (
            "10.96.0.24:80",
            "no-endpoints",
            "no pod of service shop/sick is ready",
            "shop/sick-*: Ready is False (ContainersNotReady)*",
        ),
    ];
    for (to, code, message, evidence) in faults {
        let finding = json!({"code": code, "message": message, "evidence": [evidence], "culprit": {"kind": "object"}});
        shop.fails(to)?;
        tracer.wait_for(&finding)?;
        shop.why(&format!("deploy/cart {to}"))?.has(finding)?;
    }
    let protocol =
        json!({"message": "service shop/web has port 80 with protocol TCP, and the call is UDP"});
    ensure!(shop.cart.hasty_client().resolve(WEB_80, 1).is_err());
    tracer.wait_for(&protocol)?;
    shop.why("deploy/cart svc/web:80 --proto udp")?.has(protocol)?;
    let ranges = json!({"code": "rule-drop", "message": "the loadBalancerSourceRanges of service shop/guarded do not include {outsider}"});
    ensure!(
        Client::new(outsider, Duration::from_millis(200)).fetch(&format!("{BALANCER}:80")).is_err()
    );
    tracer.wait_for(&ranges)?;
    shop.why("{outsider} svc/guarded")?.has(ranges)?;
    let trace = tracer.stop()?;
    trace.check(trace.alarms().len() == 6, "wanted six findings")?;

    shop.why("deploy/cart svc/leaving")?.has(json!({"type": "verdict", "verdict": "reachable"}))?;
    shop.check()?.has(json!({"concerns": faults[..2].iter().map(|it| json!({"message": it.2})).collect::<Vec<_>>()})).map(drop)
}
