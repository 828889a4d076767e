//! A cause's code, and what makes two cases of it the same.

use std::{
    mem::{Discriminant, discriminant},
    net::IpAddr,
};

use ipnet::IpNet;

use super::{
    cause::{Cause, CauseKind},
    code::Code,
    detail::*,
    failure::{Failure, Prediction},
    request::TlsFault,
    witness::Witness,
};
use crate::{
    decision::Engine,
    named::NamedNode,
    net::{Direction, Endpoint, IfIndex, Mac},
    packet::Rcode,
    record::{EPERM, FlowAuthor, IpsecFault, OvsEnd, OvsVerdict},
    rule::RulePath,
};

/// What a cause is about. Cases of one kind of cause with the same subject are one finding.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Subject {
    Node,
    Link(Option<IfIndex>),
    Address(IpAddr),
    Mac(Mac),
    Endpoint(Endpoint),
    Backend(Endpoint, Endpoint),
    Network(Option<IpNet>),
    /// A service, a sysctl or a bridge.
    Name(String),
    Rule(Box<RulePath>),
    /// A bridge, a table, and the priority and match of a flow there.
    OpenFlow(String, u8, Option<(u16, String)>),
    /// The kernel's name for a drop, and the pod's interface if it was inside a pod.
    Drop(Option<String>, Option<IfIndex>),
    /// Programs by their names, the reason that they gave, and the backend that they keep callers from.
    Programs(Vec<String>, Option<u8>, Endpoint),
    /// The pod's interface, unless the node called, and the error that the caller got.
    Errno(Option<IfIndex>, i32),
    /// A resolver and its response code.
    Answer(IpAddr, Rcode),
    /// A code, and the nodes between which packets vanish.
    Between(Code, String, String),
    /// How the model has calls fail, the pod that they fail in, and what they fail by.
    Predicted(Discriminant<Failure>, Option<String>, Box<Subject>),
    /// A service, and how its handshakes fail.
    Tls(Endpoint, Discriminant<TlsFault>),
    /// One of a cause's few forms, or an ip rule's priority.
    Number(u32),
    /// The objects account for it, whatever became of each packet.
    Object(Box<super::ObjectSubject>),
}

impl Cause {
    pub fn kind(&self) -> CauseKind {
        self.into()
    }

    pub fn code(&self) -> Code {
        use Cause::*;
        match self {
            ReplyNotTranslated { .. } => Code::ReplyNotTranslated,
            ReturnedWithOwnSource { .. } => Code::HairpinNotMasqueraded,
            Duplicated { .. } => Code::DuplicateDelivery,
            NoEndpoints { .. } => Code::NoEndpoints,
            NoSuchPort { code, .. } => *code,
            Rule(_) | UnreadRule | RemoteFirewall(_) | PodNotProgrammed { .. } => Code::RuleDrop,
            OvsDrop(verdict)
                if matches!(verdict.author, Some(FlowAuthor::EmptyLoadBalancer(_))) =>
            {
                Code::NoEndpoints
            }
            OvsDrop(verdict) if verdict.end == OvsEnd::Unresolved => Code::NeighbourFailed,
            OvsDrop(_) | UnreadFlow(_) => Code::RuleDrop,
            BpfDrop { .. } | CallDenied { .. } => Code::ProgramDrop,
            UpcallLost(_) | Ipsec(_) => Code::KernelDrop,
            WireGuard { fault: WireGuardFault::NoPeer | WireGuardFault::NoEndpoint, .. } => {
                Code::NoRoute
            }
            WireGuard { .. } => Code::TunnelNoReply,
            TunnelPacketDropped { drop, .. } if drop.dropped.engine() == Engine::Netfilter => {
                Code::RuleDrop
            }
            TunnelPacketDropped { .. } => Code::KernelDrop,
            InvalidDropped { .. } | InvalidReply { .. } => Code::ConntrackInvalid,
            TableFull { .. } => Code::ConntrackFull,
            PortsExhausted { .. } | InsertRace { .. } => Code::ConntrackInsertFailed,
            EntryExpired { .. } | EntryStale { .. } => Code::ConntrackStale,
            RemoteUnroutable { .. } | TtlExpired { .. } | RuleShadowed { .. } => Code::NoRoute,
            RateLimited { .. } => Code::RateLimited,
            AcceptQueueFull { .. } => Code::AcceptQueueFull,
            PodRedirect { .. } => Code::PodRedirect,
            NoFreePort { .. } => Code::NoFreePort,
            CallFailed { error: EPERM, .. } => Code::KernelDrop,
            CallFailed { .. } => Code::NoRoute,
            ConnectionReset(_) => Code::ConnectionReset,
            RequestUnanswered(_) => Code::RequestUnanswered,
            ConnectionClosed(_) | ProxyHeader { .. } => Code::ConnectionClosed,
            Tls(_) => Code::TlsError,
            HttpError { .. } => Code::HttpError,
            IdleTimeout { .. } | ClosedWhenIdle { .. } => Code::IdleTimeout,
            PacketLoss { .. } => Code::PacketLoss,
            DnsFailure(_) | DnsIgnored { .. } => Code::DnsError,
            SearchPath { .. } => Code::DnsSearchPath,
            NeighbourTableFull | NeighbourSilent { .. } => Code::NeighbourFailed,
            GatewaySilent { .. } => Code::NeighbourFailed,
            AddressNotAnnounced(_) => Code::AddressNotAnnounced,
            DuplicateAddress(_) => Code::DuplicateAddress,
            TooBig(_) | MtuBlackHole { .. } | MtuGap { .. } => Code::MtuExceeded,
            PortClosed { .. } => Code::PortClosed,
            KernelDrop(_) => Code::KernelDrop,
            OutsidePodNetwork { .. } => Code::EndpointOutsidePodNetwork,
            TunnelSilent { .. } => Code::TunnelNoReply,
            NoReply { .. } => Code::NoReply,
            NeverArrived { guess, .. } => guess.code(),
            Predicted(prediction) => prediction.failure.code(),
            OfCulprit(code, _) | Declared(code, _) => *code,
            NameNotFound(_) => Code::NameNotFound,
            Simulated(failure) => failure.code,
            NodeChanged { .. } => Code::NodeAddressChanged,
        }
    }

