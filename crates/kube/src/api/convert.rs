//! From the API's objects to facts.

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;
use tracer_model::cluster::{
    EndpointPort, Node, ObjectName, Origin, Pod, PortRef, Service, ServiceEndpoint, ServicePort,
};

use super::wire::{ApiNode, ApiObject, ApiPod, ApiPort, ApiService, EndpointSlice};
use crate::util::addresses;

pub(super) fn pod(pod: ApiPod) -> Pod {
    let (name, labels) = (pod.name(), Some(pod.labels().clone()));
    let ApiPod { spec, status, .. } = pod;
    // A finished pod keeps its address in its status while the next pod uses it.
    let finished = matches!(status.phase.as_str(), "Succeeded" | "Failed");
    Pod {
        addresses: addresses(status.pod_ips.iter().filter(|_| !finished).map(|it| &it.ip)),
        node: spec.node_name,
        host_network: spec.host_network,
        ready: Some(status.conditions.iter().any(|it| it.r#type == "Ready" && it.status == "True")),
        labels,
        ..Pod::new(name, Origin::Api)
    }
}

pub(super) fn service<'a>(
    service: &ApiService,
    slices: impl IntoIterator<Item = &'a EndpointSlice>,
) -> Service {
    let spec = &service.spec;
    let balancers = service.status.load_balancer.ingress.iter().map(|it| &it.ip);
    Service {
        name: service.name(),
        addresses: addresses(spec.cluster_ips.iter().chain(&spec.external_ips).chain(balancers)),
        ports: spec.ports.iter().filter_map(service_port).collect(),
        headless: spec.cluster_ips.iter().any(|address| address == "None"),
        internal_local: spec.internal_traffic_policy == "Local",
        external_local: spec.external_traffic_policy == "Local",
        endpoints: endpoints(slices),
        origin: Origin::Api,
    }
}

fn service_port(port: &ApiPort) -> Option<ServicePort> {
    let target_port = port.target_port.as_ref().and_then(|target| match target {
        IntOrString::Int(port) => number((*port).into()).map(PortRef::Number),
        IntOrString::String(name) => Some(PortRef::Name(name.clone())),
    });
    let node_port = port.node_port.and_then(number);
    let EndpointPort { name, proto, port } = endpoint_port(port)?;
    Some(ServicePort { name, proto, port, target_port, node_port })
}

fn endpoint_port(port: &ApiPort) -> Option<EndpointPort> {
    let proto = match port.protocol.as_deref() {
        None | Some("TCP") => 6,
        Some("UDP") => 17,
        Some("SCTP") => 132,
        Some(_) => return None,
    };
    let name = port.name.clone().filter(|name| !name.is_empty());
    Some(EndpointPort { name, proto, port: number(port.port?)? })
}

fn number(port: i64) -> Option<u16> {
    u16::try_from(port).ok().filter(|port| *port != 0)
}

/// In order of address. An endpoint is in two slices while it moves from one to the other.
fn endpoints<'a>(slices: impl IntoIterator<Item = &'a EndpointSlice>) -> Vec<ServiceEndpoint> {
    let mut all = Vec::new();
    for slice in slices {
        let namespace = slice.name().namespace;
        let ports: Vec<_> = slice.ports.iter().filter_map(endpoint_port).collect();
        all.extend(slice.endpoints.iter().filter_map(|endpoint| {
            let pod =
                endpoint.target_ref.as_ref().filter(|it| it.kind == "Pod").map(|it| {
                    ObjectName::new(it.namespace.as_ref().unwrap_or(&namespace), &it.name)
                });
            Some(ServiceEndpoint {
                // The API gives the addresses after the first no meaning.
                address: endpoint.addresses.first()?.parse().ok()?,
                ports: ports.clone(),
                ready: endpoint.conditions.ready.unwrap_or(true),
                pod,
                node: endpoint.node_name.clone(),
                hostname: endpoint.hostname.clone(),
            })
        }));
    }
    all.sort_by_key(|endpoint| (endpoint.address, !endpoint.ready));
    all.dedup_by(|later, first| later.address == first.address && later.ports == first.ports);
    all
}

pub(super) fn node(node: &ApiNode) -> Node {
    let all = || node.status.addresses.iter();
    Node {
        name: node.name_any(),
        internal_ips: addresses(all().filter(|it| it.r#type == "InternalIP").map(|it| &it.address)),
        addresses: addresses(all().map(|it| &it.address)),
        pod_cidrs: node.spec.pod_cidrs.iter().filter_map(|cidr| cidr.parse().ok()).collect(),
    }
}
