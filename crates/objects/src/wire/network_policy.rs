//! `networking.k8s.io/v1` NetworkPolicy.
//!
//! A misspelt field would turn a rule into one that allows everything. So these types are strict, as `kubectl apply` is.

use ipnet::IpNet;
use serde::{Deserialize, de::IgnoredAny};
use tracer_model::cluster::{
    PodSelector, Policy, PolicyAction, PolicyKind, PolicyName, PolicyPeer, PolicyPort, PolicyRule,
    PortRef, Tier,
};

use super::{IntOrString, Metadata, Protocol, selector::ApiSelector};

structs! { strict
    ApiNetworkPolicy {
        api_version: String,
        kind: String,
        metadata: Metadata,
        spec: NetworkPolicySpec,
        status: IgnoredAny
    }
    NetworkPolicySpec {
        pod_selector: ApiSelector,
        policy_types: Vec<PolicyType>,
        ingress: Vec<IngressRule>,
        egress: Vec<EgressRule>
    }
    IngressRule { from: Vec<Peer>, ports: Vec<Port> }
    EgressRule { to: Vec<Peer>, ports: Vec<Port> }
    RawPeer {
        pod_selector: Option<ApiSelector>,
        namespace_selector: Option<ApiSelector>,
        ip_block: Option<IpBlock>
    }
    RawPort { protocol: Protocol, port: Option<IntOrString>, end_port: Option<u16> }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct IpBlock {
    cidr: IpNet,
    #[serde(default)]
    except: Vec<IpNet>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub enum PolicyType {
    Ingress,
    Egress,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "RawPeer")]
pub struct Peer(PolicyPeer);

impl TryFrom<RawPeer> for Peer {
    type Error = &'static str;

    fn try_from(raw: RawPeer) -> Result<Self, Self::Error> {
        Ok(Self(match (raw.ip_block, raw.pod_selector, raw.namespace_selector) {
            (Some(IpBlock { cidr, except }), None, None) => PolicyPeer::Block {
                cidr: cidr.trunc(),
                except: except.iter().map(IpNet::trunc).collect(),
            },
            (Some(_), ..) => return Err("a peer with an ipBlock can have no selector"),
            (None, None, None) => {
                return Err(
                    "a peer needs a podSelector, a namespaceSelector or an ipBlock; {} selects all",
                );
            }
            (None, pods, namespaces) => PolicyPeer::Pods(PodSelector {
                namespaces: namespaces.map(Into::into),
                pods: pods.unwrap_or_default().into(),
            }),
        }))
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "RawPort")]
pub struct Port(PolicyPort);

impl TryFrom<RawPort> for Port {
    type Error = &'static str;

    fn try_from(raw: RawPort) -> Result<Self, Self::Error> {
        let proto = raw.protocol.into();
        Ok(Self(match (raw.port.map(PortRef::from), raw.end_port) {
            (None, None) => PolicyPort::Range { proto, first: 1, last: u16::MAX },
            (Some(PortRef::Name(name)), None) => PolicyPort::Named { proto: Some(proto), name },
            (Some(PortRef::Number(first)), last) if last.is_none_or(|it| it >= first) => {
                PolicyPort::Range { proto, first, last: last.unwrap_or(first) }
            }
            _ => return Err("endPort needs a port that is a number, and no greater"),
        }))
    }
}

impl From<ApiNetworkPolicy> for Policy {
    fn from(ApiNetworkPolicy { metadata, spec, .. }: ApiNetworkPolicy) -> Self {
        let NetworkPolicySpec { pod_selector, mut policy_types, ingress, egress } = spec;
        // `SetDefaults_NetworkPolicy`, which a manifest has yet to go through.
        if policy_types.is_empty() {
            policy_types.push(PolicyType::Ingress);
            policy_types.extend((!egress.is_empty()).then_some(PolicyType::Egress));
        }
        let rule = |peers: Vec<Peer>, ports: Vec<Port>| PolicyRule {
            name: None,
            action: PolicyAction::Allow,
            peers: peers.into_iter().map(|it| it.0).collect(),
            ports: ports.into_iter().map(|it| it.0).collect(),
        };
        let ingress = ingress.into_iter().map(|it| rule(it.from, it.ports));
        let egress = egress.into_iter().map(|it| rule(it.to, it.ports));
        Self {
            name: PolicyName {
                kind: PolicyKind::NetworkPolicy,
                namespace: Some(metadata.namespace),
                name: metadata.name,
            },
            tier: Tier::NetworkPolicy,
            priority: 0,
            subject: PodSelector { namespaces: None, pods: pod_selector.into() },
            ingress: policy_types.contains(&PolicyType::Ingress).then(|| ingress.collect()),
            egress: policy_types.contains(&PolicyType::Egress).then(|| egress.collect()),
        }
    }
}
