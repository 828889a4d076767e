//! What a list or a watch covers: one kind of object, narrowed by a namespace, a field selector or a label selector.

use futures_util::{StreamExt, stream::BoxStream};
use kube::runtime::watcher::{self, Config, Event};
use tracer_model::cluster::{LabelSelector, ObjectName};
use tracer_objects::wire::{Object, SERVICE_NAME_LABEL};

use super::kind::{ApiKind, ENDPOINT_SLICES, WithMeta};

/// The server ends a watch after this long. The watcher takes one that is silent for longer to be broken.
const WATCH_SECONDS: u32 = 240;
const METADATA_PAGE_SIZE: u32 = 500;

pub(super) type WatcherStream<K> = BoxStream<'static, watcher::Result<Event<WithMeta<K>>>>;

#[derive(Clone, Debug)]
pub(super) struct ListScope {
    pub kind: ApiKind,
    pub namespace: Option<String>,
    fields: Option<String>,
    labels: Option<String>,
}

impl ListScope {
    pub(super) fn all(kind: ApiKind) -> Self {
        Self { kind, namespace: None, fields: None, labels: None }
    }

    pub(super) fn by_field(kind: ApiKind, field: &str, value: &str) -> Self {
        Self { fields: Some(format!("{field}={value}")), ..Self::all(kind) }
    }

    /// The objects of this name in any namespace. For EndpointSlices, it is the name of their service.
    pub(super) fn by_name(kind: ApiKind, name: &str) -> Self {
        if kind == ENDPOINT_SLICES {
            Self { labels: Some(format!("{SERVICE_NAME_LABEL}={name}")), ..Self::all(kind) }
        } else {
            Self::by_field(kind, "metadata.name", name)
        }
    }

    /// `None` for a name that no object can have: a name read from the node is not to be trusted in a URL or a selector.
    pub(super) fn object(kind: ApiKind, name: &ObjectName) -> Option<Self> {
        name.is_valid().then(|| Self::by_name(kind, &name.name).within(Some(&name.namespace)))
    }

    pub(super) fn within(self, namespace: Option<&str>) -> Self {
        Self { namespace: namespace.map(str::to_owned), ..self }
    }

    pub(super) fn labelled(self, selector: &LabelSelector) -> Self {
        Self { labels: Some(selector.to_string()), ..self }
    }

    pub(super) fn watcher<K: Object>(&self, client: kube::Client) -> WatcherStream<K> {
        let api = match &self.namespace {
            Some(namespace) => kube::Api::namespaced_with(client, namespace, &self.kind),
            None => kube::Api::all_with(client, &self.kind),
        };
        let page_size = if K::IS_METADATA { METADATA_PAGE_SIZE } else { self.kind.page_size };
        let (field_selector, label_selector) = (self.fields.clone(), self.labels.clone());
        let config = Config { field_selector, label_selector, ..Config::default() };
        watcher::watcher(api, config.page_size(page_size).timeout(WATCH_SECONDS)).boxed()
    }
}
