//! The node's state, as the facts so far give it. It asks the kernel nothing, so it answers the same in a
//! replay.

mod encryption;
mod links;
mod names;
mod netns;
mod networks;
mod ovs;
mod programs;
mod routes;
mod state;

use std::net::IpAddr;

pub use routes::{RouteLookup, RouteQuery};
pub use state::{Facts, PodFacts, PodNetworks};

use crate::{
    cluster::ClusterFact,
    net::{Endpoint, IfIndex, Mac},
    record::{
        Address, CpuThrottling, Fact, FdbEntry, Limiter, Namespace, Neighbour, NeighbourState,
        StaleServices, VirtualService,
    },
    time::ClockOffset,
};

impl Facts {
    pub fn apply(&mut self, fact: &Fact) {
        match fact {
            Fact::Link(link) => self.set_link(link),
            Fact::LinkGone(index) => self.remove_link(*index),
            Fact::Address(address) => {
                let same = self.addresses.entry(address.net.addr()).or_default();
                same.retain(|other| other != address);
                same.push(*address);
            }
            Fact::AddressGone(address) => {
                let same = self.addresses.entry(address.net.addr()).or_default();
                same.retain(|other| other != address);
                if same.is_empty() {
                    self.addresses.remove(&address.net.addr());
                }
            }
            Fact::Route(route) => self.set_route(route),
            Fact::RouteGone(route) => self.remove_route(route),
            Fact::IpRules(rules) => self.ip_rules.clone_from(rules),
            Fact::Neighbour(Neighbour { link, address, state: NeighbourState::Gone, .. }) => {
                self.neighbours.remove(&(*link, *address));
            }
            Fact::Neighbour(neighbour) => {
                self.neighbours.insert((neighbour.link, neighbour.address), *neighbour);
            }
            Fact::FdbEntry(entry) => _ = self.fdb.insert((entry.link, entry.mac), entry.remote),
            Fact::FdbEntryGone(entry) => {
                if self.fdb_entry(entry.link, entry.mac) == Some(entry.remote) {
                    self.fdb.remove(&(entry.link, entry.mac));
                }
            }
            Fact::Sysctl { name, value } => drop(self.sysctls.insert(name.clone(), value.clone())),
            Fact::SysctlGone(name) => drop(self.sysctls.remove(name)),
            Fact::VirtualServiceGone(address) => drop(self.virtual_services.remove(address)),
            Fact::VirtualService(service) => {
                self.virtual_services.insert(service.address, service.clone());
            }
            Fact::ClusterCidrs(cidrs) => self.cluster_cidrs.clone_from(cidrs),
            Fact::Cluster(fact) => self.cluster.apply(fact),
            Fact::StaleServices(new) => {
                self.stale_services = Some(new.clone()).filter(|it| it.count > 0)
            }
            Fact::Nameservers(pod, all) => drop(self.nameservers.insert(*pod, all.clone())),
            Fact::CpuThrottling(new) => self.throttling.insert(new.namespace, new.clone()),
            Fact::Connections(all) => self.connections.clone_from(all),
            Fact::Sockets(sockets) => drop(self.sockets.insert(sockets.namespace, sockets.clone())),
            Fact::PodNetns(pod_netns) => {
                self.pods.insert(pod_netns.pod, PodFacts::new(pod_netns));
            }
            Fact::Limiters(link, all) if all.is_empty() => drop(self.limiters.remove(link)),
            Fact::Limiters(link, all) => drop(self.limiters.insert(*link, all.clone())),
            Fact::Ovs(state) => self.ovs = Some(*state),
            Fact::LoadBalancer(balancer) => {
                self.load_balancers.insert(balancer.address, balancer.clone());
            }
            Fact::WireGuard(route) => {
                self.wireguard_routes.insert((route.link, route.address), route.clone())
            }
            Fact::TunnelDrop(drop) => self.tunnel_drops.insert(drop.peer(), drop.clone()),
            Fact::Programs(link, all) if all.is_empty() => drop(self.programs.remove(link)),
            Fact::Programs(link, all) => drop(self.programs.insert(*link, all.clone())),
            Fact::SocketPrograms => self.has_socket_programs = true,
            Fact::PacketsOnly => self.is_packets_only = true,
            // It says nothing of the node.
            Fact::OwnCall(_) => {}
            Fact::ClockOffset(offset) => self.clock_offset = *offset,
            Fact::MappedService(service) => {
                self.mapped_services.insert(service.address, service.clone())
            }
            Fact::XdpDrops(drops) => _ = self.xdp_drops.insert(drops.link, *drops),
            Fact::PodsRoutableFrom(peer) => self.pods_routable_from.insert(*peer, ()),
        }
        if changes_layout(fact) {
            self.pod_links.take();
            self.broadcasts.take();
        }
        let changes_ranges = matches!(
            fact,
            Fact::ClusterCidrs(_) | Fact::Cluster(ClusterFact::Node(_) | ClusterFact::NodeGone(_))
        );
        if changes_layout(fact) || changes_ranges {
            self.pod_networks = Default::default();
        }
    }

