//! Packets for a pod that did not take the route to it.

use std::net::IpAddr;

use tracer_model::{
    facts::Facts,
    finding::{Cause, ExpectedRoute},
    record::{Link, LinkKind},
};

use super::case::Case;
use crate::candidate::{Candidate, PathStage, Support};

/// The pod that an unanswered packet was for, if it left by an uplink and in no tunnel.
fn pod_sent_to_uplink(case: &Case) -> Option<IpAddr> {
    let (facts, packet) = (case.facts, case.packet());
    let to = packet.tuple.dst;
    let is_bare = facts.is_uplink(case.routed_out_by()?) && packet.tunnel.is_none();
    (is_bare && facts.pod_networks(to).contains(to) && !case.receiver_is_alive()).then_some(to)
}

/// An ip rule, such as a VPN's, overrode the CNI's route.
pub(super) fn diverted(case: &Case) -> Option<Candidate> {
    let own = case.facts.main_route(pod_sent_to_uplink(case)?)?;
    let taken = case.route();
    if own.to.prefix_len() == 0 || (own.link?, own.gateway) == (taken.link()?, taken.route?.gateway)
    {
        return None;
    }
    let cause = Cause::PodRouteDiverted {
        priority: taken.rule?.priority,
        taken: case.named_route(),
        bypassed: case.facts.named_route(own),
        pods: own.to,
    };
    Some(Candidate::new(cause, PathStage::Routing, Support::Silence))
}

/// A packet for a pod took the default route, on a node that has routes of its own to other nodes' pods.
pub(super) fn missing(case: &Case) -> Option<Candidate> {
    let (facts, to) = (case.facts, pod_sent_to_uplink(case)?);
    let has_own_route = matches!(facts.main_route(to), Some(route) if route.to.prefix_len() > 0);
    if has_own_route || !case.route().is_default() {
        return None;
    }
    let pods = facts.pod_networks(to);
    let tunnel =
        pods.tunnels.iter().find_map(|&link| facts.link(link)).or(stripped_tunnel(facts, to));
    let like = facts.routes().find(|route| {
        route.gateway.is_some() && route.to.prefix_len() > 0 && pods.contains(route.to.addr())
    });
    let expected = match (tunnel, like) {
        (Some(tunnel), _) if !tunnel.up => ExpectedRoute::TunnelDown(tunnel.name.clone()),
        (_, Some(route)) => ExpectedRoute::Like(facts.named_route(route)),
        (Some(tunnel), None) => ExpectedRoute::Tunnel(tunnel.name.clone()),
        (None, None) => return None,
    };
    let cause = Cause::PodRouteMissing { taken: case.named_route(), expected };
    Some(Candidate::new(cause, PathStage::Routing, Support::Silence))
}

/// An interface that goes down loses its IPv6 addresses, and with them what shows it to be the pods' tunnel.
fn stripped_tunnel(facts: &Facts, to: IpAddr) -> Option<&Link> {
    facts.links().into_iter().find(|link| {
        let has_address = || facts.addresses().any(|own| own.link == link.index);
        to.is_ipv6() && !link.up && matches!(link.kind, LinkKind::Vxlan { .. }) && !has_address()
    })
}
