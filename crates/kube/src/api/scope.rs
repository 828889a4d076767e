//! The part of one resource that a list or a watch covers.

use kube::{
    api::{ListParams, WatchParams},
    core::Request,
};
use tracer_model::cluster::{LabelSelector, ObjectName};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Resource {
    Pods,
    Services,
    Slices,
    Nodes,
}

impl Resource {
    pub(super) fn plural(self) -> &'static str {
        match self {
            Self::Pods => "pods",
            Self::Services => "services",
            Self::Slices => "endpointslices",
            Self::Nodes => "nodes",
        }
    }

    /// Pods and nodes are tens of kilobytes each, and a page is held whole.
    fn page_size(self, names_only: bool) -> u32 {
        match self {
            _ if names_only => 500,
            Self::Services => 250,
            Self::Pods | Self::Nodes => 50,
            Self::Slices => 20,
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Scope {
    pub resource: Resource,
    pub namespace: Option<String>,
    fields: Option<String>,
    labels: Option<String>,
    names_only: bool,
}

type Built = Result<http::Request<Vec<u8>>, kube::core::request::Error>;

impl Scope {
    pub(super) fn all(resource: Resource) -> Self {
        Self { resource, namespace: None, fields: None, labels: None, names_only: false }
    }

    pub(super) fn names(resource: Resource) -> Self {
        Self { names_only: true, ..Self::all(resource) }
    }

    pub(super) fn matching(resource: Resource, field: &str, value: &str) -> Self {
        Self { fields: Some(format!("{field}={value}")), ..Self::all(resource) }
    }

    /// The objects of this name, or for slices those of the service of this name.
    pub(super) fn called(resource: Resource, name: &str) -> Self {
        match resource {
            Resource::Slices => Self {
                labels: Some(format!("kubernetes.io/service-name={name}")),
                ..Self::all(resource)
            },
            _ => Self::matching(resource, "metadata.name", name),
        }
    }

    /// `None` for a name that no object can have: names from the node are not to be trusted in a
    /// path or a selector.
    pub(super) fn object(resource: Resource, name: &ObjectName) -> Option<Self> {
        name.is_valid().then(|| Self::called(resource, &name.name).within(Some(&name.namespace)))
    }

    pub(super) fn within(self, namespace: Option<&str>) -> Self {
        Self { namespace: namespace.map(str::to_owned), ..self }
    }

    pub(super) fn labelled(self, selector: &LabelSelector) -> Self {
        Self { labels: Some(selector.to_string()), ..self }
    }

    fn request(&self) -> Request {
        let group = match self.resource {
            Resource::Slices => "/apis/discovery.k8s.io/v1",
            _ => "/api/v1",
        };
        let namespace = self.namespace.as_ref().map(|name| format!("/namespaces/{name}"));
        Request::new(format!("{group}{}/{}", namespace.unwrap_or_default(), self.resource.plural()))
    }

    pub(super) fn list(&self, page: Option<String>) -> Built {
        let mut params = ListParams {
            field_selector: self.fields.clone(),
            label_selector: self.labels.clone(),
            limit: Some(self.resource.page_size(self.names_only)),
            continue_token: page,
            ..ListParams::default()
        };
        if self.fields.is_some() && params.continue_token.is_none() {
            // Few objects match, and the server's cache finds them without a scan of etcd.
            params = params.match_any();
        }
        if self.names_only {
            self.request().list_metadata(&params)
        } else {
            self.request().list(&params)
        }
    }

    pub(super) fn watch(&self, version: &str, seconds: u32) -> Built {
        let params = WatchParams {
            field_selector: self.fields.clone(),
            label_selector: self.labels.clone(),
            timeout: Some(seconds),
            ..WatchParams::default()
        };
        self.request().watch(&params, version)
    }
}
