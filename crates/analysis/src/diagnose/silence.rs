//! Packets that left in good order and were not answered. What happened to them is inferred.

use std::net::IpAddr;

use ipnet::IpNet;
use tracer_model::{
    finding::{Cause, PodPlacement, SilenceHint},
    net::is_private,
    record::{Hook, LinkKind},
};

use super::{case::Case, mtu::is_first_full_size};
use crate::candidate::{Candidate, PathStage, Support};
use crate::{exchange::Harm, flow::Disposition};

pub(super) fn outside_pod_network(case: &Case) -> Option<Candidate> {
    let (facts, backend) = (case.facts, case.ends().backend().address);
    let was_reached = matches!(case.drop(), Some(drop) if drop.at_receiver)
        || (case.harm == Harm::Refused && case.icmp().is_none());
    let went_astray = case.ends().has_dnat() && !case.is_answered() && !was_reached;
    if !went_astray || !case.found_nobody() || !facts.is_outside_pod_network(backend) {
        return None;
    }
    let networks = facts.pod_networks(backend).nets.clone();
    let (route, pod) = (case.named_route(), pod_at(case, backend));
    let cause = Cause::OutsidePodNetwork { networks, route, pod };
    let support = if case.left_by().is_some() { Support::Silence } else { Support::Deduced };
    Some(Candidate::new(cause, PathStage::Translation, support))
}

fn pod_at(case: &Case, address: IpAddr) -> Option<PodPlacement> {
    let cluster = &case.facts.cluster;
    let (name, node) = match cluster.pod_at(address) {
        Some(pod) => (pod.name.clone(), pod.node.clone()),
        None => {
            let service = case.service()?;
            let endpoint = service.endpoints.iter().find(|endpoint| endpoint.address == address)?;
            (endpoint.pod.clone()?, endpoint.node.clone())
        }
    };
    let node_cidrs = node.as_ref().and_then(|name| Some(cluster.node(name)?.pod_cidrs.clone()));
    Some(PodPlacement { name, node, node_cidrs: node_cidrs.unwrap_or_default() })
}

/// Whether the packet is a flow's first request, and left for another machine without a tunnel's device.
fn is_first_request_by_uplink(case: &Case) -> bool {
    matches!(case.left_by(), Some(link) if case.facts.is_uplink(link))
        && case.is_request()
        && !case.is_answered()
}

pub(super) fn not_masqueraded(case: &Case) -> Option<Candidate> {
    let (facts, ends, packet) = (case.facts, case.ends(), case.packet());
    let is_from_pod = facts.is_pod_link(packet.in_link?) && packet.tuple.src == ends.original.src;
    let is_routable = case.pods_are_routable || facts.are_pods_routable_from(packet.tuple.dst);
    if !is_first_request_by_uplink(case) || !is_from_pod || is_routable {
        return None;
    }
    let may_be_in_cluster =
        facts.may_be_in_cluster(packet.tuple.dst) || ends.has_dnat() || case.service().is_some();
    // Some CNIs give pods addresses from the node's own subnet, which needs no masquerading.
    let is_on_uplink_subnet = facts
        .addresses()
        .any(|own| Some(own.link) == packet.out_link && own.net.contains(&packet.tuple.src));
    // An ip rule is how CNIs route pods whose addresses the network knows. One that is another
    // program's is as likely a cause as the source address.
    let has_own_route = case.route().rule.is_some();
    if may_be_in_cluster
        || is_on_uplink_subnet
        || has_own_route
        || packet.tunnel.is_some()
        || facts.link_is(packet.in_link, |kind| matches!(kind, LinkKind::Stacked(_)))
        || may_be_other_nodes_pod(case)
    {
        return None;
    }
    let skipped = case.flow.nat.as_ref().and_then(|nat| nat.snat_skipped.clone());
    let cause = Cause::NotMasqueraded { skipped, hint: perhaps_a_service(case) };
    Some(Candidate::new(cause, PathStage::SourceTranslation, Support::Silence))
}

