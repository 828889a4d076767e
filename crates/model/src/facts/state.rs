//! The tables that facts are applied to.

use std::{cell::OnceCell, collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{
    bounded_map::BoundedMap,
    cluster::Directory,
    net::{Endpoint, IfIndex, Mac},
    record::{
        Address, BpfProgram, CpuThrottling, IpRule, Limiter, Link, LoadBalancer, MappedService,
        Namespace, Neighbour, OvsState, PodNetns, Route, RouteTable, Sockets, StaleServices,
        TunnelDrop, VirtualService, WireGuardRoute, XdpDrops,
    },
    time::ClockOffset,
};

/// One network namespace: the node's, or inside [`PodFacts`] a pod's.
#[derive(Clone, Default)]
pub struct Facts {
    pub(super) links: FxHashMap<IfIndex, Link>,
    /// Each of the node's addresses, on every interface that has it.
    pub(super) addresses: FxHashMap<IpAddr, Vec<Address>>,
    /// The routes to each network, the preferred one first.
    pub(super) routes: BTreeMap<(RouteTable, IpNet), Vec<Route>>,
    pub(super) ip_rules: Vec<IpRule>,
    pub(super) neighbours: BTreeMap<(IfIndex, IpAddr), Neighbour>,
    pub(super) fdb: BTreeMap<(IfIndex, Mac), IpAddr>,
    pub(super) sysctls: BTreeMap<String, String>,
    pub(super) virtual_services: FxHashMap<Endpoint, VirtualService>,
    pub(super) cluster_cidrs: Vec<IpNet>,
    pub(super) sockets: FxHashMap<Namespace, Sockets>,
    pub(super) throttling: BoundedMap<Namespace, CpuThrottling, 256>,
    pub(super) connections: Vec<crate::net::Tuple>,
    pub(super) stale_services: Option<StaleServices>,
    pub(super) nameservers: BTreeMap<IpAddr, Vec<IpAddr>>,
    pub(super) pods: FxHashMap<IfIndex, PodFacts>,
    pub(super) limiters: FxHashMap<IfIndex, Vec<Limiter>>,
    /// The macvlan and ipvlan interfaces of pods, by their lower device.
    pub(super) stacked: FxHashMap<IfIndex, Vec<IfIndex>>,
    pub(super) has_ovs: bool,
    pub(super) ovs: Option<OvsState>,
    pub(super) load_balancers: BoundedMap<Endpoint, LoadBalancer, 4096>,
    pub(super) wireguard_routes: BoundedMap<(IfIndex, IpAddr), WireGuardRoute, 4096>,
    /// By the peer.
    pub(super) tunnel_drops: BoundedMap<IpAddr, TunnelDrop, 1024>,
    pub(super) programs: FxHashMap<IfIndex, Vec<BpfProgram>>,
    pub(super) has_socket_programs: bool,
    pub(super) is_packets_only: bool,
    pub(super) mapped_services: BoundedMap<Endpoint, MappedService, 4096>,
    pub(super) xdp_drops: FxHashMap<IfIndex, XdpDrops>,
    pub(super) pods_routable_from: BoundedMap<IpAddr, (), 1024>,
    pub(super) clock_offset: ClockOffset,
    /// These three are worked out on first use after a change. Pod networks are by IP family.
    pub(super) pod_links: OnceCell<FxHashSet<IfIndex>>,
    pub(super) pod_networks: [OnceCell<PodNetworks>; 2],
    pub(super) broadcasts: OnceCell<FxHashSet<IpAddr>>,
    pub cluster: Directory,
}

/// A pod's network namespace, in a form that answers the same questions as the node's.
#[derive(Clone)]
pub struct PodFacts {
    pub pod_netns: PodNetns,
    pub facts: Box<Facts>,
}

/// The address ranges of pods, in one IP family.
#[derive(Clone)]
pub struct PodNetworks {
    pub nets: Vec<IpNet>,
    /// They cover other nodes' pods too, so that an address outside them is no pod's.
    pub cluster_wide: bool,
    /// The tunnels that lead to other nodes' pods, in the order of their indexes.
    pub tunnels: Vec<IfIndex>,
}
