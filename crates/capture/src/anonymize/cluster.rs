//! Facts about pods, services and nodes.

use std::{net::IpAddr, sync::Arc};

use tracer_model::cluster::{
    ClusterFact, EndpointPort, Node, ObjectName, Pod, PortRef, Service, ServiceEndpoint,
    ServicePort,
};
use tracer_model::record::{ServiceDifference, StaleService, StaleServices};

use super::Anonymizer;

impl Anonymizer {
    pub(super) fn cluster_fact(&self, fact: ClusterFact) -> ClusterFact {
        use ClusterFact::{NodeGone, PodGone, ServiceGone};
        match fact {
            ClusterFact::Pod(pod) => ClusterFact::Pod(self.pod(pod)),
            PodGone(name, origin) => PodGone(self.object_name(name), origin),
            ClusterFact::Service(service) => ClusterFact::Service(self.service(service)),
            ServiceGone(name, origin) => ServiceGone(self.object_name(name), origin),
            ClusterFact::Node(Node { name, internal_ips, addresses, pod_cidrs, changed }) => {
                ClusterFact::Node(Node {
                    name: self.name(&name),
                    internal_ips: self.all(internal_ips),
                    addresses: self.all(addresses),
                    pod_cidrs: self.networks(pod_cidrs),
                    changed,
                })
            }
            NodeGone(name) => NodeGone(self.name(&name)),
            ClusterFact::NamespacePolicies(it) => ClusterFact::NamespacePolicies(
                self.namespace_policies(Arc::unwrap_or_clone(it)).into(),
            ),
            ClusterFact::ClusterPolicies(it) => {
                ClusterFact::ClusterPolicies(self.cluster_policies(Arc::unwrap_or_clone(it)).into())
            }
            ClusterFact::NoPodAt(address) => ClusterFact::NoPodAt(self.address(address)),
        }
    }

    pub(super) fn all(&self, addresses: Vec<IpAddr>) -> Vec<IpAddr> {
        addresses.into_iter().map(|address| self.address(address)).collect()
    }

    pub(super) fn object_name(&self, ObjectName { namespace, name }: ObjectName) -> ObjectName {
        ObjectName { namespace: self.name(&namespace), name: self.name(&name) }
    }

    pub(super) fn port_ref(&self, port: PortRef) -> PortRef {
        match port {
            PortRef::Name(name) => PortRef::Name(self.port(&name)),
            PortRef::Number(_) => port,
        }
    }

    pub(super) fn pod(&self, pod: Pod) -> Pod {
        Pod {
            name: self.object_name(pod.name),
            addresses: self.all(pod.addresses),
            node: pod.node.map(|node| self.name(&node)),
            host_interface: pod.host_interface.map(|link| self.interface(&link)),
            host_network: pod.host_network,
            ready: pod.ready,
            labels: pod.labels.map(|it| self.object_labels(it)),
            detail: pod.detail.map(|it| self.pod_detail(Arc::unwrap_or_clone(it)).into()),
            origin: pod.origin,
        }
    }

    fn service(&self, service: Service) -> Service {
        let port = |ServicePort { name, proto, port, target_port, node_port }| ServicePort {
            name: name.map(|name| self.port(&name)),
            proto,
            port,
            target_port: target_port.map(|port| self.port_ref(port)),
            node_port,
        };
        Service {
            name: self.object_name(service.name),
            addresses: self.all(service.addresses),
            ports: service.ports.into_iter().map(port).collect(),
            headless: service.headless,
            internal_local: service.internal_local,
            external_local: service.external_local,
            endpoints: service.endpoints.into_iter().map(|it| self.member(it)).collect(),
            detail: service.detail.map(|it| self.service_detail(*it).into()),
            origin: service.origin,
        }
    }

    pub(super) fn endpoint_port(
        &self,
        EndpointPort { name, proto, port }: EndpointPort,
    ) -> EndpointPort {
        EndpointPort { name: name.map(|name| self.port(&name)), proto, port }
    }

