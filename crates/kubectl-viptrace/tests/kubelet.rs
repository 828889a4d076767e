//! The packaged plugin against two real nodes. `cargo xtask test cluster` runs it.

#[path = "kubelet/reach.rs"]
mod reach;
mod support;
#[path = "kubelet/watch.rs"]
mod watch;

use std::{net::IpAddr, path::PathBuf, process::Command, thread, time::Duration};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use support::{Run, tracing_pods};
use viptrace_cluster_lab::{ControlPlane, GuestNode, User, objects, wait_for};

/// The plugin's default. The nodes have a local build by that name, and no way to a registry.
const IMAGE: &str = "docker.io/library/busybox:1.37";
const SERVICE: &str = "10.96.0.10";

struct Lab {
    nodes: Vec<GuestNode>,
    api: ControlPlane,
    programs: PathBuf,
}

/// Asks seldom, since the guests need the processors.
fn until<T>(what: &str, mut probe: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    wait_for(what, || {
        thread::sleep(Duration::from_secs(2));
        probe()
    })
}

impl Lab {
    /// `cart` on node1 calls the service `web`, whose pod is on node2.
    fn new() -> Result<Self> {
        let programs: PathBuf =
            std::env::var("VIPTRACE_DIST").context("run `cargo xtask test cluster`")?.into();
        let api = ControlPlane::start_with_admission(&GuestNode::network()?)?;
        api.create(&objects::namespace("shop", "privileged"))?;
        let nodes = GuestNode::start_all(&api, 2, IMAGE, &programs.join("viptrace.oci.tar"))?;
        let lab = Self { nodes, api, programs };
        let serve = "echo hello >/tmp/index.html; exec httpd -f -p 8080 -h /tmp";
        for (name, node, script) in [("cart", "node1", "exec sleep 1d"), ("web-0", "node2", serve)]
        {
            let mut pod = objects::pod("shop", name, node);
            pod["spec"]["containers"] =
                json!([{"name": "main", "image": IMAGE, "command": ["sh", "-c", script]}]);
            lab.api.create(&[pod])?;
        }
        let web = until("the server's address", || {
            let text =
                lab.api.kubectl(&["get", "-nshop", "pod/web-0", "-ojsonpath={.status.podIP}"])?;
            Ok(text.parse::<IpAddr>().ok())
        })?;
        lab.api.create(&[
            objects::service("shop", "web", SERVICE),
            objects::slice("shop", "web", &[objects::endpoint("web-0", web, "node2")]),
        ])?;
        until("the service", || Ok(lab.call().ok()))?;
        Ok(lab)
    }

    fn call(&self) -> Result<String> {
        self.fetch(SERVICE)
    }

    fn fetch(&self, url: &str) -> Result<String> {
        self.api.kubectl(&["exec", "-nshop", "cart", "--", "timeout", "30", "wget", "-qO-", url])
    }

    fn start(&self, arguments: &str) -> Result<Run> {
        Run::start(
            &self.api,
            User::Admin,
            &self.programs,
            &format!("{arguments} --start-timeout 10m"),
        )
    }
}

fn lines_of(json: &str, kind: &str) -> Result<Vec<Value>> {
    let lines = json.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    Ok(lines.into_iter().filter(|line| line["type"] == kind).collect())
}

/// One test, because the guests are slow to start.
#[test]
fn the_plugin_traces_real_nodes_and_leaves_no_pod() -> Result<()> {
    let mut lab = Lab::new()?;
    reach::why_gives_one_answer_from_both_nodes(&lab)?;
    reach::check_holds_the_nodes_against_each_other(&lab)?;
    watch::a_fault_raises_an_event_and_an_alert(&lab)?;
    top_runs_through_the_plugin(&lab)?;
    a_connection_is_traced_on_both_nodes(&lab)?;
    a_new_pod_of_a_workload_is_followed(&lab)?;
    a_count_or_a_finding_ends_it(&lab)?;
    a_closed_pipe_ends_it_quietly(&lab)?;
    failures_in_the_pod_are_explained(&lab)?;
    a_pod_ends_without_its_client(&lab)?;
    a_deleted_pod_is_missed(&lab)?;
    one_node_goes_on_without_the_other(&mut lab)
}

