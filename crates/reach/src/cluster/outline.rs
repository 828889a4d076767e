//! What is kept of a node for the comparison with the others.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use ipnet::IpNet;
use tracer_datapath::NetnsId;
use tracer_model::{
    cluster::Directory,
    record::RouteTable,
    snapshot::{Device, Netns, Part, Snapshot},
};

use super::{echoes::EchoTargets, oddities};
use crate::{
    audit::{Audit, LocalPod, local_pods},
    concern::Property,
    nodes::{KnownNode, KnownNodes},
};

pub struct NodeOutline {
    pub(super) audit: Audit,
    /// With no rules, services or names, and with only its first pod in detail.
    pub(super) node: KnownNode,
    /// For IPv4 and for IPv6: that pod, and the node's own address in the pod network.
    pub(super) pod: [Option<LocalPod>; 2],
    pub(super) gateway: [Option<IpAddr>; 2],
    /// The networks that it routes to its own pods.
    pub(super) ranges: Vec<IpNet>,
    pub(super) properties: BTreeMap<Property, String>,
    pub echo_targets: EchoTargets,
}

impl NodeOutline {
    /// Of the first node.
    pub fn of(mut nodes: KnownNodes) -> Self {
        let pods = [false, true].map(|ipv6| local_pods(&nodes, ipv6));
        let (own, facts) = (nodes.addresses_in(NetnsId::of_node(0)), nodes.facts(0));
        let gateway = [false, true].map(|ipv6| {
            own.iter()
                .copied()
                .find(|it| it.is_ipv6() == ipv6 && facts.pod_networks(*it).contains(*it))
        });
        let range = |pod: &LocalPod| {
            facts.main_route(pod.at.address).map(|it| it.to).filter(|it| it.prefix_len() > 0)
        };
        // Pods that share the node's own subnet have no range of their own.
        let is_own = |net: &IpNet| {
            facts
                .main_route(net.addr())
                .and_then(|it| it.link)
                .is_some_and(|it| !facts.is_uplink(it))
        };
        let ranges =
            IpNet::aggregate(&pods.iter().flatten().filter_map(range).filter(is_own).collect());
        let (audit, properties) = (Audit::of(&nodes), oddities::properties(&nodes, &pods));
        let echo_targets = EchoTargets::of(&nodes, &pods, gateway);

        let (mut node, pod) = (nodes.all.swap_remove(0), pods.map(|all| all.first().copied()));
        // The pod networks have been worked out, and stay as they are.
        node.facts.cluster = Directory::default();
        let is_kept =
            |position| position == 0 || pod.iter().flatten().any(|it| it.ns.netns == position);
        let namespaces = node
            .snapshot
            .namespaces
            .iter()
            .enumerate()
            .map(|(at, netns)| Arc::new(outline(netns, is_kept(at))));
        node.snapshot =
            Arc::new(Snapshot { namespaces: namespaces.collect(), ..Snapshot::default() });
        Self { audit, node, pod, gateway, ranges, properties, echo_targets }
    }

    pub fn name(&self) -> &str {
        &self.node.name
    }

    pub fn has_warning(&self) -> bool {
        self.audit.has_warning()
    }
}

fn outline(netns: &Netns, is_detailed: bool) -> Netns {
    let Netns { interfaces, addresses, .. } = netns;
    if !is_detailed {
        return Netns {
            interfaces: interfaces.clone(),
            addresses: addresses.clone(),
            ..Netns::default()
        };
    }
    let mut kept = Netns {
        netfilter: Part::Read(Arc::default()),
        ipvs: Part::Read(Vec::new()),
        ..netns.clone()
    };
    // In IPVS mode a dummy interface has the address of every service.
    let is_dummy = |link| netns.interface(link).is_some_and(|it| it.device == Device::Dummy);
    kept.addresses.retain(|own| !is_dummy(own.link));
    if let Some(routes) = kept.routes.get_mut() {
        routes.retain(|it| it.table != RouteTable::LOCAL || !it.link.is_some_and(is_dummy));
    }
    kept
}
