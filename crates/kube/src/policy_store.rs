//! All the cluster's network policies and namespace labels, from which those of the namespaces in the trace are reported.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use tracer_model::{
    cluster::{
        ClusterFact, ClusterPolicies, Labels, NamespacePolicies, Policy, PolicyKind, PolicyName,
        PolicySet,
    },
    time::Time,
};

/// A namespace, or `None` for the policies that have none.
type Scope = Option<String>;

#[derive(Default)]
pub(crate) struct PolicyStore {
    /// The lists that have yet to come for the first time. `None` until the server has said which kinds it has.
    pub awaited: Option<usize>,
    sets: HashMap<Scope, PolicySet>,
    labels: HashMap<String, Labels>,
    pub node_labels: BTreeMap<String, Labels>,
    /// The kinds that may not be listed across the cluster, each with the one namespace in which it has been read.
    unread: BTreeMap<PolicyKind, Option<String>>,
    wanted: HashSet<Scope>,
    /// Those of `wanted` that have changed since they were reported.
    due: HashSet<Scope>,
}

impl PolicyStore {
    pub(crate) fn want(&mut self, namespace: Option<&str>) {
        for scope in [None, namespace.map(str::to_owned)] {
            if self.wanted.insert(scope.clone()) {
                self.due.insert(scope);
            }
        }
    }

    /// Whether something is wanted, and has not been reported.
    pub(crate) fn is_pending(&self) -> bool {
        !self.due.is_empty() || self.awaited > Some(0)
    }

    fn touch(&mut self, scope: Scope) {
        self.due.extend(self.wanted.get(&scope).cloned());
    }

    /// A CNI's own policy has only its name.
    pub(crate) fn insert(
        &mut self,
        name: PolicyName,
        policy: Option<Policy>,
        changed: Option<Time>,
    ) {
        let set = self.without(&name, changed);
        match policy {
            Some(policy) => {
                let position = set.policies.partition_point(|it| it.name < name);
                set.policies.insert(position, policy);
            }
            None => set.foreign.insert(set.foreign.partition_point(|it| *it < name), name),
        }
    }

    pub(crate) fn remove(&mut self, name: &PolicyName, now: Time) {
        self.without(name, Some(now));
    }

    fn without(&mut self, name: &PolicyName, changed: Option<Time>) -> &mut PolicySet {
        self.touch(name.namespace.clone());
        let set = self.sets.entry(name.namespace.clone()).or_default();
        set.policies.retain(|it| it.name != *name);
        set.foreign.retain(|it| it != name);
        set.changed = set.changed.max(changed);
        set
    }

    pub(crate) fn set_labels(&mut self, namespace: String, labels: Labels) {
        self.touch(Some(namespace.clone()));
        self.labels.insert(namespace, labels);
    }

    pub(crate) fn remove_namespace(&mut self, namespace: String) {
        self.labels.remove(&namespace);
        let scope = Some(namespace);
        self.sets.remove(&scope);
        self.wanted.remove(&scope);
        self.due.remove(&scope);
    }

    pub(crate) fn set_unread(&mut self, kind: PolicyKind, read_in: Option<String>) {
        self.unread.insert(kind, read_in);
        self.due.clone_from(&self.wanted);
    }

    pub(crate) fn set_read(&mut self, kind: PolicyKind) {
        if self.unread.remove(&kind).is_some() {
            self.due.clone_from(&self.wanted);
        }
    }

    pub(crate) fn set_node_labels(&mut self, labels: BTreeMap<String, Labels>) {
        self.node_labels = labels;
        self.touch(None);
    }

    pub(crate) fn cluster(&self) -> ClusterPolicies {
        ClusterPolicies { set: self.set(&None), node_labels: self.node_labels.clone() }
    }

    fn set(&self, scope: &Scope) -> PolicySet {
        let is_unread = |(kind, read_in): &(&PolicyKind, &Scope)| {
            kind.is_namespaced() == scope.is_some() && (scope.is_none() || *read_in != scope)
        };
        let unread = self.unread.iter().filter(is_unread).map(|(kind, _)| *kind).collect();
        PolicySet { unread, ..self.sets.get(scope).cloned().unwrap_or_default() }
    }

    /// Nothing is reported before every kind has been listed, or a missing policy would seem not to exist.
    pub(crate) fn take_due(&mut self) -> Vec<ClusterFact> {
        if self.awaited != Some(0) {
            return Vec::new();
        }
        let due = std::mem::take(&mut self.due);
        let fact = |scope: Scope| match scope.clone() {
            None => ClusterFact::ClusterPolicies(Arc::new(self.cluster())),
            Some(namespace) => {
                let (labels, set) = (self.labels.get(&namespace).cloned(), self.set(&scope));
                ClusterFact::NamespacePolicies(Arc::new(NamespacePolicies {
                    namespace,
                    labels,
                    set,
                }))
            }
        };
        due.into_iter().map(fact).collect()
    }
}