fn a_connection_is_traced_on_both_nodes(lab: &Lab) -> Result<()> {
    let directory = tempfile::tempdir()?;
    let capture = directory.path().join("web.pcapng");
    let mut run =
        lab.start(&format!("svc/web pod/cart -n shop -o json -w {}", capture.display()))?;
    run.wait_for_notice("on node1")?;
    run.wait_for_notice("on node2")?;
    assert_eq!(lab.call()?, "hello\n");
    run.daemon.signal(libc::SIGINT)?;
    let ended = run.end()?.check(&lab.api, 0, &["node1: copying viptrace"])?;

    let events = lines_of(&ended.stdout, "event")?;
    let flow_at = |node: &str, step: &str| {
        let found = events
            .iter()
            .find(|it| it["node"] == node && it["step"] == step && it["proto"] == "tcp");
        found
            .map(|event| &event["flow"])
            .with_context(|| format!("no {step} on {node}: {ended:#?}"))
    };
    assert_eq!(flow_at("node1", "dnat")?, flow_at("node2", "ingress")?);
    flow_at("node1", "undo-dnat")?;
    assert!(
        lines_of(&ended.stdout, "finding")?.iter().all(|it| it["severity"] != "error"),
        "{ended:#?}"
    );
    // Only the client's facts can name a pod of the other node.
    for (node, pod) in [("node1", "shop/web-0"), ("node2", "shop/cart")] {
        assert!(
            events.iter().any(|it| it["node"] == node && it.to_string().contains(pod)),
            "{ended:#?}"
        );
    }

    let read = |format| {
        Command::new(lab.programs.join("viptrace"))
            .args(["read", "-o", format])
            .arg(&capture)
            .output()
    };
    assert_eq!(lines_of(&String::from_utf8(read("json")?.stdout)?, "event")?.len(), events.len());
    println!("{}{}", ended.stderr, String::from_utf8(read("text")?.stdout)?);
    Ok(())
}

fn a_new_pod_of_a_workload_is_followed(lab: &Lab) -> Result<()> {
    let mut run = lab.start("sts/web -n shop -o json -f icmp --count 1")?;
    run.wait_for_notice("on node2")?;
    let mut pod = objects::pod("shop", "web-1", "node2");
    let ping = ["ping", "-c", "600", "10.244.2.1"];
    pod["spec"]["containers"] = json!([{"name": "main", "image": IMAGE, "command": ping}]);
    lab.api.create(std::slice::from_ref(&pod))?;

    let ended = run.end()?.check(&lab.api, 0, &[])?;
    assert_eq!(lines_of(&ended.stdout, "event")?[0]["proto"], "icmp", "{ended:#?}");
    lab.api.delete(&pod)
}

fn top_runs_through_the_plugin(lab: &Lab) -> Result<()> {
    let directory = tempfile::tempdir()?;
    let tmux = |words: &[&str]| -> Result<String> {
        let mut command = lab.api.netns().command("tmux");
        command.env("KUBECONFIG", lab.api.kubeconfig(User::Admin, "shop")?).current_dir(&directory);
        let output =
            command.args(["-u", "-f", "/dev/null", "-S", "socket"]).args(words).output()?;
        Ok(String::from_utf8(output.stdout)?)
    };
    let shows = |text: &str| {
        until(text, || Ok(tmux(&["capture-pane", "-p"])?.contains(text).then_some(())))
    };
    let plugin = lab.programs.join("kubectl-viptrace");
    let script = format!(
        "{} top svc/web pod/cart --start-timeout 10m --duration 20m; echo status $?; sleep 60",
        plugin.display()
    );
    tmux(&["new-session", "-d", "-x100", "-y24", &script])?;
    let mut both = ["node1, node2", "node2, node1"].into_iter().cycle();
    until("both nodes", || {
        Ok(tmux(&["capture-pane", "-p"])?.contains(both.next().unwrap_or_default()).then_some(()))
    })?;
    lab.call()?;
    shows("→ shop/web-0")?;
    println!("{}", tmux(&["capture-pane", "-p"])?);
    tmux(&["send-keys", "q"])?;
    shows("status 0")?;
    tmux(&["kill-server"])?;
    assert_eq!(tracing_pods(&lab.api, ".metadata.name")?, [""; 0]);
    Ok(())
}

