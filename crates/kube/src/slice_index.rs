//! The endpoints of every service, without the names that only a finding needs.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
    sync::Arc,
};

use tracer_model::{
    cluster::{EndpointPort, ObjectName, Service, ServiceEndpoint},
    time::Time,
};
use tracer_objects::wire::{EndpointSlice, Object};

struct SliceSummary {
    name: String,
    ports: Box<[EndpointPort]>,
    endpoints: Box<[EndpointSummary]>,
    has_hints: bool,
    changed: Option<Time>,
}

/// There is one for each pod of the cluster.
struct EndpointSummary {
    address: IpAddr,
    ready: bool,
    serving: bool,
    terminating: bool,
    node: Option<Arc<str>>,
}

#[derive(Default)]
pub(crate) struct SliceIndex {
    by_service: HashMap<ObjectName, Vec<SliceSummary>>,
    node_names: HashSet<Arc<str>>,
}

impl SliceIndex {
    pub(crate) fn insert(&mut self, slice: &EndpointSlice) {
        let Some(service) = slice.service() else { return };
        let summarize = |ServiceEndpoint { address, ready, serving, terminating, node, .. }| {
            let node = node
                .map(|name| self.node_names.get(&*name).cloned().unwrap_or_else(|| name.into()));
            self.node_names.extend(node.clone());
            EndpointSummary { address, ready, serving, terminating, node }
        };
        let summary = SliceSummary {
            name: slice.name().name,
            ports: slice.endpoints().next().map(|it| it.ports.into()).unwrap_or_default(),
            endpoints: slice.endpoints().map(summarize).collect(),
            has_hints: slice.has_hints(),
            changed: slice.metadata.changed(),
        };
        let all = self.by_service.entry(service).or_default();
        all.retain(|it| it.name != summary.name);
        all.reserve_exact(1);
        all.push(summary);
    }

    pub(crate) fn remove(&mut self, slice: &ObjectName) {
        self.by_service.retain(|service, all| {
            all.retain(|it| service.namespace != slice.namespace || it.name != slice.name);
            !all.is_empty()
        });
        self.node_names.retain(|name| Arc::strong_count(name) > 1);
    }

    /// A copy of the service with its endpoints.
    pub(crate) fn complete(&self, service: &Service) -> Service {
        let (mut service, slices) = (service.clone(), self.by_service.get(&service.name));
        let detail = service.detail.get_or_insert_default();
        detail.has_slices = true;
        for slice in slices.into_iter().flatten() {
            service.endpoints.extend(slice.endpoints.iter().map(|it| ServiceEndpoint {
                ports: slice.ports.to_vec(),
                ready: it.ready,
                serving: it.serving,
                terminating: it.terminating,
                node: it.node.as_deref().map(str::to_owned),
                ..ServiceEndpoint::new(it.address)
            }));
            detail.has_hints |= slice.has_hints;
            detail.changed = detail.changed.max(slice.changed);
        }
        service
    }
}
