//! Lays manifests over what is known of the cluster, as if they had been applied.

use std::{collections::BTreeSet, sync::Arc};

use tracer_model::cluster::{
    ClusterFact, ClusterPolicies, Controller, Directory, Group, Members, NAMESPACE_LABEL,
    NamespacePolicies, ObjectName, Origin, Pod, PodDetail, PolicySet, Service, Target, Workload,
};

use super::Manifests;
use crate::wire::{ApiService, Object};

impl Manifests {
    /// With `is_whole` there is no cluster, so a policy, a label or a pod that the files lack does not exist.
    pub fn lay_over(&self, directory: &mut Directory, is_whole: bool) {
        for node in self.nodes.values() {
            directory.apply(&ClusterFact::Node(node.into()));
        }
        for pod in self.pods.values() {
            directory.apply(&ClusterFact::Pod(replacing(pod, directory.pod(&pod.name))));
        }
        self.lay_workloads(directory);
        for service in self.services.values() {
            let live = directory.service(&service.name());
            directory.apply(&ClusterFact::Service(self.service(service, live)));
        }
        self.lay_policies(directory, is_whole);
    }

    /// The workloads that have `replicas: 0`, each with its namespace.
    pub fn scaled_to_zero(&self) -> Vec<(String, Controller)> {
        let all = self.workloads.iter().filter(|(_, it)| it.replicas == Some(0));
        let named = |(ObjectName { namespace, name }, kind): &(_, String)| {
            (namespace.clone(), Controller { kind: kind.clone(), name: name.clone() })
        };
        all.map(|(key, _)| named(key)).collect()
    }

    /// The namespaces in which the files have something that one of the targets may mean.
    pub fn namespaces_of(&self, targets: &[Target]) -> BTreeSet<String> {
        let mut own = Directory::default();
        self.lay_over(&mut own, true);
        own.prefer_namespace(&self.default_namespace);
        let namespace = |target| match own.qualify(target).ok()? {
            Target::Group(group) => group.namespace,
            other => other.query()?.namespace.clone(),
        };
        targets.iter().filter_map(namespace).collect()
    }

    /// A workload's running pods get its template's labels and ports. If it has none, pods with no address stand for it.
    fn lay_workloads(&self, directory: &mut Directory) {
        for ((name, kind), workload) in &self.workloads {
            let running: Vec<_> =
                directory.pods().filter(|pod| is_made_by(pod, name, kind)).cloned().collect();
            // The files' own pods are as they are meant to be.
            for pod in running.iter().filter(|it| !self.pods.contains_key(&it.name)) {
                let template = Pod { name: pod.name.clone(), ..workload.pod.clone() };
                directory.apply(&ClusterFact::Pod(replacing(&template, Some(pod))));
            }
            if running.is_empty() {
                let is_name_taken = directory.pod(name).is_some();
                for pod in planned_pods(workload, kind, is_name_taken) {
                    directory.apply(&ClusterFact::Pod(pod));
                }
            }
        }
    }

    fn service(&self, new: &ApiService, live: Option<&Service>) -> Service {
        let name = Some(new.name());
        let slices: Vec<_> = self.slices.values().filter(|it| it.service() == name).collect();
        let mut service = new.with_slices(Some(slices).filter(|it| !it.is_empty()));
        if let Some(live) = live {
            if service.addresses.is_empty() {
                service.addresses.clone_from(&live.addresses);
            }
            if service.endpoints.is_empty() {
                service.endpoints.clone_from(&live.endpoints);
            }
        }
        service
    }

