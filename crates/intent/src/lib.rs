//! What Kubernetes' objects say that a call should do, and where the node differs from them. It is pure, and knows no CNI's
//! rules: facts go in, and verdicts and faults come out.
//!
//! The crate is internal to viptrace, and its Rust interface may change at any time.

pub mod dns;
mod failed_call;
pub mod peers;
pub mod policy;
pub mod proxy;
pub mod services;

use std::time::Duration;

pub use failed_call::{NodeCall, POLICY_SYNC_TIME, Stop};
use tracer_model::{
    cluster::{Node, Pod},
    facts::Facts,
};

/// A difference between the objects and the node that is younger than this is a sync in progress. GKE sets kube-proxy's
/// `minSyncPeriod` to 10 s.
pub const SYNC_TIME: Duration = Duration::from_secs(15);

/// How the names of pods begin that write a node's services, and its routes to other nodes.
const PROXIES: &[&str] = &["kube-proxy", "kube-router"];
const CNI_AGENTS: &[&str] = &[
    "kube-flannel",
    "flannel",
    "canal",
    "rke2-canal",
    "kindnet",
    "kube-router",
    "calico-node",
    "cilium",
];

/// The Node object of the node that the facts are of. A kubelet can register by another name than the host's.
pub fn own_node(facts: &Facts) -> Option<&Node> {
    // Cloned machines and Vagrant's share the address of a second interface, so the Node with most of them is taken.
    let own = |node: &Node| node.addresses.iter().filter(|it| facts.is_local(**it)).count();
    let listed = facts.addresses().filter_map(|it| facts.cluster.node_at(it.net.addr()));
    listed.max_by_key(|node| (own(node), &node.name))
}

/// Whether it is the pod of a service proxy or of a CNI's agent.
pub fn is_agent(pod: &Pod) -> bool {
    is_one_of(PROXIES, pod) || is_one_of(CNI_AGENTS, pod)
}

fn is_one_of(programs: &[&str], pod: &Pod) -> bool {
    let name = &pod.name.name;
    let is_helper = ["cilium-operator", "cilium-envoy"].iter().any(|it| name.starts_with(it));
    pod.host_network && !is_helper && programs.iter().any(|it| name.starts_with(it))
}

/// The pods of these programs on this node.
fn agents(facts: &Facts, programs: &[&str]) -> Vec<Pod> {
    let Some(node) = own_node(facts) else { return Vec::new() };
    let is_here = |pod: &&Pod| pod.node.as_ref() == Some(&node.name) && is_one_of(programs, pod);
    let mut all: Vec<_> = facts.cluster.pods().filter(is_here).cloned().collect();
    all.sort_by(|one, other| one.name.cmp(&other.name));
    all
}

#[cfg(test)]
fn directory(manifests: &str) -> tracer_model::cluster::Directory {
    let (mut files, mut directory) = (tracer_objects::Manifests::new("shop"), Default::default());
    files.add("test", manifests.as_bytes()).unwrap_or_else(|error| panic!("{error}\n{manifests}"));
    files.lay_over(&mut directory, true);
    directory
}
