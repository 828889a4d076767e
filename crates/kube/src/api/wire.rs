//! The kinds of object that are read, with only the fields that viptrace uses. The rest is skipped while parsing,
//! which keeps a page of pods small. k8s-openapi's types would hold every field, and take long to compile.
//!
//! A new kind takes an [`ApiKind`], a struct, and a line in `objects!`.

use std::{borrow::Cow, collections::BTreeMap, fmt::Debug};

use kube::core::{DynamicResourceScope, ObjectMeta, Resource, ResourceExt};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use tracer_model::cluster::ObjectName;

/// A kind of object, in version `v1` of its API group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct ApiKind {
    group: &'static str,
    name: &'static str,
    pub plural: &'static str,
    /// A page is held whole, and a pod or a node is tens of kilobytes of JSON.
    pub page_size: u32,
}

pub(super) const PODS: ApiKind = ApiKind { group: "", name: "Pod", plural: "pods", page_size: 50 };
pub(super) const NODES: ApiKind =
    ApiKind { group: "", name: "Node", plural: "nodes", page_size: 50 };
pub(super) const SERVICES: ApiKind =
    ApiKind { group: "", name: "Service", plural: "services", page_size: 250 };
pub(super) const ENDPOINT_SLICES: ApiKind = ApiKind {
    group: "discovery.k8s.io",
    name: "EndpointSlice",
    plural: "endpointslices",
    page_size: 20,
};

/// Anything that kube's watcher can list and watch.
pub(super) trait Object:
    Resource<DynamicType = ApiKind, Scope = DynamicResourceScope>
    + DeserializeOwned
    + Clone
    + Debug
    + Send
    + 'static
{
    fn name(&self) -> ObjectName {
        ObjectName { namespace: self.namespace().unwrap_or_default(), name: self.name_any() }
    }
}

macro_rules! objects {
    ($($type:ident { metadata_only: $metadata_only:literal })*) => {$(
        impl Object for $type {}

        impl Resource for $type {
            type DynamicType = ApiKind;
            type Scope = DynamicResourceScope;

            fn group(kind: &ApiKind) -> Cow<'_, str> { kind.group.into() }
            fn version(_: &ApiKind) -> Cow<'_, str> { "v1".into() }
            fn kind(kind: &ApiKind) -> Cow<'_, str> { kind.name.into() }
            fn plural(kind: &ApiKind) -> Cow<'_, str> { kind.plural.into() }
            fn metadata_api() -> bool { $metadata_only }
            fn meta(&self) -> &ObjectMeta { &self.metadata }
            fn meta_mut(&mut self) -> &mut ObjectMeta { &mut self.metadata }
        }
    )*};
}

objects! {
    Named { metadata_only: true }
    Pod { metadata_only: false }
    Service { metadata_only: false }
    Slice { metadata_only: false }
    Node { metadata_only: false }
}

/// Skips the annotations and `managedFields`, which are often most of an object.
fn slim<'de, D: Deserializer<'de>>(input: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct SlimMeta {
        name: Option<String>,
        namespace: Option<String>,
        labels: Option<BTreeMap<String, String>>,
        resource_version: Option<String>,
    }
    let SlimMeta { name, namespace, labels, resource_version } = SlimMeta::deserialize(input)?;
    Ok(ObjectMeta { name, namespace, labels, resource_version, ..ObjectMeta::default() })
}

/// Go writes an empty list as `null` unless its field is marked otherwise.
fn nullable<'de, D: Deserializer<'de>, T: Deserialize<'de>>(input: D) -> Result<Vec<T>, D::Error> {
    Ok(Option::deserialize(input)?.unwrap_or_default())
}

/// An object of any kind, for which the server sends only `PartialObjectMetadata`.
#[derive(Clone, Debug, Deserialize)]
pub(super) struct Named {
    #[serde(deserialize_with = "slim")]
    metadata: ObjectMeta,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Pod {
    #[serde(deserialize_with = "slim")]
    metadata: ObjectMeta,
    pub spec: PodSpec,
    pub status: PodStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct PodSpec {
    pub node_name: Option<String>,
    pub host_network: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct PodStatus {
    pub phase: String,
    #[serde(rename = "podIPs")]
    pub pod_ips: Vec<HasIp>,
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct HasIp {
    pub ip: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Condition {
    pub r#type: String,
    pub status: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Service {
    #[serde(deserialize_with = "slim")]
    metadata: ObjectMeta,
    pub spec: ServiceSpec,
    pub status: ServiceStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ServiceSpec {
    #[serde(rename = "clusterIPs")]
    pub cluster_ips: Vec<String>,
    #[serde(rename = "externalIPs")]
    pub external_ips: Vec<String>,
    pub ports: Vec<Port>,
    pub internal_traffic_policy: String,
    pub external_traffic_policy: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ServiceStatus {
    pub load_balancer: LoadBalancer,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct LoadBalancer {
    pub ingress: Vec<HasIp>,
}

/// A port of a Service or of an EndpointSlice.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Port {
    pub name: Option<String>,
    pub protocol: Option<String>,
    pub port: Option<i64>,
    pub target_port: Option<IntOrString>,
    pub node_port: Option<i64>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged)]
pub(super) enum IntOrString {
    Int(i64),
    String(String),
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Slice {
    #[serde(deserialize_with = "slim")]
    metadata: ObjectMeta,
    #[serde(deserialize_with = "nullable")]
    pub endpoints: Vec<Endpoint>,
    #[serde(deserialize_with = "nullable")]
    pub ports: Vec<Port>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Endpoint {
    #[serde(deserialize_with = "nullable")]
    pub addresses: Vec<String>,
    pub conditions: EndpointConditions,
    pub hostname: Option<String>,
    pub node_name: Option<String>,
    pub target_ref: Option<Reference>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct EndpointConditions {
    pub ready: Option<bool>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Reference {
    pub kind: String,
    pub namespace: Option<String>,
    pub name: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Node {
    #[serde(deserialize_with = "slim")]
    metadata: ObjectMeta,
    pub spec: NodeSpec,
    pub status: NodeStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct NodeSpec {
    #[serde(rename = "podCIDRs")]
    pub pod_cidrs: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct NodeStatus {
    pub addresses: Vec<NodeAddress>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct NodeAddress {
    pub r#type: String,
    pub address: String,
}
