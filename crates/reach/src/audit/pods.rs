//! The node's own pods.

use std::net::IpAddr;

use tracer_datapath::NetnsId;
use tracer_model::{
    facts::Facts,
    net::{Endpoint, IfIndex, Proto},
};

use crate::nodes::KnownNodes;

/// The names that Docker, Podman, libvirt and LXC give their own bridges.
const RUNTIME_BRIDGES: [&str; 7] =
    ["docker", "podman", "cni-podman", "nerdctl", "virbr", "lxcbr", "lxdbr"];
/// For a pod that listens on nothing.
const ANY_PORT: u16 = 80;

#[derive(Clone, Copy)]
pub(crate) struct LocalPod {
    pub ns: NetnsId,
    /// Its address, and a TCP port on which it listens if there is one.
    pub at: Endpoint,
}

/// Those of the first node that have an address of the family.
pub(crate) fn local_pods(nodes: &KnownNodes, ipv6: bool) -> Vec<LocalPod> {
    let (root, facts, world) = (NetnsId::of_node(0), nodes.facts(0), &nodes.world);
    let mut pods = Vec::<LocalPod>::new();
    for (outer, _) in world.devices(root) {
        let Some(own) = world.peer(outer).filter(|it| !it.ns.is_node()) else { continue };
        let Some(address) = nodes.addresses_on(own).find(|it| it.is_ipv6() == ipv6) else {
            continue;
        };
        if is_clusters(facts, outer.link, address) && pods.iter().all(|it| it.ns != own.ns) {
            let listeners = world[own.ns]
                .listeners
                .known()
                .iter()
                .map(|it| (it, Endpoint { address, ..it.at }));
            let ports = listeners
                .filter(|(it, at)| at.proto == Proto::TCP && it.takes(*at))
                .map(|(_, at)| at.port);
            pods.push(LocalPod {
                ns: own.ns,
                at: Endpoint::new(address, ports.max().unwrap_or(ANY_PORT), Proto::TCP),
            });
        }
    }
    pods
}

/// A container on a runtime's own bridge is no pod, and need not reach one.
pub(super) fn is_clusters(facts: &Facts, link: IfIndex, address: IpAddr) -> bool {
    let Some(bridge) = facts.bridge_of(link) else { return true };
    let is_docker_network = bridge
        .name
        .strip_prefix("br-")
        .is_some_and(|id| id.len() == 12 && id.bytes().all(|it| it.is_ascii_hexdigit()));
    let is_runtimes =
        is_docker_network || RUNTIME_BRIDGES.iter().any(|it| bridge.name.starts_with(it));
    let networks = facts.pod_networks(address);
    facts.pod_behind(link).is_some()
        || (!is_runtimes && (networks.contains(address) || !networks.cluster_wide))
}
