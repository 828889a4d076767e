//! The addresses at which a node's pods call services, whichever proxy serves them.

use std::net::IpAddr;

use tracer_model::{
    cluster::{ObjectName, Service, ServicePort},
    net::{Endpoint, Proto},
    snapshot::Device,
};
use tracer_netfilter::RulesSummary;

use crate::nodes::KnownNode;

/// One port of a cluster IP.
pub(crate) struct Frontend<'a> {
    /// IPVS keeps no names.
    pub name: Option<&'a ObjectName>,
    pub at: Endpoint,
    /// The ready ones.
    pub backends: Vec<Endpoint>,
}

impl KnownNode {
    /// In the order of their addresses.
    pub(crate) fn frontends(&self) -> Vec<Frontend<'_>> {
        let mut all = Vec::new();
        for service in self.facts.cluster.services() {
            for address in [false, true].into_iter().filter_map(|ipv6| cluster_ip(service, ipv6)) {
                all.extend(service.ports.iter().map(|port| Frontend {
                    name: Some(&service.name),
                    at: Endpoint::new(address, port.port, Proto(port.proto)),
                    backends: backends(service, port, address.is_ipv6()),
                }));
            }
        }
        // A NodePort's virtual service is on one of the node's real interfaces.
        let netns = &self.snapshot.namespaces[0];
        let is_real = |link| netns.interface(link).is_some_and(|it| it.device != Device::Dummy);
        let own: Vec<_> =
            netns.addresses.iter().filter(|it| is_real(it.link)).map(|it| it.net.addr()).collect();
        for service in netns.ipvs.known().iter().filter(|it| !own.contains(&it.address.address)) {
            let servers = service.servers.iter().filter(|it| it.weight > 0);
            all.push(Frontend {
                name: None,
                at: service.address,
                backends: servers.map(|it| it.address).collect(),
            });
        }
        all.sort_by_key(|it| (it.at, it.name.is_none()));
        all.dedup_by_key(|it| it.at);
        all
    }

    /// `None` if the rules could not be read.
    pub fn rules(&self) -> Option<RulesSummary> {
        Some(RulesSummary::of(&self.snapshot.namespaces[0].netfilter.get()?.tables))
    }

    /// Whether it is known that nothing on the node translates any service's address: no rule, and no IPVS, Open
    /// vSwitch or BPF program that could. A kube-proxy that has written its rules, and knows of no service, is not that.
    pub(crate) fn translates_no_service(&self) -> bool {
        let facts = &self.facts;
        let has_other_dataplane =
            facts.has_ovs() || facts.has_link_programs() || facts.has_socket_programs();
        !has_other_dataplane
            && self.snapshot.namespaces[0].ipvs.known().is_empty()
            && self.rules().is_some_and(|it| !it.translates_address && !it.is_proxy_idle)
    }
}

/// A service has one in each of its families, ahead of its other addresses.
pub(crate) fn cluster_ip(service: &Service, ipv6: bool) -> Option<IpAddr> {
    service.addresses.iter().copied().find(|it| it.is_ipv6() == ipv6).filter(|_| !service.headless)
}

/// The ready endpoints of one port.
pub(crate) fn backends(service: &Service, port: &ServicePort, ipv6: bool) -> Vec<Endpoint> {
    let ready = service.endpoints.iter().filter(|it| it.ready && it.address.is_ipv6() == ipv6);
    let served = ready.filter_map(|endpoint| {
        let own =
            endpoint.ports.iter().find(|it| (&it.name, it.proto) == (&port.name, port.proto))?;
        Some(Endpoint::new(endpoint.address, own.port, Proto(own.proto)))
    });
    served.collect()
}

/// The service's port that is called by this number, as its own or as its NodePort.
pub(crate) fn port_at(service: &Service, called: Endpoint) -> Option<&ServicePort> {
    let is_node_port =
        |it: &&ServicePort| (it.node_port, it.proto) == (Some(called.port), called.proto.0);
    service.port(called.port, called.proto.0).or_else(|| service.ports.iter().find(is_node_port))
}
