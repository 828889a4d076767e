//! Who is at one end of a call.

use std::net::IpAddr;

use tracer_model::{
    cluster::{Directory, ObjectName, Pod},
    facts::Facts,
    finding::PolicyEnd,
};

#[derive(Clone, Copy, Debug)]
pub enum Party<'a> {
    /// An endpoint can give a pod's name before the pod itself has been read, and a manifest gives no address.
    Pod {
        name: &'a ObjectName,
        pod: Option<&'a Pod>,
        address: Option<IpAddr>,
    },
    /// To a policy, a pod on the host's network is its node.
    Node {
        name: Option<&'a str>,
        address: Option<IpAddr>,
    },
    Outside(IpAddr),
    /// It may be a pod that has not been looked up.
    Unknown(IpAddr),
}

impl<'a> Party<'a> {
    pub fn pod(pod: &'a Pod, ipv6: bool) -> Self {
        let address = pod.addresses.iter().copied().find(|it| it.is_ipv6() == ipv6);
        match pod.host_network {
            true => Self::Node { name: pod.node.as_deref(), address },
            false => Self::Pod { name: &pod.name, pod: Some(pod), address },
        }
    }

    /// By the cluster's objects alone.
    pub fn in_cluster(directory: &'a Directory, address: IpAddr) -> Self {
        let node = |name: &'a String| Self::Node { name: Some(name), address: Some(address) };
        if let Some(name) = directory.pod_name_at(address) {
            return Self::Pod { name, pod: directory.pod(name), address: Some(address) };
        }
        if let Some(holder) = directory.node_at(address) {
            return node(&holder.name);
        }
        if !directory.has_no_pod_at(address) {
            return Self::Unknown(address);
        }
        // The first two addresses of a node's range go to its tunnel and its bridge, and SNAT uses those.
        let is_own_end = |net: &ipnet::IpNet| {
            net.contains(&address)
                && (net.network() == address
                    || net.hosts().find(|it| *it != net.network()) == Some(address))
        };
        let holder = directory.nodes().find(|it| it.pod_cidrs.iter().any(is_own_end));
        holder.map_or(Self::Outside(address), |it| node(&it.name))
    }

    /// As the node that the facts are of sees it.
    pub fn at(facts: &'a Facts, address: IpAddr) -> Self {
        if facts.is_local(address) {
            let name = crate::own_node(facts).map(|it| &*it.name);
            return Self::Node { name, address: Some(address) };
        }
        match Self::in_cluster(&facts.cluster, address) {
            // The API server finds a pod only by its first address, and only once its kubelet has reported that.
            Self::Outside(_) if facts.pod_networks(address).contains(address) => {
                Self::Unknown(address)
            }
            party => party,
        }
    }

    pub fn address(&self) -> Option<IpAddr> {
        match *self {
            Self::Pod { address, .. } | Self::Node { address, .. } => address,
            Self::Outside(address) | Self::Unknown(address) => Some(address),
        }
    }

    pub(super) fn workload(&self) -> PolicyEnd {
        match self {
            Self::Pod { name, pod: Some(Pod { detail: Some(detail), .. }), .. }
                if let Some(owner) = &detail.controller =>
            {
                PolicyEnd::Pod(ObjectName::new(&name.namespace, &owner.name))
            }
            _ => self.end(),
        }
    }

    pub fn end(&self) -> PolicyEnd {
        match *self {
            Self::Pod { name, .. } => PolicyEnd::Pod(name.clone()),
            Self::Node { name, address } => {
                PolicyEnd::Node { name: name.map(str::to_owned), address }
            }
            Self::Outside(address) | Self::Unknown(address) => PolicyEnd::Address(address),
        }
    }
}
