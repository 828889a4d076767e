//! Holds the node's routes and FDB entries against the other Nodes' `podCIDRs` and addresses.
//!
//! Many CNIs use neither: they allocate addresses by themselves, leave routing to the cloud, or tunnel between other addresses
//! than the Nodes'. So a peer is held only to what this node's own state, or most of its other peers, show to be the rule.

use std::net::IpAddr;

use ipnet::IpNet;
use tracer_model::{
    cluster::Node,
    facts::Facts,
    finding::{ObjectFault, PeerDifference, StalePeer},
    record::{LinkKind, RouteKind},
    time::Time,
};

use crate::{CNI_AGENTS, SYNC_TIME};

/// Where the node sends a peer's pods' packets.
enum PeerPath {
    Unrouted,
    NoFdbEntry(String),
    To {
        address: IpAddr,
        tunnel: Option<String>,
    },
    /// By an interface that picks its remote end in some other way.
    Opaque,
}

fn path(facts: &Facts, cidr: IpNet) -> PeerPath {
    let route = facts
        .main_route(cidr.network())
        .filter(|it| it.to == cidr && it.kind == RouteKind::Unicast);
    let Some((link, gateway)) = route.and_then(|it| Some((facts.link(it.link?)?, it.gateway)))
    else {
        return PeerPath::Unrouted;
    };
    match (&link.kind, gateway) {
        (LinkKind::Vxlan { is_external: false, .. }, Some(gateway)) => {
            match facts.remote_for(link.index, gateway) {
                Some(address) => PeerPath::To { address, tunnel: Some(link.name.clone()) },
                None => PeerPath::NoFdbEntry(link.name.clone()),
            }
        }
        (kind, Some(address)) if *kind == LinkKind::Ipip || facts.is_uplink(link.index) => {
            PeerPath::To { address, tunnel: None }
        }
        _ => PeerPath::Opaque,
    }
}

/// The local address of a VXLAN device that has the first address of the node's own range, as flannel's has.
fn own_tunnel(facts: &Facts, own: &Node) -> Option<Option<IpAddr>> {
    let holders = own.pod_cidrs.iter().flat_map(|it| facts.addresses_like(it.network()));
    holders.filter_map(|it| facts.link(it.link)).find_map(|link| match link.kind {
        LinkKind::Vxlan { local, is_external: false, .. } => Some(local),
        _ => None,
    })
}

/// Each has the time at which its Node last changed, or else `now`.
pub fn differences(facts: &Facts, now: Time) -> Vec<StalePeer> {
    let Some(own) = crate::own_node(facts) else { return Vec::new() };
    let tunnel = own_tunnel(facts, own);
    let mut stale = Vec::new();
    for ipv6 in [false, true] {
        let others = facts.cluster.nodes().filter(|it| it.name != own.name);
        let ranges = others.flat_map(|node| node.pod_cidrs.iter().map(move |cidr| (node, *cidr)));
        let paths: Vec<_> = ranges
            .filter(|(_, it)| it.addr().is_ipv6() == ipv6)
            .map(|(node, it)| (node, it, path(facts, it)))
            .collect();
        let count = |test: fn(&Node, &PeerPath) -> bool| {
            paths.iter().filter(|(node, _, path)| test(node, path)).count()
        };
        let routed = count(|_, path| !matches!(path, PeerPath::Unrouted));
        let direct = count(
            |node, path| matches!(path, PeerPath::To { address, .. } if node.addresses.contains(address)),
        );
        let has_tunnel = tunnel.is_some()
            && own
                .pod_cidrs
                .iter()
                .any(|it| it.addr().is_ipv6() == ipv6 && facts.is_local(it.network()));
        let routes_each = has_tunnel || 2 * routed >= paths.len();
        let uses_node_addresses =
            2 * direct >= routed || tunnel.flatten().is_some_and(|it| own.addresses.contains(&it));
        for (node, pod_cidr, path) in paths {
            let difference = match path {
                PeerPath::Unrouted
                    if routes_each && !is_routed_by_router(facts, node, has_tunnel) =>
                {
                    PeerDifference::NoRoute
                }
                PeerPath::NoFdbEntry(link) => PeerDifference::NoFdbEntry(link),
                PeerPath::To { address, tunnel }
                    if uses_node_addresses && is_wrong(facts, node, address, tunnel.is_some()) =>
                {
                    PeerDifference::OtherAddress { address, tunnel }
                }
                _ => continue,
            };
            let (addresses, since) = (node.addresses.clone(), node.changed.unwrap_or(now));
            stale.push(StalePeer {
                node: node.name.clone(),
                pod_cidr,
                addresses,
                difference,
                since,
            });
        }
    }
    stale
}

/// With no tunnel, a node on another subnet can only be reached through a router, which has the route to its pods.
fn is_routed_by_router(facts: &Facts, node: &Node, has_tunnel: bool) -> bool {
    let is_on_link =
        |address: &IpAddr| facts.main_route(*address).is_some_and(|it| it.gateway.is_none());
    !has_tunnel && !node.addresses.iter().any(is_on_link)
}

fn is_wrong(facts: &Facts, node: &Node, address: IpAddr, is_tunnel: bool) -> bool {
    let mut of_family =
        node.addresses.iter().filter(|it| it.is_ipv6() == address.is_ipv6()).peekable();
    of_family.peek().is_some()
        && !of_family.any(|it| *it == address)
        && !is_routed_by_router(facts, node, is_tunnel)
}

/// Those that have lasted, as a fault.
pub fn fault(facts: &Facts, differences: &[StalePeer], now: Time) -> Option<ObjectFault> {
    let peers: Vec<_> =
        differences.iter().filter(|it| now.since(it.since) >= SYNC_TIME).cloned().collect();
    (!peers.is_empty()).then(|| ObjectFault::StalePeers {
        peers,
        agents: crate::agents(facts, CNI_AGENTS),
        now,
    })
}
