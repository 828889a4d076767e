//! Every cause that viptrace can name, its code, and what makes two cases of it the same.

use std::{net::IpAddr, sync::Arc};

use ipnet::IpNet;
use strum::{EnumDiscriminants, EnumIter};

use super::{change::Change, code::Code, detail::*, witness::Witness};
use crate::{
    cluster::{self, ObjectName, ServicePort},
    decision::Engine,
    named::{NamedEndpoint, NamedLink, NamedNode, NamedRoute, Setting},
    net::{Direction, Endpoint, IfIndex, Mac, Tuple},
    record::RouteKind,
    rule::{Explanation, Trail},
};

/// A cause holds what its [`Witness`] does not.
#[derive(Clone, Debug, PartialEq, EnumDiscriminants)]
#[strum_discriminants(name(CauseKind), derive(EnumIter, PartialOrd, Ord, Hash))]
pub enum Cause {
    // Bridges and NAT.
    ReplyNotTranslated {
        reply: Tuple,
        bypass: Bypass,
        client_reset: bool,
    },
    HairpinOff {
        bridge: NamedLink,
        port: NamedLink,
        promiscuous: bool,
    },
    HairpinNotMasqueraded,
    Duplicated {
        receiver: NamedEndpoint,
        copies: u8,
        promiscuous_bridge: Option<String>,
    },

    // Services and rules.
    NoEndpoints {
        service: String,
        shown_by: EmptyService,
        endpoints: Vec<cluster::Endpoint>,
    },
    /// The proxy's mode decides how such a call ends, and so which code it has.
    NoSuchPort {
        service: ObjectName,
        ports: Vec<ServicePort>,
        code: Code,
        rule: Option<Arc<Explanation>>,
    },
    ExemptFromNat {
        service: ObjectName,
    },
    Rule(Arc<Explanation>),
    /// Netfilter dropped it, on the node or in a pod, by no rule that can be read.
    UnreadRule,
    RemoteFirewall(NamedNode),

    // Conntrack.
    InvalidDropped {
        why: Invalidity,
        objection: Option<Arc<str>>,
        rule: Option<Arc<Explanation>>,
    },
    InvalidReply {
        reply: Tuple,
        expected: Tuple,
        objection: Option<Arc<str>>,
        liberal: Setting,
    },
    TableFull {
        count: Setting,
        limit: Setting,
    },
    PortsExhausted {
        wanted: Tuple,
        ports: (u16, u16),
        taken: Option<u32>,
        snat: Option<Trail>,
    },
    InsertRace {
        wanted: Tuple,
        has_snat: bool,
        snat: Option<Trail>,
    },
    EntryExpired {
        went_on_as: Tuple,
        timeout: Setting,
    },
    EntryStale {
        engine: Engine,
        offered: Vec<Endpoint>,
    },

    // Routing.
    ForwardingOff(Setting),
    Unroutable {
        to: IpAddr,
        kind: Option<RouteKind>,
        route: NamedRoute,
    },
    RemoteUnroutable {
        from: IpAddr,
        to: IpAddr,
        route: NamedRoute,
    },
    /// `at` is the machine where it ran out, unless that is this node.
    TtlExpired {
        at: Option<IpAddr>,
        to: IpAddr,
        route: NamedRoute,
    },
    LocalhostSource(Setting),
    TunnelSourceGone {
        tunnel: NamedLink,
        source: IpAddr,
    },
    TunnelRemoteUnroutable {
        tunnel: NamedLink,
        remote: IpAddr,
        route: NamedRoute,
    },
    PodRouteDiverted {
        priority: u32,
        taken: NamedRoute,
        bypassed: NamedRoute,
        pods: IpNet,
    },
    PodRouteMissing {
        taken: NamedRoute,
        expected: ExpectedRoute,
    },
    ReversePath {
        link: NamedLink,
        back: NamedRoute,
        own: Setting,
        all: Setting,
    },

