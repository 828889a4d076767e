//! Which addresses are pods', learnt from the node and the cluster and never from a list of usual ranges.
//!
//! A node may have tunnels that have nothing to do with pods, such as a VPN. A tunnel counts as the pod
//! network's only if its own address, or a route through it, lies in a range that is known to be pods'.

use std::net::IpAddr;

use ipnet::IpNet;
use rustc_hash::FxHashSet;

use super::{Facts, PodNetworks, RouteQuery};
use crate::{
    net::{IfIndex, is_link_local},
    record::{LinkKind, Route, RouteKind},
};

impl PodNetworks {
    pub fn contains(&self, address: IpAddr) -> bool {
        self.nets.iter().any(|net| net.contains(&address))
    }
}

/// With `--detect-local-mode=NodeCIDR`, kube-proxy's rules name one node's range where they otherwise name
/// the cluster's. Only the size tells the two apart.
fn may_be_one_nodes(net: &IpNet) -> bool {
    net.prefix_len() >= if net.addr().is_ipv6() { 64 } else { 22 }
}

impl Facts {
    /// The pod networks of the same family as `like`.
    pub fn pod_networks(&self, like: IpAddr) -> &PodNetworks {
        let ipv6 = like.is_ipv6();
        self.pod_networks[usize::from(ipv6)].get_or_init(|| self.find_pod_networks(ipv6))
    }

    fn find_pod_networks(&self, ipv6: bool) -> PodNetworks {
        let is_usable = |net: &IpNet| {
            net.addr().is_ipv6() == ipv6 && net.prefix_len() > 0 && !is_link_local(net.addr())
        };
        let of_nodes = self.cluster.nodes().flat_map(|node| &node.pod_cidrs);
        let declared: Vec<_> =
            of_nodes.chain(&self.cluster_cidrs).copied().filter(is_usable).collect();
        let routes: Vec<_> = self.routes().filter(|route| is_usable(&route.to)).collect();

        let mut nets = declared.clone();
        nets.extend(self.local_pod_networks(&routes, &declared));
        let tunnels = self.pod_tunnels(&routes, &nets);
        let mut cluster_wide =
            self.cluster.nodes().any(|node| node.pod_cidrs.iter().any(is_usable))
                || self.cluster_cidrs.iter().any(|net| is_usable(net) && !may_be_one_nodes(net));
        for route in routes.iter().filter(|route| route.kind == RouteKind::Unicast) {
            if matches!(route.link, Some(link) if tunnels.contains(&link)) {
                nets.push(route.to);
                cluster_wide = true;
            }
        }
        PodNetworks { nets: IpNet::aggregate(&nets), cluster_wide, tunnels }
    }

    /// The networks that are routed to this node's own pods.
    fn local_pod_networks(&self, routes: &[&Route], declared: &[IpNet]) -> Vec<IpNet> {
        let bridges: FxHashSet<_> =
            self.pod_links().iter().map(|&it| self.routed_link(it)).collect();
        let mut nets = Vec::new();
        for route in routes.iter().filter(|route| route.kind == RouteKind::Unicast) {
            let Some(link) = route.link else { continue };
            // A container runtime's own bridge has veths too. The cluster's ranges tell it apart.
            let is_declared =
                declared.is_empty() || declared.iter().any(|it| it.contains(&route.to));
            if self.is_pod_link(link) || (bridges.contains(&link) && is_declared) {
                nets.push(route.to);
            }
        }
        nets
    }

    fn pod_tunnels(&self, routes: &[&Route], known: &[IpNet]) -> Vec<IfIndex> {
        // Calico covers the node's block of addresses with a blackhole, and gives its tunnel one of them.
        let blocks = routes.iter().filter(|route| {
            route.kind == RouteKind::Blackhole && known.iter().any(|net| route.to.contains(net))
        });
        let ranges: Vec<_> = known.iter().copied().chain(blocks.map(|route| route.to)).collect();
        let own_ends = self.addresses().map(|own| (Some(own.link), IpNet::from(own.net.addr())));
        let mut tunnels = Vec::new();
        for (link, net) in own_ends.chain(routes.iter().map(|route| (route.link, route.to))) {
            if self.link_is(link, LinkKind::is_tunnel) && ranges.iter().any(|it| it.contains(&net))
            {
                tunnels.extend(link);
            }
        }
        tunnels.sort();
        tunnels.dedup();
        tunnels
    }

    /// Whether the address is a node's, or the default gateway's.
    pub fn is_node_or_gateway(&self, address: IpAddr) -> bool {
        self.is_listed_as_node(address) || self.routes().any(|it| it.gateway == Some(address))
    }

    /// The next hop of a route other than the default is taken for a node too.
    pub fn is_node_address(&self, address: IpAddr) -> bool {
        self.is_listed_as_node(address)
            || self.routes().any(|it| it.gateway == Some(address) && it.to.prefix_len() > 0)
    }

    /// Whether the address is this node's, one that the API server gave for a node, or the remote of an FDB entry.
    fn is_listed_as_node(&self, address: IpAddr) -> bool {
        self.is_local(address)
            || self.cluster.node_at(address).is_some()
            || self.fdb.values().any(|&remote| remote == address)
    }

    /// Whether an address is no pod's as far as this node can tell, and nothing else accounts for it.
    pub fn is_outside_pod_network(&self, address: IpAddr) -> bool {
        let networks = self.pod_networks(address);
        networks.cluster_wide
            && !networks.contains(address)
            && !self.is_node_or_gateway(address)
            && !self.has_route_to_other_machine(address)
    }

    /// Whether a route other than the default leads off the node to the address, as one does to the node's own
    /// subnet, to a VPN, and to pods that are routed without a tunnel.
    fn has_route_to_other_machine(&self, address: IpAddr) -> bool {
        let lookup = self.route(RouteQuery::to(address));
        let Some(link) = lookup.link() else { return false };
        if lookup.is_default() || self.is_pod_link(link) {
            return false;
        }
        let is_default_link =
            |route: &Route| route.to.prefix_len() == 0 && route.link == Some(link);
        !self.link_is(Some(link), LinkKind::is_bridge) || self.routes().any(is_default_link)
    }

    /// Whether an address is a pod's or a node's, or is routed as other nodes' pods are without a tunnel.
    pub fn may_be_in_cluster(&self, address: IpAddr) -> bool {
        let route = self.route(RouteQuery::to(address)).route;
        self.pod_networks(address).contains(address)
            || self.cluster.node_at(address).is_some()
            || matches!(route, Some(route) if route.to.prefix_len() > 0 && route.gateway.is_some())
    }

    /// Whether conntrack's table has shown that this machine can answer a pod's own address.
    pub fn are_pods_routable_from(&self, peer: IpAddr) -> bool {
        self.pods_routable_from.peek(&peer).is_some()
    }

    /// Whether an address stands for many machines: multicast, or a broadcast on one of the node's subnets.
    pub fn is_group_address(&self, address: IpAddr) -> bool {
        let IpAddr::V4(v4) = address else { return address.is_multicast() };
        // The host part of a broadcast address is all ones, which rules out most addresses at once.
        let may_be_directed = v4.to_bits() & 3 == 3;
        v4.is_multicast()
            || v4.is_broadcast()
            || (may_be_directed && self.broadcasts().contains(&address))
    }

    fn broadcasts(&self) -> &FxHashSet<IpAddr> {
        self.broadcasts.get_or_init(|| {
            let subnets = self.addresses().filter(|own| own.net.prefix_len() < 31);
            subnets.map(|own| own.net.broadcast()).collect()
        })
    }
}
