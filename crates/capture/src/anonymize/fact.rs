//! Facts about the node.

use tracer_model::{
    facts::link_sysctl,
    record::{
        Address, Fact, FdbEntry, IpRule, Limiter, Link, LinkKind, Neighbour, NeighbourState,
        NextHop, OvsState, OwnCall, PodNetns, RealServer, Route, StackedLink, TunnelDrop,
        VirtualService, XdpDrops,
    },
};

use super::Anonymizer;

impl Anonymizer {
    pub(super) fn fact(&self, fact: Fact) -> Fact {
        let own = |Address { link, net }| Address { link, net: self.host_in(net) };
        let fdb_entry = |FdbEntry { link, mac, remote }| FdbEntry {
            link,
            mac: self.mac(mac),
            remote: self.address(remote),
        };
        match fact {
            Fact::Link(link) => Fact::Link(self.link(link)),
            Fact::LinkGone(index) => Fact::LinkGone(index),
            Fact::Address(address) => Fact::Address(own(address)),
            Fact::AddressGone(address) => Fact::AddressGone(own(address)),
            Fact::Route(route) => Fact::Route(self.route(route)),
            Fact::RouteGone(route) => Fact::RouteGone(self.route(route)),
            Fact::IpRules(rules) => {
                Fact::IpRules(rules.into_iter().map(|rule| self.ip_rule(rule)).collect())
            }
            Fact::Neighbour(neighbour) => Fact::Neighbour(self.neighbour(neighbour)),
            Fact::FdbEntry(it) => Fact::FdbEntry(fdb_entry(it)),
            Fact::FdbEntryGone(it) => Fact::FdbEntryGone(fdb_entry(it)),
            Fact::Sysctl { name, value } => self.sysctl(name, value),
            Fact::SysctlGone(name) => Fact::SysctlGone(self.sysctl_name(name)),
            Fact::VirtualServiceGone(address) => Fact::VirtualServiceGone(self.endpoint(address)),
            Fact::VirtualService(service) => Fact::VirtualService(self.virtual_service(service)),
            Fact::ClusterCidrs(nets) => Fact::ClusterCidrs(self.networks(nets)),
            Fact::Cluster(fact) => Fact::Cluster(self.cluster_fact(fact)),
            Fact::StaleServices(stale) => Fact::StaleServices(self.stale_services(stale)),
            Fact::Nameservers(pod, all) => Fact::Nameservers(self.address(pod), self.all(all)),
            Fact::CpuThrottling(throttling) => Fact::CpuThrottling(self.throttling(throttling)),
            Fact::Connections(all) => {
                Fact::Connections(all.into_iter().map(|it| self.tuple(it)).collect())
            }
            Fact::Sockets(sockets) => Fact::Sockets(self.sockets(sockets)),
            Fact::PodNetns(PodNetns { pod, own_link, facts, redirects }) => {
                let facts = facts.into_iter().map(|fact| self.fact(fact)).collect();
                let redirects = redirects.into_iter().map(|it| self.redirect(it)).collect();
                Fact::PodNetns(PodNetns { pod, own_link, facts, redirects })
            }
            Fact::Limiters(link, limiters) => {
                Fact::Limiters(link, limiters.into_iter().map(limiter).collect())
            }
            Fact::Ovs(OvsState { daemon: _, lost_upcalls: _ }) => fact,
            Fact::LoadBalancer(balancer) => Fact::LoadBalancer(self.load_balancer(balancer)),
            Fact::Programs(link, programs) => Fact::Programs(link, self.programs(programs)),
            Fact::SocketPrograms
            | Fact::PacketsOnly
            | Fact::ClockOffset(_)
            | Fact::XdpDrops(XdpDrops { link: _, count: _ }) => fact,
            Fact::PodsRoutableFrom(peer) => Fact::PodsRoutableFrom(self.address(peer)),
            Fact::OwnCall(OwnCall { purpose, tuple, result, full_size }) => {
                Fact::OwnCall(OwnCall { purpose, tuple: self.tuple(tuple), result, full_size })
            }
            Fact::MappedService(service) => Fact::MappedService(self.mapped_service(service)),
            Fact::WireGuard(route) => Fact::WireGuard(self.wireguard_route(route)),
            Fact::TunnelDrop(TunnelDrop { time, outer, is_inbound, dropped }) => {
                let (outer, dropped) = (self.tuple(outer), self.dropped(dropped));
                Fact::TunnelDrop(TunnelDrop { time, outer, is_inbound, dropped })
            }
        }
    }

