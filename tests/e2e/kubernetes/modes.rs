//! Names in each of kube-proxy's modes, with the API server and from the node alone.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use viptrace_cluster_lab::{Containerd, Netns, ProxyMode, wait_for};
use viptrace_tests::lab::{Family, Role};
use viptrace_tests::trace::Trace;
use viptrace_tests::tracer::Tracer;
use viptrace_tests::traffic::Symptom;

use super::cluster::{Access, Cluster, EMPTY, NODE_PORT, Pod, WEB, WEB_V6, bare_node};
use crate::check::{check, warns_of};

fn call(client: &Pod, vip: &str) -> Result<Symptom> {
    Symptom::of(client.client(Family::V4).fetch(&format!("{vip}:80")))
}

fn reaches_web(trace: &Trace, called: &str, backend: &Pod, family: Family) -> Result<()> {
    let to = backend.address(family);
    trace.has_path(&[
        json!({"step": "ingress", "dst": called, "dst_name": "shop/web"}),
        json!({"step": "dnat", "dst": to, "dst_name": "shop/web-0"}),
        json!({"step": "egress", "interface": backend.wiring.host_interface, "pod": "shop/web-0"}),
        json!({"step": "undo-dnat", "src": called, "src_name": "shop/web"}),
    ])
}

fn finds_no_endpoints(trace: &Trace, evidence: &[&str]) -> Result<()> {
    trace.has(json!({"code": "no-endpoints", "message": "shop/empty*", "evidence": evidence}))?;
    trace.check(trace.alarms().len() == 1, "wanted one finding")
}

fn passes_the_check(cluster: &Cluster, mode: &str) -> Result<()> {
    let trace = check(&cluster.lab)?;
    trace.has(json!({"proxy": {"mode": mode}, "pods": [{"bridge": "cni0", "count": 2}]}))?;
    warns_of(&trace, &[])
}

pub(super) fn services_in_mode(mode: ProxyMode) -> Result<()> {
    let mut cluster = Cluster::start()?;
    cluster.lab.add_outsider()?;
    let (client, backend) = (cluster.add_pod("client")?, cluster.add_pod("web-0")?);
    cluster.add_services(&backend)?;
    let _proxy = cluster.start_proxy(mode)?;
    let call_v6 = || client.client(Family::V6).fetch(&format!("[{WEB_V6}]:80"));
    // kube-proxy writes each family's rules on its own.
    wait_for("the IPv6 rules", || {
        let tool = match mode {
            ProxyMode::Nftables => "nft list ruleset",
            ProxyMode::IptablesLegacy => "ip6tables-legacy-save",
            _ => "ip6tables-nft-save",
        };
        Ok(cluster.lab.node().run(tool)?.contains(WEB_V6).then_some(()))
    })?;

    passes_the_check(&cluster, if mode == ProxyMode::Nftables { "nftables" } else { "iptables" })?;

    for access in [Access::Kubeconfig, Access::NodeOnly] {
        let tracer = cluster.trace(access, "svc/web -n shop")?;
        ensure!(call(&client, WEB)? == Symptom::Works, "the service does not answer");
        call_v6()?;
        cluster.lab.from(Role::Outsider).fetch(&format!("{{node}}:{NODE_PORT}"))?;
        call(&client, EMPTY)?;
        let trace = tracer.stop()?;
        reaches_web(&trace, WEB, &backend, Family::V4)?;
        reaches_web(&trace, WEB_V6, &backend, Family::V6)?;
        reaches_web(&trace, "{node}", &backend, Family::V4)?;
        trace.has(json!({"step": "ingress", "src_name": "shop/client", "pod": "shop/client"}))?;
        trace.has(
            json!({"backends": [{"service_name": "shop/web", "backend_name": "shop/web-0"}]}),
        )?;
        trace.lacks(json!({"dst": EMPTY}))?;
        trace.has_no_alarm()?;
    }

    let tracer = cluster.informed_trace("svc/empty -n shop")?;
    ensure!(call(&client, EMPTY)? == Symptom::Refused, "the empty service does not refuse");
    finds_no_endpoints(&tracer.stop()?, &["not ready: shop/sick-0 ({far})", "*DNS name still*"])?;

    cluster.api.kill_api_server();
    let both = || call(&client, WEB).and_then(|_| call(&client, EMPTY)).map(drop);
    let translated = format!("→ {}:8443 shop/web-0", backend.address(Family::V4));
    let texts = ["→ shop/web:80", &translated, "to pod shop/web-0", "[no-endpoints]: shop/empty"];
    cluster.says(Access::NodeOnly, &format!("{WEB} {EMPTY}"), both, &texts)?;

    let tracer = cluster.trace(Access::Kubeconfig, "web.shop.svc.cluster.local:80")?;
    call(&client, WEB)?;
    let trace = tracer.stop()?;
    reaches_web(&trace, WEB, &backend, Family::V4)?;
    let notices = trace.status_text().matches("API server").count();
    trace.check(notices == 1, "wanted one notice of the dead API server")
}

