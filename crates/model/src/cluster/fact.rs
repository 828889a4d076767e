//! What is known about the cluster, as plain data. All text here is untrusted and unescaped.

use std::{fmt, net::IpAddr, sync::Arc};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{ClusterPolicies, Labels, NamespacePolicies, PodDetail, ServiceDetail};
use crate::{
    net::{Endpoint, Proto},
    time::Time,
};

/// The name of a namespaced object, shown as `namespace/name`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ObjectName {
    pub namespace: String,
    pub name: String,
}

impl ObjectName {
    pub fn new(namespace: impl Into<String>, name: impl Into<String>) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// Where a fact comes from, in rising order of authority.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "kebab-case")]
pub enum Origin {
    /// kube-proxy's rules.
    #[default]
    Rules,
    /// The CNI result cache.
    Cni,
    /// The container runtime.
    Cri,
    /// The API server.
    Api,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pod {
    pub name: ObjectName,
    /// Empty before the pod starts and after it ends.
    pub addresses: Vec<IpAddr>,
    pub node: Option<String>,
    /// The node's end of the pod's veth.
    pub host_interface: Option<String>,
    pub host_network: bool,
    /// Only the API server knows.
    pub ready: Option<bool>,
    /// The container runtime's are kept only for `-l`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub labels: Option<Labels>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail: Option<Arc<PodDetail>>,
    pub origin: Origin,
}

impl Pod {
    /// A pod of which only the name is known.
    pub fn new(name: ObjectName, origin: Origin) -> Self {
        Self { name, origin, ..Self::default() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Service {
    pub name: ObjectName,
    /// Cluster IPs first, then external and load balancer addresses.
    pub addresses: Vec<IpAddr>,
    pub ports: Vec<ServicePort>,
    pub headless: bool,
    /// `internalTrafficPolicy: Local`.
    pub internal_local: bool,
    /// `externalTrafficPolicy: Local`.
    pub external_local: bool,
    pub endpoints: Vec<ServiceEndpoint>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail: Option<Box<ServiceDetail>>,
    pub origin: Origin,
}

impl Service {
    /// A service of which only the name is known.
    pub fn new(name: ObjectName, origin: Origin) -> Self {
        Self { name, origin, ..Self::default() }
    }

    /// The service's port with this number and IP protocol.
    pub fn port(&self, port: u16, proto: u8) -> Option<&ServicePort> {
        self.ports.iter().find(|own| own.port == port && own.proto == proto)
    }

    /// The port that is called by this number, as its own or as its NodePort.
    pub fn port_at(&self, called: Endpoint) -> Option<&ServicePort> {
        let is_node_port =
            |it: &&ServicePort| (it.node_port, it.proto) == (Some(called.port), called.proto.0);
        self.port(called.port, called.proto.0).or_else(|| self.ports.iter().find(is_node_port))
    }

    /// A service has one in each of its families, ahead of its other addresses.
    pub fn cluster_ip(&self, ipv6: bool) -> Option<IpAddr> {
        self.addresses.iter().copied().find(|it| it.is_ipv6() == ipv6).filter(|_| !self.headless)
    }

    /// Where a proxy sends the calls to a port: to the ready endpoints or, if there are none, to those that are draining.
    pub fn backends(&self, port: &ServicePort, ipv6: bool) -> Vec<Endpoint> {
        let those = |test: fn(&ServiceEndpoint) -> bool| {
            let all = self.endpoints.iter().filter(|it| test(it) && it.address.is_ipv6() == ipv6);
            Vec::from_iter(all.filter_map(|it| it.serving(port)))
        };
        let ready = those(|it| it.ready);
        if ready.is_empty() { those(ServiceEndpoint::is_draining) } else { ready }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServicePort {
    pub name: Option<String>,
    /// The IP protocol number.
    pub proto: u8,
    pub port: u16,
    pub target_port: Option<PortRef>,
    pub node_port: Option<u16>,
}

/// A port, by number or by name.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
pub enum PortRef {
    #[strum(transparent)]
    Number(u16),
    #[strum(transparent)]
    Name(String),
}

/// One address behind a service. A dual-stack pod is two endpoints.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServiceEndpoint {
    pub address: IpAddr,
    pub ports: Vec<EndpointPort>,
    pub ready: bool,
    /// The conditions of these names. An endpoint that is terminating is never ready, and may still be serving.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub serving: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub terminating: bool,
    pub pod: Option<ObjectName>,
    pub node: Option<String>,
    pub hostname: Option<String>,
}

impl ServiceEndpoint {
    /// A ready endpoint of which only the address is known.
    pub fn new(address: IpAddr) -> Self {
        let (ports, serving, terminating, pod, node, hostname) = Default::default();
        Self { address, ports, ready: true, serving, terminating, pod, node, hostname }
    }

    pub fn is_draining(&self) -> bool {
        self.serving && self.terminating
    }

    /// Its address and port for one of its service's ports.
    pub fn serving(&self, port: &ServicePort) -> Option<Endpoint> {
        let own = self.ports.iter().find(|it| (&it.name, it.proto) == (&port.name, port.proto))?;
        Some(Endpoint::new(self.address, own.port, Proto(own.proto)))
    }
}

/// Where an endpoint serves the [`ServicePort`] of the same name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EndpointPort {
    pub name: Option<String>,
    pub proto: u8,
    pub port: u16,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub name: String,
    pub internal_ips: Vec<IpAddr>,
    /// Every address, the internal ones included.
    pub addresses: Vec<IpAddr>,
    pub pod_cidrs: Vec<IpNet>,
    /// It has had these addresses and ranges at least since then, by the API server's clock.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changed: Option<Time>,
}

/// One change to what is known. It replaces what the same origin said of the same object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ClusterFact {
    Pod(Pod),
    PodGone(ObjectName, Origin),
    Service(Service),
    ServiceGone(ObjectName, Origin),
    Node(Node),
    NodeGone(String),
    NamespacePolicies(Arc<NamespacePolicies>),
    ClusterPolicies(Arc<ClusterPolicies>),
    /// The API server has been asked, and knows no pod with this address.
    NoPodAt(IpAddr),
}