    fn lay_policies(&self, directory: &mut Directory, is_whole: bool) {
        let of_pods = directory.pods().map(|pod| &pod.name.namespace);
        let of_policies = self.policies.keys().filter_map(|it| it.namespace.as_ref());
        let names =
            BTreeSet::from_iter(of_pods.chain(of_policies).chain(self.namespaces.keys()).cloned());
        for name in names {
            let mut namespace = match directory.namespace(&name) {
                Some(live) => NamespacePolicies::clone(live),
                None if is_whole => NamespacePolicies {
                    namespace: name.clone(),
                    labels: Some([(NAMESPACE_LABEL.to_owned(), name.clone())].into()),
                    set: PolicySet::default(),
                },
                None => continue,
            };
            if let Some(labels) = self.namespaces.get(&name) {
                namespace
                    .labels
                    .insert(labels.clone())
                    .insert(NAMESPACE_LABEL.to_owned(), name.clone());
            }
            self.lay_set(&mut namespace.set, Some(&name));
            directory.apply(&ClusterFact::NamespacePolicies(Arc::new(namespace)));
        }
        let live = directory.cluster_policies().map(|it| ClusterPolicies::clone(it));
        if let Some(mut cluster) = live.or(is_whole.then(ClusterPolicies::default)) {
            self.lay_set(&mut cluster.set, None);
            let labels =
                self.nodes.iter().map(|(name, it)| (name.clone(), it.metadata.labels.clone()));
            cluster.node_labels.extend(labels);
            directory.apply(&ClusterFact::ClusterPolicies(Arc::new(cluster)));
        }
    }

    fn lay_set(&self, set: &mut PolicySet, namespace: Option<&String>) {
        set.policies.retain(|it| !self.policies.contains_key(&it.name));
        set.foreign.retain(|it| !self.policies.contains_key(it));
        for (name, policy) in
            self.policies.iter().filter(|(it, _)| it.namespace.as_ref() == namespace)
        {
            match policy {
                Some(policy) => set.policies.push(policy.clone()),
                None => set.foreign.push(name.clone()),
            }
        }
    }
}

/// With the labels that their controller adds. Only a StatefulSet's replicas differ, and a service can select one of those.
fn planned_pods(workload: &super::Workload, kind: &str, is_name_taken: bool) -> Vec<Pod> {
    const MAX_MEMBERS: u32 = 16;
    let own = &workload.pod.name.name;
    let pod = |name: String, labels: &[(&str, &String)]| {
        let mut pod = workload.pod.clone();
        pod.labels
            .get_or_insert_default()
            .extend(labels.iter().map(|(key, value)| ((*key).to_owned(), (*value).clone())));
        pod.name.name = name;
        pod
    };
    let member = |index: u32| {
        let name = format!("{own}-{index}");
        pod(
            name.clone(),
            &[
                ("statefulset.kubernetes.io/pod-name", &name),
                ("apps.kubernetes.io/pod-index", &index.to_string()),
            ],
        )
    };
    let name = if is_name_taken { format!("{own}-{}", kind.to_lowercase()) } else { own.clone() };
    match kind {
        "StatefulSet" => {
            (0..workload.replicas.unwrap_or(1).clamp(1, MAX_MEMBERS)).map(member).collect()
        }
        "Job" => vec![pod(name, &[("job-name", own), ("batch.kubernetes.io/job-name", own)])],
        _ => vec![pod(name, &[])],
    }
}

/// A pod of the files, with what only a running one has.
fn replacing(new: &Pod, live: Option<&Pod>) -> Pod {
    let mut pod = Pod { origin: Origin::Api, ..new.clone() };
    if let Some(live) = live.filter(|_| new.addresses.is_empty()) {
        pod.addresses.clone_from(&live.addresses);
        pod.node = pod.node.or(live.node.clone());
    }
    pod
}

/// By its owner, or by its name if only the node knows the pod.
fn is_made_by(pod: &Pod, workload: &ObjectName, kind: &str) -> bool {
    if let Some(PodDetail { controller: Some(owner), .. }) = pod.detail.as_deref() {
        return (&pod.name.namespace, &*owner.kind, &owner.name)
            == (&workload.namespace, kind, &workload.name);
    }
    let named_by = match kind {
        "Deployment" => Workload::Deployment,
        "StatefulSet" => Workload::StatefulSet,
        "DaemonSet" => Workload::DaemonSet,
        _ => return false,
    };
    let members = Members::Of(named_by, workload.name.clone());
    Group { namespace: Some(workload.namespace.clone()), members, port: None }.has(pod)
}