/// A guest is slow, so this asks the least that tells IPVS mode from the others.
pub(super) fn services_in_ipvs_mode() -> Result<()> {
    let mut cluster = Cluster::start()?;
    let (client, backend) = (cluster.add_pod("client")?, cluster.add_pod("web-0")?);
    cluster.add_services(&backend)?;
    let proxy = cluster.start_proxy(ProxyMode::Ipvs)?;
    let mut tracer = cluster.trace(Access::Kubeconfig, "svc/web svc/empty -n shop --no-rules")?;
    ensure!(call(&client, WEB)? == Symptom::Works, "the service does not answer");
    call(&client, EMPTY)?;
    tracer.wait_for(&json!({"code": "no-endpoints"}))?;
    let trace = tracer.stop()?;
    reaches_web(&trace, WEB, &backend, Family::V4)?;
    trace.has(json!({"step": "dnat", "ipvs": {"service": format!("{WEB}:80")}}))?;
    finds_no_endpoints(&trace, &["not ready: shop/sick-0 ({far})", "*no real server"])?;

    drop(proxy);
    cluster.api.kill_api_server();
    // The documented limit: the node holds the services' addresses, and none of their names.
    let node = cluster.lab.node();
    let held = ["iptables-nft-save", "ipset save", "ipvsadm -Sn", "ip -details address"];
    let held = held.map(|command| node.run(command)).into_iter().collect::<Result<String>>()?;
    ensure!(held.contains(WEB) && !held.contains("shop"), "the node holds this:\n{held}");
    let texts = ["shop/client", "to pod shop/web-0", "IPVS mode", "--kubeconfig"];
    cluster.says(
        Access::NodeOnly,
        &format!("{WEB} --no-rules"),
        || call(&client, WEB).map(drop),
        &texts,
    )
}

pub(super) fn pods_from_the_runtime() -> Result<()> {
    let lab = bare_node()?;
    let runtime = Containerd::start(&Netns::existing(lab.node().path()), &["100.72.5.0/24"])?;
    runtime.run_pod("data", "db-0", false)?;
    let no_results = tempfile::tempdir()?;
    for cache in [no_results.path(), &runtime.cni_cache()] {
        let mut command = Tracer::command(&lab, "Pod/DB-0 -o json")?;
        command.env("CONTAINER_RUNTIME_ENDPOINT", runtime.socket());
        command.env("VIPTRACE_CNI_CACHE", cache);
        let tracer = Tracer::spawn(&lab, command)?.ready()?;
        // The bridge has the subnet's first address, and its only pod the second.
        lab.from(Role::Node).ping("100.72.5.2")?;
        let trace = tracer.stop()?;
        let sent =
            trace.has(json!({"step": "egress", "interface": "veth*", "dst_name": "data/db-0"}))?;
        if cache != no_results.path() {
            let pod = sent["pod"].as_str().context("the veth has no name")?;
            trace.check(pod == "data/db-0", "the veth has the wrong name")?;
        }
    }
    // Where k0s has its socket, and cri-dockerd its results.
    for (place, source) in [
        ("/run/k0s/containerd.sock", runtime.socket()),
        ("/var/lib/cni/cache/results", runtime.cni_cache()),
    ] {
        const SCRIPT: &str = r#"mount -t tmpfs none /run && mount -t tmpfs none /var/lib &&
            mkdir -p "${1%/*}" && ln -s "$2" "$1" && exec "$0" pod/db-0 -o json --duration 600s"#;
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-c", SCRIPT]).arg(Tracer::binary()?).arg(place).arg(source);
        command.env("KUBECONFIG", "/dev/null").env_remove("KUBERNETES_SERVICE_HOST");
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let tracer = Tracer::spawn(&lab, command)?.ready()?;
        lab.from(Role::Node).ping("100.72.5.2")?;
        tracer.stop()?.has(json!({"step": "egress", "dst_name": "data/db-0"})).context(place)?;
    }
    Ok(())
}
