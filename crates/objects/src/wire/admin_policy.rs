//! The policies of `policy.networking.k8s.io`: AdminNetworkPolicy and BaselineAdminNetworkPolicy in `v1alpha1`, and
//! ClusterNetworkPolicy, which replaces both, in `v1alpha2`. They differ only in the tier and in how ports are written.

use ipnet::IpNet;
use serde::{Deserialize, de::IgnoredAny};
use tracer_model::{
    cluster::{
        PodSelector, Policy, PolicyAction, PolicyKind, PolicyName, PolicyPeer, PolicyPort,
        PolicyRule, Tier,
    },
    net::Proto,
};

use super::{Metadata, Protocol, selector::ApiSelector};

structs! { strict
    ApiAdminPolicy {
        api_version: String,
        kind: String,
        metadata: Metadata,
        spec: Option<AdminSpec>,
        status: IgnoredAny
    }
    NamespacedPod { namespace_selector: ApiSelector, pod_selector: ApiSelector }
    PortNumber { protocol: Protocol, port: u16 }
    PortRange { protocol: Protocol, start: u16, end: u16 }
    ProtocolPorts { destination_port: Option<DestinationPort> }
    DestinationPort { number: Option<u16>, range: Option<PortRange> }
    RawPeer {
        namespaces: Option<ApiSelector>,
        pods: Option<NamespacedPod>,
        nodes: Option<ApiSelector>,
        networks: Vec<IpNet>,
        domain_names: Vec<String>
    }
    RawPort {
        port_number: Option<PortNumber>,
        port_range: Option<PortRange>,
        #[serde(alias = "destinationNamedPort")] named_port: Option<String>,
        tcp: Option<ProtocolPorts>,
        udp: Option<ProtocolPorts>,
        sctp: Option<ProtocolPorts>
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AdminSpec {
    tier: Option<Tier>,
    #[serde(default)]
    priority: u16,
    subject: Subject,
    #[serde(default)]
    ingress: Vec<Rule>,
    #[serde(default)]
    egress: Vec<Rule>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    name: Option<String>,
    action: PolicyAction,
    #[serde(alias = "to")]
    from: Vec<Peers>,
    #[serde(default, alias = "protocols")]
    ports: Vec<Port>,
}

/// One entry, whose `networks` may be several.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "RawPeer")]
struct Peers(Vec<PolicyPeer>);

impl TryFrom<RawPeer> for Peers {
    type Error = &'static str;

    fn try_from(raw: RawPeer) -> Result<Self, Self::Error> {
        let in_namespaces =
            raw.namespaces.map(|it| NamespacedPod { namespace_selector: it, ..Default::default() });
        let pods = in_namespaces.into_iter().chain(raw.pods).map(|it| {
            let namespaces = Some(it.namespace_selector.into());
            PolicyPeer::Pods(PodSelector { namespaces, pods: it.pod_selector.into() })
        });
        let block = |cidr: &IpNet| PolicyPeer::Block { cidr: cidr.trunc(), except: Vec::new() };
        let mut all: Vec<_> = pods.chain(raw.networks.iter().map(block)).collect();
        all.extend(raw.nodes.map(|it| PolicyPeer::Nodes(it.into())));
        all.extend((!raw.domain_names.is_empty()).then_some(PolicyPeer::DomainNames));
        if all.is_empty() {
            return Err("a peer needs namespaces, pods, nodes, networks or domainNames");
        }
        Ok(Self(all))
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Peers")]
struct Subject(PodSelector);

impl TryFrom<Peers> for Subject {
    type Error = &'static str;

    fn try_from(peers: Peers) -> Result<Self, Self::Error> {
        match &peers.0[..] {
            [PolicyPeer::Pods(selector)] => Ok(Self(selector.clone())),
            _ => Err("a subject is either namespaces or pods"),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "RawPort")]
struct Port(PolicyPort);

impl TryFrom<RawPort> for Port {
    type Error = &'static str;

    fn try_from(raw: RawPort) -> Result<Self, Self::Error> {
        let range = |proto, (first, last)| PolicyPort::Range { proto, first, last };
        let by_protocol = [(Proto::TCP, raw.tcp), (Proto::UDP, raw.udp), (Proto::SCTP, raw.sctp)];
        let by_protocol = by_protocol.into_iter().find_map(|(proto, ports)| {
            let DestinationPort { number, range: span } =
                ports?.destination_port.unwrap_or_default();
            let ends = number.map(|it| (it, it)).or(span.map(|it| (it.start, it.end)));
            Some(range(proto, ends.unwrap_or((1, u16::MAX))))
        });
        (raw.port_number.map(|it| range(it.protocol.into(), (it.port, it.port))))
            .or(raw.port_range.map(|it| range(it.protocol.into(), (it.start, it.end))))
            .or(raw.named_port.map(|name| PolicyPort::Named { proto: None, name }))
            .or(by_protocol)
            .map(Self)
            .ok_or("it names no port and no protocol")
    }
}

impl ApiAdminPolicy {
    /// `None` if it lacks its spec, or is a ClusterNetworkPolicy with no tier.
    pub fn into_policy(self, kind: PolicyKind) -> Option<Policy> {
        let AdminSpec { tier, priority, subject, ingress, egress } = self.spec?;
        let rule = |Rule { name, action, from, ports }| PolicyRule {
            name,
            action,
            peers: from.into_iter().flat_map(|it| it.0).collect(),
            ports: ports.into_iter().map(|it| it.0).collect(),
        };
        let rules = |all: Vec<Rule>| (!all.is_empty()).then(|| all.into_iter().map(rule).collect());
        Some(Policy {
            name: PolicyName { kind, namespace: None, name: self.metadata.name },
            tier: match kind {
                PolicyKind::AdminNetworkPolicy => Tier::Admin,
                PolicyKind::BaselineAdminNetworkPolicy => Tier::Baseline,
                _ => tier.filter(|it| *it != Tier::NetworkPolicy)?,
            },
            priority,
            subject: subject.0,
            ingress: rules(ingress),
            egress: rules(egress),
        })
    }
}
