//! The index over all facts so far.

mod group;
mod index;
pub(crate) mod nearest;
mod select;
mod unresolved;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use index::{IndexKey, ObjectIndex};
use rustc_hash::{FxHashMap, FxHashSet};
pub use select::{ResolvedTargets, Selector};
pub use unresolved::Unresolved;

use crate::{
    bounded_map::BoundedMap,
    cluster::{
        ClusterFact, ClusterPolicies, NamespacePolicies, Node, ObjectName, Origin, Pod, Service,
    },
};

/// Names for addresses, and addresses for names. Pure: it knows what it was [told](Self::apply).
///
/// Where origins differ about one object, the API server wins and the others fill its gaps. Where
/// two pods claim one address, the later claim wins, because addresses are reused.
#[derive(Clone, Default)]
pub struct Directory {
    pods: ObjectIndex<Pod>,
    services: ObjectIndex<Service>,
    nodes: BTreeMap<String, Node>,
    node_addresses: FxHashMap<IpAddr, Vec<String>>,
    namespaces: BTreeMap<String, Arc<NamespacePolicies>>,
    cluster_policies: Option<Arc<ClusterPolicies>>,
    podless_addresses: BoundedMap<IpAddr, (), 4096>,
    /// The pod that last had each address, as it last was.
    former_pods: BoundedMap<IpAddr, Pod, 1024>,
    preferred_namespace: Option<String>,
}

impl Directory {
    pub fn apply(&mut self, fact: &ClusterFact) {
        self.remember_pods(fact);
        match fact {
            ClusterFact::Pod(pod) => {
                pod.addresses.iter().for_each(|it| _ = self.podless_addresses.remove(it));
                self.pods.set(&pod.name, pod.origin, Some(pod));
            }
            ClusterFact::PodGone(name, origin) => self.pods.set(name, *origin, None),
            ClusterFact::Service(new) => self.services.set(&new.name, new.origin, Some(new)),
            ClusterFact::ServiceGone(name, origin) => self.services.set(name, *origin, None),
            ClusterFact::Node(node) => {
                self.remove_node(&node.name);
                for address in node.internal_ips.iter().chain(&node.addresses) {
                    self.node_addresses.entry(*address).or_default().push(node.name.clone());
                }
                self.nodes.insert(node.name.clone(), node.clone());
            }
            ClusterFact::NodeGone(name) => self.remove_node(name),
            ClusterFact::NamespacePolicies(new) => {
                self.namespaces.insert(new.namespace.clone(), new.clone());
            }
            ClusterFact::ClusterPolicies(new) => self.cluster_policies = Some(new.clone()),
            ClusterFact::NoPodAt(address) => self.podless_addresses.insert(*address, ()),
        }
    }

    /// Keeps the pods whose addresses may lose their names by this fact.
    fn remember_pods(&mut self, fact: &ClusterFact) {
        let losing = match fact {
            ClusterFact::Pod(new) => Vec::from_iter(
                self.pod(&new.name).filter(|old| old.addresses != new.addresses).cloned(),
            ),
            ClusterFact::PodGone(name, _) => Vec::from_iter(self.pod(name).cloned()),
            ClusterFact::Service(new) if let Some(old) = self.service(&new.name) => {
                let kept = FxHashSet::from_iter(new.endpoints.iter().map(|it| it.address));
                let gone = old.endpoints.iter().filter(|it| !kept.contains(&it.address));
                gone.filter_map(|it| {
                    Some(Pod {
                        addresses: vec![it.address],
                        ..Pod::new(it.pod.clone()?, new.origin)
                    })
                })
                .collect()
            }
            _ => return,
        };
        for pod in losing.iter().filter(|it| !it.host_network) {
            for address in &pod.addresses {
                if pod.detail.is_some()
                    || self.former_pod_at(*address).is_none_or(|it| it.name != pod.name)
                {
                    self.former_pods.insert(*address, pod.clone());
                }
            }
        }
    }

    /// For an address that no pod is known to have now.
    pub fn former_pod_at(&self, address: IpAddr) -> Option<&Pod> {
        self.former_pods.peek(&address).filter(|_| self.node_at(address).is_none())
    }

    /// Whether applying `fact` would change anything.
    pub fn is_news(&self, fact: &ClusterFact) -> bool {
        match fact {
            ClusterFact::Pod(pod) => !self.pod_versions(&pod.name).contains(pod),
            ClusterFact::PodGone(name, origin) => {
                self.pod_versions(name).iter().any(|pod| pod.origin == *origin)
            }
            ClusterFact::Service(new) => !self.service_versions(&new.name).contains(new),
            ClusterFact::ServiceGone(name, origin) => {
                self.service_versions(name).iter().any(|service| service.origin == *origin)
            }
            ClusterFact::Node(node) => self.node(&node.name) != Some(node),
            ClusterFact::NodeGone(name) => self.node(name).is_some(),
            ClusterFact::NamespacePolicies(new) => self.namespace(&new.namespace) != Some(new),
            ClusterFact::ClusterPolicies(new) => self.cluster_policies() != Some(new),
            ClusterFact::NoPodAt(address) => !self.has_no_pod_at(*address),
        }
    }

