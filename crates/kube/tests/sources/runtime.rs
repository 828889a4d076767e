//! The node's pods, from the real CNI bridge plugin and the real containerd.

use anyhow::Result;
use tracer_kube::ClusterOptions;
use tracer_model::cluster::{Origin, Unresolved};
use viptrace_cluster_lab::{CniBridge, Containerd, Netns};

use crate::tracer::{Tracer, ip, options};

#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn a_result_left_behind_by_the_bridge_plugin_names_nothing() -> Result<()> {
    let node = Netns::node()?;
    node.enter()?;
    let bridge = CniBridge::new(&node, &["10.244.1.0/24"])?;
    let pod = bridge.add_pod("shop", "web")?;
    let tracer =
        Tracer::start(ClusterOptions { cni_cache: Some(bridge.cache()), ..options("pod/web") })?;
    assert_eq!(tracer.resolve()?, [pod.addresses[0].to_string()]);
    tracer.until("the veth", |seen| seen.directory.pod_behind(&pod.host_interface).is_some())?;

    let (path, stale) = (pod.cache_file.clone(), std::fs::read(&pod.cache_file)?);
    bridge.remove_pod(pod)?;
    let again = bridge.add_pod("shop", "web")?;
    std::fs::write(path, stale)?;
    bridge.add_pod("shop", "marker").and_then(|marker| {
        tracer.cluster.links_changed();
        tracer.until("a new reading", |seen| {
            seen.directory.pod_behind(&marker.host_interface).is_some()
        })
    })?;
    tracer.until_selecting(&[&again.addresses[0].to_string()])?;
    assert_eq!(tracer.seen().pod_at("10.244.1.2"), None);
    Ok(())
}

#[test]
#[ignore = "needs root: run by cargo xtask test"]
fn containerd_names_its_pods_through_cri_and_through_its_cache() -> Result<()> {
    let node = Netns::node()?;
    node.enter()?;
    let containerd = Containerd::start(&node, &["10.244.1.0/24", "fd00:1::/64"])?;
    let web = containerd.run_pod("shop", "web", false)?;
    containerd.run_pod("kube-system", "agent", true)?;

    let cri =
        |targets| ClusterOptions { cri_socket: Some(containerd.socket()), ..options(targets) };
    let by_cri = Tracer::start(cri("pod/web"))?;
    let by_cache = Tracer::start(ClusterOptions {
        cni_cache: Some(containerd.cni_cache()),
        ..options("pod/web")
    })?;
    for (tracer, origin) in [(&by_cri, Origin::Cri), (&by_cache, Origin::Cni)] {
        assert_eq!(tracer.resolve()?, ["10.244.1.2", "fd00:1::2"]);
        tracer.until_named("fd00:1::2", Some("shop/web"))?;
        assert_eq!(tracer.seen().directory.pod_at(ip("10.244.1.2")).unwrap().origin, origin);
    }
    let veth = by_cache.seen().directory.pod_at(ip("10.244.1.2")).unwrap().host_interface.clone();
    assert!(node.shell("ip -o link show master cni0")?.contains(&format!(" {}@", veth.unwrap())));
    let on_host = Tracer::start(cri("pod/agent"))?.resolve();
    assert!(matches!(on_host, Err(Unresolved::HostNetwork { .. })), "{on_host:?}");

    containerd.remove_pod(&web)?;
    containerd.run_pod("shop", "web", false)?;
    for tracer in [&by_cri, &by_cache] {
        tracer.cluster.links_changed();
        tracer.until_selecting(&["10.244.1.3", "fd00:1::3"])?;
        assert_eq!(tracer.seen().pod_at("10.244.1.2"), None);
        assert_eq!(tracer.seen().notices(), [""; 0]);
    }
    Ok(())
}
