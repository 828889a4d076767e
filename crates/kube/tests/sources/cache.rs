//! The CNI result cache, from files. `lo` stands for a veth that exists.

use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use serde_json::{Value, json};
use tracer_kube::ClusterOptions;

use crate::tracer::{Tracer, options, shop};

fn cached(pod: &str, sandbox: &str, interfaces: Value, address: &str) -> Value {
    json!({
        "kind": "cniCacheV1", "containerId": sandbox, "ifName": "eth0",
        "cniArgs": [["IgnoreUnknown", "1"], ["K8S_POD_NAMESPACE", "shop"], ["K8S_POD_NAME", pod]],
        "result": {"interfaces": interfaces, "ips": [{"address": format!("{address}/24")}]},
    })
}

fn behind(veth: &str) -> Value {
    json!([{"name": "cni0"}, {"name": veth}, {"name": "eth0", "sandbox": "/"}, {"name": "bwp1"}])
}

/// Writes the files, the oldest first.
fn write(directory: &Path, files: &[Value]) -> Result<()> {
    for (age, file) in (0..).zip(files) {
        let path = directory.join(format!("net-{}", 99 - age));
        fs::write(&path, file.to_string())?;
        File::open(path)?.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(age))?;
    }
    Ok(())
}

#[test]
fn only_live_and_newest_files_name_an_address() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let without_veth = |netns| json!([{"name": "eth0", "sandbox": netns}]);
    let mut loopback = cached("loop", "g", json!([{"name": "lo", "sandbox": "/"}]), "10.0.0.7");
    loopback["ifName"] = "lo".into();
    let mut second_network = cached("ipvlan", "e", without_veth("/"), "10.0.0.8");
    second_network["ifName"] = "net1".into();
    let files = [
        cached("outlived", "a", without_veth("/"), "10.0.0.1"),
        cached("web", "b", behind("lo"), "10.0.0.2"),
        cached("web", "c", behind("lo"), "10.0.0.1"),
        cached("veth-gone", "d", behind("no-such-veth"), "10.0.0.4"),
        cached("ipvlan", "e", without_veth("/"), "10.0.0.5"),
        cached("netns-gone", "f", without_veth("/dev/null/gone"), "10.0.0.6"),
        loopback,
        second_network,
        json!({"result": 7}),
    ];
    write(directory.path(), &files)?;
    fs::write(directory.path().join("half-written"), &files[0].to_string()[..40])?;
    fs::create_dir(directory.path().join("directory"))?;

    let cni_cache = Some(directory.path().into());
    let node_name = Some("node1".into());
    let tracer = Tracer::start(ClusterOptions { cni_cache, node_name, ..options("pod/web") })?;
    assert_eq!(tracer.resolve()?, ["10.0.0.1"]);
    let names = [1, 2, 4, 5, 6, 7, 8].map(|host| {
        tracer.ask(&format!("10.0.0.{host}:80"));
        tracer.seen().pod_at(&format!("10.0.0.{host}")).unwrap_or_default()
    });
    assert_eq!(names, ["shop/web", "", "", "shop/ipvlan", "", "", "shop/ipvlan"]);
    let pod = tracer.seen().directory.pod_behind("lo").cloned().unwrap();
    assert_eq!((pod.name, pod.node.as_deref()), (shop("web"), Some("node1")));
    Ok(())
}

#[test]
fn veths_are_told_unasked_as_they_come_and_go() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let tracer =
        Tracer::start(ClusterOptions { cni_cache: Some(directory.path().into()), ..options("") })?;
    write(directory.path(), &[cached("web", "a", json!([{"name": "lo"}]), "10.0.0.1")])?;
    tracer.cluster.links_changed();
    tracer.until("the veth's pod", |seen| seen.directory.pod_behind("lo").is_some())?;
    write(directory.path(), &[Value::Null])?;
    tracer.cluster.links_changed();
    tracer.until("the pod to go", |seen| seen.directory.pods().count() == 0)
}
