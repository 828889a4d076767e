//! The other nodes' pod ranges.
//!
//! A CNI's agent writes several things for each peer: a route, and for VXLAN a neighbour entry and an FDB entry. Whichever of
//! them is left shows that the others should be there, and so does a Node object's `podCIDR`.

use std::net::IpAddr;

use ipnet::{IpAdd, IpNet};
use tracer_datapath::{NetnsId, Origin};
use tracer_model::{
    facts::{Facts, RouteQuery},
    net::{Proto, Tuple},
    packet::{Tunnel, TunnelKind},
    record::{LinkKind, Route, RouteKind, RouteTable},
};

use super::pods::LocalPod;
use crate::{nodes::KnownNodes, outcome::OUTSIDE_PORT};

pub(super) struct Peer {
    pub network: IpNet,
    /// An address that one of its pods could have.
    pub pod: IpAddr,
}

pub(super) fn of(nodes: &KnownNodes, pods: &[LocalPod], ipv6: bool) -> Vec<Peer> {
    let facts = nodes.facts(0);
    let is_family = |net: &IpNet| net.addr().is_ipv6() == ipv6;
    let routed: Vec<_> = facts
        .routes()
        .filter(|it| is_family(&it.to) && leads_to_peer(facts, it, pods))
        .map(|it| it.to)
        .collect();
    let mut peers: Vec<_> = routed.iter().map(|&network| Peer::of(network)).collect();
    let declared = declared(facts, pods, &routed).into_iter().filter(is_family).map(Peer::of);
    for peer in
        declared.chain(by_neighbours(facts, pods, &routed).filter(|it| is_family(&it.network)))
    {
        if peers.iter().all(|known| !known.network.contains(&peer.pod)) {
            peers.push(peer);
        }
    }
    peers.sort_by_key(|it| it.network);
    peers.dedup_by_key(|it| it.network);
    peers
}

impl Peer {
    /// A range's first two addresses go to its tunnel and its bridge.
    fn of(network: IpNet) -> Self {
        let third = match network.network() {
            IpAddr::V4(first) => IpAddr::from(first.saturating_add(2)),
            IpAddr::V6(first) => first.saturating_add(2).into(),
        };
        Self {
            network,
            pod: Some(third).filter(|it| network.contains(it)).unwrap_or(network.network()),
        }
    }
}

fn leads_to_peer(facts: &Facts, route: &Route, pods: &[LocalPod]) -> bool {
    let (Some(link), networks) = (route.link, facts.pod_networks(route.to.addr())) else {
        return false;
    };
    let is_remote =
        networks.tunnels.contains(&link) || (route.gateway.is_some() && facts.is_uplink(link));
    (route.table, route.kind) == (RouteTable::MAIN, RouteKind::Unicast)
        && is_remote
        && !route.is_connected
        && networks.nets.iter().any(|net| net.contains(&route.to))
        && !pods.iter().any(|pod| route.to.contains(&pod.at.address))
}

/// The other nodes' `podCIDRs`. Calico and others allocate by themselves and leave those unused, so they count only if
/// this node's pods and routes keep to them.
fn declared(facts: &Facts, pods: &[LocalPod], routed: &[IpNet]) -> Vec<IpNet> {
    let (own, others): (Vec<_>, Vec<_>) =
        facts.cluster.nodes().partition(|node| node.addresses.iter().any(|it| facts.is_local(*it)));
    let others: Vec<_> = others.into_iter().flat_map(|it| it.pod_cidrs.clone()).collect();
    let is_own =
        |address: IpAddr| own.iter().flat_map(|it| &it.pod_cidrs).any(|net| net.contains(&address));
    let is_a_nodes_size = |net: &IpNet| others.iter().any(|it| it.prefix_len() == net.prefix_len());
    let is_used = !pods.is_empty()
        && pods.iter().all(|pod| is_own(pod.at.address))
        && routed.iter().all(is_a_nodes_size);
    if is_used { others } else { Vec::new() }
}

/// A permanent neighbour on the pods' tunnel is a peer's end of it, and has an address in that peer's range. That is as
/// large as the other peers', or as this node's own.
fn by_neighbours<'a>(
    facts: &'a Facts,
    pods: &'a [LocalPod],
    routed: &[IpNet],
) -> impl Iterator<Item = Peer> + 'a {
    let has_pods = |it: &&Route| {
        it.to.prefix_len() > 0
            && it.gateway.is_none()
            && pods.iter().any(|pod| it.to.contains(&pod.at.address))
    };
    let own = facts.routes().filter(has_pods).map(|it| it.to.prefix_len()).min();
    let length = routed.iter().map(IpNet::prefix_len).min().or(own);
    let entries = facts
        .neighbours()
        .filter(|it| it.is_permanent && facts.pod_networks(it.address).tunnels.contains(&it.link));
    entries
        .filter_map(move |entry| Some(Peer::of(IpNet::new(entry.address, length?).ok()?.trunc())))
}

/// How a packet from a peer's pod comes to the first node: by the way that one to that pod leaves. `None` if there is no
/// such way, or it is by a tunnel that the model does not have.
pub(crate) fn incoming(nodes: &KnownNodes, pod: IpAddr) -> Option<Origin> {
    let facts = nodes.facts(0);
    let route = facts.route(RouteQuery::to(pod));
    let device = facts.link(route.link()?)?;
    if !device.kind.is_tunnel() {
        return Some(Origin::Link { link: nodes.uplink_towards(0, pod)?, mac: None, tunnel: None });
    }
    let remote = facts.remote_for(device.index, route.next_hop(pod))?;
    let to_remote = facts.route(RouteQuery::to(remote));
    let on_link = || {
        nodes
            .addresses_on(NetnsId::of_node(0).device(to_remote.link()?))
            .find(|it| it.is_ipv6() == remote.is_ipv6())
    };
    let own = || to_remote.route?.source.or_else(on_link);
    let (outer, kind) = match device.kind {
        LinkKind::Vxlan { vni, port, local, is_external: false, .. } => {
            let outer = Tuple {
                proto: Proto::UDP,
                src: remote,
                sport: OUTSIDE_PORT,
                dst: local.or_else(own)?,
                dport: port,
            };
            (outer, TunnelKind::Vxlan { vni, to_mac: device.mac? })
        }
        LinkKind::Ipip if remote.is_ipv4() => (
            Tuple { proto: Proto::IPIP, src: remote, sport: 0, dst: own()?, dport: 0 },
            TunnelKind::Ipip,
        ),
        _ => return None,
    };
    Some(Origin::Link {
        link: nodes.uplink_towards(0, remote)?,
        mac: None,
        tunnel: Some(Tunnel { outer, kind, overhead: 0 }),
    })
}
