//! What sets a node apart from its peers. That is no fault by itself, and is where to look when only that node fails.

use std::collections::{BTreeMap, BTreeSet};

use tracer_datapath::NetnsId;
use tracer_model::record::{LinkKind, RouteTable};

use super::outline::NodeOutline;
use crate::{
    audit::LocalPod,
    concern::{Concern, Property},
    nodes::KnownNodes,
};

pub(super) fn properties(
    nodes: &KnownNodes,
    pods: &[Vec<LocalPod>; 2],
) -> BTreeMap<Property, String> {
    let (node, facts) = (&nodes.all[0], nodes.facts(0));
    let defaults =
        facts.routes().filter(|it| it.to.prefix_len() == 0 && it.table == RouteTable::MAIN);
    let uplink_mtu = defaults.filter_map(|it| Some(facts.link(it.link?)?.mtu)).max();
    let inner = pods
        .iter()
        .flatten()
        .flat_map(|pod| nodes.world.devices(pod.ns))
        .filter(|(at, _)| nodes.world.peer(*at).is_some());
    let tunnels = facts.links().into_iter().filter(|it| it.up && it.kind.is_tunnel()).map(|it| {
        match it.kind {
            LinkKind::Vxlan { vni, port, .. } => {
                format!("{} id {vni} dstport {port} mtu {}", it.name, it.mtu)
            }
            _ => format!("{} mtu {}", it.name, it.mtu),
        }
    });
    let joined = |all: BTreeSet<String>| {
        if all.is_empty() { "none".to_owned() } else { Vec::from_iter(all).join(", ") }
    };
    let rules = node.rules();
    let mut all: BTreeMap<_, _> = [
        (Property::Kernel, Some(node.kernel.clone())),
        (
            Property::ProxyMode,
            rules
                .as_ref()
                .map(|it| joined(it.proxy_mode.iter().map(ToString::to_string).collect())),
        ),
        (Property::ProxyBackend, rules.and_then(|it| Some(it.proxy_backends.first()?.to_string()))),
        (Property::UplinkMtu, uplink_mtu.map(|it| it.to_string())),
        (Property::PodMtu, inner.map(|(_, it)| it.mtu).max().map(|it| it.to_string())),
        (Property::Tunnels, Some(joined(tunnels.collect()))),
        (
            Property::ConntrackLimit,
            facts.sysctl("net.netfilter.nf_conntrack_max").map(str::to_owned),
        ),
    ]
    .into_iter()
    .filter_map(|(property, value)| Some((property, value?)))
    .collect();
    let sysctls = nodes.world[NetnsId::of_node(0)].sysctls.get().into_iter().flat_map(|it| &it.0);
    all.extend(sysctls.map(|(key, value)| (Property::Sysctl(*key), value.to_string())));
    all
}

/// The usual value is the one that most nodes have. Where none has a majority, as with two nodes, it is the first node's.
pub(super) fn of(outlines: &[NodeOutline]) -> Vec<Concern> {
    let properties: BTreeSet<_> = outlines.iter().flat_map(|it| it.properties.keys()).collect();
    let odd = |&property: &Property| {
        let values: Vec<_> = outlines
            .iter()
            .filter_map(|node| Some((node.name(), node.properties.get(&property)?)))
            .collect();
        let mut counts = BTreeMap::<_, usize>::new();
        values.iter().for_each(|(_, value)| *counts.entry(*value).or_default() += 1);
        let (_, usual) = values.iter().rev().max_by_key(|(_, value)| counts[value])?;
        let others = values.iter().filter(|(_, value)| value != usual);
        let nodes: Vec<_> =
            others.map(|(node, value)| ((*node).to_owned(), (*value).clone())).collect();
        (!nodes.is_empty()).then(|| Concern::Odd {
            property,
            nodes,
            usual: (*usual).clone(),
            peers: counts[usual],
        })
    };
    properties.into_iter().filter_map(odd).collect()
}