    // Links and delivery.
    NeighbourTableFull,
    NeighbourSilent {
        address: IpAddr,
        place: NeighbourPlace,
        role: NeighbourRole,
    },
    /// `bridge` is the pod's bridge, with whether that has an address for the pod to route by.
    GatewaySilent {
        pod: NamedLink,
        bridge: Option<(String, bool)>,
    },
    TooBig(Bottleneck),
    /// Full-size packets vanish after they leave by this link.
    MtuBlackHole {
        link: NamedLink,
        mtu: u32,
        small_ones_answered: bool,
    },
    /// Full-size packets vanish before they come in by this link.
    MtuGap {
        link: NamedLink,
        mtu: u32,
        missing: u32,
    },
    PortClosed {
        found_no_socket: bool,
        note: Option<PortNote>,
    },
    KernelDrop(DropNote),

    // Silence.
    OutsidePodNetwork {
        networks: Vec<IpNet>,
        route: NamedRoute,
        pod: Option<PodPlacement>,
    },
    NotMasqueraded {
        skipped: Option<Trail>,
        hint: Option<SilenceHint>,
    },
    /// There is no peer for a tunnel whose outer packets are not read.
    TunnelSilent {
        peer: Option<NamedNode>,
        fault: Option<TunnelFault>,
    },
    NoReply {
        receiver: NamedEndpoint,
        hint: Option<SilenceHint>,
        answers_others: bool,
    },
    /// Another node's trace shows where the packet was lost. `guess` is what one node alone inferred.
    NeverArrived {
        packet: Box<MissingPacket>,
        guess: Box<Cause>,
    },

    /// `count` is how often the same thing has changed during the trace.
    NodeChanged {
        change: Change,
        count: u32,
    },
}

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
    Rule(Box<Trail>),
    /// The kernel's name for a drop, and the pod's link if it was inside a pod.
    Drop(Option<String>, Option<IfIndex>),
    Between(Code, String, String),
    /// One of a cause's few forms, or a policy rule's priority.
    Number(u32),
}

impl Cause {
    pub fn kind(&self) -> CauseKind {
        self.into()
    }

    pub fn code(&self) -> Code {
        use Cause::*;
        match self {
            ReplyNotTranslated { .. } => Code::ReplyNotTranslated,
            HairpinOff { .. } => Code::HairpinBlocked,
            HairpinNotMasqueraded => Code::HairpinNotMasqueraded,
            Duplicated { .. } => Code::DuplicateDelivery,
            NoEndpoints { .. } => Code::NoEndpoints,
            NoSuchPort { code, .. } => *code,
            Rule(_) | UnreadRule | RemoteFirewall(_) => Code::RuleDrop,
            InvalidDropped { .. } | InvalidReply { .. } => Code::ConntrackInvalid,
            TableFull { .. } => Code::ConntrackFull,
            PortsExhausted { .. } | InsertRace { .. } => Code::ConntrackInsertFailed,
            EntryExpired { .. } | EntryStale { .. } => Code::ConntrackStale,
            ForwardingOff(_) => Code::ForwardingDisabled,
            Unroutable { .. } | RemoteUnroutable { .. } | TtlExpired { .. } => Code::NoRoute,
            LocalhostSource(_) | TunnelSourceGone { .. } => Code::NoRoute,
            TunnelRemoteUnroutable { .. } => Code::NoRoute,
            PodRouteDiverted { .. } | PodRouteMissing { .. } => Code::NoRoute,
            ReversePath { .. } => Code::ReversePathFilter,
            NeighbourTableFull | NeighbourSilent { .. } => Code::NeighbourFailed,
            GatewaySilent { .. } => Code::NeighbourFailed,
            TooBig(_) | MtuBlackHole { .. } | MtuGap { .. } => Code::MtuExceeded,
            PortClosed { .. } => Code::PortClosed,
            KernelDrop(_) => Code::KernelDrop,
            OutsidePodNetwork { .. } => Code::EndpointOutsidePodNetwork,
            NotMasqueraded { .. } => Code::NotMasqueraded,
            TunnelSilent { .. } => Code::TunnelNoReply,
            NoReply { .. } | ExemptFromNat { .. } => Code::NoReply,
            NeverArrived { guess, .. } => guess.code(),
            NodeChanged { .. } => Code::NodeAddressChanged,
        }
    }

