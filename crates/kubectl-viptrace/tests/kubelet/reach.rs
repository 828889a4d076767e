//! `why` and `check` across the two real nodes.

use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::{IMAGE, Lab, lines_of, support::Ended, until};

const QUESTION: &str = "why pod/cart svc/web -n shop -o json";

fn run(lab: &Lab, arguments: &str, status: i32) -> Result<Ended> {
    lab.start(arguments)?.end()?.check(&lab.api, status, &[])
}

fn last(ended: &Ended, kind: &str) -> Result<Value> {
    lines_of(&ended.stdout, kind)?.pop().with_context(|| format!("no {kind}: {ended:#?}"))
}

pub(crate) fn why_gives_one_answer_from_both_nodes(lab: &Lab) -> Result<()> {
    for (option, basis) in [("", "predicted"), ("--call", "observed")] {
        let ended = run(lab, &format!("{QUESTION} {option}"), 0)?;
        let verdict = last(&ended, "verdict")?;
        assert!(verdict["verdict"] == "reachable" && verdict["basis"] == basis, "{ended:#?}");
        let events = lines_of(&ended.stdout, "event")?;
        for (node, step) in [("node1", "dnat"), ("node2", "egress"), ("node1", "undo-dnat")] {
            let is_it = |it: &Value| it["node"] == node && it["step"] == step;
            assert!(events.iter().any(is_it), "no {step} on {node}: {ended:#?}");
        }
    }

    // The fault is on the backend's node, and only in the reply's way.
    let mut pod = viptrace_cluster_lab::objects::pod("shop", "admin", "node2");
    pod["spec"]["hostNetwork"] = json!(true);
    pod["spec"]["containers"] = json!([{
        "name": "main", "image": IMAGE, "command": ["sleep", "1d"], "securityContext": {"privileged": true},
    }]);
    lab.api.create(std::slice::from_ref(&pod))?;
    let on_node2 =
        |script: &str| lab.api.kubectl(&["exec", "-nshop", "admin", "--", "sh", "-c", script]);
    until("the pod on node2", || Ok(on_node2("true").ok()))?;
    on_node2("ip route add blackhole 10.244.1.0/25")?;
    let mut remedies = Vec::new();
    for option in ["", "--call"] {
        let ended = run(lab, &format!("{QUESTION} {option}"), 3)?;
        let finding = last(&ended, "finding")?;
        assert!(finding["culprit"]["kind"] == "route", "{ended:#?}");
        assert!(finding["remedy"]["node"] == "node2", "{ended:#?}");
        remedies.push(finding["remedy"]["commands"].clone());
    }
    assert_eq!(remedies[0], remedies[1]);
    on_node2("ip route del blackhole 10.244.1.0/25")?;
    assert_eq!(lab.call()?, "hello\n");
    lab.api.delete(&pod)
}

pub(crate) fn check_holds_the_nodes_against_each_other(lab: &Lab) -> Result<()> {
    let directory = tempfile::tempdir()?;
    let capture = directory.path().join("nodes.pcapng");
    let check = "check --all-nodes --call --fail-on-finding -o json";
    let ended = run(lab, &format!("{check} --parallel 1 -w {}", capture.display()), 0)?;
    assert!(ended.stderr.contains("[2/2] node2"), "{ended:#?}");
    let cluster = last(&ended, "cluster")?;
    let counts = ["nodes", "compared", "unknown", "called", "answered"].map(|it| &cluster[it]);
    assert_eq!(counts, [2, 2, 0, 1, 1], "{ended:#?}");

    let offline = Command::new(lab.programs.join("viptrace"))
        .args(["why", "pod/cart", "svc/web", "-n", "shop", "-r"])
        .arg(&capture)
        .output()?;
    let answer = String::from_utf8_lossy(&offline.stdout);
    assert!(offline.status.success() && answer.contains("reachable (predicted)"), "{offline:?}");
    println!("{answer}");

    // No node's state shows that the switch between them drops large frames.
    lab.api.netns().shell("ip link set tap1 mtu 1300")?;
    let ended = run(lab, check, 3)?;
    assert_eq!(last(&ended, "cluster")?["concerns"][0]["code"], "mtu-exceeded", "{ended:#?}");
    lab.api.netns().shell("ip link set tap1 mtu 1500").map(drop)
}