fn a_count_or_a_finding_ends_it(lab: &Lab) -> Result<()> {
    let mut run = lab.start("svc/web --node node1 -o json --count 2")?;
    run.wait_for_notice("on node1")?;
    lab.call()?;
    let ended = run.end()?.check(&lab.api, 0, &[])?;
    assert_eq!(lines_of(&ended.stdout, "summary")?[0]["packets"], 2, "{ended:#?}");

    let mut run = lab.start("pod/web-0 -n shop -o json --stop-on-finding --fail-on-finding")?;
    run.wait_for_notice("on node2")?;
    let web = lab.api.kubectl(&["get", "-nshop", "pod/web-0", "-ojsonpath={.status.podIP}"])?;
    assert!(lab.fetch(&format!("{web}:8081")).is_err());
    let ended = run.end()?.check(&lab.api, 3, &[])?;
    assert_eq!(lines_of(&ended.stdout, "finding")?[0]["code"], "port-closed", "{ended:#?}");
    Ok(())
}

/// With nothing more to write, and with output that fails.
fn a_closed_pipe_ends_it_quietly(lab: &Lab) -> Result<()> {
    let directory = tempfile::tempdir()?;
    for (name, reader) in [("idle", "read -r _"), ("failing", "true")] {
        let capture = directory.path().join(name);
        let arguments = format!("svc/web -o json --start-timeout 10m -w {}", capture.display());
        let script = format!(r#"{{ "$@"; echo $? >stdout; }} | {reader}"#);
        let run = Run::in_shell(&script, &lab.api, User::Admin, &lab.programs, &arguments)?;
        let ended = run.end()?.check(&lab.api, 0, &["on node2"])?;
        assert_eq!(ended.stdout, "0\n", "{ended:#?}");
        let complaints = ["error: ", "did not arrive", "broke"];
        assert!(!complaints.iter().any(|it| ended.stderr.contains(it)), "{ended:#?}");

        let read = Command::new(lab.programs.join("viptrace")).arg("read").arg(capture).output()?;
        let notices = String::from_utf8_lossy(&read.stderr);
        assert!(read.status.success() && !notices.contains("cut short"), "{read:?}");
    }
    Ok(())
}

fn failures_in_the_pod_are_explained(lab: &Lab) -> Result<()> {
    for (arguments, notice) in [
        // Nothing listens there in the guest.
        ("--image 127.0.0.1:1/absent:1", "node2: it cannot pull 127.0.0.1:1/absent:1"),
        ("--binary /bin/true", "node2: /bin/true is linked dynamically"),
        ("--interface absent0", "node2: this node has no interface \"absent0\""),
    ] {
        let ended =
            lab.start(&format!("svc/web {arguments}"))?.end()?.check(&lab.api, 1, &[notice])?;
        assert_eq!(
            ended.stderr.lines().filter(|it| it.starts_with("error: ")).count(),
            1,
            "{ended:#?}"
        );
    }
    Ok(())
}

/// A stopped client closes no connection, as when its network goes away.
fn a_pod_ends_without_its_client(lab: &Lab) -> Result<()> {
    for signal in [libc::SIGKILL, libc::SIGSTOP] {
        let mut run = lab.start("svc/web")?;
        run.wait_for_notice("on node2")?;
        run.daemon.signal(signal)?;
        let has_ended =
            || Ok((tracing_pods(&lab.api, ".status.phase")? == ["Succeeded"]).then_some(()));
        until("the pod to end", has_ended)?;
    }
    // The next run deletes what is left.
    lab.start("svc/web --duration 1s")?.end()?.check(&lab.api, 0, &["on node2"]).map(drop)
}

fn a_deleted_pod_is_missed(lab: &Lab) -> Result<()> {
    let mut run = lab.start("svc/web")?;
    run.wait_for_notice("on node2")?;
    lab.api.kubectl(&[
        "delete",
        "-nshop",
        "pod",
        &tracing_pods(&lab.api, ".metadata.name")?.concat(),
    ])?;
    run.end()?.check(&lab.api, 1, &["node2: its pod was deleted"]).map(drop)
}

fn one_node_goes_on_without_the_other(lab: &mut Lab) -> Result<()> {
    let mut run = lab.start("svc/web --node node1,node2,node3 -o json")?;
    run.wait_for_notice("on node1")?;
    run.wait_for_notice("on node2")?;
    drop(lab.nodes.pop());
    assert!(lab.call().is_err());
    until("node1's events", || Ok(run.stdout().contains("\"dnat\"").then_some(())))?;
    run.daemon.signal(libc::SIGINT)?;
    let ended = run.end()?.check(&lab.api, 1, &["the result lacks 2 of 3 nodes: node2, node3"])?;
    assert!(
        lines_of(&ended.stdout, "ready")?[0].to_string().contains("tracer on node3"),
        "{ended:#?}"
    );
    assert!(!lines_of(&ended.stdout, "summary")?.is_empty(), "{ended:#?}");
    Ok(())
}