    /// Whether it holds running totals, so that its latest case replaces the first in a finding.
    pub fn has_running_totals(&self) -> bool {
        matches!(self, Self::PacketLoss { .. } | Self::SearchPath { .. })
    }

    pub fn subject(&self, witness: &Witness) -> Subject {
        use Cause::*;
        let [service, backend] = [witness.service.at, witness.backend.at].map(Subject::Endpoint);
        let out_link = Subject::Link(witness.out_link.as_ref().map(|link| link.index));
        match self {
            ReplyNotTranslated { bypass, .. } => match bypass {
                Bypass::Untracked => Subject::Number(0),
                Bypass::OtherEntry => Subject::Number(1),
                Bypass::Ovs => Subject::Number(2),
                Bypass::Programs(_) => Subject::Number(3),
                Bypass::NoReceiveHook => Subject::Number(4),
                Bypass::Unknown { .. } => Subject::Number(5),
                Bypass::OtherSource => backend,
                Bypass::Bridge { name, .. } => Subject::Name(name.clone()),
            },
            InvalidDropped { why, .. } => Subject::Number(match why {
                Invalidity::Malformed => 0,
                Invalidity::OneSided => 1,
                Invalidity::NoEntry | Invalidity::OutOfWindow(_) => 2,
            }),
            InsertRace { has_snat, .. } => Subject::Number(u32::from(*has_snat)),
            RuleShadowed { taken, .. } => {
                Subject::Number(taken.rule.as_ref().map_or(0, |it| it.priority))
            }
            DnsFailure(rcode) => Subject::Answer(witness.service.at.address, *rcode),
            DnsIgnored { .. } | IdleTimeout { .. } | CallDenied { .. } => service,
            ClosedWhenIdle { .. } | ProxyHeader { .. } => service,
            ConnectionClosed(_) | HttpError { .. } => backend,
            Tls(fault) => Subject::Tls(witness.service.at, discriminant(fault)),
            AcceptQueueFull { .. } | ConnectionReset(_) | RequestUnanswered(_) => backend,
            NoFreePort { pod: link, .. } | PodNotProgrammed { link, .. } => {
                Subject::Link(link.as_ref().map(|link| link.index))
            }
            CallFailed { pod, error } => Subject::Errno(pod.as_ref().map(|it| it.index), *error),
            SearchPath { .. } | UnreadFlow(_) | UpcallLost(_) => Subject::Node,
            OvsDrop(verdict) if verdict.end == OvsEnd::Unresolved => {
                Subject::Address(witness.tuple.dst)
            }
            OvsDrop(verdict) => ovs_subject(verdict),
            // Every pod has a copy of its own of a program, and one policy is behind the drops on all their interfaces.
            BpfDrop { drop, .. } => {
                let names = drop.programs.iter().map(|program| program.name.clone()).collect();
                Subject::Programs(names, drop.cilium.map(|it| it.reason), witness.backend.at)
            }

            WireGuard { route, .. } => match route.peer.and_then(|peer| peer.endpoint) {
                Some(endpoint) => Subject::Address(endpoint.ip()),
                None => Subject::Link(Some(route.link)),
            },
            Ipsec(IpsecFault::NoState { policy, .. } | IpsecFault::Blocked(policy)) => {
                Subject::Network(Some(policy.to))
            }
            Ipsec(IpsecFault::Unencrypted(policy)) => Subject::Network(Some(policy.from)),
            Ipsec(IpsecFault::NoPolicy { peer }) => Subject::Address(*peer),
            Ipsec(_) => Subject::Address(witness.wire().src),
            TunnelPacketDropped { drop, .. } => Subject::Address(drop.peer()),
            RateLimited { link, .. }
            | PodRedirect { pod: link, .. }
            | GatewaySilent { pod: link, .. }
            | TooBig(Bottleneck::Link { link, .. } | Bottleneck::Beyond(Some(link)))
            | MtuBlackHole { link, .. }
            | MtuGap { link, .. } => Subject::Link(Some(link.index)),
            Duplicated { .. } | TunnelSilent { peer: None, .. } => out_link,
            RemoteFirewall(NamedNode { address, .. })
            | PacketLoss { peer: NamedNode { address, .. }, .. }
            | TunnelSilent { peer: Some(NamedNode { address, .. }), .. }
            | RemoteUnroutable { from: address, .. }
            | TtlExpired { to: address, .. }
            | NeighbourSilent { address, .. }
            | TooBig(Bottleneck::Remote { from: address, .. }) => Subject::Address(*address),
            AddressNotAnnounced(requests) => Subject::Address(requests.address),
            DuplicateAddress(conflict) => Subject::Address(conflict.address),
            ReturnedWithOwnSource { path, .. } => Subject::Endpoint(path.left_as.destination()),
            // A client's port is another for each connection.
            NoReply { receiver, .. } if witness.direction == Direction::Reply => {
                Subject::Address(receiver.at.address)
            }
            NoReply { receiver, .. } => Subject::Endpoint(receiver.at),
            Predicted(prediction) => predicted_subject(prediction, witness),
            OfCulprit(..) | Simulated(_) | NoSuchPort { .. } | OutsidePodNetwork { .. } => service,
            PortClosed { .. } => backend,
            PortsExhausted { wanted, .. } => Subject::Endpoint(wanted.destination()),
            EntryStale { .. } => Subject::Backend(witness.service.at, witness.backend.at),
            NoEndpoints { service, .. } => Subject::Name(service.clone()),
            // One rule is one cause, by whichever jumps a packet came to it.
            Rule(rule) => {
                Subject::Rule(Box::new(RulePath { jumps: Vec::new(), ..rule.rule_path.clone() }))
            }
            UnreadRule | KernelDrop(_) => witness.drop_subject().unwrap_or(Subject::Node),
            NeverArrived { packet, guess } => {
                Subject::Between(guess.code(), packet.from.clone(), packet.to.clone())
            }
            InvalidReply { .. } | TableFull { .. } | EntryExpired { .. } => Subject::Node,
            NeighbourTableFull => Subject::Node,
            TooBig(_) | NodeChanged { .. } | Declared(..) => Subject::Node,
            NameNotFound(lookup) => Subject::Name(lookup.name.clone()),
        }
    }
}

