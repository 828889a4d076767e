//! The plugin against a real API server with no kubelet: refusals, and pods that never start.
#![cfg(target_os = "linux")]

mod support;

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use support::{Ended, Run, tracing_pods};
use viptrace_cluster_lab::{ControlPlane, Netns, User, objects};

struct Lab(ControlPlane);

impl Lab {
    fn new() -> Result<Self> {
        let api = ControlPlane::start_with_admission(&Netns::node()?)?;
        api.create(&objects::namespace("shop", "privileged"))?;
        api.create(&objects::namespace("strict", "baseline"))?;
        let node = |name, changes: Value| {
            let mut node = objects::node(name, "192.0.2.9", &[]);
            for (part, fields) in changes.as_object().into_iter().flatten() {
                node[part] = fields.clone();
            }
            node
        };
        let taint = |effect| json!({"spec": {"taints": [{"key": "gpu", "effect": effect}]}});
        let endpoints = [("10.244.1.2", "a"), ("10.244.2.2", "b"), ("10.244.2.3", "b")];
        let endpoints = endpoints.map(|(ip, node)| Ok(objects::endpoint("web", ip.parse()?, node)));
        api.create(&[
            node("a", json!({})),
            node("b", taint("NoSchedule")),
            node("tainted", taint("NoExecute")),
            node("big", json!({"status": {"nodeInfo": {"architecture": "s390x"}}})),
            node("arm", json!({"status": {"nodeInfo": {"architecture": "arm64"}}})),
            node("win", json!({"status": {"nodeInfo": {"operatingSystem": "windows"}}})),
            node(
                "away",
                json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}),
            ),
            objects::service("shop", "web", "10.96.0.10"),
            objects::slice("shop", "web", &endpoints.into_iter().collect::<Result<Vec<_>>>()?),
        ])?;
        api.create_pod("shop", "cart", "tainted", &["10.244.3.2".parse()?])?;
        api.create_pod("shop", "db-0", "b", &["10.244.2.9".parse()?])?;
        let mut labelled = objects::pod("shop", "db-0", "b");
        labelled["metadata"]["labels"] = json!({"app": "db"});
        api.update(&labelled)?;
        Ok(Self(api))
    }

    /// No pod runs here, so any program will do for viptrace.
    fn start(&self, user: User, arguments: &str) -> Result<Run> {
        let programs =
            Path::new(env!("CARGO_BIN_EXE_kubectl-viptrace")).parent().context("no parent")?;
        Run::start(&self.0, user, programs, &format!("{arguments} --binary /bin/true"))
    }

    fn expect(&self, user: User, arguments: &str, status: i32, notices: &[&str]) -> Result<Ended> {
        self.start(user, arguments)?.end()?.check(&self.0, status, notices)
    }

    /// Starts a run on node `a`, and returns it with its pod.
    fn pending(&self) -> Result<(Run, Value)> {
        let mut run = self.start(User::Admin, "svc/web --node a")?;
        run.wait_for_notice("a: waiting for the kubelet")?;
        let name = tracing_pods(&self.0, ".metadata.name")?.pop().context("no pod")?;
        Ok((run, objects::pod("shop", &name, "a")))
    }
}

/// One test, because an API server is slow to start.
#[test]
#[ignore = "needs root"]
fn the_plugin_fails_clearly_and_leaves_no_pod() -> Result<()> {
    let mut lab = Lab::new()?;
    nodes_are_picked(&lab)?;
    unfit_nodes_are_named(&lab)?;
    refusals_say_what_to_do(&lab)?;
    pods_that_cannot_start_are_explained(&lab)?;
    signals_delete_the_pods(&lab)?;

    let (run, _) = lab.pending()?;
    lab.0.kill_api_server();
    run.daemon.signal(libc::SIGINT)?;
    let ended = run.end()?;
    assert!(
        ended.status == Some(1) && ended.stderr.contains("kubectl delete pod -n shop"),
        "{ended:?}"
    );
    let ended = lab.start(User::Admin, "svc/web")?.end()?;
    assert!(
        ended.status == Some(1) && ended.stderr.contains("cannot reach the API server"),
        "{ended:?}"
    );
    Ok(())
}

