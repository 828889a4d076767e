//! An exchange that came to harm, as the detectors see it.

use std::{net::IpAddr, sync::Arc, time::Duration};

use tracer_model::{
    cluster::Service,
    decision::Engine,
    facts::{Facts, RouteLookup, RouteQuery},
    finding::{IcmpReport, LastSeen, Outcome, Severity, Witness},
    named::{NamedLink, NamedRoute},
    net::{Direction, IfIndex, Tuple},
    packet::IcmpMeaning,
    record::{BpfProgram, CallState, Hook, Listener, Namespace},
    rule::RulePath,
};

use crate::{
    candidate::Candidate,
    diagnosis::Diagnosis,
    exchange::{Exchange, Harm, Symptoms},
    flow::{Disposition, Flow, FlowEnds, Hop, PacketDrop},
    ids::NodeId,
};

pub(super) type Detector = fn(&Case) -> Option<Candidate>;

pub(crate) struct Case<'a> {
    pub exchange: &'a Exchange,
    pub harm: Harm,
    pub flow: &'a Flow,
    pub facts: &'a Facts,
    /// A pod's own address has been answered from outside the cluster.
    pub pods_are_routable: bool,
}

impl<'a> Case<'a> {
    pub(crate) fn ends(&self) -> &'a FlowEnds {
        &self.exchange.ends
    }

    /// The packet that was dropped, or else the one that went unanswered.
    pub(crate) fn packet(&self) -> &'a Hop {
        self.exchange.witness()
    }

    /// Whether that packet goes from the client to the server.
    pub(crate) fn is_request(&self) -> bool {
        self.packet().direction == Direction::Original
    }

    /// Whether the server has answered anything in the flow.
    pub(crate) fn is_answered(&self) -> bool {
        self.flow.progress.answered
    }

    /// The Kubernetes service that was called.
    pub(crate) fn service(&self) -> Option<&'a Service> {
        self.facts.service_at(self.ends().service())
    }

    pub(crate) fn symptoms(&self) -> Option<&'a Symptoms> {
        self.exchange.symptoms.as_deref()
    }

    /// The drop of that packet, on the node or inside a pod. A receiver's drop of a duplicate is none.
    pub(crate) fn drop(&self) -> Option<&'a PacketDrop> {
        let is_symptom = self.exchange.deciding_drop().is_some();
        self.packet().packet_drop().filter(|drop| is_symptom || !drop.at_receiver)
    }

    /// A drop by the node itself, while it forwards.
    pub(crate) fn node_drop(&self) -> Option<&'a PacketDrop> {
        self.drop().filter(|drop| drop.is_by_node())
    }

    pub(crate) fn node_drop_by(&self, engine: Engine) -> Option<&'a PacketDrop> {
        self.node_drop().filter(|drop| drop.decision.engine == engine)
    }

    pub(crate) fn icmp(&self) -> Option<IcmpReport> {
        self.symptoms()?.icmp
    }

    /// An ICMP error from another machine, about a packet that was not seen to be dropped here.
    pub(crate) fn remote_icmp(&self) -> Option<(IpAddr, IcmpMeaning)> {
        let icmp = self.icmp()?;
        if self.facts.is_local(icmp.from) || self.drop().is_some() || self.is_in_ovs() {
            return None;
        }
        Some((icmp.from, icmp.error.meaning))
    }

    /// Whether the packet was in a tunnel where it failed. An ICMP error says so by what it quotes.
    pub(crate) fn failed_in_tunnel(&self) -> bool {
        match self.icmp() {
            Some(icmp) if self.node_drop().is_none() && !icmp.error.about_tunnel => false,
            _ => self.packet().tunnel.is_some(),
        }
    }

    /// The address that the packet did not get to.
    pub(crate) fn unreached(&self) -> IpAddr {
        if self.failed_in_tunnel() { self.wire().dst } else { self.packet().tuple.dst }
    }

    /// The interface that the packet left by, if it went unanswered and nothing more is known of it.
    pub(crate) fn left_by(&self) -> Option<IfIndex> {
        match self.packet().disposition {
            Disposition::Left(link) if self.harm == Harm::Unanswered => Some(link),
            _ => None,
        }
    }

    /// Whether the packet went into Open vSwitch, and was not seen again.
    pub(crate) fn is_in_ovs(&self) -> bool {
        matches!(self.packet().disposition, Disposition::Inside) && self.packet().is_in_ovs
    }

    /// The programs that had the packet after it was last seen, if it never left.
    pub(crate) fn last_programs(&self) -> Vec<BpfProgram> {
        let packet = self.packet();
        let (Disposition::Inside, None) = (&packet.disposition, packet.out_link) else {
            return Vec::new();
        };
        self.facts.programs_at(packet.in_link, Hook::AFTER_INGRESS)
    }

    /// [`Self::left_by`], if it was the node's routes that chose that interface.
    pub(crate) fn routed_out_by(&self) -> Option<IfIndex> {
        let is_steered = self.packet().is_steered_by_ovs || self.packet().is_redirected;
        self.left_by().filter(|_| !is_steered || self.packet().tunnel.is_some())
    }

    /// Whether the other end has been heard from since the exchange opened.
    pub(crate) fn receiver_is_alive(&self) -> bool {
        let direction = self.packet().direction.opposite();
        self.flow.progress.has_heard_since(direction, self.exchange.opened)
            || self.exchange.other_answer.is_some()
    }

    /// Whether a request went where its address leads and found nothing there, as opposed to being
    /// stopped on the way. Only then can the address itself be at fault.
    pub(crate) fn found_nobody(&self) -> bool {
        if !self.is_request()
            || self.receiver_is_alive()
            || self.unsent().is_some()
            || self.is_in_ovs()
            || !self.last_programs().is_empty()
        {
            return false;
        }
        let Some(drop) = self.drop() else {
            let meaning = self.icmp().map(|icmp| icmp.error.meaning);
            let was_stopped =
                matches!(meaning, Some(IcmpMeaning::TooBig { .. } | IcmpMeaning::Prohibited));
            return matches!(self.harm, Harm::Unanswered | Harm::Refused) && !was_stopped;
        };
        match drop.decision.engine {
            Engine::Neighbour | Engine::Socket => true,
            _ if drop.dropped.is_misaddressed() => true,
            Engine::Routing | Engine::Unknown => self.route().link().is_none(),
            Engine::Netfilter
            | Engine::Ipvs
            | Engine::Ovs
            | Engine::Ipsec
            | Engine::BpfProgram
            | Engine::TrafficControl
            | Engine::Other => false,
        }
    }

    pub(crate) fn wire(&self) -> Tuple {
        self.packet().wire()
    }

    /// How the node routes the packet.
    pub(crate) fn route(&self) -> RouteLookup<'a> {
        self.route_to(self.wire().dst)
    }

    /// How the node would route the packet if this were its destination.
    pub(crate) fn route_to(&self, to: IpAddr) -> RouteLookup<'a> {
        self.facts.route(self.route_query(to))
    }

    pub(crate) fn route_query(&self, to: IpAddr) -> RouteQuery {
        let packet = self.packet();
        // Routing comes before the source is rewritten.
        let source = match (packet.tunnel, packet.direction) {
            (Some(tunnel), _) => tunnel.outer.src,
            (None, Direction::Original) => self.ends().original.src,
            (None, Direction::Reply) => self.ends().translated.dst,
        };
        let in_link = if self.facts.is_local(source) { None } else { packet.in_link };
        let in_link = in_link.map(|link| self.facts.routed_link(link));
        RouteQuery { to, from: Some(source), in_link, mark: packet.mark }
    }

    pub(crate) fn named_route(&self) -> NamedRoute {
        self.facts.named_lookup(self.route())
    }

    pub(crate) fn named_link(&self, link: Option<IfIndex>) -> Option<NamedLink> {
        link.map(|link| self.facts.named_link(link))
    }

    /// How the call ended, if no packet of it was seen on the node.
    pub(crate) fn unsent(&self) -> Option<CallState> {
        match self.packet().disposition {
            Disposition::Unsent(state) => Some(state),
            _ => None,
        }
    }

    /// The pod or the node that serves the flow, if that is on this node and the packet shows it.
    pub(crate) fn server(&self) -> Option<Namespace> {
        match self.packet().direction {
            Direction::Original => self.packet().receiver(self.facts),
            Direction::Reply => self.packet().sender(self.facts),
        }
    }

    pub(crate) fn listener(&self) -> Option<&'a Listener> {
        self.facts.listener(self.server()?, self.ends().backend())
    }

    /// The rule that translated the flow's destination.
    pub(crate) fn dnat(&self) -> Option<&'a RulePath> {
        Some(&self.flow.nat.as_ref()?.dnat.as_ref()?.rule_path)
    }

    /// The rule that translated its source.
    pub(crate) fn snat(&self) -> Option<RulePath> {
        Some(self.flow.nat.as_ref()?.snat.as_ref()?.rule_path.clone())
    }

    pub(crate) fn conclude(&self, candidate: Candidate, outcome: Outcome) -> Diagnosis {
        self.exchange.conclude(self.diagnosis(candidate), outcome)
    }

    /// The diagnosis is provisional until [`Exchange::conclude`] gives it an outcome.
    pub(crate) fn diagnosis(&self, candidate: Candidate) -> Diagnosis {
        Diagnosis {
            call: self.failed_call(&candidate).map(Arc::new),
            candidate,
            witness: self.witness(),
            remarks: Vec::new(),
            object: None,
            may_be_rollout: false,
            node: NodeId::default(),
            label: None,
            exchange: self.exchange.id,
            flow: self.flow.id,
            class: self.exchange.class(),
            severity: Severity::Warning,
            outcome: Outcome::Waiting(Duration::ZERO),
            is_cut_short: false,
            first_seen: self.exchange.opened,
            last_seen: self.exchange.last_seen(),
        }
    }

    fn witness(&self) -> Witness {
        let packet = self.packet();
        let last_seen = match &packet.disposition {
            Disposition::Left(link) if self.facts.is_pod_link(*link) => LastSeen::DeliveredToPod,
            Disposition::Left(_) => LastSeen::Left,
            Disposition::Local => LastSeen::DeliveredToNode,
            Disposition::Inside => LastSeen::Inside,
            Disposition::Unsent(_) => LastSeen::Unsent,
            Disposition::Dropped(drop) if self.drop().is_none() && drop.dropped.in_pod => {
                LastSeen::DeliveredToPod
            }
            Disposition::Dropped(_) if self.drop().is_none() => LastSeen::DeliveredToNode,
            Disposition::Dropped(drop) => {
                let pod = match self.unclaimed_frame() {
                    Some(frame) => frame.owner.pod(),
                    None => drop.link.filter(|_| drop.dropped.in_pod),
                };
                LastSeen::Dropped { dropped: drop.dropped.clone(), link: self.named_link(pod) }
            }
        };
        Witness {
            transport: packet.transport,
            direction: packet.direction,
            tuple: packet.tuple,
            tunnel: packet.tunnel,
            came_in: packet.came_in,
            length: packet.length,
            ttl: packet.ttl,
            in_link: self.named_link(packet.in_link),
            out_link: self.named_link(packet.out_link),
            last_seen,
            client: self.facts.named(self.ends().original.source()),
            service: self.facts.named(self.ends().service()),
            backend: self.facts.named(self.ends().backend()),
            icmp: self.icmp(),
            question: self.exchange.question.clone(),
            caller: self.flow.caller.as_deref().cloned(),
            listener: self.listener().cloned(),
            dnat: self.dnat().cloned().map(Box::new),
            translators: self.flow.translators().to_vec(),
        }
    }
}