fn predicted_subject(prediction: &Prediction, witness: &Witness) -> Subject {
    use Failure::*;
    let Prediction { pod, failure, network, .. } = prediction;
    let subject = match failure {
        _ if pod.is_some() => Subject::Node,
        NoRoute { .. } | Misrouted { .. } => Subject::Network(*network),
        ReversePath { link, .. } | TunnelSourceGone { link, .. } => Subject::Name(link.clone()),
        TtlExpired { to } | RoutingLoop { to } | ForeignSource(to) => Subject::Address(*to),
        NotMasqueraded(_) => Subject::Link(witness.out_link.as_ref().map(|link| link.index)),
        NotForwarding { .. } | MartianLoopback | Hairpin { .. } => Subject::Node,
        _ => Subject::Endpoint(witness.service.at),
    };
    Subject::Predicted(
        discriminant(failure),
        pod.as_ref().map(|it| it.link.clone()),
        Box::new(subject),
    )
}

/// An ACL or a load balancer is one cause, however many flows are made of it.
fn ovs_subject(verdict: &OvsVerdict) -> Subject {
    match &verdict.author {
        Some(FlowAuthor::Acl(acl)) => Subject::Name(acl.matches.clone()),
        Some(FlowAuthor::EmptyLoadBalancer(balancer)) => Subject::Endpoint(balancer.address),
        None => {
            let flow = verdict.flow.as_ref().map(|flow| (flow.priority, flow.matches.clone()));
            Subject::OpenFlow(verdict.bridge.clone(), verdict.table, flow)
        }
    }
}

impl Witness {
    /// The same for packets that were dropped in the same place with the same reason.
    pub fn drop_subject(&self) -> Option<Subject> {
        let super::LastSeen::Dropped { dropped, link } = &self.last_seen else { return None };
        let name = dropped.reason.as_ref().or(dropped.function.as_ref());
        Some(Subject::Drop(name.cloned(), link.as_ref().map(|link| link.index)))
    }
}
