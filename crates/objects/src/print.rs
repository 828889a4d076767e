//! A policy as a manifest.

use serde::Serialize;
use serde_json::{Value, json};
use tracer_model::cluster::{
    LabelSelector, Labels, PodSelector, Policy, PolicyKind, PolicyPeer, PolicyPort, PolicyRule,
};

use crate::wire::POLICY_APIS;

/// The fields are in the order that people write them in.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Manifest {
    api_version: String,
    kind: &'static str,
    metadata: Value,
    spec: Value,
}

/// It covers what viptrace's own suggestions have: rules that allow, labels with one value each, and single ports.
pub fn policy_yaml(policy: &Policy) -> Option<String> {
    let kind = policy.name.kind;
    let api = POLICY_APIS.iter().find(|it| it.kind == kind)?;
    let mut metadata = json!({"name": policy.name.name});
    let mut spec = match kind {
        PolicyKind::NetworkPolicy => {
            metadata["namespace"] = json!(policy.name.namespace);
            let direction = if policy.ingress.is_some() { "Ingress" } else { "Egress" };
            json!({"podSelector": selector(&policy.subject.pods), "policyTypes": [direction]})
        }
        _ => json!({"priority": policy.priority, "subject": {"pods": pods(&policy.subject)}}),
    };
    if kind == PolicyKind::ClusterNetworkPolicy {
        spec["tier"] = json!(policy.tier);
    }
    for (field, peers, rules) in
        [("ingress", "from", &policy.ingress), ("egress", "to", &policy.egress)]
    {
        if let Some(rules) = rules {
            spec[field] = rules.iter().map(|it| rule(kind, peers, it)).collect();
        }
    }
    let api_version = format!("{}/{}", api.group, api.version);
    serde_saphyr::to_string(&Manifest { api_version, kind: api.name, metadata, spec }).ok()
}

fn rule(kind: PolicyKind, peers_field: &str, rule: &PolicyRule) -> Value {
    let mut fields = match kind {
        PolicyKind::NetworkPolicy => json!({}),
        PolicyKind::ClusterNetworkPolicy => json!({"action": "Accept"}),
        _ => json!({"action": "Allow"}),
    };
    fields[peers_field] = rule.peers.iter().filter_map(|it| peer(kind, it)).collect();
    if !rule.ports.is_empty() {
        let field = if kind == PolicyKind::ClusterNetworkPolicy { "protocols" } else { "ports" };
        fields[field] = rule.ports.iter().filter_map(|it| port(kind, it)).collect();
    }
    fields
}

fn peer(kind: PolicyKind, peer: &PolicyPeer) -> Option<Value> {
    Some(match (kind, peer) {
        (PolicyKind::NetworkPolicy, PolicyPeer::Pods(selected)) => pods(selected),
        (PolicyKind::NetworkPolicy, PolicyPeer::Block { cidr, .. }) => {
            json!({"ipBlock": {"cidr": cidr}})
        }
        (_, PolicyPeer::Pods(selected)) => json!({"pods": pods(selected)}),
        (_, PolicyPeer::Block { cidr, .. }) => json!({"networks": [cidr]}),
        (_, PolicyPeer::Nodes(_) | PolicyPeer::DomainNames) => return None,
    })
}

fn port(kind: PolicyKind, port: &PolicyPort) -> Option<Value> {
    let PolicyPort::Range { proto, first: port, .. } = port else { return None };
    let (lower, protocol) = (proto.to_string(), proto.to_string().to_uppercase());
    Some(match kind {
        PolicyKind::NetworkPolicy => json!({"protocol": protocol, "port": port}),
        PolicyKind::ClusterNetworkPolicy => json!({lower: {"destinationPort": {"number": port}}}),
        _ => json!({"portNumber": {"protocol": protocol, "port": port}}),
    })
}

fn pods(selected: &PodSelector) -> Value {
    let mut fields = json!({"podSelector": selector(&selected.pods)});
    if let Some(namespaces) = &selected.namespaces {
        fields["namespaceSelector"] = selector(namespaces);
    }
    fields
}

fn selector(selector: &LabelSelector) -> Value {
    let labels =
        selector.0.iter().filter_map(|it| Some((it.key.clone(), it.values.first()?.clone())));
    match Labels::from_iter(labels) {
        none if none.is_empty() => json!({}),
        labels => json!({"matchLabels": labels}),
    }
}
