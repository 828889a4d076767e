//! What kube-proxy's rules tell of Kubernetes services.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

/// One address and port at which a service is reached.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ServiceFrontend {
    pub namespace: String,
    pub name: String,
    pub port_name: Option<String>,
    pub proto: u8,
    /// `None` for a NodePort.
    pub address: Option<IpAddr>,
    pub port: u16,
    pub endpoints: Vec<SocketAddr>,
}

/// How kube-proxy implements services.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ProxyMode {
    Iptables,
    Nftables,
    Ipvs,
}
