//! The kinds of object that are read, with only the fields that viptrace uses. The rest is skipped while parsing,
//! which keeps a page of pods small. k8s-openapi's types would hold every field, and take long to compile.
//!
//! A new kind takes an [`ApiKind`], and a line in `objects!` that names its fields.

use std::{borrow::Cow, collections::BTreeMap, fmt::Debug};

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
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
pub(super) trait ApiObject:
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

/// Declares structs in which every field is optional, as the API leaves out those that are empty.
macro_rules! structs {
    ($($type:ident { $($(#[$attribute:meta])* $field:ident: $of:ty),* })*) => {$(
        #[derive(Clone, Debug, Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        pub(super) struct $type {
            $($(#[$attribute])* pub $field: $of),*
        }
    )*};
}

/// Like `structs!`, and adds `metadata`. For a type with no other field, `PartialObjectMetadata` is requested.
macro_rules! objects {
    ($($type:ident { $($($(#[$attribute:meta])* $field:ident: $of:ty),+)? })*) => {$(
        structs!($type {
            #[serde(deserialize_with = "slim")] metadata: ObjectMeta
            $($(, $(#[$attribute])* $field: $of)+)?
        });

        impl ApiObject for $type {}

        impl Resource for $type {
            type DynamicType = ApiKind;
            type Scope = DynamicResourceScope;

            fn group(kind: &ApiKind) -> Cow<'_, str> { kind.group.into() }
            fn version(_: &ApiKind) -> Cow<'_, str> { "v1".into() }
            fn kind(kind: &ApiKind) -> Cow<'_, str> { kind.name.into() }
            fn plural(kind: &ApiKind) -> Cow<'_, str> { kind.plural.into() }
            fn metadata_api() -> bool { stringify!($($($field)+)?).is_empty() }
            fn meta(&self) -> &ObjectMeta { &self.metadata }
            fn meta_mut(&mut self) -> &mut ObjectMeta { &mut self.metadata }
        }
    )*};
}

objects! {
    MetadataOnly {}
    ApiPod { spec: PodSpec, status: PodStatus }
    ApiNode { spec: NodeSpec, status: NodeStatus }
    ApiService { spec: ServiceSpec, status: ServiceStatus }
    EndpointSlice {
        #[serde(deserialize_with = "nullable")] endpoints: Vec<SliceEndpoint>,
        #[serde(deserialize_with = "nullable")] ports: Vec<ApiPort>
    }
}

structs! {
    PodSpec { node_name: Option<String>, host_network: bool }
    PodStatus {
        phase: String,
        #[serde(rename = "podIPs")] pod_ips: Vec<IpEntry>,
        conditions: Vec<PodCondition>
    }
    PodCondition { r#type: String, status: String }
    IpEntry { ip: String }

    NodeSpec { #[serde(rename = "podCIDRs")] pod_cidrs: Vec<String> }
    NodeStatus { addresses: Vec<NodeAddress> }
    NodeAddress { r#type: String, address: String }

    ServiceSpec {
        #[serde(rename = "clusterIPs")] cluster_ips: Vec<String>,
        #[serde(rename = "externalIPs")] external_ips: Vec<String>,
        ports: Vec<ApiPort>,
        internal_traffic_policy: String,
        external_traffic_policy: String
    }
    ServiceStatus { load_balancer: LoadBalancerStatus }
    LoadBalancerStatus { ingress: Vec<IpEntry> }
    // A port of a Service or of an EndpointSlice.
    ApiPort {
        name: Option<String>,
        protocol: Option<String>,
        port: Option<i64>,
        target_port: Option<IntOrString>,
        node_port: Option<i64>
    }

    SliceEndpoint {
        #[serde(deserialize_with = "nullable")] addresses: Vec<String>,
        conditions: EndpointConditions,
        hostname: Option<String>,
        node_name: Option<String>,
        target_ref: Option<ObjectReference>
    }
    EndpointConditions { ready: Option<bool> }
    ObjectReference { kind: String, namespace: Option<String>, name: String }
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
