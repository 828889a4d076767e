//! The node is held against what the objects say: policies, services, DNS and pods' lives.
//!
//! Kubernetes' own controller writes the EndpointSlices, and the tests write pods' statuses as a kubelet would.

mod dns;
mod lives;
mod policies;
mod scale;
mod services;
mod stale;

use anyhow::Result;
use serde_json::{Value, json};
use viptrace_cluster_lab::{Daemon, KubeProxy, ProxyMode, objects, wait_for};
use viptrace_tests::environment::Need;
use viptrace_tests::trace::Trace;

use self::dns::failed_lookups_are_told_from_search_paths;
use self::lives::{
    a_full_queue_is_tied_to_cpu_throttling, a_refusal_is_tied_to_an_oom_kill,
    a_rollout_is_one_finding_for_each_phase,
};
use self::policies::{
    a_denial_is_explained_and_held_against_the_rules,
    a_denial_on_the_far_node_is_told_from_this_one, other_kinds_of_policy_count,
};
use self::scale::a_watch_follows_only_its_own_nodes_pods;
use self::services::a_services_fault_is_named_by_its_field;
use self::stale::{
    a_hung_proxy_is_told_from_a_sync, an_agents_map_is_held_against_the_slices,
    routes_are_held_against_the_nodes,
};
use super::cluster::{Access, Cluster, Pod, service};
use crate::{Test, case};

pub(super) fn tests() -> Vec<Test> {
    vec![
        case!(a_denial_is_explained_and_held_against_the_rules),
        case!(a_denial_on_the_far_node_is_told_from_this_one),
        case!(other_kinds_of_policy_count),
        case!(a_services_fault_is_named_by_its_field, ProxyMode::Iptables),
        case!(a_services_fault_is_named_by_its_field, ProxyMode::Nftables),
        case!(a_hung_proxy_is_told_from_a_sync, ProxyMode::Iptables),
        case!(a_hung_proxy_is_told_from_a_sync, ProxyMode::Nftables),
        case!(a_hung_proxy_is_told_from_a_sync, ProxyMode::Ipvs).needs(&[Need::Ipvs]),
        case!(an_agents_map_is_held_against_the_slices),
        case!(routes_are_held_against_the_nodes),
        case!(failed_lookups_are_told_from_search_paths),
        case!(a_rollout_is_one_finding_for_each_phase),
        case!(a_refusal_is_tied_to_an_oom_kill),
        case!(a_full_queue_is_tied_to_cpu_throttling).needs(&[Need::WholeMachine]),
        case!(a_watch_follows_only_its_own_nodes_pods),
    ]
}

const WEB_80: &str = "10.96.0.10:80";

/// A pod of the Deployment `app`, with the port `http`.
fn replica(app: &str, suffix: &str, node: &str) -> Value {
    let mut pod = objects::pod("shop", &format!("{app}-5d8f7c6b9-{suffix}"), node);
    pod["metadata"]["labels"] = json!({"app": app, "pod-template-hash": "5d8f7c6b9"});
    pod["metadata"]["ownerReferences"] = json!([{
        "apiVersion": "apps/v1", "kind": "ReplicaSet", "name": format!("{app}-5d8f7c6b9"), "uid": "1", "controller": true,
    }]);
    pod["spec"]["containers"][0]["ports"] = json!([{"name": "http", "containerPort": 8443}]);
    pod
}

fn selecting(name: &str, cluster_ip: &str, app: &str) -> Value {
    let mut service = service(name, cluster_ip);
    service["spec"]["selector"] = json!({"app": app});
    service
}

/// `cart` calls the service `web`, which has one pod.
struct Shop {
    proxy: KubeProxy,
    _controller: Daemon,
    cart: Pod,
    web: Pod,
    cluster: Cluster,
}

impl Shop {
    fn start(mode: ProxyMode) -> Result<Self> {
        let cluster = Cluster::start()?;
        let [namespace, _] = objects::namespace("shop", "privileged");
        cluster.api.create(&[namespace, selecting("web", super::cluster::WEB, "web")])?;
        let controller = cluster.api.run_slice_controller()?;
        let [cart, web] =
            ["cart", "web"].map(|app| cluster.add_pod_as(&replica(app, "bcdfg", "node1")));
        let shop = Self {
            proxy: cluster.start_proxy(mode)?,
            _controller: controller,
            cart: cart?,
            web: web?,
            cluster,
        };
        shop.wait_until_answered(WEB_80)?;
        Ok(shop)
    }

    fn wait_until_answered(&self, to: &str) -> Result<()> {
        wait_for(to, || Ok(self.cart.hasty_client().fetch(to).ok()))
    }

    fn fails(&self, to: &str) -> Result<()> {
        anyhow::ensure!(self.cart.hasty_client().fetch(to).is_err(), "{to} answered");
        Ok(())
    }

    fn wait_for_rules(&self, what: &str, holds: impl Fn(&str) -> bool) -> Result<()> {
        let rules = || {
            Ok::<_, anyhow::Error>(
                self.cluster.lab.node().run("iptables-nft-save")?
                    + &self.cluster.lab.node().run("nft list ruleset")?,
            )
        };
        wait_for(what, || Ok(holds(&rules()?).then_some(())))
    }

    fn why(&self, question: &str) -> Result<Trace> {
        self.cluster.ask(Access::Kubeconfig, &format!("why {question} -n shop -o json"))
    }

    fn check(&self) -> Result<Trace> {
        self.cluster.ask(Access::Kubeconfig, "check -o json")
    }
}

fn has_alarms(trace: &Trace, wanted: &[&str]) -> Result<()> {
    let codes: Vec<_> = trace.alarms().into_iter().map(|it| &it["code"]).collect();
    trace.check(codes == wanted, format_args!("wanted the findings {wanted:?}"))
}

fn has_answer(trace: &Trace, verdict: &str, policy: &str) -> Result<()> {
    trace.has(json!({"type": "verdict", "verdict": verdict, "policy": policy})).map(drop)
}
