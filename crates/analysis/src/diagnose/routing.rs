//! Forwarding, routes and the reverse path filter.

use std::net::IpAddr;

use tracer_model::{
    decision::Engine,
    facts::{RouteQuery, link_sysctl},
    finding::Cause,
    net::IfIndex,
    packet::IcmpMeaning,
    record::{CallState, IpRule, LinkKind},
    rule::Basis,
};

use super::case::Case;
use crate::candidate::{Candidate, PathStage, Support};
use crate::flow::PacketDrop;

/// A drop that routing can be behind. The kernel often names no reason for these, so the node's routes
/// and sysctls tell them apart.
fn routing_drop<'a>(case: &Case<'a>) -> Option<&'a PacketDrop> {
    let drop = case.node_drop()?;
    match drop.decision.engine {
        Engine::Routing | Engine::Ipvs => Some(drop),
        Engine::Unknown if !drop.dropped.is_misaddressed() => Some(drop),
        _ => None,
    }
}

/// The interface that routing took the packet to have come in on, if it was dropped before it was sent on.
fn routed_from(case: &Case) -> Option<IfIndex> {
    if case.packet().out_link.is_some() {
        return None;
    }
    Some(case.facts.routed_link(routing_drop(case)?.in_link?))
}

pub(super) fn forwarding(case: &Case) -> Option<Candidate> {
    let (facts, to) = (case.facts, case.wire().dst);
    let own = link_sysctl(false, &facts.link_name(routed_from(case)?), "forwarding");
    let global = if to.is_ipv6() { "net.ipv6.conf.all.forwarding" } else { "net.ipv4.ip_forward" };
    let is_off = |name: &str| facts.number(name) == Some(0);
    // IPv4 goes by the interface's own sysctl, which the global one sets. IPv6 goes by the global one.
    if facts.is_local(to) || !is_off(if to.is_ipv6() { global } else { &own }) {
        return None;
    }
    let cause =
        Cause::ForwardingOff(facts.named_sysctl(if is_off(global) { global } else { &own }));
    Some(Candidate::new(cause, PathStage::Forwarding, Support::Observed))
}

pub(super) fn ttl_expired(case: &Case) -> Option<Candidate> {
    let is_reported =
        matches!(case.icmp(), Some(it) if it.error.meaning == IcmpMeaning::TimeExceeded);
    let is_spent = case.packet().ttl <= 1 && case.route().link().is_some();
    let (at, stage) = match case.remote_icmp() {
        Some((from, _)) if is_reported => (Some(from), PathStage::Network),
        None if routing_drop(case).is_some() && (is_spent || is_reported) => {
            (None, PathStage::Filter)
        }
        _ => return None,
    };
    let cause = Cause::TtlExpired { at, to: case.unreached(), route: case.named_route() };
    Some(Candidate::new(cause, stage, Support::Observed))
}

pub(super) fn no_route(case: &Case) -> Option<Candidate> {
    if case.unsent() == Some(CallState::NoRoute) && case.packet().in_link.is_none() {
        return unroutable(case, case.wire().dst);
    }
    if let Some((from, IcmpMeaning::NetworkUnreachable)) = case.remote_icmp() {
        let cause =
            Cause::RemoteUnroutable { from, to: case.unreached(), route: case.named_route() };
        return Some(Candidate::new(cause, PathStage::Network, Support::Deduced));
    }
    let to = unroutable_server(case, routing_drop(case)?).unwrap_or(case.wire().dst);
    unroutable(case, to).or_else(|| tunnel_unroutable(case))
}

/// IPVS routes a packet before it rewrites it, so one that it cannot route never shows its real server.
fn unroutable_server(case: &Case, drop: &PacketDrop) -> Option<IpAddr> {
    if drop.decision.engine != Engine::Ipvs {
        return None;
    }
    let servers = &case.facts.virtual_service(case.ends().service())?.servers;
    let mut addresses = servers.iter().map(|server| server.address.address);
    addresses.find(|&to| case.route_to(to).link().is_none() && !case.facts.is_local(to))
}

fn unroutable(case: &Case, to: IpAddr) -> Option<Candidate> {
    let lookup = case.route_to(to);
    let kind = lookup.kind();
    // The routes to the node's own addresses are not among the facts.
    if !lookup.refuses() || case.facts.is_local(to) {
        return None;
    }
    let cause = Cause::Unroutable { to, kind, route: case.facts.named_lookup(lookup) };
    Some(Candidate::new(cause, PathStage::Routing, Support::observed_if(to == case.wire().dst)))
}