    /// Whether applying this would change nothing, as far as is cheap to tell.
    pub fn knows(&self, fact: &Fact) -> bool {
        match fact {
            Fact::Link(link) => self.links.get(&link.index) == Some(link),
            Fact::Address(address) => self.has_address(address),
            Fact::AddressGone(address) => !self.has_address(address),
            Fact::Route(route) => {
                self.routes.get(&(route.table, route.to)).is_some_and(|same| same.contains(route))
            }
            Fact::IpRules(rules) => self.ip_rules == *rules,
            Fact::Neighbour(new) => match self.neighbour_entry(new.link, new.address) {
                Some(known) => known == new,
                None => new.state == NeighbourState::Gone,
            },
            Fact::Sockets(sockets) => self.sockets(sockets.namespace) == Some(sockets),
            Fact::PodNetns(new) => matches!(self.pod(new.pod), Some(pod) if pod.pod_netns == *new),
            Fact::Limiters(link, limiters) => self.limiters(*link) == limiters,
            Fact::FdbEntry(entry) => self.fdb_entry(entry.link, entry.mac) == Some(entry.remote),
            Fact::Sysctl { name, value } => self.sysctl(name) == Some(value),
            Fact::VirtualService(service) => self.virtual_service(service.address) == Some(service),
            Fact::SysctlGone(name) => self.sysctl(name).is_none(),
            Fact::VirtualServiceGone(address) => self.virtual_service(*address).is_none(),
            Fact::Ovs(state) => self.ovs == Some(*state),
            Fact::LoadBalancer(balancer) => self.load_balancer(balancer.address) == Some(balancer),
            Fact::WireGuard(route) => {
                self.wireguard_route(route.link, route.address) == Some(route)
            }
            Fact::Programs(link, programs) => self.programs(*link) == programs,
            Fact::SocketPrograms => self.has_socket_programs,
            Fact::PacketsOnly => self.is_packets_only,
            Fact::ClockOffset(offset) => self.clock_offset == *offset,
            Fact::MappedService(service) => self.mapped_service(service.address) == Some(service),
            Fact::XdpDrops(drops) => self.xdp_drops(drops.link) == Some(*drops),
            Fact::PodsRoutableFrom(peer) => self.are_pods_routable_from(*peer),
            Fact::ClusterCidrs(cidrs) => self.cluster_cidrs == *cidrs,
            Fact::Cluster(cluster) if !fact.is_removal() => !self.cluster.is_news(cluster),
            Fact::StaleServices(new) => {
                self.stale_services() == Some(new).filter(|it| it.count > 0)
            }
            Fact::Nameservers(pod, all) => self.nameservers.get(pod) == Some(all),
            Fact::CpuThrottling(new) => self.throttling(new.namespace) == Some(new),
            _ => false,
        }
    }

