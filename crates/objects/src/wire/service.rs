//! Services and their EndpointSlices.

use serde::de::IgnoredAny;
use tracer_model::{
    cluster::{
        EndpointPort, Labels, ObjectName, Origin, PortRef, Service, ServiceDetail, ServiceEndpoint,
        ServicePort,
    },
    net::Proto,
};

use super::{IntOrString, IpEntry, Metadata, Object, Protocol, addresses, nullable};

/// The label by which an EndpointSlice belongs to a service.
pub const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";

structs! {
    ApiService { metadata: Metadata, spec: ServiceSpec, status: ServiceStatus }
    ServiceSpec {
        r#type: String,
        selector: Labels,
        #[serde(rename = "clusterIP")] cluster_ip: String,
        #[serde(rename = "clusterIPs")] cluster_ips: Vec<String>,
        #[serde(rename = "externalIPs")] external_ips: Vec<String>,
        ports: Vec<ApiPort>,
        internal_traffic_policy: String,
        external_traffic_policy: String,
        load_balancer_source_ranges: Vec<String>
    }
    ServiceStatus { load_balancer: LoadBalancerStatus }
    LoadBalancerStatus { ingress: Vec<IpEntry> }
    // A port of a Service or of an EndpointSlice.
    ApiPort {
        name: Option<String>,
        protocol: Protocol,
        port: Option<i64>,
        target_port: Option<IntOrString>,
        node_port: Option<i64>
    }

    EndpointSlice {
        metadata: Metadata,
        #[serde(deserialize_with = "nullable")] endpoints: Vec<SliceEndpoint>,
        #[serde(deserialize_with = "nullable")] ports: Vec<ApiPort>
    }
    SliceEndpoint {
        #[serde(deserialize_with = "nullable")] addresses: Vec<String>,
        conditions: EndpointConditions,
        hostname: Option<String>,
        node_name: Option<String>,
        target_ref: Option<ObjectReference>,
        hints: Option<IgnoredAny>
    }
    EndpointConditions { ready: Option<bool>, serving: Option<bool>, terminating: bool }
    // What EndpointSlices have replaced. People still write it for a service with no selector.
    Endpoints { metadata: Metadata, subsets: Vec<Subset> }
    Subset { addresses: Vec<IpEntry>, ports: Vec<ApiPort> }
    ObjectReference { kind: String, namespace: Option<String>, name: String }
}

impl ApiService {
    /// `slices` is `None` if they were not read.
    pub fn with_slices(&self, slices: Option<Vec<&EndpointSlice>>) -> Service {
        let Self { metadata, spec, status } = self;
        let balancers = || status.load_balancer.ingress.iter().map(|it| &it.ip);
        let cluster_ips = || spec.cluster_ips.iter().chain([&spec.cluster_ip]);
        let (has_slices, slices) = (slices.is_some(), slices.unwrap_or_default());
        let writes = slices.iter().map(|it| &it.metadata).chain([metadata]);
        let ranges = spec.load_balancer_source_ranges.iter();
        let detail = ServiceDetail {
            selector: spec.selector.clone(),
            source_ranges: ranges.filter_map(|it| it.trim().parse().ok()).collect(),
            balancer_addresses: addresses(balancers()),
            is_exposed: ["NodePort", "LoadBalancer"].contains(&&*spec.r#type)
                || !spec.external_ips.is_empty(),
            is_alias: spec.r#type == "ExternalName",
            has_own_proxy: metadata.labels.contains_key("service.kubernetes.io/service-proxy-name"),
            has_slices,
            has_hints: slices.iter().any(|it| it.has_hints()),
            changed: writes.filter_map(Metadata::changed).max(),
            selected: None,
        };
        let mut endpoints: Vec<_> = slices.iter().flat_map(|it| it.endpoints()).collect();
        // An endpoint is in two slices while it moves from one to the other.
        endpoints.sort_by_key(|endpoint| (endpoint.address, !endpoint.ready));
        endpoints.dedup_by(|later, first| {
            (later.address, &later.ports) == (first.address, &first.ports)
        });
        Service {
            name: self.name(),
            addresses: addresses(cluster_ips().chain(&spec.external_ips).chain(balancers())),
            ports: spec.ports.iter().filter_map(ApiPort::of_service).collect(),
            headless: cluster_ips().any(|address| address == "None"),
            internal_local: spec.internal_traffic_policy == "Local",
            external_local: spec.external_traffic_policy == "Local",
            endpoints,
            detail: Some(Box::new(detail)),
            origin: Origin::Api,
        }
    }
}

impl Endpoints {
    /// As the mirroring controller makes them.
    pub fn into_slices(self) -> impl Iterator<Item = EndpointSlice> {
        let Metadata { namespace, name, .. } = self.metadata;
        self.subsets.into_iter().enumerate().map(move |(index, Subset { addresses, ports })| {
            let labels = [(SERVICE_NAME_LABEL.to_owned(), name.clone())].into();
            let metadata = Metadata {
                namespace: namespace.clone(),
                name: format!("{name}/{index}"),
                labels,
                ..Metadata::default()
            };
            let endpoints = addresses
                .into_iter()
                .map(|it| SliceEndpoint { addresses: vec![it.ip], ..SliceEndpoint::default() });
            EndpointSlice { metadata, endpoints: endpoints.collect(), ports }
        })
    }
}

impl ApiPort {
    fn of_service(&self) -> Option<ServicePort> {
        let EndpointPort { name, proto, port } = self.of_slice()?;
        // The API server fills in the port's own number, and a manifest may leave it out.
        let target = self.target_port.clone().map(PortRef::from);
        let target = target.filter(|it| *it != PortRef::Number(0)).unwrap_or(PortRef::Number(port));
        let node_port = self.node_port.and_then(number);
        Some(ServicePort { name, proto, port, target_port: Some(target), node_port })
    }

    fn of_slice(&self) -> Option<EndpointPort> {
        let name = self.name.clone().filter(|name| !name.is_empty());
        Some(EndpointPort { name, proto: Proto::from(self.protocol).0, port: number(self.port?)? })
    }
}

fn number(port: i64) -> Option<u16> {
    u16::try_from(port).ok().filter(|port| *port != 0)
}

impl EndpointSlice {
    pub fn service(&self) -> Option<ObjectName> {
        let Metadata { namespace, labels, .. } = &self.metadata;
        Some(ObjectName::new(namespace, labels.get(SERVICE_NAME_LABEL)?))
    }

    pub fn has_hints(&self) -> bool {
        self.endpoints.iter().any(|it| it.hints.is_some())
    }

    pub fn endpoints(&self) -> impl Iterator<Item = ServiceEndpoint> {
        let ports: Vec<_> = self.ports.iter().filter_map(ApiPort::of_slice).collect();
        self.endpoints.iter().filter_map(move |endpoint| {
            let EndpointConditions { ready, serving, terminating } = endpoint.conditions;
            let pod = endpoint.target_ref.as_ref().filter(|it| it.kind == "Pod").map(|it| {
                ObjectName::new(it.namespace.as_ref().unwrap_or(&self.metadata.namespace), &it.name)
            });
            Some(ServiceEndpoint {
                // The API gives the addresses after the first no meaning.
                address: endpoint.addresses.first()?.parse().ok()?,
                ports: ports.clone(),
                ready: ready.unwrap_or(true),
                serving: serving.unwrap_or(true),
                terminating,
                pod,
                node: endpoint.node_name.clone(),
                hostname: endpoint.hostname.clone(),
            })
        })
    }
}