    fn remove_node(&mut self, name: &str) {
        let Some(node) = self.nodes.remove(name) else { return };
        for address in node.internal_ips.iter().chain(&node.addresses) {
            if let Some(names) = self.node_addresses.get_mut(address) {
                names.retain(|other| other != name);
                if names.is_empty() {
                    self.node_addresses.remove(address);
                }
            }
        }
    }

    /// Sets where a target without a namespace is looked for first.
    pub fn prefer_namespace(&mut self, namespace: impl Into<String>) {
        self.preferred_namespace = Some(namespace.into());
    }

    pub fn preferred_namespace(&self) -> Option<&str> {
        self.preferred_namespace.as_deref()
    }

    pub fn pod(&self, name: &ObjectName) -> Option<&Pod> {
        self.pods.get(name)
    }

    pub fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.pods.iter()
    }

    /// The pod that holds `address`; never one on the host's network.
    pub fn pod_at(&self, address: IpAddr) -> Option<&Pod> {
        self.pods.claiming(&IndexKey::Address(address.to_canonical())).next()
    }

    /// The name of the pod at `address`. An endpoint may give it before the pod itself is known.
    pub fn pod_name_at(&self, address: IpAddr) -> Option<&ObjectName> {
        let address = address.to_canonical();
        self.pod_at(address).map(|pod| &pod.name).or_else(|| {
            let service = self.services.claiming(&IndexKey::ServiceEndpoint(address)).next()?;
            let name = service.endpoints.iter().find(|it| it.address == address)?.pod.as_ref()?;
            // A pod that is known, and not at this address, has moved or is on the host's network.
            (self.pod(name).is_none() && self.node_at(address).is_none()).then_some(name)
        })
    }

    /// The pod at the far end of one of the node's veths.
    pub fn pod_behind(&self, interface: &str) -> Option<&Pod> {
        self.pods.claiming(&IndexKey::Interface(interface.into())).next()
    }

    pub fn service(&self, name: &ObjectName) -> Option<&Service> {
        self.services.get(name)
    }

    pub fn services(&self) -> impl Iterator<Item = &Service> {
        self.services.iter()
    }

    /// The service that `address` calls. A cluster IP names its service on any port. External and
    /// load balancer addresses are shared, with nodes too, so there the port must match.
    pub fn service_at(&self, address: SocketAddr, proto: u8) -> Option<&Service> {
        let ip = address.ip().to_canonical();
        let claimants = || self.services.claiming(&IndexKey::Address(ip));
        let is_cluster_ip = |service: &&Service| {
            service.addresses.iter().find(|own| own.is_ipv4() == ip.is_ipv4()) == Some(&ip)
        };
        claimants()
            .find(|service| service.port(address.port(), proto).is_some())
            .or_else(|| claimants().find(is_cluster_ip).filter(|_| self.node_at(ip).is_none()))
    }

    pub fn service_on_node_port(&self, port: u16, proto: u8) -> Option<&Service> {
        self.services.claiming(&IndexKey::NodePort { port, proto }).next()
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.get(name)
    }

    pub fn node_at(&self, address: IpAddr) -> Option<&Node> {
        self.nodes.get(self.node_addresses.get(&address.to_canonical())?.last()?)
    }

    /// All nodes, in order of name.
    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.values()
    }

    /// `None` until its policies have been read.
    pub fn namespace(&self, name: &str) -> Option<&Arc<NamespacePolicies>> {
        self.namespaces.get(name)
    }

    pub fn cluster_policies(&self) -> Option<&Arc<ClusterPolicies>> {
        self.cluster_policies.as_ref()
    }

    /// Whether the API server has said so. That [`Self::pod_at`] finds none may only mean that it was not asked.
    pub fn has_no_pod_at(&self, address: IpAddr) -> bool {
        self.podless_addresses.contains(&address)
    }

    /// The service as the API server has it, with nothing filled in from the node's rules.
    pub fn declared_service(&self, name: &ObjectName) -> Option<&Service> {
        self.service_versions(name).iter().find(|it| it.origin == Origin::Api)
    }

    /// The facts from which an empty directory learns all that this one knows.
    pub fn facts(&self) -> impl Iterator<Item = ClusterFact> {
        let pods = self.pods().flat_map(|pod| self.pod_versions(&pod.name));
        let services = self.services().flat_map(|service| self.service_versions(&service.name));
        (self.nodes().cloned().map(ClusterFact::Node))
            .chain(pods.cloned().map(ClusterFact::Pod))
            .chain(services.cloned().map(ClusterFact::Service))
            .chain(self.namespaces.values().cloned().map(ClusterFact::NamespacePolicies))
            .chain(self.cluster_policies.clone().map(ClusterFact::ClusterPolicies))
            .chain(self.podless_addresses.iter().rev().map(|(it, ())| ClusterFact::NoPodAt(*it)))
    }

    /// What each origin says of a pod, before merging.
    pub fn pod_versions(&self, name: &ObjectName) -> &[Pod] {
        self.pods.versions(name)
    }

    /// What each origin says of a service, before merging.
    pub fn service_versions(&self, name: &ObjectName) -> &[Service] {
        self.services.versions(name)
    }
}
