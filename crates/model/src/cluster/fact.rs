//! What is known about the cluster, as plain data. All text here is untrusted and unescaped.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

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
    /// They are read only for `-l`, and no capture holds them.
    #[serde(skip)]
    pub labels: Option<BTreeMap<String, String>>,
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
    pub pod: Option<ObjectName>,
    pub node: Option<String>,
    pub hostname: Option<String>,
}

impl ServiceEndpoint {
    /// A ready endpoint of which only the address is known.
    pub fn new(address: IpAddr) -> Self {
        Self { address, ports: Vec::new(), ready: true, pod: None, node: None, hostname: None }
    }
}

/// Where an endpoint serves the [`ServicePort`] of the same name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EndpointPort {
    pub name: Option<String>,
    pub proto: u8,
    pub port: u16,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub name: String,
    pub internal_ips: Vec<IpAddr>,
    /// Every address, the internal ones included.
    pub addresses: Vec<IpAddr>,
    pub pod_cidrs: Vec<IpNet>,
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
}