    pub(super) fn stale_services(
        &self,
        StaleServices { table, entries, count }: StaleServices,
    ) -> StaleServices {
        let all = |backends: Vec<_>| backends.into_iter().map(|it| self.endpoint(it)).collect();
        let entry = |StaleService { service, frontend, difference, since }| StaleService {
            service: service.map(|it| self.object_name(it)),
            frontend: self.endpoint(frontend),
            difference: match difference {
                ServiceDifference::Backends { missing, extra } => {
                    ServiceDifference::Backends { missing: all(missing), extra: all(extra) }
                }
                ServiceDifference::Missing | ServiceDifference::Leftover => difference,
            },
            since,
        };
        StaleServices { table, entries: entries.into_iter().map(entry).collect(), count }
    }

    fn member(&self, member: ServiceEndpoint) -> ServiceEndpoint {
        let ServiceEndpoint { address, ports, ready, serving, terminating, pod, node, hostname } =
            member;
        ServiceEndpoint {
            address: self.address(address),
            ports: ports.into_iter().map(|it| self.endpoint_port(it)).collect(),
            ready,
            serving,
            terminating,
            pod: pod.map(|pod| self.object_name(pod)),
            node: node.map(|node| self.name(&node)),
            hostname: hostname.map(|host| self.name(&host)),
        }
    }
}

#[cfg(test)]
mod tests {
    use tracer_model::cluster::{Directory, Origin};

    use super::*;
    use crate::anonymize::keyed;

    #[test]
    fn objects_lose_their_names_and_still_refer_to_each_other() {
        let (pod, node) = (ObjectName::new("finance", "ledger-0"), "rack7.acme.example".to_owned());
        let (address, port) = (IpAddr::from([10, 20, 30, 40]), Some("postgres".to_owned()));
        let facts = [
            ClusterFact::Node(Node {
                name: node.clone(),
                internal_ips: vec![address],
                addresses: vec![address],
                pod_cidrs: vec!["10.20.30.0/24".parse().unwrap()],
                changed: None,
            }),
            ClusterFact::Pod(Pod {
                addresses: vec![address],
                node: Some(node.clone()),
                host_interface: Some("caliledger".to_owned()),
                ..Pod::new(pod.clone(), Origin::Api)
            }),
            ClusterFact::Service(Service {
                addresses: vec![address],
                ports: vec![ServicePort {
                    name: port.clone(),
                    proto: 6,
                    port: 5432,
                    target_port: port.clone().map(PortRef::Name),
                    node_port: None,
                }],
                endpoints: vec![ServiceEndpoint {
                    ports: vec![EndpointPort { name: port, proto: 6, port: 5432 }],
                    pod: Some(pod.clone()),
                    node: Some(node.clone()),
                    hostname: Some("ledger-0".to_owned()),
                    ..ServiceEndpoint::new(address)
                }],
                ..Service::new(ObjectName::new("finance", "ledger"), Origin::Api)
            }),
            ClusterFact::PodGone(pod.clone(), Origin::Cni),
            ClusterFact::ServiceGone(pod, Origin::Rules),
            ClusterFact::NodeGone(format!("old-{node}")),
        ]
        .map(|fact| keyed(1).cluster_fact(fact));

        let text = format!("{facts:?}");
        for secret in ["finance", "ledger", "rack7", "acme", "postgres", "10.20.30"] {
            assert!(!text.contains(secret), "{secret} is left in {text}");
        }
        let mut directory = Directory::default();
        facts.iter().for_each(|fact| directory.apply(fact));
        let endpoint = &directory.services().next().unwrap().endpoints[0];
        assert_eq!(directory.pod_at(endpoint.address).map(|pod| &pod.name), endpoint.pod.as_ref());
        let node = directory.node(endpoint.node.as_ref().unwrap()).unwrap();
        assert!(node.pod_cidrs[0].contains(&endpoint.address));
    }
}
