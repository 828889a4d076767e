//! Who calls a service: by its address, straight to its pods, or not at all while a connection stays open. And who is slow.

use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use viptrace_cluster_lab::ProxyMode;
use viptrace_tests::lab::Family;
use viptrace_tests::traffic::{Server, echo_after};

use super::cluster::{Access, Cluster, Pod, WEB};

pub(super) fn a_services_clients_are_listed_by_workload() -> Result<()> {
    let cluster = Cluster::start()?;
    let backend = cluster.add_pod("web-0")?;
    let names = ["cart-0", "cart-1", "report-0", "pool-0"];
    let [by_service, direct, report, pool] = names.map(|it| cluster.add_pod(it));
    let (by_service, direct, report, pool) = (by_service?, direct?, report?, pool?);
    cluster.add_services(&backend)?;
    let _proxy = cluster.start_proxy(ProxyMode::Iptables)?;
    let (service, pod) = (format!("{WEB}:80"), format!("{}:8443", backend.address(Family::V4)));
    let fetch = |from: &Pod, to: &str| from.client(Family::V4).fetch(to);
    let _idle = [pool.client(Family::V4).connect(&pod)?, pool.client(Family::V4).connect(&pod)?];

    let mut tracer = cluster.trace(Access::NodeOnly, "svc/web -n shop")?;
    fetch(&by_service, &service)?;
    fetch(&direct, &pod)?;
    fetch(&report, &pod)?;
    tracer.read_until(Duration::from_secs(2), |_| false);
    let clients = json!([
        {"workload": "shop/cart", "requests": 2, "open": 0},
        {"workload": "shop/report", "requests": 1, "open": 0},
        {"workload": "shop/pool", "requests": 0, "open": 2, "idle": 2},
    ]);
    tracer.stop()?.has(json!({"type": "summary", "clients": clients})).map(drop)
}

pub(super) fn a_slow_pod_that_is_called_by_address_is_pointed_out() -> Result<()> {
    let cluster = Cluster::start()?;
    let client = cluster.add_pod("cart-0")?;
    let pods = ["db-0", "db-1", "db-2", "report-0"].map(|it| cluster.add_pod(it));
    let pods = pods.into_iter().collect::<Result<Vec<_>>>()?;
    // `report-0` is as slow as `db-2`, but no replica of it is faster.
    let serve = |pod: &Pod| match pod.name.as_str() {
        "db-2" | "report-0" => {
            Server::tcp(&pod.v4, "{any}:5432", |it| echo_after(it, Duration::from_millis(300)))
        }
        _ => Server::tcp(&pod.v4, "{any}:5432", Server::echo),
    };
    let _servers = pods.iter().map(serve).collect::<Result<Vec<_>>>()?;

    let tracer = cluster.trace(Access::NodeOnly, "pod/cart-0 -n shop")?;
    for pod in &pods {
        let address = format!("{}:5432", pod.address(Family::V4));
        let mut connection = client.client(Family::V4).connect(&address)?;
        (0..6).try_for_each(|_| connection.exchange(100))?;
    }
    let trace = tracer.stop()?;
    let summary = trace.has(
        json!({"type": "summary", "patterns": ["*shop/db-2* is slow*other pods of shop/db *"]}),
    )?;
    trace.check(summary["patterns"][1].is_null(), "wanted one slow pod")
}
