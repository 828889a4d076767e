//! Names for addresses, interfaces and routes.

use std::net::IpAddr;

use super::{Facts, RouteLookup};
use crate::{
    cluster::{ObjectName, Service},
    named::{NamedEndpoint, NamedLink, NamedNeighbour, NamedNode, NamedRoute, Sysctl},
    net::{Endpoint, IfIndex},
    record::{LinkKind, Neighbour, NeighbourState, Route},
};

impl Facts {
    /// The service that is called at this address, as a cluster IP, a load balancer or a NodePort.
    pub fn service_at(&self, at: Endpoint) -> Option<&Service> {
        if let Some(service) = self.cluster.service_at(at.socket(), at.proto.0) {
            return Some(service);
        }
        if self.is_local(at.address) || self.cluster.node_at(at.address).is_some() {
            return self.cluster.service_on_node_port(at.port, at.proto.0);
        }
        None
    }

    /// The service or pod at an address.
    pub fn name(&self, at: Endpoint) -> Option<&ObjectName> {
        let service = self.service_at(at).map(|service| &service.name);
        let name = service.or_else(|| self.cluster.pod_name_at(at.address));
        name.or_else(|| self.load_balancer(at)?.service.as_ref())
    }

    /// For a summary, which has the calls to pods that have been deleted since.
    pub fn last_name(&self, at: Endpoint) -> Option<&ObjectName> {
        self.name(at).or_else(|| Some(&self.cluster.former_pod_at(at.address)?.name))
    }

    pub fn pod_behind(&self, link: IfIndex) -> Option<&ObjectName> {
        let link = self.link(link)?;
        match &link.kind {
            LinkKind::Stacked(it) => {
                it.addresses.iter().find_map(|&own| self.cluster.pod_name_at(own))
            }
            _ => self.cluster.pod_behind(&link.name).map(|pod| &pod.name),
        }
    }

    pub fn named(&self, at: Endpoint) -> NamedEndpoint {
        NamedEndpoint { at, name: self.name(at).cloned() }
    }

    pub fn named_node(&self, address: IpAddr) -> NamedNode {
        NamedNode { address, name: self.cluster.node_at(address).map(|node| node.name.clone()) }
    }

    pub fn named_link(&self, index: IfIndex) -> NamedLink {
        let name = self.link_name(index).into_owned();
        NamedLink { index, name, pod: self.pod_behind(index).cloned() }
    }

    /// `None` unless the neighbour is resolved.
    pub fn named_neighbour(&self, entry: &Neighbour) -> Option<NamedNeighbour> {
        let Neighbour { link, address, state, is_permanent } = *entry;
        let NeighbourState::Resolved(mac) = state else { return None };
        Some(NamedNeighbour { address, link: self.link_name(link).into_owned(), mac, is_permanent })
    }

    pub fn named_sysctl(&self, name: &str) -> Sysctl {
        Sysctl { name: name.to_owned(), value: self.sysctl(name).map(str::to_owned) }
    }

    pub fn named_route(&self, route: &Route) -> NamedRoute {
        self.named_lookup(RouteLookup { rule: None, route: Some(route) })
    }

    pub fn named_lookup(&self, lookup: RouteLookup<'_>) -> NamedRoute {
        let link = lookup.link().map(|link| self.link_name(link).into_owned());
        NamedRoute { route: lookup.route.cloned(), link, rule: lookup.rule.cloned() }
    }
}