fn nodes_are_picked(lab: &Lab) -> Result<()> {
    for (arguments, nodes, notice) in [
        ("svc/web -n shop", "b a", "add the client"),
        ("10.96.0.10:80", "b a", "add the client"),
        ("svc/web --max-nodes 1", "b", "1 of 2 nodes"),
        ("svc/web pod/cart --tolerate gpu", "tainted b a", ""),
        ("svc/web --node a,a", "a", ""),
        ("sts/db", "b", ""),
        ("-l app=db", "b", ""),
        ("--src pod/db-0 --port 80", "b", ""),
        ("ns/shop --tolerate gpu", "b tainted", ""),
        ("svc/web --all-nodes --max-nodes 3", "b a arm", "3 of 7 nodes"),
        ("why pod/db-0 svc/web", "b a", ""),
        ("why node/a sts/db --proto icmp", "a b", ""),
        ("why pod/cart svc/web --max-nodes 2 --tolerate gpu", "tainted b", "2 of 3 nodes"),
        ("check --node b,a", "a b", ""),
    ] {
        let ended = lab.expect(User::Admin, &format!("{arguments} --dry-run"), 0, &[notice])?;
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, &ended.stdout)?;
        let from = format!("--filename={}", file.path().display());
        let output = "--output=jsonpath={.spec.nodeName} ";
        let accepted = lab.0.kubectl(&["create", "--dry-run=server", &from, output])?;
        assert_eq!(accepted.trim(), nodes, "{arguments}");
        assert!(ended.stdout.contains("node.kubernetes.io/memory-pressure"), "{ended:?}");
    }
    lab.expect(User::Admin, "why pod/db-0 svc/wbe", 2, &["did you mean svc/shop/web"])?;
    lab.expect(User::Admin, "why 203.0.113.9 svc/web --call", 2, &["203.0.113.9"])?;
    lab.expect(User::Admin, "--drops", 2, &["--node NAME"])?;
    lab.expect(User::Admin, "--node a", 2, &["say what to trace"])?;
    lab.expect(User::Admin, "svc/wbe", 1, &["did you mean svc/shop/web"]).map(drop)
}

fn unfit_nodes_are_named(lab: &Lab) -> Result<()> {
    let notices = [
        "tainted: a NoExecute taint keeps pods off it; to run anyway, add --tolerate gpu",
        "arm: its architecture is arm64, but /bin/true is for amd64",
        "big: its architecture is s390x",
        "win: it runs windows",
        "away: its kubelet has stopped reporting",
        "typo: there is no such node",
        "a: still waiting for the kubelet after 1s",
        "error: every node failed: a, arm, away, big, tainted, typo, win",
    ];
    let arguments = "svc/web --node tainted,arm,big,win,away,typo,a --start-timeout 1s";
    lab.expect(User::Admin, arguments, 1, &notices).map(drop)
}

fn refusals_say_what_to_do(lab: &Lab) -> Result<()> {
    lab.expect(User::Unknown, "svc/web", 1, &["does not accept your credentials"])?;
    let notices = ["Pod Security forbids", "enforce=privileged", ": as for "];
    lab.expect(User::Admin, "svc/web --pod-namespace strict", 1, &notices)?;
    lab.expect(User::Admin, "svc/web --pod-namespace typo", 1, &["there is no namespace typo"])?;

    lab.0.create(&objects::allow(Some("shop"), &["create", "get"], &["pods"]))?;
    let arguments = "--drops --node a --start-timeout 1s";
    let refused = "in namespace shop: delete pods, create pods/exec, get pods/exec.";
    let ended = lab.expect(User::Limited, arguments, 1, &[refused])?;
    // The advice is enough.
    for line in ended.stderr.lines().filter_map(|line| line.strip_prefix("  kubectl ")) {
        lab.0.kubectl(&Vec::from_iter(line.replace("YOU", "limited").split(' ')))?;
    }
    lab.expect(User::Limited, arguments, 1, &["a: created pod", "still waiting"]).map(drop)
}

/// The statuses are written here, in a kubelet's stead.
fn pods_that_cannot_start_are_explained(lab: &Lab) -> Result<()> {
    let state = |state| json!({"containerStatuses": [{"name": "viptrace", "state": state}]});
    for (status, notice) in [
        (
            state(json!({"waiting": {"reason": "ImagePullBackOff"}})),
            "give an --image that it can pull",
        ),
        (
            state(json!({"terminated": {"exitCode": 128, "reason": "StartError"}})),
            "an --image with sh",
        ),
        (json!({"phase": "Failed", "reason": "TaintToleration"}), "add --tolerate"),
        (json!({"phase": "Failed", "reason": "OutOfpods"}), "refused the pod (OutOfpods"),
    ] {
        let (run, pod) = lab.pending()?;
        lab.0.patch_status(&pod, &json!({"status": status}))?;
        run.end()?.check(&lab.0, 1, &[notice])?;
    }
    let (run, pod) = lab.pending()?;
    lab.0.delete(&pod)?;
    run.end()?.check(&lab.0, 1, &["its pod was deleted"]).map(drop)
}

fn signals_delete_the_pods(lab: &Lab) -> Result<()> {
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        let (run, _) = lab.pending()?;
        run.daemon.signal(signal)?;
        run.end()?.check(&lab.0, 0, &[])?;
    }
    Ok(())
}