    pub fn subject(&self, witness: &Witness) -> Subject {
        use Cause::*;
        let out_link = Subject::Link(witness.out_link.as_ref().map(|link| link.index));
        match self {
            ReplyNotTranslated { bypass, .. } => match bypass {
                Bypass::Untracked => Subject::Number(0),
                Bypass::OtherEntry => Subject::Number(1),
                Bypass::Bridge { name, .. } => Subject::Name(name.clone()),
            },
            InvalidDropped { why, .. } => Subject::Number(match why {
                Invalidity::Malformed => 0,
                Invalidity::OneSided => 1,
                Invalidity::NoEntry | Invalidity::OutOfWindow(_) => 2,
            }),
            InsertRace { has_snat, .. } => Subject::Number(u32::from(*has_snat)),
            PodRouteDiverted { priority, .. } => Subject::Number(*priority),
            HairpinOff { bridge: link, .. }
            | TunnelSourceGone { tunnel: link, .. }
            | ReversePath { link, .. }
            | GatewaySilent { pod: link, .. }
            | TooBig(Bottleneck::Link { link, .. } | Bottleneck::Beyond(Some(link)))
            | MtuBlackHole { link, .. }
            | MtuGap { link, .. } => Subject::Link(Some(link.index)),
            Duplicated { .. } | NotMasqueraded { .. } | TunnelSilent { peer: None, .. } => out_link,
            RemoteFirewall(NamedNode { address, .. })
            | TunnelSilent { peer: Some(NamedNode { address, .. }), .. }
            | RemoteUnroutable { from: address, .. }
            | TtlExpired { to: address, .. }
            | TunnelRemoteUnroutable { remote: address, .. }
            | NeighbourSilent { address, .. }
            | TooBig(Bottleneck::Remote { from: address, .. }) => Subject::Address(*address),
            HairpinNotMasqueraded => Subject::Address(witness.tuple.dst),
            // A client's port is another for each connection.
            NoReply { receiver, .. } if witness.direction == Direction::Reply => {
                Subject::Address(receiver.at.address)
            }
            NoReply { receiver, .. } => Subject::Endpoint(receiver.at),
            NoSuchPort { .. } | OutsidePodNetwork { .. } => Subject::Endpoint(witness.service.at),
            PortClosed { .. } => Subject::Endpoint(witness.backend.at),
            PortsExhausted { wanted, .. } => Subject::Endpoint(wanted.destination()),
            EntryStale { .. } => Subject::Backend(witness.service.at, witness.backend.at),
            NoEndpoints { service, .. } => Subject::Name(service.clone()),
            ExemptFromNat { service } => Subject::Name(service.to_string()),
            ForwardingOff(setting) => Subject::Name(setting.name.clone()),
            Unroutable { route, .. } => Subject::Network(route.route.as_ref().map(|it| it.to)),
            // One rule is one cause, by whichever jumps a packet came to it.
            Rule(rule) => {
                Subject::Rule(Box::new(Trail { jumps: Vec::new(), ..rule.trail.clone() }))
            }
            UnreadRule | KernelDrop(_) => witness.drop_subject().unwrap_or(Subject::Node),
            NeverArrived { packet, guess } => {
                Subject::Between(guess.code(), packet.from.clone(), packet.to.clone())
            }
            InvalidReply { .. } | TableFull { .. } | EntryExpired { .. } | LocalhostSource(_) => {
                Subject::Node
            }
            PodRouteMissing { .. } | NeighbourTableFull | TooBig(_) | NodeChanged { .. } => {
                Subject::Node
            }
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
