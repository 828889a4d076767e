//! Addresses that have two holders, and networks that overlap.

use std::collections::BTreeMap;

use ipnet::IpNet;
use tracer_datapath::{DeviceId, NetnsId};
use tracer_model::{net::is_link_local, snapshot::Device};

use super::peers::Peer;
use crate::{
    concern::{Concern, Overlapped},
    nodes::KnownNodes,
    services::Frontend,
};

/// Among the node and its pods. What a pod has on a network of its own, or on its loopback, is its own affair.
pub(super) fn duplicates(nodes: &KnownNodes) -> Vec<Concern> {
    let world = &nodes.world;
    let is_on_node =
        |at: DeviceId| at.ns.is_node() || world.peer(at).is_some_and(|it| it.ns.is_node());
    let (mut holders, mut concerns) = (BTreeMap::new(), Vec::new());
    let devices = world.namespaces().flat_map(|ns| world.devices(ns));
    for (at, _) in devices.filter(|(at, it)| it.is_up && is_on_node(*at)) {
        for address in nodes.addresses_on(at) {
            let first: DeviceId = *holders.entry(address).or_insert(at);
            if first.ns != at.ns {
                let holders = [first, at].map(|it| (nodes.place(it.ns), world.name(it)));
                concerns.push(Concern::DuplicateAddress { address, holders });
            }
        }
    }
    concerns
}

/// A bridge's subnet hides whatever else lies in it, even while the bridge has no port.
pub(super) fn overlaps(
    nodes: &KnownNodes,
    peers: &[Peer],
    frontends: &[&Frontend],
    ipv6: bool,
) -> Vec<Concern> {
    let (world, root) = (&nodes.world, NetnsId::of_node(0));
    let subnets = world[root].addresses.iter().filter_map(|own| {
        let (interface, net) = (world[root].interface(own.link)?, own.net.trunc());
        let is_subnet = net.prefix_len() < net.max_prefix_len()
            && !is_link_local(net.addr())
            && !own.has_no_route;
        let is_plain = matches!(interface.device, Device::Bridge { .. } | Device::Uplink);
        (is_subnet && is_plain && interface.is_up && net.addr().is_ipv6() == ipv6)
            .then_some((interface, net))
    });
    let subnets: Vec<_> = subnets.collect();
    let overlap = |one: IpNet, other: IpNet| one.contains(&other) || other.contains(&one);
    let is_inner = |link| nodes.uplink_behind(root.device(link)).is_none();
    let mut concerns = Vec::new();
    for &(bridge, network) in subnets.iter().filter(|(it, _)| is_inner(it.index)) {
        // Two bridges that overlap are told of once.
        let mut others =
            subnets.iter().filter(|(it, _)| it.index > bridge.index || !is_inner(it.index));
        let subnet = others
            .find(|(_, net)| overlap(network, *net))
            .map(|(it, net)| Overlapped::Subnet(*net, it.name.clone()));
        // A route to a peer that is more specific wins, which is how one bridge can have the whole cluster's range.
        let pods = || {
            peers
                .iter()
                .find(|it| it.network.contains(&network))
                .map(|it| Overlapped::OtherNodesPods(it.network))
        };
        let service = || {
            frontends
                .iter()
                .find(|it| network.contains(&it.at.address))
                .map(|it| Overlapped::Service(it.at))
        };
        let other = subnet.or_else(pods).or_else(service);
        concerns.extend(other.map(|other| Concern::Overlap {
            network,
            link: bridge.name.clone(),
            other,
        }));
    }
    concerns
}
