//! What a name selects, as the cluster changes and as its API server fails.

use anyhow::Result;
use serde_json::json;
use viptrace_cluster_lab::{ProxyMode, objects};
use viptrace_tests::lab::{DEADLINE, Family};
use viptrace_tests::traffic::Symptom;

use super::cluster::{Access, Cluster, Pod, WEB, service, shows, slice};

pub(super) fn targets_are_followed() -> Result<()> {
    let mut cluster = Cluster::start()?;
    let (client, backend) = (cluster.add_pod("client")?, cluster.add_pod("web-0")?);
    cluster.add_services(&backend)?;
    let _proxy = cluster.start_proxy(ProxyMode::Iptables)?;
    wrong_names_get_the_nearest(&cluster)?;
    a_recreated_pod(&cluster, &client)?;
    endpoints_that_change(&cluster, &client, &backend)?;
    a_server_that_fails(&mut cluster, &client)
}

fn call(client: &Pod, server: &Pod) -> Result<()> {
    client.client(Family::V4).fetch(&format!("{}:8443", server.address(Family::V4)))
}

fn wrong_names_get_the_nearest(cluster: &Cluster) -> Result<()> {
    cluster.api.create(&[objects::service("staging", "web", "10.96.0.20")])?;
    for (access, arguments, words) in [
        (Access::Kubeconfig, "svc/wbe -n shop", &["did you mean", "svc/shop/web"][..]),
        (Access::NodeOnly, "svc/emtpy -n shop", &["did you mean", "svc/shop/empty"]),
        (Access::Kubeconfig, "po/web0", &["did you mean", "pod/shop/web-0"]),
        (Access::Kubeconfig, "svc/web", &["ambiguous", "svc/shop/web", "svc/staging/web"]),
        (Access::Kubeconfig, "svc/web:81 -n shop", &["no port 81", "80 (http)"]),
    ] {
        let trace = cluster.spawn(access, arguments)?.finish()?;
        trace.has_exit_code(2)?;
        shows(&trace, words)?;
    }
    Ok(())
}

fn a_recreated_pod(cluster: &Cluster, client: &Pod) -> Result<()> {
    let old = cluster.add_pod("job-0")?;
    let tracers = [Access::Kubeconfig, Access::NodeOnly]
        .map(|access| cluster.trace(access, "pod/job-0 -n shop"));
    let tracers = tracers.into_iter().collect::<Result<Vec<_>>>()?;
    let reached = |pod: &Pod| {
        let address = pod.address(Family::V4);
        json!({"step": "egress", "dst": address, "dst_name": "shop/job-0", "pod": "shop/job-0"})
    };
    let reached_old = reached(&old);
    call(client, &old)?;
    cluster.remove_pod(old)?;
    let new = cluster.add_pod("job-0")?;
    for mut tracer in tracers {
        tracer.call_until_seen(&reached(&new), || call(client, &new))?;
        let trace = tracer.stop()?;
        trace.has(reached_old.clone())?;
        trace.check(reached_old != reached(&new), "the pod kept its address")?;
    }
    Ok(())
}

fn endpoints_that_change(cluster: &Cluster, client: &Pod, first: &Pod) -> Result<()> {
    let second = cluster.add_pod("web-1")?;
    cluster.api.create(&[service("db", "None"), slice("db", &[first.endpoint(Family::V4)])])?;
    let mut headless = cluster.trace(Access::Kubeconfig, "Service/db -n shop")?;
    let mut by_rules = cluster.trace(Access::NodeOnly, "http://web.shop:80/cart")?;
    let call_from = |port, server: &Pod| {
        client.client(Family::V4).port(port).fetch(&format!("{}:8443", server.address(Family::V4)))
    };
    call_from(21001, first)?;
    call_from(21002, &second)?;

    for name in ["db", "web"] {
        cluster.api.update(&slice(name, &[second.endpoint(Family::V4)]))?;
    }
    headless.call_until_seen(&json!({"dst_name": "shop/web-1"}), || call(client, &second))?;
    call_from(21003, first)?;
    let trace = headless.stop()?;
    trace.has(json!({"sport": 21001, "dst_name": "shop/web-0"}))?;
    trace.lacks(json!({"sport": 21002}))?;
    trace.lacks(json!({"sport": 21003}))?;

    let moved = json!({"step": "dnat", "dst_name": "shop/web-1", "rule": {"chain": "KUBE-SEP-*"}});
    by_rules.call_until_seen(&moved, || client.client(Family::V4).fetch(&format!("{WEB}:80")))?;
    by_rules.stop()?.has_no_alarm()?;
    cluster.api.update(&slice("web", &[first.endpoint(Family::V4)]))?;
    cluster.lab.keep(second);
    Ok(())
}

fn a_server_that_fails(cluster: &mut Cluster, client: &Pod) -> Result<()> {
    const PORTS: std::ops::Range<u16> = 22000..22060;
    cluster.api.freeze_api_server(true)?;
    let despite_a_frozen_server = cluster.trace(Access::Kubeconfig, "svc/shop/web")?;
    cluster.api.freeze_api_server(false)?;
    despite_a_frozen_server.stop()?;

    let mut tracer = cluster.trace(Access::Kubeconfig, "svc/shop/web")?;
    for port in PORTS {
        if port == PORTS.start + 20 {
            cluster.api.kill_api_server();
        }
        let outcome =
            Symptom::of(client.client(Family::V4).port(port).fetch(&format!("{WEB}:80")))?;
        anyhow::ensure!(outcome == Symptom::Works, "the service gave {outcome:?}");
    }
    tracer.read_until(DEADLINE, |trace| trace.status_text().contains("API server"));
    let trace = tracer.stop()?;
    for port in PORTS {
        trace.has(
            json!({"step": "dnat", "flags": "SYN", "sport": port, "dst_name": "shop/web-*"}),
        )?;
        trace.has(
            json!({"step": "egress", "flags": "FIN*", "dport": port, "src_name": "shop/web"}),
        )?;
    }
    let notices = trace.status_text().matches("API server").count();
    trace.check(notices == 1, "wanted one notice of the dead API server")
}
