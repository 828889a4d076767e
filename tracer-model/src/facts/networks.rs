//! Which addresses are pods', learnt from the node and the cluster and never from a list of usual ranges.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{Facts, RouteQuery};
use crate::record::{LinkKind, RouteKind};

pub struct PodNetworks {
    pub nets: Vec<IpNet>,
    /// They cover other nodes' pods too, so that an address outside them is no pod's.
    pub cluster_wide: bool,
}

impl PodNetworks {
    pub fn contains(&self, address: IpAddr) -> bool {
        self.nets.iter().any(|net| net.contains(&address))
    }
}

pub(super) fn is_link_local(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    }
}

impl Facts {
    /// Those of the same family as `like`.
    pub fn pod_networks(&self, like: IpAddr) -> PodNetworks {
        let usable = |net: &IpNet| {
            net.addr().is_ipv6() == like.is_ipv6()
                && net.prefix_len() > 0
                && !is_link_local(net.addr())
        };
        let declared = self.cluster.nodes().flat_map(|node| &node.pod_cidrs);
        let declared: Vec<_> =
            declared.chain(&self.cluster_cidrs).copied().filter(usable).collect();
        let mut nets = declared.clone();
        let mut cluster_wide = !nets.is_empty();
        for route in self.routes().filter(|r| r.kind == RouteKind::Unicast && usable(&r.to)) {
            let Some(link) = route.link else { continue };
            let tunnelled = self.link_is(Some(link), LinkKind::is_tunnel);
            // A container runtime's own bridge has pods' veths too. The cluster's ranges tell it apart.
            let bridged = || {
                self.link_is(Some(link), LinkKind::is_bridge)
                    && (declared.is_empty() || declared.iter().any(|net| net.contains(&route.to)))
                    && self.pod_links().iter().any(|&port| self.routed_link(port) == link)
            };
            if tunnelled || self.is_pod_link(link) || bridged() {
                nets.push(route.to);
                cluster_wide |= tunnelled;
            }
        }
        PodNetworks { nets: IpNet::aggregate(&nets), cluster_wide }
    }

    /// Whether the address is known as a node's: this one's, a tunnel peer's, or one that the API gave.
    pub fn is_node_address(&self, address: IpAddr) -> bool {
        self.is_local(address)
            || self.cluster.node_at(address).is_some()
            || self.tunnel_peers.values().any(|&remote| remote == address)
            || self.routes().any(|route| route.gateway == Some(address))
    }

    /// Whether the node has a route of its own to the address through an uplink, as it has to its own
    /// subnet and to pods that are routed without a tunnel.
    pub fn is_routed_by_uplink(&self, address: IpAddr) -> bool {
        let decision = self.route(RouteQuery::to(address));
        let (Some(route), Some(link)) = (decision.route, decision.link()) else { return false };
        let is_default =
            |link| self.routes().any(|r| r.to.prefix_len() == 0 && r.link == Some(link));
        route.to.prefix_len() > 0
            && (!self.link_is(Some(link), LinkKind::is_bridge) || is_default(link))
            && !self.link_is(Some(link), LinkKind::is_tunnel)
            && !self.is_pod_link(link)
    }
}
