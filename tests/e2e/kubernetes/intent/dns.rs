//! Lookups by the C library's resolver, at CoreDNS.

use std::fs;

use anyhow::{Result, ensure};
use serde_json::json;
use viptrace_cluster_lab::{CoreDns, Daemon, ProxyMode, objects, wait_for};
use viptrace_tests::lab::Family;

use super::{Shop, has_alarms};
use crate::check::warns_of;

const KUBE_DNS: &str = "10.96.0.53";
const SEARCH: &str = "shop.svc.cluster.local svc.cluster.local cluster.local";

pub(super) fn failed_lookups_are_told_from_search_paths() -> Result<()> {
    let shop = Shop::start(ProxyMode::Iptables)?;
    let (cluster, api) = (&shop.cluster, &shop.cluster.api);
    let server = cluster.add_empty_pod("coredns")?;
    let mut service = objects::service("kube-system", "kube-dns", KUBE_DNS);
    service["spec"]["ports"] = json!([{"name": "dns", "port": 53, "protocol": "UDP"}]);
    let mut slice =
        objects::slice("kube-system", "kube-dns", &[json!({"addresses": [server.addresses[0]]})]);
    slice["ports"] = service["spec"]["ports"].clone();
    let [data, _] = objects::namespace("data", "privileged");
    api.create(&[
        data,
        service,
        slice,
        objects::service("shop", "payments", "10.96.0.41"),
        objects::service("data", "postgres", "10.96.0.42"),
    ])?;
    let _dns = CoreDns::start(api, &server.netns, &cluster.lab.family.expand("{node_bridge}"))?;

    let folder = tempfile::tempdir()?;
    let in_pod = |nameserver: &str, program: &str| {
        let file = folder.path().join(nameserver);
        fs::write(
            &file,
            format!(
                "nameserver {nameserver}\nsearch {SEARCH}\noptions ndots:5 timeout:1 attempts:1\n"
            ),
        )?;
        let mut command = shop.cart.wiring.netns.command("unshare");
        command.args([
            "--mount",
            "sh",
            "-c",
            &format!("mount --bind {} /etc/resolv.conf && exec {program}", file.display()),
        ]);
        Ok::<_, anyhow::Error>(command)
    };
    let resolves = |nameserver, name: &str| {
        Ok::<_, anyhow::Error>(
            in_pod(nameserver, &format!("getent ahosts {name}"))?.output()?.status.success(),
        )
    };
    wait_for("CoreDNS", || Ok(resolves(KUBE_DNS, "payments")?.then_some(())))?;

    let mut tracer = cluster.informed_trace(&shop.cart.address(Family::V4).to_string())?;
    // None of these has an AAAA record.
    for name in ["payments", "postgres.data", "example.org"] {
        ensure!(resolves(KUBE_DNS, name)?, "{name} was not found");
    }
    ensure!(!resolves(KUBE_DNS, "optional.shop.svc.cluster.local.")?);
    ensure!(!resolves(KUBE_DNS, "metadata.google.internal")?);
    tracer.wait_for(
        &json!({"code": "name-not-found", "severity": "info", "message": "*metadata*"}),
    )?;
    tracer.so_far().has(json!({"code": "dns-search-path", "severity": "info"}))?;
    tracer.so_far().has_no_alarm()?;

    let (search, policy) =
        (format!("the search path is {SEARCH}"), "shop/cart-* has dnsPolicy: ClusterFirst");
    for (name, nearest, fix) in [
        ("paymnets", "service shop/payments has nearly that name", "correct the name to payments"),
        ("postgres", "service data/postgres is in another namespace", "call it postgres.data"),
    ] {
        ensure!(!resolves(KUBE_DNS, name)?, "{name} was found");
        let message = format!("shop/cart-* looked up {name}, which does not exist");
        tracer.wait_for(&json!({"code": "name-not-found", "severity": "error", "message": message, "evidence": [search, policy, nearest], "fix": fix}))?;
    }
    ensure!(!resolves(KUBE_DNS, "api.vendor.example")?);
    tracer.wait_for(&json!({"code": "name-not-found", "severity": "warning", "message": "* api.vendor.example, *"}))?;

    let foreign = json!({"message": format!("the pod's nameserver 10.112.0.10 is no service's address, and the cluster's DNS service kube-system/kube-dns is at {KUBE_DNS}")});
    ensure!(!resolves("10.112.0.10", "payments.shop.svc.cluster.local.")?);
    tracer.wait_for(&foreign)?;
    let trace = tracer.stop()?;
    trace.check(trace.alarms().len() == 4, "wanted four findings")?;

    let mut watch = cluster.trace(super::Access::Kubeconfig, "watch")?;
    let slip = json!({"code": "name-not-found", "severity": "error", "fix": "correct the name to payments"});
    watch.call_until_seen(&slip, || {
        resolves(KUBE_DNS, "example.org").and(resolves(KUBE_DNS, "paymnets")).map(drop)
    })?;
    has_alarms(&watch.stop()?, &["name-not-found"])?;

    for (nameserver, is_foreign) in [(KUBE_DNS, false), ("10.112.0.10", true)] {
        let mut process = Daemon::start(
            &mut in_pod(nameserver, "sh -c 'echo up; exec sleep 600'")?,
            folder.path().join("log"),
        )?;
        process.wait_until("the pod's process", |it| it.log().contains("up"))?;
        let trace = shop.check()?;
        if is_foreign {
            trace.has(json!({"concerns": [foreign]})).map(drop)
        } else {
            warns_of(&trace, &[])
        }?;
    }
    Ok(())
}
