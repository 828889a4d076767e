//! The shipped manifest, image and alert rules, on the real nodes and in Debian's Prometheus.

use std::{collections::BTreeSet, fs, path::Path};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use viptrace_cluster_lab::{Daemon, User};

use crate::{Lab, lines_of, support::Run, until};

const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy");
const NODES: [&str; 2] = ["192.0.2.11:9753", "192.0.2.12:9753"];
const LOGS: &[&str] =
    &["logs", "-nviptrace", "-lapp.kubernetes.io/name=viptrace-watch", "--tail=-1"];
const ALERT: &str = r#"ALERTS{alertname="ViptraceConnectionsFail",alertstate="firing",code="port-closed",service="shop/web"}"#;

pub(crate) fn a_fault_raises_an_event_and_an_alert(lab: &Lab) -> Result<()> {
    let directory = tempfile::tempdir()?;
    let _controllers = lab.api.run_daemon_sets()?;
    lab.api.kubectl(&["apply", "-f", &format!("{DEPLOY}/viptrace.yaml")])?;
    let _prometheus = start_prometheus(lab, directory.path())?;
    let ready =
        ["get", "-nviptrace", "daemonset/viptrace-watch", "-ojsonpath={.status.numberReady}"];
    until("the watches", || Ok((lab.api.kubectl(&ready)? == "2").then_some(())))
        .with_context(|| state_of_watches(lab))?;
    until("both to be scraped", || Ok((series(lab, "viptrace_packets_total") == 2).then_some(())))?;
    assert_eq!(lab.call()?, "hello\n");

    set_port(lab, 8081)?;
    let described = calling_until(lab, "the Event", || described_with(lab, "PortClosed"))?;
    ensure!(described.contains("8081") && described.contains("Fix: "), "{described}");
    calling_until(lab, "the alert", || Ok((series(lab, ALERT) > 0).then_some(())))?;
    for node in NODES {
        lab.api
            .netns()
            .shell(&format!("curl -fsS http://{node}/metrics | promtool check metrics"))?;
    }
    the_plugin_fetches_it(lab, directory.path())?;

    set_port(lab, 8080)?;
    println!("{}", calling_until(lab, "its end", || described_with(lab, "Resolved"))?);
    calling_until(lab, "the alert's end", || Ok((series(lab, ALERT) == 0).then_some(())))?;
    nothing_else_is_logged(lab)?;
    let restarts = [
        "get",
        "pods",
        "-nviptrace",
        "-ojsonpath={.items[*].status.containerStatuses[*].restartCount}",
    ];
    assert_eq!(lab.api.kubectl(&restarts)?, "0 0");
    lab.api.kubectl(&["delete", "-nviptrace", "daemonset/viptrace-watch"])?;
    lab.api.kubectl(&["delete", "-nviptrace", "pods", "--all"]).map(drop)
}

fn state_of_watches(lab: &Lab) -> String {
    let commands = [&["get", "nodes"], &["describe", "-nviptrace", "daemonsets,pods"][..], LOGS];
    commands.map(|it| lab.api.kubectl(it).unwrap_or_else(|error| format!("{error:#}"))).join("\n")
}

/// Each call is made by `kubectl exec`, so the nodes' own traffic includes the kubelet's streams to containerd.
fn nothing_else_is_logged(lab: &Lab) -> Result<()> {
    let logs = lab.api.kubectl(LOGS)?;
    println!("{logs}");
    let refusals = ["Cannot write Events", "forbids this user"];
    ensure!(!refusals.iter().any(|it| logs.contains(it)), "the manifest grants too little");
    assert_eq!(codes_in(&logs), BTreeSet::from(["port-closed"]));
    Ok(())
}

/// The codes of all findings, which are headed as in `error[port-closed]`.
fn codes_in(logs: &str) -> BTreeSet<&str> {
    let headings = ["error[", "warning[", "info[", "resolved["];
    let after = headings.into_iter().flat_map(|heading| logs.split(heading).skip(1));
    after.filter_map(|rest| Some(rest.split_once(']')?.0)).collect()
}

