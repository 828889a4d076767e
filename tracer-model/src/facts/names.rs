//! Kubernetes names for addresses and links.

use std::net::IpAddr;

use super::Facts;
use crate::{
    cluster::{ObjectName, Service},
    net::{Endpoint, IfIndex},
};

impl Facts {
    /// The service that is called at this address, as a cluster IP, a load balancer or a NodePort.
    pub fn service_at(&self, at: Endpoint) -> Option<&Service> {
        self.cluster.service_at(at.socket(), at.proto.0).or_else(|| {
            let on_node = self.is_local(at.address) || self.cluster.node_at(at.address).is_some();
            on_node.then(|| self.cluster.service_on_node_port(at.port, at.proto.0))?
        })
    }

    /// The service or pod at an address.
    pub fn name(&self, at: Endpoint) -> Option<&ObjectName> {
        let service = self.service_at(at).map(|service| &service.name);
        service.or_else(|| self.cluster.pod_name_at(at.address))
    }

    pub fn pod_behind(&self, link: IfIndex) -> Option<&ObjectName> {
        self.cluster.pod_behind(&self.link(link)?.name).map(|pod| &pod.name)
    }

    /// An address with its name, for a sentence.
    pub fn named(&self, at: Endpoint) -> String {
        self.name(at).map_or_else(|| at.to_string(), |name| format!("{name} ({at})"))
    }

    /// A node's address with the node's name, for a sentence.
    pub fn named_node(&self, address: IpAddr) -> String {
        let node = self.cluster.node_at(address);
        node.map_or_else(|| address.to_string(), |node| format!("node {} ({address})", node.name))
    }
}
