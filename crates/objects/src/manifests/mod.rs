//! The objects in the files of `why --objects`. `document` parses a file, this module sorts its objects by kind, and `overlay`
//! lays them over the cluster's.

mod document;
mod overlay;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use document::{Located, Yaml};
use serde::de::DeserializeOwned;
use tracer_model::cluster::{Controller, Labels, ObjectName, Pod, Policy, PolicyKind, PolicyName};

use crate::wire::{
    ApiAdminPolicy, ApiNetworkPolicy, ApiNode, ApiPod, ApiService, EndpointSlice, Endpoints,
    Metadata, MetadataOnly, Object, POLICY_APIS, PodSpec,
};

/// The kinds whose `spec` has a pod template.
const WORKLOADS: &str = "Deployment StatefulSet DaemonSet ReplicaSet ReplicationController Job CronJob DeploymentConfig Rollout";
/// The fields of a service's port. One that is misspelt would fall back to its default without a word.
const PORT_FIELDS: [&str; 6] =
    ["name", "protocol", "appProtocol", "port", "targetPort", "nodePort"];

#[derive(Debug, thiserror::Error)]
#[error("{file}:{line}: {cause}")]
pub struct ManifestError {
    pub file: String,
    pub line: u64,
    pub cause: String,
}

type Fault = (u64, String);

/// Of two objects of one kind and name, the later counts, as with `kubectl apply`.
#[derive(Default)]
pub struct Manifests {
    /// For the objects that name none.
    default_namespace: String,
    namespaces: BTreeMap<String, Labels>,
    nodes: BTreeMap<String, ApiNode>,
    pods: BTreeMap<ObjectName, Pod>,
    /// By their kind, too.
    workloads: BTreeMap<(ObjectName, String), Workload>,
    services: BTreeMap<ObjectName, ApiService>,
    slices: BTreeMap<ObjectName, EndpointSlice>,
    /// A CNI's own policies have only a name.
    policies: BTreeMap<PolicyName, Option<Policy>>,
}

/// A pod as its template gives it, under the workload's own name.
struct Workload {
    pod: Pod,
    replicas: Option<u32>,
}

#[derive(Default, serde::Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ApiWorkload {
    metadata: Metadata,
    spec: WorkloadSpec,
}

#[derive(Default, serde::Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WorkloadSpec {
    replicas: Option<u32>,
    selector: serde_json::Value,
    template: Option<PodTemplate>,
    job_template: Option<Box<ApiWorkload>>,
}

#[derive(Default, serde::Deserialize)]
#[serde(default)]
struct PodTemplate {
    metadata: Metadata,
    spec: PodSpec,
}

impl Manifests {
    pub fn new(default_namespace: &str) -> Self {
        Self { default_namespace: default_namespace.to_owned(), ..Self::default() }
    }

    /// Returns how many objects the file has, of any kind. `file` is its name, for errors.
    pub fn add(&mut self, file: &str, bytes: &[u8]) -> Result<usize, ManifestError> {
        // It goes by a byte order mark, as PowerShell's `>` writes one before UTF-16.
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        let added = document::parse(&text).and_then(|all| self.add_all(&all, None));
        added.map_err(|(line, mut cause)| {
            let source = text.lines().nth((line as usize).saturating_sub(1)).unwrap_or_default();
            if source.contains("{{") {
                cause = "this is a template; render it first, as with `helm template`".to_owned();
            }
            ManifestError { file: file.to_owned(), line, cause }
        })
    }

    /// `of_list` is the apiVersion and kind of a typed list's items, which the API server leaves out of them.
    fn add_all(&mut self, all: &[Located], of_list: Option<(&str, &str)>) -> Result<usize, Fault> {
        all.iter().map(|object| self.add_one(object, of_list)).sum()
    }