    fn link(&self, link: Link) -> Link {
        let end = |end: Option<_>| end.map(|it| self.address(it));
        let kind = match link.kind {
            LinkKind::Vxlan { vni, port, local, remote, is_external } => {
                LinkKind::Vxlan { vni, port, local: end(local), remote: end(remote), is_external }
            }
            LinkKind::Geneve { vni, port, remote } => {
                LinkKind::Geneve { vni, port, remote: end(remote) }
            }
            LinkKind::Gre { remote } => LinkKind::Gre { remote: end(remote) },
            LinkKind::Stacked(stacked) => {
                let StackedLink { driver, parent, namespace, own_index, addresses } = *stacked;
                let addresses = self.all(addresses);
                let stacked = StackedLink { driver, parent, namespace, own_index, addresses };
                LinkKind::Stacked(Box::new(stacked))
            }
            kind @ (LinkKind::Loopback
            | LinkKind::Bridge { calls_iptables: _, calls_ip6tables: _ }
            | LinkKind::Pair
            | LinkKind::Undirected
            | LinkKind::Ipip
            | LinkKind::WireGuard
            | LinkKind::Ipsec
            | LinkKind::Ovs
            | LinkKind::OpaqueTunnel
            | LinkKind::Dummy
            | LinkKind::Other) => kind,
        };
        Link {
            index: link.index,
            name: self.interface(&link.name),
            kind,
            ethernet: link.ethernet,
            up: link.up,
            mtu: link.mtu,
            mac: link.mac.map(|mac| self.mac(mac)),
            promiscuous: link.promiscuous,
            master: link.master,
            hairpin: link.hairpin,
            is_netkit: link.is_netkit,
        }
    }

    pub(super) fn virtual_service(&self, service: VirtualService) -> VirtualService {
        let VirtualService { address, scheduler, servers } = service;
        let server =
            |RealServer { address, weight }| RealServer { address: self.endpoint(address), weight };
        let servers = servers.into_iter().map(server).collect();
        VirtualService { address: self.endpoint(address), scheduler, servers }
    }

    pub(super) fn route(&self, route: Route) -> Route {
        let Route {
            table,
            to,
            kind,
            metric,
            link,
            gateway,
            source,
            mtu,
            hop_limit,
            more_hops,
            is_onlink,
            is_connected,
            is_opaque,
        } = route;
        let hop = |NextHop { link, gateway }| NextHop {
            link,
            gateway: gateway.map(|it| self.address(it)),
        };
        let more_hops = more_hops.into_iter().map(hop).collect();
        let [gateway, source] = [gateway, source].map(|it| it.map(|it| self.address(it)));
        Route {
            table,
            to: self.network(to),
            kind,
            metric,
            link,
            gateway,
            source,
            mtu,
            hop_limit,
            more_hops,
            is_onlink,
            is_connected,
            is_opaque,
        }
    }

    pub(super) fn ip_rule(&self, rule: IpRule) -> IpRule {
        IpRule {
            ipv6: rule.ipv6,
            priority: rule.priority,
            inverted: rule.inverted,
            from: rule.from.map(|net| self.network(net)),
            to: rule.to.map(|net| self.network(net)),
            in_link: rule.in_link.map(|name| self.interface(&name)),
            mark: rule.mark,
            suppress_length: rule.suppress_length,
            opaque: rule.opaque,
            action: rule.action,
            out_link: rule.out_link.map(|name| self.interface(&name)),
            proto: rule.proto,
            sports: rule.sports,
            dports: rule.dports,
            uids: rule.uids,
        }
    }

    pub(super) fn neighbour(&self, neighbour: Neighbour) -> Neighbour {
        let Neighbour { link, address, state, is_permanent } = neighbour;
        let state = match state {
            NeighbourState::Resolved(mac) => NeighbourState::Resolved(self.mac(mac)),
            NeighbourState::Resolving | NeighbourState::Failed | NeighbourState::Gone => state,
        };
        Neighbour { link, address: self.address(address), state, is_permanent }
    }

    /// An interface's own sysctl has the interface in its name.
    fn sysctl_name(&self, name: String) -> String {
        match name.split('.').collect::<Vec<_>>()[..] {
            [_, _, _, "all" | "default", _] => name,
            ["net", family @ ("ipv4" | "ipv6"), "conf", link, own] => {
                link_sysctl(family == "ipv6", &self.interface(&link.replace('/', ".")), own)
            }
            ["net", family, group, link, own] => {
                format!("net.{family}.{group}.{}.{own}", self.interface(link))
            }
            _ => name,
        }
    }

    /// Only numbers are kept as values.
    fn sysctl(&self, name: String, value: String) -> Fact {
        let name = self.sysctl_name(name);
        let is_numbers = value.split_whitespace().all(|word| word.parse::<i64>().is_ok());
        Fact::Sysctl { name, value: if is_numbers { value } else { self.removed(&value) } }
    }
}

/// It holds nothing but numbers.
fn limiter(limiter: Limiter) -> Limiter {
    let Limiter { link, is_ingress, queue_link, kind, bytes_per_second, backlog } = limiter;
    Limiter { link, is_ingress, queue_link, kind, bytes_per_second, backlog }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::anonymize::keyed;

    #[test]
    fn an_interfaces_sysctl_follows_its_name() {
        let it = keyed(1);
        let sysctl = |link: &str| Fact::Sysctl {
            name: link_sysctl(false, link, "rp_filter"),
            value: "1".to_owned(),
        };
        assert_eq!(it.fact(sysctl("acme.20")), sysctl(&it.interface("acme.20")));
        assert_eq!(it.fact(sysctl("all")), sysctl("all"));
    }

    #[test]
    fn an_own_address_that_looks_like_a_network_keeps_its_host_bits() {
        let (it, link) = (keyed(1), tracer_model::net::IfIndex::new(1).unwrap());
        let net = "10.244.1.0/24".parse().unwrap();
        let Fact::Address(own) = it.fact(Fact::Address(Address { link, net })) else { panic!() };
        assert_eq!(own.net.addr(), it.address(net.addr()));
    }
}