fn the_plugin_fetches_it(lab: &Lab, directory: &Path) -> Result<()> {
    let run = |arguments: &str| Run::start(&lab.api, User::Admin, &lab.programs, arguments)?.end();
    let listed = run("findings -o json")?.check(&lab.api, 0, &[])?;
    let entries =
        listed.stdout.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    let on = |node: &str| {
        entries
            .iter()
            .find(|it| it["node"] == node && it["code"] == "port-closed" && it["state"] == "open")
    };
    let (Some(first), Some(_)) = (on("node1"), on("node2")) else { anyhow::bail!("{listed:#?}") };
    println!("{}", run("findings")?.stdout);

    let file = directory.join("joined.pcapng");
    let fetch = format!("fetch node1/{} -o json -w {}", first["id"], file.display());
    let fetched = run(&fetch)?.check(&lab.api, 0, &["from 2 nodes"])?;
    let events = lines_of(&fetched.stdout, "event")?;
    let flows_on = |node: &str| {
        Vec::from_iter(events.iter().filter(|it| it["node"] == node).map(|it| &it["flow"]))
    };
    ensure!(
        flows_on("node1").iter().any(|flow| flows_on("node2").contains(flow)),
        "no flow is joined: {fetched:#?}"
    );
    ensure!(
        lines_of(&fetched.stdout, "finding")?.iter().any(|it| it["code"] == "port-closed"),
        "{fetched:#?}"
    );
    run(&fetch)?.check(&lab.api, 1, &["--force"])?;
    run("fetch node1/999")?.check(&lab.api, 1, &["node1 has no finding 999"]).map(drop)
}

fn start_prometheus(lab: &Lab, directory: &Path) -> Result<Daemon> {
    let configuration = json!({
        "global": {"scrape_interval": "5s", "evaluation_interval": "5s"},
        "rule_files": [format!("{DEPLOY}/alerts.yaml")],
        "scrape_configs": [{"job_name": "viptrace", "static_configs": [{"targets": NODES}]}],
    });
    fs::write(directory.join("prometheus.yml"), configuration.to_string())?;
    lab.api
        .netns()
        .shell(&format!("promtool check config {}/prometheus.yml", directory.display()))?;
    let mut command = lab.api.netns().command("prometheus");
    command
        .current_dir(directory)
        .args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
    Daemon::start(
        command.arg("--web.listen-address=127.0.0.1:9090"),
        directory.join("prometheus.log"),
    )
}

/// How many series Prometheus has for a query. It has none while it starts.
fn series(lab: &Lab, query: &str) -> usize {
    let answer = lab
        .api
        .netns()
        .shell(&format!("promtool query instant -o json http://127.0.0.1:9090 '{query}'"));
    answer
        .ok()
        .and_then(|text| serde_json::from_str::<Vec<Value>>(&text).ok())
        .map_or(0, |all| all.len())
}

fn set_port(lab: &Lab, port: u16) -> Result<()> {
    let patch = json!([{"op": "replace", "path": "/ports/0/port", "value": port}]).to_string();
    let name = lab.api.kubectl(&["get", "-nshop", "endpointslices", "-oname"])?;
    lab.api.kubectl(&["patch", "-nshop", name.trim(), "--type=json", "-p", &patch]).map(drop)
}

fn described_with(lab: &Lab, text: &str) -> Result<Option<String>> {
    Ok(Some(lab.api.kubectl(&["describe", "-nshop", "service/web"])?)
        .filter(|it| it.contains(text)))
}

fn calling_until<T>(
    lab: &Lab,
    what: &str,
    mut probe: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    until(what, || {
        // Whether it works is what the watches have to find out.
        let _ = lab.call();
        probe()
    })
}