/// A tunnel's device drops a packet before it wraps it, if the outer packet would have no route.
fn tunnel_unroutable(case: &Case) -> Option<Candidate> {
    let (facts, packet) = (case.facts, case.packet());
    let device = facts.link(packet.out_link?)?;
    if packet.tunnel.is_some() {
        return None;
    }
    let tunnel = facts.named_link(device.index);
    let cause = match device.kind {
        LinkKind::Vxlan { local: Some(source), .. } if !facts.is_local(source) => {
            Cause::TunnelSourceGone { tunnel, source }
        }
        _ => {
            let remote = facts.remote_for(device.index, case.route().next_hop(packet.tuple.dst))?;
            let underlay = facts.route(RouteQuery::to(remote));
            if underlay.link().is_some() {
                return None;
            }
            Cause::TunnelRemoteUnroutable { tunnel, remote, route: facts.named_lookup(underlay) }
        }
    };
    Some(Candidate::new(cause, PathStage::Egress, Support::Observed))
}

/// What the node sends is routed again after DNAT, inside netfilter, which drops it if that fails.
pub(super) fn own_packet(case: &Case) -> Option<Candidate> {
    const LOCALNET: &str = "net.ipv4.conf.all.route_localnet";
    let (facts, wire) = (case.facts, case.wire());
    let rule = &case.node_drop_by(Engine::Netfilter)?.decision.rule;
    let is_by_rule = matches!(rule, Some(rule) if rule.basis == Basis::Observed);
    let is_rerouted = case.packet().in_link.is_none() && case.ends().has_dnat();
    if is_by_rule || !is_rerouted || facts.is_local(wire.dst) {
        return None;
    }
    if wire.src.is_loopback() && wire.src.is_ipv4() && facts.number(LOCALNET) == Some(0) {
        let cause = Cause::LocalhostSource(facts.named_sysctl(LOCALNET));
        return Some(Candidate::new(cause, PathStage::Routing, Support::Deduced));
    }
    unroutable(case, wire.dst)
}

pub(super) fn reverse_path(case: &Case) -> Option<Candidate> {
    let (facts, wire, link) = (case.facts, case.wire(), routed_from(case)?);
    let [own, all] =
        [&facts.link_name(link), "all"].map(|name| link_sysctl(false, name, "rp_filter"));
    let mode = facts.number(&own).max(facts.number(&all)).unwrap_or(0);
    // The kernel routes the packet's mirror image, as if it came from where this one is going.
    let mirror =
        RouteQuery { to: wire.src, from: Some(wire.dst), in_link: case.route().link(), mark: 0 };
    let back = facts.route(mirror);
    let fails = match back.link() {
        _ if wire.src.is_ipv6() => false,
        Some(out_link) => mode == 1 && out_link != link,
        None => mode > 0,
    };
    let is_named = case.drop()?.dropped.reason_is(&["IP_RPFILTER"]);
    if !is_named && !fails {
        return None;
    }
    let cause = Cause::ReversePath {
        link: facts.named_link(link),
        back: facts.named_lookup(back),
        own: facts.named_sysctl(&own),
        all: facts.named_sysctl(&all),
    };
    Some(Candidate::new(cause, PathStage::ReversePath, Support::observed_if(is_named)))
}

/// Two ip rules select the very same packets and send them by different routes, so one is not meant.
pub(super) fn shadowed_rule(case: &Case) -> Option<Candidate> {
    let (facts, to) = (case.facts, case.wire().dst);
    if facts.is_pod_link(case.routed_out_by()?) || case.receiver_is_alive() {
        return None;
    }
    let selectors =
        |rule: &IpRule| (rule.from, rule.to, rule.in_link.clone(), rule.mark, rule.inverted);
    let mut lookups = facts.lookups(case.route_query(to));
    let (taken, next) = (lookups.next()?, lookups.next()?);
    let (first, second) = (taken.rule?, next.rule?);
    // A table with a few routes is often put ahead of another on purpose, and so is one that refuses.
    let is_same_route = taken.route?.to == next.route?.to && next.link().is_some();
    let selects_some = first.from.is_some() || first.to.is_some() || first.mark.is_some();
    let has_same_next_hop = (taken.link(), taken.next_hop(to)) == (next.link(), next.next_hop(to));
    if selectors(first) != selectors(second) || !selects_some || !is_same_route || has_same_next_hop
    {
        return None;
    }
    let cause = Cause::RuleShadowed {
        taken: facts.named_lookup(taken),
        shadowed: facts.named_lookup(next),
    };
    Some(Candidate::new(cause, PathStage::Routing, Support::Silence))
}
