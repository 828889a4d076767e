//! Packets that a rule dropped or rejected, here or on another machine.

use tracer_model::{
    decision::Engine,
    finding::Cause,
    net::Proto,
    packet::IcmpMeaning,
    rule::{Basis, Purpose},
};

use super::case::Case;
use crate::candidate::{Candidate, PathStage, Support};
use crate::exchange::Harm;

pub(super) fn dropped(case: &Case) -> Option<Candidate> {
    let (packet, drop) = (case.packet(), case.drop()?);
    if drop.decision.engine != Engine::Netfilter {
        return None;
    }
    let stage = match (drop.dropped.in_pod, packet.out_link) {
        (false, _) => PathStage::Filter,
        (true, Some(_)) => PathStage::ReceivingPod,
        (true, None) => PathStage::SendingPod,
    };
    let (cause, support) = match &drop.decision.rule {
        // A packet that clashed as its entry was inserted had passed every rule by then.
        Some(rule) if rule.basis == Basis::Inferred && packet.clashed => return None,
        Some(rule) => {
            let unknown_pod =
                |link| Cause::PodNotProgrammed { link: case.named_link(link), rule: rule.clone() };
            let cause = match rule.rule_path.purpose {
                Some(Purpose::UnknownSender) => unknown_pod(packet.in_link),
                Some(Purpose::UnknownReceiver) => {
                    unknown_pod(drop.route_link.or(case.route().link()))
                }
                _ => Cause::Rule(rule.clone()),
            };
            (cause, Support::observed_if(rule.basis == Basis::Observed))
        }
        None if drop.dropped.in_pod => (Cause::UnreadRule, Support::Observed),
        None => (Cause::UnreadRule, Support::DropOnly),
    };
    Some(Candidate::new(cause, stage, support))
}

/// An ICMP error that only a firewall sends.
pub(super) fn rejected_elsewhere(case: &Case) -> Option<Candidate> {
    let (from, meaning) = case.remote_icmp()?;
    let proto = case.ends().original.proto;
    let is_from_firewall = match meaning {
        IcmpMeaning::Prohibited => true,
        // A closed TCP port answers with a reset, and a ping has no port.
        IcmpMeaning::PortUnreachable => proto == Proto::TCP || !proto.has_ports(),
        _ => false,
    };
    if case.harm != Harm::Refused || !is_from_firewall {
        return None;
    }
    let cause = Cause::RemoteFirewall(case.facts.named_node(from));
    Some(Candidate::new(cause, PathStage::Network, Support::Deduced))
}