    fn add_one(&mut self, object: &Located, of_list: Option<(&str, &str)>) -> Result<usize, Fault> {
        let (line, fields) = (object.referenced.line(), &object.value);
        let version = fields.text("apiVersion").or(of_list.map(|(version, _)| version));
        let kind = match (fields, fields.text("kind").or(of_list.map(|(_, kind)| kind))) {
            (Yaml::List(items), _) => return self.add_all(items, None),
            (Yaml::Scalar(value), _) if value.is_null() => return Ok(0),
            (_, Some(kind)) => kind,
            _ if version.is_some() && fields.field("metadata").is_some() => {
                return Err((line, "this object has no kind; add it".to_owned()));
            }
            // Such as a chart's values, beside the manifests.
            _ => return Ok(0),
        };
        if let (Some(kind), Some(items)) = (kind.strip_suffix("List"), fields.field("items")) {
            let Yaml::List(items) = &items.value else { return Ok(0) };
            return self.add_all(items, version.zip(Some(kind)).filter(|_| !kind.is_empty()));
        }
        let group = version.and_then(|it| it.split_once('/')).map(|(group, _)| group);
        self.add_kind(object, group, kind).map(|()| 1)
    }

    fn add_kind(&mut self, object: &Located, group: Option<&str>, kind: &str) -> Result<(), Fault> {
        let mut policies = POLICY_APIS.iter().filter(|it| it.name == kind);
        if let Some(api) =
            policies.find(|it| group.is_none_or(|own| own == it.group || own == "extensions"))
        {
            return self.add_policy(object, api.kind);
        }
        match (group, kind) {
            (None, "Namespace") => {
                let Metadata { name, labels, .. } = self.typed::<MetadataOnly>(object)?.metadata;
                self.namespaces.insert(name, labels);
            }
            (None, "Node") => {
                let node: ApiNode = self.typed(object)?;
                self.nodes.insert(node.metadata.name.clone(), node);
            }
            (None, "Pod") => {
                let pod: ApiPod = self.typed(object)?;
                let is_reported = !pod.status.conditions.is_empty();
                let mut pod = Pod::from(pod);
                pod.ready.take_if(|_| !is_reported);
                self.pods.insert(pod.name.clone(), pod);
            }
            (None, "Service") => {
                check_port_fields(object)?;
                let service: ApiService = self.typed(object)?;
                self.services.insert(service.name(), service);
            }
            (Some("discovery.k8s.io"), "EndpointSlice") => {
                let slice: EndpointSlice = self.typed(object)?;
                self.slices.insert(slice.name(), slice);
            }
            (None, "Endpoints") => {
                let all = self.typed::<Endpoints>(object)?.into_slices();
                self.slices.extend(all.map(|it| (it.name(), it)));
            }
            _ if WORKLOADS.split(' ').any(|it| it == kind) => {
                let workload = self.typed(object)?;
                check_selector(object, &workload)?;
                self.add_workload(workload, kind)
            }
            _ => check_kind(object, kind)?,
        }
        Ok(())
    }

    fn add_policy(&mut self, object: &Located, kind: PolicyKind) -> Result<(), Fault> {
        use PolicyKind::*;
        let policy = match kind {
            NetworkPolicy => self.typed::<ApiNetworkPolicy>(object)?.into(),
            AdminNetworkPolicy | BaselineAdminNetworkPolicy | ClusterNetworkPolicy => {
                let cause = format!("this {kind} lacks its spec or its tier; add it");
                let policy = self.typed::<ApiAdminPolicy>(object)?.into_policy(kind);
                policy.ok_or((object.referenced.line(), cause))?
            }
            _ => {
                let Metadata { namespace, name, .. } = self.typed::<MetadataOnly>(object)?.metadata;
                let namespace = kind.is_namespaced().then_some(namespace);
                self.policies.insert(PolicyName { kind, namespace, name }, None);
                return Ok(());
            }
        };
        self.policies.insert(policy.name.clone(), Some(policy));
        Ok(())
    }

