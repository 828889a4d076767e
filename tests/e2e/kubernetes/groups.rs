//! Workloads, namespaces and labels as targets, and names in filters.

use anyhow::Result;
use serde_json::json;
use viptrace_cluster_lab::objects;
use viptrace_tests::capture::Folder;
use viptrace_tests::lab::Family;

use super::cluster::{Access, Cluster, Pod};
use crate::capture::wireshark;

const FIRST: &str = "web-7d4b9c8f6d-x2k9p";
const LATER: &str = "web-5c6f7b8d94-b7wqz";
const STRANGER: &str = "web-admin-7d4b9c8f6d-m4n5s";

fn call(client: &Pod, port: u16, server: &Pod) -> Result<()> {
    client.client(Family::V4).port(port).fetch(&format!("{}:8443", server.address(Family::V4)))
}

fn add_labelled(cluster: &Cluster, name: &str, app: &str) -> Result<Pod> {
    let pod = cluster.add_pod(name)?;
    let mut object = objects::pod("shop", name, "node1");
    object["metadata"]["labels"] = json!({"app": app});
    cluster.api.update(&object)?;
    Ok(pod)
}

pub(super) fn groups_are_followed() -> Result<()> {
    let cluster = Cluster::start()?;
    let (client, first) = (cluster.add_pod("client-0")?, add_labelled(&cluster, FIRST, "web")?);
    let stranger = add_labelled(&cluster, STRANGER, "admin")?;
    let tracers = [
        cluster.trace(Access::Kubeconfig, "deploy/web -n shop")?,
        cluster.trace(Access::NodeOnly, "deployment.apps/web")?,
        cluster.trace(Access::Kubeconfig, "-l app=web -n shop")?,
        cluster.trace(Access::Kubeconfig, "--src sts/client --dst deploy/web -n shop")?,
        cluster.trace(Access::Kubeconfig, &format!("ns/shop --dst !pod/shop/{STRANGER}"))?,
    ];
    call(&client, 21001, &first)?;
    call(&client, 21002, &stranger)?;
    let later = add_labelled(&cluster, LATER, "web")?;

    let mut ports = 22000..;
    for mut tracer in tracers {
        let reached = json!({"dst_name": format!("shop/{LATER}")});
        tracer.call_until_seen(&reached, || {
            call(&client, ports.next().unwrap_or_default(), &later)
        })?;
        let trace = tracer.stop()?;
        trace.has(json!({"sport": 21001}))?;
        trace.lacks(json!({"sport": 21002}))?;
    }

    let refusal = cluster.spawn(Access::Kubeconfig, "ds/web -n shop")?.finish()?;
    refusal.has_exit_code(2)?;
    refusal.check(refusal.status_text().contains("ds/shop/web"), "it does not name the target")?;

    let folder = Folder::new(&cluster.lab)?;
    let tracer =
        cluster.trace(Access::NodeOnly, &format!("--all -n shop {}", folder.write("a.pcapng")))?;
    call(&client, 21003, &first)?;
    let trace = tracer.stop()?;
    trace.check(trace.status_text().contains("give ns/shop"), "it passes over -n in silence")?;
    folder.read("a.pcapng deploy/web")?.has(json!({"sport": 21003}))?;
    let pods = wireshark::fields(
        &folder,
        "a.pcapng",
        "tcp.srcport==21003",
        "viptrace.src_pod viptrace.dst_pod",
    )?;
    trace.check(
        pods.starts_with(&format!("shop/client-0\tshop/{FIRST}\n")),
        format_args!("Wireshark shows {pods}"),
    )
}
