//! Makes the narrowest policy that would allow a denied call: one peer and one port, for the pods of one workload.

use std::hash::{Hash, Hasher};

use tracer_model::{
    cluster::{
        Directory, LabelSelector, NAMESPACE_LABEL, ObjectName, Pod, PodSelector, Policy,
        PolicyAction, PolicyDirection, PolicyKind, PolicyName, PolicyPeer, PolicyPort, PolicyRule,
        Tier,
    },
    finding::{DeniedBy, PolicyEnd},
};

use super::{Connection, Party};

/// The labels that differ between a workload's pods, or change with each release. They are matched by how their keys end.
const PASSING_LABELS: [&str; 13] = [
    "pod-template-hash",
    "pod-template-generation",
    "controller-revision-hash",
    "controller-uid",
    "job-name",
    "job-completion-index",
    "statefulset.kubernetes.io/pod-name",
    "apps.kubernetes.io/pod-index",
    "topology.kubernetes.io/zone",
    "topology.kubernetes.io/region",
    "canonical-revision",
    "version",
    "chart",
];

pub(super) fn policy(
    directory: &Directory,
    call: &Connection,
    direction: PolicyDirection,
    by: &DeniedBy,
) -> Option<Policy> {
    let (Party::Pod { name, pod, .. }, peer) = call.ends(direction) else { return None };
    let (kind, tier, priority) = place(directory, by)?;
    let namespace = kind.is_namespaced().then(|| name.namespace.clone());
    let selector = |name, pod| pods_like(name, pod, namespace.as_deref());
    let peer = match peer {
        Party::Pod { name, pod, .. } => PolicyPeer::Pods(selector(name, pod)?),
        Party::Unknown(_) => return None,
        Party::Node { .. } | Party::Outside(_) => {
            PolicyPeer::Block { cidr: peer.address()?.into(), except: Vec::new() }
        }
    };
    let port = PolicyPort::Range { proto: call.proto, first: call.port, last: call.port };
    let ports = Vec::from_iter(call.proto.has_ports().then_some(port));
    let rules =
        vec![PolicyRule { name: None, action: PolicyAction::Allow, peers: vec![peer], ports }];
    let (ingress, egress) = match direction {
        PolicyDirection::Ingress => (Some(rules), None),
        PolicyDirection::Egress => (None, Some(rules)),
    };
    let subject = selector(name, pod)?;
    let name = PolicyName { kind, namespace, name: title(call, direction) };
    Some(Policy { name, tier, priority, subject, ingress, egress })
}

/// The other workloads that the selectors for a call's ends would select.
pub(super) fn lookalikes(directory: &Directory, call: &Connection) -> Vec<PolicyEnd> {
    const SHOWN: usize = 4;
    let mut found = Vec::new();
    for end in [call.client, call.server] {
        let Party::Pod { name, pod, .. } = end else { continue };
        let Some(selector) = pods_like(name, pod, None) else { continue };
        let is_selected = |it: &&Pod| {
            it.name.namespace == name.namespace
                && !it.host_network
                && it.labels.as_ref().is_some_and(|it| selector.pods.matches(it))
        };
        let mut selected: Vec<_> = directory.pods().filter(is_selected).collect();
        selected.sort_by_key(|it| &it.name);
        for other in selected.into_iter().map(|it| Party::pod(it, false).workload()) {
            if other != end.workload() && !found.contains(&other) && found.len() < SHOWN {
                found.push(other);
            }
        }
    }
    found
}

/// A NetworkPolicy overrides the baseline tier. Only a policy of the admin tier with a lower number goes before one of that.
fn place(directory: &Directory, by: &DeniedBy) -> Option<(PolicyKind, Tier, u16)> {
    let admin =
        directory.cluster_policies()?.set.policies.iter().filter(|it| it.tier == Tier::Admin);
    let Some(denying) = admin.clone().find(|it| by.policies().contains(&it.name)) else {
        return Some((PolicyKind::NetworkPolicy, Tier::NetworkPolicy, 0));
    };
    let is_free = |priority: &u16| admin.clone().all(|it| it.priority != *priority);
    Some((denying.name.kind, Tier::Admin, (0..denying.priority).rev().find(is_free)?))
}

/// `own` is the namespace of the policy that the selector is for.
fn pods_like(name: &ObjectName, pod: Option<&Pod>, own: Option<&str>) -> Option<PodSelector> {
    let all = pod?.labels.as_ref()?;
    let mut lasting = all.clone();
    lasting.retain(|key, _| !PASSING_LABELS.iter().any(|it| key.ends_with(it)));
    let by_name = [(NAMESPACE_LABEL.to_owned(), name.namespace.clone())].into();
    Some(PodSelector {
        namespaces: (own != Some(&name.namespace)).then(|| LabelSelector::of(&by_name)),
        pods: LabelSelector::of(if lasting.is_empty() { all } else { &lasting }),
    })
}

/// Applying it must not replace the one that was made for another call, so the name ends in a hash of all that differs.
fn title(call: &Connection, direction: PolicyDirection) -> String {
    let mut hash = rustc_hash::FxHasher::default();
    let mut word = |party: Party| {
        let Party::Pod { name, pod, .. } = party else {
            party.address().hash(&mut hash);
            return "address".to_owned();
        };
        let controller = pod.and_then(|it| it.detail.as_ref()?.controller.as_ref());
        let own = controller.map_or(&name.name, |it| &it.name);
        (&name.namespace, own).hash(&mut hash);
        let plain = own.chars().map(|it| if it.is_ascii_alphanumeric() { it } else { '-' });
        plain.take(24).collect::<String>().to_lowercase()
    };
    let (client, server) = (word(call.ends(PolicyDirection::Ingress).1), word(call.server));
    (direction, call.proto, call.port).hash(&mut hash);
    format!("allow-{client}-to-{server}-{:04x}", hash.finish() & 0xffff)
}
