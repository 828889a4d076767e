//! A pod's own redirects and routes.

use std::net::IpAddr;

use tracer_model::{
    decision::Engine,
    facts::RouteLookup,
    finding::Cause,
    net::IfIndex,
    record::{CallState, Namespace, PodSide},
};

use super::case::Case;
use crate::{
    candidate::{Candidate, PathStage, Support},
    exchange::Harm,
};

/// A rule in a pod sent a call to a port of that pod on which nothing listens.
pub(super) fn redirected(case: &Case) -> Option<Candidate> {
    let (facts, packet) = (case.facts, case.packet());
    if !case.is_request() || !matches!(case.harm, Harm::Refused | Harm::Undelivered) {
        return None;
    }
    let (pod, side, stage) = match case.unsent() {
        Some(CallState::Refused | CallState::Begun) => {
            (packet.in_link?, PodSide::Outbound, PathStage::SendingPod)
        }
        Some(_) => return None,
        None => (case.server()?.pod()?, PodSide::Inbound, PathStage::ReceivingPod),
    };
    let (namespace, called) = (Namespace::Pod(pod), packet.tuple.destination());
    let redirect = facts.redirect(namespace, side, called);
    let (to, support) = match case.drop() {
        // The drop shows where the packet was sent, whatever the rules seem to say.
        Some(drop) if drop.at_receiver && drop.tuple.destination() != called => {
            (drop.tuple.destination(), Support::Observed)
        }
        Some(_) => return None,
        None => {
            let to = redirect.filter(|it| it.is_certain || side == PodSide::Outbound)?.target();
            let is_in_pod = facts.within(namespace)?.is_local(to.address);
            let is_closed = is_in_pod && facts.lacks_listener(namespace, to);
            (is_closed.then_some(to)?, Support::Deduced)
        }
    };
    let cause = Cause::PodRedirect {
        pod: facts.named_link(pod),
        side,
        to,
        rule: redirect.map(|redirect| redirect.rule.clone()),
        listeners: facts.listeners(namespace).map(<[_]>::to_vec),
    };
    Some(Candidate::new(cause, stage, support))
}

/// The pod's route to an address, unless it is by the interface to the node or is not known.
fn stray_route<'a>(
    case: &Case<'a>,
    pod: IfIndex,
    from: IpAddr,
    to: IpAddr,
) -> Option<RouteLookup<'a>> {
    let inside = case.facts.within(Namespace::Pod(pod))?;
    let facts = case.facts.pod(pod)?;
    let lookup = facts.route(Some(from), to);
    // A device on top of the pod's interface, such as a bridge for a virtual machine, leads there too.
    let own_link = facts.pod_netns.own_link?;
    let leads_to_node = matches!(lookup.link(), Some(link) if [own_link, inside.routed_link(own_link)].contains(&link));
    let leads_elsewhere = lookup.refuses() || lookup.link().is_some();
    if leads_to_node || !leads_elsewhere || inside.is_local(to) { None } else { Some(lookup) }
}

fn route_cause(
    case: &Case,
    pod: IfIndex,
    to: IpAddr,
    lookup: RouteLookup,
    is_filtered: bool,
) -> Option<Cause> {
    let inside = case.facts.within(Namespace::Pod(pod))?;
    Some(Cause::RouteInPod {
        pod: case.facts.named_link(pod),
        to,
        route: lookup.kind().map(|_| inside.named_lookup(lookup)),
        is_reply: case.unsent().is_none(),
        is_filtered,
    })
}

/// A call found no route in its pod or, though it is for the cluster, one that passes the node by.
pub(super) fn request_route(case: &Case) -> Option<Candidate> {
    let (facts, packet, state) = (case.facts, case.packet(), case.unsent()?);
    let (pod, to) = (packet.in_link?, packet.tuple.dst);
    let lookup = stray_route(case, pod, packet.tuple.src, to)?;
    let is_for_cluster = case.service().is_some() || facts.may_be_in_cluster(to);
    let support = match state {
        CallState::NoRoute => Support::Observed,
        CallState::Unanswered | CallState::Refused if is_for_cluster => Support::Deduced,
        _ => return None,
    };
    let redirect =
        facts.redirect(Namespace::Pod(pod), PodSide::Outbound, packet.tuple.destination());
    if redirect.is_some() && state != CallState::NoRoute {
        return None;
    }
    let cause = route_cause(case, pod, to, lookup, false)?;
    Some(Candidate::new(cause, PathStage::SendingPod, support))
}

/// A request reached its pod, whose route back to the client is not by the interface that the request came in on.
pub(super) fn reply_route(case: &Case) -> Option<Candidate> {
    let packet = case.packet();
    let is_lost =
        matches!(case.harm, Harm::Unanswered | Harm::Undelivered) && !case.receiver_is_alive();
    if !case.is_request() || !is_lost {
        return None;
    }
    let (pod, client) = (case.server()?.pod()?, packet.tuple.src);
    let lookup = stray_route(case, pod, packet.tuple.dst, client)?;
    let is_filtered = match case.drop() {
        Some(drop) if drop.dropped.reason_is(&["IP_RPFILTER"]) => true,
        Some(drop) if drop.dropped.freed_in(&["ip_rcv_finish"]) => true,
        // TCP drops a SYN for which it finds no route back, and gives no reason.
        Some(drop) if drop.decision.engine != Engine::Socket => return None,
        Some(drop) if drop.dropped.reason.is_some() && !lookup.refuses() => return None,
        _ => false,
    };
    // A rule may mark the reply and so give it another route, which cannot be known from here.
    let support = if is_filtered || lookup.refuses() { Support::Deduced } else { Support::Silence };
    let cause = route_cause(case, pod, client, lookup, is_filtered)?;
    Some(Candidate::new(cause, PathStage::ReceivingPod, support))
}