    /// `None` while the node is in step with the EndpointSlices, or has not been compared with them.
    pub fn stale_services(&self) -> Option<&StaleServices> {
        self.stale_services.as_ref()
    }

    /// By each pod's address.
    pub fn nameservers(&self) -> impl Iterator<Item = (IpAddr, &[IpAddr])> {
        self.nameservers.iter().map(|(pod, all)| (*pod, &all[..]))
    }

    pub fn connections(&self) -> &[crate::net::Tuple] {
        &self.connections
    }

    /// The latest.
    pub fn throttling(&self, namespace: Namespace) -> Option<&CpuThrottling> {
        self.throttling.peek(&namespace)
    }

    pub fn clock_offset(&self) -> ClockOffset {
        self.clock_offset
    }

    /// Whether the records come from an ordinary packet capture. The lack of a route or a socket then proves
    /// nothing.
    pub fn is_packets_only(&self) -> bool {
        self.is_packets_only
    }

    fn has_address(&self, address: &Address) -> bool {
        self.addresses_like(address.net.addr()).contains(address)
    }

    /// This address, on each interface that has it.
    pub fn addresses_like(&self, address: IpAddr) -> &[Address] {
        self.addresses.get(&address).map_or(&[], Vec::as_slice)
    }

    pub fn addresses(&self) -> impl Iterator<Item = &Address> {
        self.addresses.values().flatten()
    }

    /// Whether the address is one of the node's own.
    pub fn is_local(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.addresses.contains_key(&address)
    }

    pub fn neighbour(&self, link: IfIndex, address: IpAddr) -> Option<NeighbourState> {
        self.neighbour_entry(link, address).map(|entry| entry.state)
    }

    pub fn neighbour_entry(&self, link: IfIndex, address: IpAddr) -> Option<&Neighbour> {
        self.neighbours.get(&(link, address))
    }

    pub fn neighbours(&self) -> impl Iterator<Item = Neighbour> {
        self.neighbours.values().copied()
    }

    pub fn limiters(&self, link: IfIndex) -> &[Limiter] {
        self.limiters.get(&link).map_or(&[], Vec::as_slice)
    }

    pub fn has_limiters(&self) -> bool {
        !self.limiters.is_empty()
    }

    pub fn fdb_entry(&self, link: IfIndex, mac: Mac) -> Option<IpAddr> {
        self.fdb.get(&(link, mac)).copied()
    }

    pub fn fdb(&self) -> impl Iterator<Item = FdbEntry> {
        self.fdb.iter().map(|(&(link, mac), &remote)| FdbEntry { link, mac, remote })
    }

    pub fn sysctl(&self, name: &str) -> Option<&str> {
        self.sysctls.get(name).map(String::as_str)
    }

    pub fn sysctls(&self) -> impl Iterator<Item = (&str, &str)> {
        self.sysctls.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// A sysctl's value as a number.
    pub fn number(&self, sysctl: &str) -> Option<u64> {
        self.sysctl(sysctl)?.parse().ok()
    }

    pub fn virtual_service(&self, address: Endpoint) -> Option<&VirtualService> {
        self.virtual_services.get(&address)
    }
}

/// Whether a fact can change which interfaces lead to pods.
pub fn changes_layout(fact: &Fact) -> bool {
    matches!(
        fact,
        Fact::Link(_)
            | Fact::LinkGone(_)
            | Fact::Address(_)
            | Fact::AddressGone(_)
            | Fact::Route(_)
            | Fact::RouteGone(_)
    )
}

/// The name of an interface's own sysctl. As `sysctl` spells it, a dot in the interface's name is a slash.
pub fn link_sysctl(ipv6: bool, link: &str, name: &str) -> String {
    format!("net.ipv{}.conf.{}.{name}", if ipv6 { 6 } else { 4 }, link.replace('.', "/"))
}
