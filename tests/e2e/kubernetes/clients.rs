//! Who calls a service: by its address, straight to its pods, or not at all while a connection stays open.

use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use viptrace_cluster_lab::ProxyMode;
use viptrace_tests::lab::Family;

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
