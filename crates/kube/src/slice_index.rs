//! The endpoints of every service, without the names that only a finding needs.

use std::collections::HashMap;

use tracer_model::{
    cluster::{ObjectName, Service, ServiceEndpoint},
    time::Time,
};
use tracer_objects::wire::{EndpointSlice, Object};

struct SliceSummary {
    name: String,
    endpoints: Box<[ServiceEndpoint]>,
    has_hints: bool,
    changed: Option<Time>,
}

/// By their service.
#[derive(Default)]
pub(crate) struct SliceIndex(HashMap<ObjectName, Vec<SliceSummary>>);

impl SliceIndex {
    pub(crate) fn insert(&mut self, slice: &EndpointSlice) {
        let Some(service) = slice.service() else { return };
        let bare = |it| ServiceEndpoint { pod: None, hostname: None, ..it };
        let summary = SliceSummary {
            name: slice.name().name,
            endpoints: slice.endpoints().map(bare).collect(),
            has_hints: slice.has_hints(),
            changed: slice.metadata.changed(),
        };
        let all = self.0.entry(service).or_default();
        all.retain(|it| it.name != summary.name);
        all.reserve_exact(1);
        all.push(summary);
    }

    pub(crate) fn remove(&mut self, slice: &ObjectName) {
        self.0.retain(|service, all| {
            all.retain(|it| service.namespace != slice.namespace || it.name != slice.name);
            !all.is_empty()
        });
    }

    /// A copy of the service with its endpoints.
    pub(crate) fn complete(&self, service: &Service) -> Service {
        let (mut service, slices) = (service.clone(), self.0.get(&service.name));
        let detail = service.detail.get_or_insert_default();
        detail.has_slices = true;
        for slice in slices.into_iter().flatten() {
            service.endpoints.extend_from_slice(&slice.endpoints);
            detail.has_hints |= slice.has_hints;
            detail.changed = detail.changed.max(slice.changed);
        }
        service
    }
}
