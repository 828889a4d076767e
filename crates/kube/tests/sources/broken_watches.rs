//! Watches that end in ways that the real API server cannot be made to show on demand. A scripted server stands in.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tracer_kube::ClusterOptions;
use viptrace_cluster_lab::{Netns, wait_for};

use crate::tracer::{Tracer, options};

/// Answers the next request, whose URL must hold `expected`, and returns when it came.
fn answer(server: &TcpListener, expected: &str, status: u16, body: &str) -> Result<Instant> {
    let (mut stream, _) = wait_for(expected, || Ok(server.accept().ok()))?;
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    ensure!(head[0].contains(expected), "wanted {expected}: {head:?}");
    write!(stream, "HTTP/1.1 {status} \r\nconnection: close\r\n\r\n{body}")?;
    Ok(Instant::now())
}

fn nodes(version: &str, names: &[&str]) -> String {
    let items: Vec<Value> = names.iter().map(|name| json!({"metadata": {"name": name}})).collect();
    json!({"metadata": {"resourceVersion": version}, "items": items}).to_string()
}

fn bookmark(version: &str) -> String {
    let node =
        json!({"apiVersion": "v1", "kind": "Node", "metadata": {"resourceVersion": version}});
    format!("{}\n", json!({"type": "BOOKMARK", "object": node}))
}

#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn a_watch_that_ends_is_paced_and_one_that_expires_is_listed_again() -> Result<()> {
    let netns = Netns::node()?;
    netns.enter()?;
    let server = TcpListener::bind("127.0.0.1:0")?;
    server.set_nonblocking(true)?;
    let file = tempfile::NamedTempFile::new()?;
    let kubeconfig = json!({
        "clusters": [{"name": "it", "cluster": {"server": server.local_addr()?.to_string()}}],
        "users": [{"name": "it", "user": {}}],
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "current-context": "it",
    });
    std::fs::write(&file, kubeconfig.to_string())?;
    let kubeconfig = Some(file.path().into());
    let tracer =
        Tracer::without_rules(ClusterOptions { kubeconfig, node_only: false, ..options("") })?;

    let listed = answer(&server, "limit=50", 200, &nodes("7", &["node1", "node2"]))?;
    tracer.until("both nodes", |seen| seen.directory.nodes().count() == 2)?;
    answer(&server, "resourceVersion=7", 200, &bookmark("71"))?;
    answer(&server, "resourceVersion=71", 200, &bookmark("72"))?;
    let gone = json!({"type": "ERROR", "object": {"status": "Failure", "code": 410}});
    let third_watch = answer(&server, "resourceVersion=72", 200, &format!("{gone}\n"))?;
    assert!(third_watch - listed > Duration::from_millis(1500));

    answer(&server, "limit=50", 200, &nodes("8", &["node2"]))?;
    tracer.until("node1 to go", |seen| seen.directory.nodes().count() == 1)?;
    answer(&server, "resourceVersion=8", 410, "")?;
    answer(&server, "limit=50", 200, &nodes("9", &["node2"]))?;
    assert_eq!(tracer.seen().notices(), [""; 0]);

    answer(&server, "resourceVersion=9", 403, "")?;
    tracer.until("a notice", |seen| seen.notices().concat().contains("to watch nodes (403)"))?;
    assert_eq!(tracer.seen().directory.nodes().count(), 1);
    Ok(())
}
