//! What the network policies say of a call.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::{
    cluster::{
        Labels, ObjectName, Policy, PolicyDirection, PolicyKind, PolicyName, PolicyPort,
        Requirement,
    },
    net::Proto,
};

#[derive(Clone, Debug, PartialEq)]
pub enum PolicyVerdict {
    Allowed,
    Denied(Box<Denial>),
    Unknown(PolicyUnknown),
}

/// Why the policies give no verdict.
#[derive(Clone, Debug, PartialEq)]
pub enum PolicyUnknown {
    /// There is no API server, or it has not answered yet.
    NotRead,
    Forbidden(Vec<PolicyKind>),
    /// The CNI's own policies can allow and deny too.
    Foreign(Vec<PolicyName>),
    PodLabels(ObjectName),
    NamespaceLabels(String),
    NodeLabels(String),
    /// It is not known whether a pod has this address.
    Holder(IpAddr),
    /// An address range decides, and this end has no address, as in a manifest.
    Address(String),
    /// A rule of this policy has `domainNames`.
    DomainNames(PolicyName),
    /// They have one priority and disagree, and the API lets the CNI choose.
    SamePriority([PolicyName; 2]),
    /// A NetworkPolicy isolates the pod, and defines nothing for a protocol without ports.
    Protocol(Proto),
}

/// One end of a call, as policies see it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum PolicyEnd {
    Pod(ObjectName),
    /// The node itself, or a pod on its network.
    Node {
        name: Option<String>,
        address: Option<IpAddr>,
    },
    Address(IpAddr),
}

#[derive(Clone, Debug, PartialEq)]
pub struct PolicyCall {
    pub client: PolicyEnd,
    pub server: PolicyEnd,
    pub proto: Proto,
    /// The server's own, after DNAT.
    pub port: u16,
    /// What SNAT has made of the client by the time that the server's policies see the call.
    pub seen_as: Option<PolicyEnd>,
    pub kind: super::CallKind,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Denial {
    pub call: PolicyCall,
    /// One or both, egress first.
    pub directions: Vec<DeniedDirection>,
    /// The policies would allow the call if it kept its source.
    pub is_due_to_snat: bool,
    /// CNIs differ on this call, as on whether an `ipBlock` covers pods, so one may well let it pass.
    pub varies_by_cni: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DeniedDirection {
    pub direction: PolicyDirection,
    /// The client for egress, and the server for ingress.
    pub pod: ObjectName,
    pub by: DeniedBy,
    /// The narrowest policy that would allow the call. There is none if it could only name a pod's address, or no priority
    /// is left ahead of the rule that denies.
    pub allowing: Option<Policy>,
    /// A few other workloads that are known to have the same labels, and that this policy would cover too.
    pub also_covered: Vec<PolicyEnd>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum DeniedBy {
    /// These NetworkPolicies select the pod, and none allows the call.
    Isolation { policies: Vec<PolicyName>, nearest: Option<NearestRule> },
    /// A rule whose action is `Deny`, by its position from 0 and its name.
    Rule { policy: PolicyName, index: usize, name: Option<String> },
}

impl DeniedBy {
    pub fn policies(&self) -> &[PolicyName] {
        match self {
            Self::Isolation { policies, .. } => policies,
            Self::Rule { policy, .. } => std::slice::from_ref(policy),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct NearestRule {
    pub policy: PolicyName,
    pub index: usize,
    pub misses: Vec<RuleMiss>,
}

/// A condition of a rule that the call does not meet.
#[derive(Clone, Debug, PartialEq)]
pub enum RuleMiss {
    PodLabel(LabelMiss),
    NamespaceLabel {
        namespace: String,
        miss: LabelMiss,
    },
    NodeLabel(LabelMiss),
    /// A `podSelector` with no `namespaceSelector` selects only in the policy's own namespace, which is this one.
    OwnNamespaceOnly(String),
    /// The peer selects pods or nodes, and this end is neither.
    OtherKindOfPeer,
    OutsideBlock(IpNet),
    Excepted(IpNet),
    /// With the ports that the rule has.
    Port(Vec<PolicyPort>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct LabelMiss {
    pub wanted: Requirement,
    /// The label of that key or, if there is none, one with a like key or the wanted value.
    pub found: Option<(String, String)>,
}

impl LabelMiss {
    pub fn new(wanted: &Requirement, labels: &Labels) -> Self {
        let is_like = |(key, value): &(&String, &String)| {
            wanted.values.contains(value) || strsim::osa_distance(key, &wanted.key) == 1
        };
        let found = labels.get_key_value(&wanted.key).or_else(|| labels.iter().find(is_like));
        Self { wanted: wanted.clone(), found: found.map(|(key, it)| (key.clone(), it.clone())) }
    }

    /// How far the label is from what is wanted, from 0 to 1. It ranks misses, and a typing mistake is nearest.
    pub fn distance(&self) -> f64 {
        let Some((key, value)) = &self.found else { return 1.0 };
        let between =
            |one: &str, other: &str| 1.0 - strsim::normalized_damerau_levenshtein(one, other);
        let of_value = self.wanted.values.iter().map(|it| between(it, value)).fold(1.0, f64::min);
        f64::midpoint(between(key, &self.wanted.key), of_value)
    }
}
