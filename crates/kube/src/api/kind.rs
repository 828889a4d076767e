//! The kinds of object that are listed, and what kube's watcher needs to know of each.

use std::borrow::Cow;

use kube::core::{DynamicResourceScope, ObjectMeta, Resource};
use serde::{Deserialize, Deserializer};
use tracer_objects::wire::{Metadata, Object, PolicyApi};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct ApiKind {
    pub group: &'static str,
    version: &'static str,
    name: &'static str,
    pub plural: &'static str,
    /// A page is held whole, and a pod or a node is tens of kilobytes of JSON.
    pub page_size: u32,
    pub topic: Topic,
}

/// What is lost without a kind. The user is told once of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Topic {
    Names,
    Policies,
}

const fn core(name: &'static str, plural: &'static str, page_size: u32) -> ApiKind {
    ApiKind { group: "", version: "v1", name, plural, page_size, topic: Topic::Names }
}

pub(super) const PODS: ApiKind = core("Pod", "pods", 50);
pub(super) const NODES: ApiKind = core("Node", "nodes", 50);
pub(super) const SERVICES: ApiKind = core("Service", "services", 250);
pub(super) const NAMESPACES: ApiKind =
    ApiKind { topic: Topic::Policies, ..core("Namespace", "namespaces", 250) };
pub(super) const ENDPOINT_SLICES: ApiKind =
    ApiKind { group: "discovery.k8s.io", ..core("EndpointSlice", "endpointslices", 100) };

impl From<PolicyApi> for ApiKind {
    fn from(PolicyApi { group, version, name, plural, .. }: PolicyApi) -> Self {
        Self { group, version, name, plural, page_size: 250, topic: Topic::Policies }
    }
}

/// An object with the `ObjectMeta` that kube's watcher takes its resourceVersion from.
#[derive(Clone, Debug)]
pub(super) struct WithMeta<K> {
    pub object: K,
    meta: ObjectMeta,
}

impl<'de, K: Object> Deserialize<'de> for WithMeta<K> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let object = K::deserialize(input)?;
        let Metadata { name, resource_version, .. } = object.metadata();
        let (name, resource_version) = (Some(name.clone()), resource_version.clone());
        Ok(Self { meta: ObjectMeta { name, resource_version, ..ObjectMeta::default() }, object })
    }
}

impl<K: Object> Resource for WithMeta<K> {
    type DynamicType = ApiKind;
    type Scope = DynamicResourceScope;

    fn group(kind: &ApiKind) -> Cow<'_, str> {
        kind.group.into()
    }

    fn version(kind: &ApiKind) -> Cow<'_, str> {
        kind.version.into()
    }

    fn kind(kind: &ApiKind) -> Cow<'_, str> {
        kind.name.into()
    }

    fn plural(kind: &ApiKind) -> Cow<'_, str> {
        kind.plural.into()
    }

    fn metadata_api() -> bool {
        K::IS_METADATA
    }

    fn meta(&self) -> &ObjectMeta {
        &self.meta
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.meta
    }
}