/// A node that knows only its own pods' range takes addresses near it for other nodes' pods.
fn may_be_other_nodes_pod(case: &Case) -> bool {
    let tuple = case.packet().tuple;
    let nearby = IpNet::new(tuple.src, if tuple.src.is_ipv6() { 48 } else { 16 });
    !case.facts.pod_networks(tuple.dst).cluster_wide
        && matches!(nearby, Ok(net) if net.contains(&tuple.dst))
}

/// A call from outside went on to another node with its source unchanged, so the answer passes this node by.
pub(super) fn direct_return(case: &Case) -> Option<Candidate> {
    let (facts, ends, packet) = (case.facts, case.ends(), case.packet());
    let is_first_request = case.is_request() && !case.is_answered();
    let is_passed_on = facts.is_uplink(packet.in_link?) && !facts.is_pod_link(case.left_by()?);
    let has_snat = packet.tuple.src != ends.original.src;
    if !is_first_request || !is_passed_on || !ends.has_dnat() || has_snat {
        return None;
    }
    let cause = Cause::NoReply {
        receiver: facts.named(ends.backend()),
        hint: Some(SilenceHint::DirectReturn),
        answers_others: false,
    };
    Some(Candidate::new(cause, PathStage::SourceTranslation, Support::Silence))
}

pub(super) fn no_reply(case: &Case) -> Option<Candidate> {
    let packet = case.packet();
    if !matches!(case.harm, Harm::Unanswered | Harm::Refused) || case.drop().is_some() {
        return None;
    }
    let hint = match is_first_request_by_uplink(case) {
        _ if case.is_in_ovs() => Some(SilenceHint::InOvs(case.facts.ovs().map(|it| it.daemon))),
        _ if !case.last_programs().is_empty() => {
            Some(SilenceHint::InPrograms(case.last_programs()))
        }
        true => address_hint(case),
        false if case.left_by().is_some() && is_first_full_size(case) => {
            Some(SilenceHint::FirstFullSize)
        }
        false => None,
    };
    let cause = Cause::NoReply {
        receiver: case.facts.named(case.ends().outgoing(packet.direction).destination()),
        hint,
        answers_others: case.receiver_is_alive()
            && !matches!(packet.disposition, Disposition::Inside),
    };
    Some(Candidate::new(cause, PathStage::Receiver, Support::LastSeen))
}

fn address_hint(case: &Case) -> Option<SilenceHint> {
    let (facts, ends, packet) = (case.facts, case.ends(), case.packet());
    let has_snat = packet.tuple.src != ends.original.src;
    let to = packet.tuple.dst;
    if let Some(service) = case.service()
        && !ends.has_dnat()
    {
        let programs = facts.programs_at(packet.in_link, Hook::AFTER_INGRESS);
        Some(match packet.is_steered_by_ovs {
            false if !programs.is_empty() => {
                SilenceHint::UntranslatedByPrograms(service.name.clone(), programs)
            }
            true => SilenceHint::UntranslatedByOvs(service.name.clone()),
            false => SilenceHint::UntranslatedService(service.name.clone()),
        })
    } else if packet.is_steered_by_ovs {
        None
    } else if has_snat && !facts.is_local(packet.tuple.src) {
        Some(SilenceHint::ForeignSource(case.snat()))
    } else if facts.pod_networks(to).contains(to) && case.route().is_default() {
        Some(SilenceHint::PodByDefaultRoute(case.named_route()))
    } else {
        perhaps_a_service(case)
    }
}

/// Without its rules or the API server, a service's address looks like any other.
fn perhaps_a_service(case: &Case) -> Option<SilenceHint> {
    let (facts, called) = (case.facts, case.ends().service());
    let is_known = case.ends().has_dnat()
        || facts.name(called).is_some()
        || facts.is_node_or_gateway(called.address);
    let may_be_service = is_private(called.address) && !is_known && case.route().is_default();
    may_be_service.then_some(SilenceHint::PerhapsAService(called))
}