    fn add_workload(&mut self, ApiWorkload { metadata, spec }: ApiWorkload, kind: &str) {
        let spec = match spec.job_template {
            Some(job) => job.spec,
            None => spec,
        };
        // `kubectl get all` has a Deployment's ReplicaSets too, and the old ones have old templates.
        let is_owned = metadata.owner_references.iter().any(|it| it.controller);
        let Some(template) = spec.template.filter(|_| !is_owned) else { return };
        let Metadata { namespace, name, .. } = metadata;
        let controller = Controller { kind: kind.to_owned(), name: name.clone() };
        let metadata =
            Metadata { namespace, name, labels: template.metadata.labels, ..Metadata::default() };
        let mut pod = Pod::from(ApiPod { metadata, spec: template.spec, ..ApiPod::default() });
        pod.ready = None;
        if let Some(detail) = &mut pod.detail {
            std::sync::Arc::make_mut(detail).controller = Some(controller);
        }
        self.workloads
            .insert((pod.name.clone(), kind.to_owned()), Workload { pod, replicas: spec.replicas });
    }

    fn typed<T: DeserializeOwned>(&self, object: &Located) -> Result<T, Fault> {
        let mut json = object.value.to_json();
        let metadata = json.get_mut("metadata").and_then(|it| it.as_object_mut());
        let name =
            metadata.as_ref().and_then(|it| it.get("name").or(it.get("generateName")).cloned());
        let (Some(metadata), Some(name)) = (metadata, name) else {
            return Err((
                object.referenced.line(),
                "this object has no metadata.name; add it".to_owned(),
            ));
        };
        metadata.insert("name".to_owned(), name);
        if metadata.get("namespace").is_none_or(|it| it == "") {
            metadata.insert("namespace".to_owned(), self.default_namespace.clone().into());
        }
        serde_path_to_error::deserialize(json).map_err(|error| {
            let cause =
                format!("{}: {}; the API server would refuse it too", error.path(), error.inner());
            (document::line_of(object, error.path()), cause)
        })
    }
}

/// A kind that is not known is passed over, and a policy must not be for a slip in its letter case.
fn check_kind(object: &Located, kind: &str) -> Result<(), Fault> {
    let mut known = POLICY_APIS.iter().map(|it| it.name).chain(WORKLOADS.split(' ')).chain([
        "Pod",
        "Service",
        "Namespace",
    ]);
    match known.find(|it| *it != kind && it.eq_ignore_ascii_case(kind)) {
        Some(meant) => Err((
            object.value.field("kind").unwrap_or(object).referenced.line(),
            format!("there is no kind {kind}; write {meant}"),
        )),
        None => Ok(()),
    }
}

fn check_selector(object: &Located, ApiWorkload { spec, .. }: &ApiWorkload) -> Result<(), Fault> {
    let Some((wanted, template)) =
        spec.selector["matchLabels"].as_object().zip(spec.template.as_ref())
    else {
        return Ok(());
    };
    let labels = &template.metadata.labels;
    let Some((key, value)) =
        wanted.iter().find(|(key, value)| labels.get(*key).map(|it| &**it) != value.as_str())
    else {
        return Ok(());
    };
    let selector =
        object.value.field("spec").and_then(|it| it.value.field("selector")).unwrap_or(object);
    let own = labels.get(key).map_or("lack it".to_owned(), |it| format!("have {key}: {it:?}"));
    Err((
        selector.referenced.line(),
        format!(
            "spec.selector wants {key}: {value}, and the template's labels {own}; the API server would refuse it too"
        ),
    ))
}

fn check_port_fields(service: &Located) -> Result<(), Fault> {
    let ports = service.value.field("spec").and_then(|it| it.value.field("ports"));
    let Some(Yaml::List(ports)) = ports.map(|it| &it.value) else { return Ok(()) };
    for port in ports {
        let Yaml::Map(fields) = &port.value else { continue };
        if let Some((key, _)) = fields.iter().find(|(key, _)| !PORT_FIELDS.contains(&&*key.value)) {
            let cause = format!(
                "a service's port has no field `{}`; it has {}",
                key.value,
                PORT_FIELDS.join(", ")
            );
            return Err((key.referenced.line(), cause));
        }
    }
    Ok(())
}
