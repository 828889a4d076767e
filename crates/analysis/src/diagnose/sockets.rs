//! The sockets at the two ends: closed ports, full queues, and clients with no port left.

use tracer_model::{
    facts::Facts,
    finding::{Cause, PortNote},
    named::Sysctl,
    net::Proto,
    packet::IcmpMeaning,
    record::{CallState, LinkKind, Listener, Namespace, PORT_RANGE},
    rule::Purpose,
};

use super::case::Case;
use crate::{
    candidate::{Candidate, PathStage, Support},
    exchange::{Harm, RequestKind},
    flow::Hop,
};

pub(super) fn port_closed(case: &Case) -> Option<Candidate> {
    let proto = case.ends().backend().proto;
    if case.unsent().is_some() || case.is_in_ovs() {
        return None;
    }
    let at_receiver = case.drop().filter(|drop| drop.at_receiver);
    let (says_no_socket, says_nothing) = match at_receiver {
        Some(drop) if case.is_request() => {
            (drop.dropped.reason_is(&["NO_SOCKET"]), drop.dropped.reason.is_none())
        }
        _ => (false, false),
    };
    // A closed TCP port answers with a reset, and any other with an ICMP error.
    let is_refused_as_closed = match case.icmp() {
        _ if case.harm != Harm::Refused || case.node_drop().is_some() => false,
        Some(icmp) => icmp.error.meaning == IcmpMeaning::PortUnreachable && proto != Proto::TCP,
        None => true,
    };
    // IPv4 finds no route for a reset from an address that the node lacks, so the client hears nothing.
    let is_lost_as_closed =
        says_no_socket && (case.harm == Harm::Undelivered || is_taken_by_node(case));
    if !proto.has_ports() || !(is_refused_as_closed || is_lost_as_closed) {
        return None;
    }
    let found_no_socket = says_no_socket || says_nothing;
    let listeners =
        case.server().and_then(|server| case.facts.listeners(server)).map(<[_]>::to_vec);
    let cause = Cause::PortClosed { found_no_socket, listeners, note: port_note(case) };
    Some(Candidate::new(cause, PathStage::Receiver, Support::observed_if(found_no_socket)))
}

/// Whether the node's own stack looked for a socket, though the packet is for an address that the node lacks.
fn is_taken_by_node(case: &Case) -> bool {
    case.drop().is_some_and(|drop| !drop.dropped.in_pod && drop.dropped.reason_is(&["NO_SOCKET"]))
        && !case.facts.is_local(case.packet().tuple.dst)
}

fn port_note(case: &Case) -> Option<PortNote> {
    let (facts, called) = (case.facts, case.ends().service());
    if is_taken_by_node(case) {
        return Some(PortNote::TakenByNode);
    }
    if matches!(case.dnat(), Some(rule) if rule.purpose == Some(Purpose::HostPort)) {
        return Some(PortNote::HostPort);
    }
    if let Some(service) = facts.service_at(called) {
        if let (false, [own, ..]) = (case.ends().has_dnat(), facts.addresses_like(called.address))
            && service.addresses.contains(&called.address)
            && facts.virtual_service(called).is_none()
        {
            return Some(PortNote::HeldByNode(facts.link_name(own.link).into_owned()));
        }
        let port = service.ports.iter().find(|port| {
            port.proto == called.proto.0
                && (port.port == called.port || port.node_port == Some(called.port))
        })?;
        let (service, target) = (service.name.clone(), port.target_port.clone()?);
        return Some(PortNote::TargetPort { service, port: port.port, target });
    }
    if case.ends().has_dnat() || facts.virtual_service(called).is_some() {
        return None;
    }
    let mut links =
        facts.addresses_like(called.address).iter().filter_map(|own| facts.link(own.link));
    let dummy = links.find(|link| link.kind == LinkKind::Dummy)?;
    Some(PortNote::OnDummyLink(dummy.name.clone()))
}

pub(super) fn accept_queue_full(case: &Case) -> Option<Candidate> {
    // With the queue full, the listener also ignores the end of a handshake, and the data after it.
    let is_opening = case.exchange.request == RequestKind::Handshake
        || (case.is_request() && !case.flow.progress.turns.tracker.has_answered());
    if case.harm != Harm::Unanswered || !is_opening {
        return None;
    }
    let cause = full_listener(case.packet(), case.facts)?;
    Some(Candidate::new(cause, PathStage::Receiver, Support::Deduced))
}

/// The cause that holds if the listener that a packet reached has no room for another connection.
pub(crate) fn full_listener(packet: &Hop, facts: &Facts) -> Option<Cause> {
    let (namespace, to) = (packet.receiver(facts)?, packet.tuple.destination());
    let sockets = facts.sockets(namespace).filter(|_| to.proto == Proto::TCP)?;
    let listener = facts.listener(namespace, to)?;
    let (limit, is_syn_queue) = match listener.limit {
        // The kernel lets a queue grow to one more than its limit.
        Some(limit) if listener.queued > limit => (limit, false),
        Some(limit) if listener.half_open >= limit.max(1) && sockets.syn_overflows > 0 => {
            (limit, true)
        }
        None if listener.queued > 0 && sockets.accept_overflows > 0 => (listener.queued - 1, false),
        None if listener.half_open > 0 && sockets.syn_overflows > 0 => (listener.half_open, true),
        _ => return None,
    };
    let listener = Listener { limit: Some(limit), ..listener.clone() };
    Some(Cause::AcceptQueueFull { listener, is_syn_queue })
}

pub(super) fn no_free_port(case: &Case) -> Option<Candidate> {
    let (CallState::NoFreePort, pod) = (case.unsent()?, case.packet().in_link) else { return None };
    let inside = case.facts.within(pod.map_or(Namespace::Node, Namespace::Pod));
    let range = Sysctl {
        name: PORT_RANGE.to_owned(),
        value: inside.and_then(|it| it.named_sysctl(PORT_RANGE).value),
    };
    let cause = Cause::NoFreePort { pod: case.named_link(pod), range };
    Some(Candidate::new(cause, PathStage::SendingPod, Support::Observed))
}

pub(super) fn call_failed(case: &Case) -> Option<Candidate> {
    let CallState::Failed(error) = case.unsent()? else { return None };
    let cause = Cause::CallFailed { pod: case.named_link(case.packet().in_link), error };
    Some(Candidate::new(cause, PathStage::SendingPod, Support::Observed))
}
