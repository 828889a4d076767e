//! What the API server's objects cost a watch. `VIPTRACE_SERVICES=5000` makes this the memory benchmark.

use std::{net::Ipv4Addr, time::Duration};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use viptrace_cluster_lab::{ProxyMode, objects, wait_for};

use super::{Access, Cluster, replica, selecting};
use crate::kubernetes::cluster::slice;

const ALLOWED_BYTES: u64 = 20_000_000;

pub(super) fn a_watch_follows_only_its_own_nodes_pods() -> Result<()> {
    let count: u32 = std::env::var("VIPTRACE_SERVICES").map_or(Ok(100), |it| it.parse())?;
    let cluster = Cluster::start()?;
    let (api, client) = (&cluster.api, cluster.add_pod_as(&replica("cart", "bcdfg", "node1"))?);
    let nth = |base: [u8; 4], index: u32| Ipv4Addr::from(u32::from_be_bytes(base) + index);
    let (mut all, mut pods) = (Vec::from(objects::namespace("shop", "privileged")), Vec::new());
    for index in 0..count {
        let (app, mut endpoints) = (format!("app-{index}"), Vec::new());
        for (offset, suffix) in [(0, "bcdfg"), (1, "hjklm")] {
            let (pod, address) =
                (replica(&app, suffix, "node2"), nth([100, 72, 64, 1], 2 * index + offset).into());
            endpoints.push(objects::endpoint(
                pod["metadata"]["name"].as_str().unwrap_or_default(),
                address,
                "node2",
            ));
            pods.push((pod, objects::running(&[address])));
        }
        all.extend([
            selecting(&app, &nth([10, 96, 1, 0], index).to_string(), &app),
            slice(&app, &endpoints),
        ]);
        let peers =
            Value::from_iter(["cart", "admin"].map(
                |it| json!({"podSelector": {"matchLabels": {"app": format!("{it}-{index}")}}}),
            ));
        all.extend((index % 5 == 0).then(|| json!({
            "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"namespace": "shop", "name": app},
            "spec": {"podSelector": {"matchLabels": {"app": app}}, "ingress": [{"from": peers, "ports": [{"port": 8443}]}]},
        })));
    }
    all.extend(pods.iter().map(|(pod, _)| pod.clone()));
    all.chunks(1000).try_for_each(|some| api.create(some))?;
    pods.chunks(1000)
        .try_for_each(|some| api.patch_statuses(some.iter().map(|(pod, status)| (pod, status))))?;
    cluster.lab.node().ip("route add 100.72.64.0/18 via {router}")?;
    let _proxy = cluster.start_proxy(ProxyMode::Nftables)?;
    let pod_events = || {
        let metrics = api.kubectl(&["get", "--raw", "/metrics"])?;
        let line = metrics.lines().find(|it| {
            it.starts_with("apiserver_watch_events_total")
                && (it.contains("\"pods\"") || it.contains("\"Pod\""))
        });
        Ok::<_, anyhow::Error>(
            line.and_then(|it| it.rsplit(' ').next()?.parse::<f64>().ok()).unwrap_or_default(),
        )
    };

    let (mut peaks, mut events) = (Vec::new(), Vec::new());
    for (access, code) in [(Access::NodeOnly, "no-reply"), (Access::Kubeconfig, "rule-drop")] {
        let mut watch = cluster.trace(access, "watch")?;
        watch.call_until_seen(&json!({"code": code}), || {
            ensure!(client.hasty_client().fetch("10.96.1.0:80").is_err());
            Ok(())
        })?;
        // The API server watches all pods itself.
        let (before, change) = (pod_events()?, json!({"status": {"message": code}}));
        api.patch_statuses(pods[100..150].iter().map(|(pod, _)| (pod, &change)))?;
        wait_for("the events", || Ok((pod_events()? >= before + 50.0).then_some(())))?;
        watch.read_until(Duration::from_millis(u64::from(count) * 8), |_| false);
        events.push(pod_events()? - before);
        peaks.push(watch.process().peak_memory()?.without_files());
        watch.stop()?;
    }
    ensure!(events[1] < events[0] + 25.0, "the watch is sent other nodes' pods: {events:?}");
    let added = peaks[1].saturating_sub(peaks[0]);
    println!("{count} services: the API server adds {added} bytes to the watch's {}", peaks[0]);
    ensure!(added <= ALLOWED_BYTES, "the API server adds {added} bytes");
    Ok(())
}
