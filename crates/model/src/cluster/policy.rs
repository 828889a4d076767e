//! Network policies of the four kinds that Kubernetes defines, in one form.
//!
//! A ClusterNetworkPolicy has a tier, and the older kinds are each one tier of it. So a policy here is a tier, a priority, the
//! pods that it is for, and its rules.

use std::{collections::BTreeMap, fmt};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{LabelSelector, Labels};
use crate::{net::Proto, time::Time};

/// The API server gives every namespace this label, with the namespace's name.
pub const NAMESPACE_LABEL: &str = "kubernetes.io/metadata.name";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    pub name: PolicyName,
    pub tier: Tier,
    /// Within a tier, the lower number goes first. NetworkPolicies have no order.
    pub priority: u16,
    pub subject: PodSelector,
    /// `None` for a direction that it says nothing of. A NetworkPolicy with an empty list isolates its pods.
    pub ingress: Option<Vec<PolicyRule>>,
    pub egress: Option<Vec<PolicyRule>>,
}

impl Policy {
    pub fn rules(&self, direction: PolicyDirection) -> Option<&[PolicyRule]> {
        match direction {
            PolicyDirection::Ingress => self.ingress.as_deref(),
            PolicyDirection::Egress => self.egress.as_deref(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PolicyName {
    pub kind: PolicyKind,
    pub namespace: Option<String>,
    pub name: String,
}

impl fmt::Display for PolicyName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(out, "{} {namespace}/{}", self.kind, self.name),
            None => write!(out, "{} {}", self.kind, self.name),
        }
    }
}

/// Only the first four are evaluated. Of a CNI's own policies, viptrace knows only that they exist.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::Display,
)]
pub enum PolicyKind {
    NetworkPolicy,
    AdminNetworkPolicy,
    BaselineAdminNetworkPolicy,
    ClusterNetworkPolicy,
    #[strum(to_string = "Calico's NetworkPolicy")]
    Calico,
    #[strum(to_string = "Calico's GlobalNetworkPolicy")]
    CalicoGlobal,
    #[strum(to_string = "CiliumNetworkPolicy")]
    Cilium,
    #[strum(to_string = "CiliumClusterwideNetworkPolicy")]
    CiliumClusterwide,
    #[strum(to_string = "Antrea's NetworkPolicy")]
    Antrea,
    #[strum(to_string = "Antrea's ClusterNetworkPolicy")]
    AntreaCluster,
    #[strum(to_string = "EgressFirewall")]
    OvnEgressFirewall,
}

impl PolicyKind {
    pub fn is_namespaced(self) -> bool {
        use PolicyKind::*;
        matches!(self, NetworkPolicy | Calico | Cilium | Antrea | OvnEgressFirewall)
    }
}

/// In the order in which they are evaluated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Tier {
    Admin,
    NetworkPolicy,
    Baseline,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum PolicyDirection {
    Egress,
    Ingress,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PodSelector {
    /// With none, it selects in its policy's own namespace.
    pub namespaces: Option<LabelSelector>,
    pub pods: LabelSelector,
}

/// It matches a call if any of its peers and any of its ports does. An empty list matches all.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PolicyRule {
    pub name: Option<String>,
    pub action: PolicyAction,
    pub peers: Vec<PolicyPeer>,
    pub ports: Vec<PolicyPort>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PolicyAction {
    #[serde(alias = "Accept")]
    Allow,
    Deny,
    /// On to the next tier.
    Pass,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PolicyPeer {
    Pods(PodSelector),
    /// An `ipBlock`, or one of `networks`.
    Block {
        cidr: IpNet,
        except: Vec<IpNet>,
    },
    Nodes(LabelSelector),
    /// Which addresses they stand for, only the CNI's DNS proxy knows.
    DomainNames,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PolicyPort {
    /// Both ends are included.
    Range { proto: Proto, first: u16, last: u16 },
    /// A container port of the pod that is called. Only a NetworkPolicy gives its protocol.
    Named { proto: Option<Proto>, name: String },
}

impl fmt::Display for PolicyPort {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Range { proto, first: 1, last: u16::MAX } => write!(out, "any {proto} port"),
            Self::Range { proto, first, last } if first == last => write!(out, "{proto} {first}"),
            Self::Range { proto, first, last } => write!(out, "{proto} {first}-{last}"),
            Self::Named { proto: Some(proto), name } => {
                write!(out, "the {proto} port named {name}")
            }
            Self::Named { proto: None, name } => write!(out, "the port named {name}"),
        }
    }
}

/// All the policies of one namespace, or all that have no namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PolicySet {
    pub policies: Vec<Policy>,
    /// The CNI's own.
    pub foreign: Vec<PolicyName>,
    /// The kinds that the API server has and would not list.
    pub unread: Vec<PolicyKind>,
    /// The latest write or deletion.
    pub changed: Option<Time>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NamespacePolicies {
    pub namespace: String,
    /// `None` if the Namespace could not be read.
    pub labels: Option<Labels>,
    pub set: PolicySet,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterPolicies {
    pub set: PolicySet,
    /// By each node's name, those of its labels that the policies' `nodes` peers test.
    pub node_labels: BTreeMap<String, Labels>,
}

impl ClusterPolicies {
    /// The keys of the node labels that the policies test.
    pub fn node_label_keys(&self) -> impl Iterator<Item = &String> {
        let rules = self.set.policies.iter().flat_map(|it| it.egress.iter().flatten());
        let selectors = rules.flat_map(|rule| &rule.peers).filter_map(|peer| match peer {
            PolicyPeer::Nodes(selector) => Some(selector),
            _ => None,
        });
        selectors.flat_map(|selector| &selector.0).map(|requirement| &requirement.key)
    }
}
