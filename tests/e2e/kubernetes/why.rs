//! `why` and `check` by the names of real objects, in each of kube-proxy's modes.

use anyhow::Result;
use serde_json::json;
use viptrace_cluster_lab::{ProxyMode, objects, wait_for};
use viptrace_tests::lab::Family;

use super::cluster::{Access, Cluster, WEB, WEB_V6, shows};
use crate::check::warns_of;
use crate::why::has_verdict;

pub(super) fn why_by_names_in_mode(mode: ProxyMode) -> Result<()> {
    let cluster = Cluster::start()?;
    let (client, backend) = (cluster.add_pod("client")?, cluster.add_pod("web-0")?);
    cluster.add_services(&backend)?;
    cluster.api.create(&[objects::node("node2", &cluster.lab.family.expand("{peer}"), &[])])?;
    cluster.api.create_pod("shop", "far-0", "node2", &[cluster.lab.family.address("{far}")?])?;
    let _proxy = cluster.start_proxy(mode)?;
    let why =
        |access, question: &str| cluster.ask(access, &format!("why {question} -n shop -o json"));
    // kube-proxy writes each family's rules on its own.
    wait_for("both families' rules", || {
        let answers = |family, to: &str| client.client(family).fetch(to).is_ok();
        Ok((answers(Family::V4, &format!("{WEB}:80"))
            && answers(Family::V6, &format!("[{WEB_V6}]:80")))
        .then_some(()))
    })?;

    for (option, basis) in [("", "predicted"), ("--call", "observed")] {
        for (family, called) in [(Family::V4, "svc/web"), (Family::V6, WEB_V6)] {
            let trace = why(Access::Kubeconfig, &format!("pod/client {called} {option}"))?;
            has_verdict(&trace, "reachable", basis)?;
            let to = backend.address(family);
            trace.has(json!({"step": "dnat", "src_name": "shop/client", "dst": to, "dst_name": "shop/web-0"}))?;
        }
        let trace = why(Access::Kubeconfig, &format!("pod/client svc/empty {option}"))?;
        has_verdict(&trace, "blocked", basis)?;
        trace.has(json!({"code": "no-endpoints", "evidence": ["not ready: shop/sick-0*"]}))?;
    }
    // IPVS keeps no names.
    if mode != ProxyMode::Ipvs {
        has_verdict(&why(Access::NodeOnly, "pod/client svc/web")?, "reachable", "predicted")?;
    }
    let trace = why(Access::Kubeconfig, "pod/far-0 svc/web")?;
    trace.has_exit_code(2)?;
    shows(&trace, &["on node node2", "`kubectl viptrace why"])?;

    let trace = cluster.ask(Access::Kubeconfig, "check -o json")?;
    warns_of(&trace, &[])?;
    let works = |call| json!({"call": call, "result": "works"});
    trace
        .has(
            json!({"proofs": [works("pod-to-pod"), works("pod-to-service"), works("node-to-pod")]}),
        )
        .map(drop)
}
