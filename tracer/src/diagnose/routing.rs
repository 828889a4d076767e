//! Forwarding, routes and the reverse path filter.

use std::net::IpAddr;

use tracer_model::{
    facts::{RouteQuery, link_setting},
    net::IfIndex,
    packet::IcmpMeaning,
    record::{LinkKind, RouteKind},
};

use super::{Basis, Code, Finding, case::Case, finding::list};
use crate::flow::Loss;

/// A drop that routing can be behind. The kernel often names no reason for these, so the node's routes
/// and settings tell them apart.
fn routing_loss<'a>(case: &Case<'a>) -> Option<&'a Loss> {
    const REASONS: &[&str] =
        &["IP_INADDRERRORS", "IP_INNOROUTES", "IP_OUTNOROUTES", "IP_RPFILTER", "IP_INHDR"];
    case.node_loss().filter(|loss| {
        let dropped = &loss.dropped;
        dropped.reason_is(REASONS) || (dropped.reason.is_none() && !dropped.misaddressed())
    })
}

/// The link that routing took the packet to have come in on.
fn in_link(case: &Case, loss: &Loss) -> Option<IfIndex> {
    let came_in = case.trip.sent.is_none();
    loss.in_link.filter(|_| came_in).map(|link| case.facts.routed_link(link))
}

pub fn forwarding(case: &Case) -> Option<Finding> {
    let link = in_link(case, routing_loss(case)?)?;
    let to = case.wire().dst;
    let own = link_setting(false, &case.facts.link_name(link), "forwarding");
    let global = if to.is_ipv6() { "net.ipv6.conf.all.forwarding" } else { "net.ipv4.ip_forward" };
    let is_off = |name: &str| case.facts.number(name) == Some(0);
    // IPv4 goes by the link's own switch, which the global one sets. IPv6 goes by the global one.
    if case.facts.is_local(to) || !is_off(if to.is_ipv6() { global } else { &own }) {
        return None;
    }
    let switch = if is_off(global) { global } else { &own };
    let finding =
        Finding::new(Code::ForwardingDisabled, switch, "the node does not forward packets")
            .seen(format!(
                "{} came from {} and was dropped at routing",
                case.packet(),
                case.link(link)
            ))
            .seen(case.outcome())
            .node(case.setting(switch))
            .fix(format!("sysctl -w {switch}=1"));
    Some(finding)
}

pub fn no_route(case: &Case) -> Option<Finding> {
    let to = case.unreached();
    let decision = case.route();
    let route = format!("route: {}", case.facts.decision_text(decision));
    let remote = case.remote_notice();
    let expired_here = case.notice().is_some_and(|n| n.error.meaning == IcmpMeaning::TimeExceeded);
    let loss = routing_loss(case);
    let ttl_ran_out = loss.is_some() && case.trip.ttl <= 1 && decision.link().is_some();
    if ttl_ran_out || (expired_here && (loss.is_some() || remote.is_some())) {
        let at = remote.map_or("this node".to_owned(), |(from, _)| from.to_string());
        let message =
            format!("the packet's time to live ran out at {at}: the route to {to} may be a loop");
        let finding = Finding::new(Code::NoRoute, format!("loop {to}"), message)
            .seen(format!(
                "{} came from {} with TTL {}",
                case.packet(),
                case.link(case.trip.entry),
                case.trip.ttl
            ))
            .seen(case.outcome())
            .node(route)
            .fix(format!(
                "check that the next hop does not route {to} back here, and the sender's TTL"
            ));
        return Some(finding);
    }
    if let Some((from, IcmpMeaning::NetworkUnreachable)) = remote {
        let finding = Finding::new(Code::NoRoute, from, format!("{from} has no route to {to}"));
        return Some(
            finding
                .inferred()
                .seen(case.outcome())
                .node(route)
                .fix(format!("add a route for {to} on {from}")),
        );
    }
    let to = real_server(case, loss?).unwrap_or(case.wire().dst);
    unroutable(case, to).or_else(|| tunnel_unroutable(case))
}

/// IPVS routes a packet before it rewrites it, so one that it cannot route never shows its real server.
fn real_server(case: &Case, loss: &Loss) -> Option<IpAddr> {
    let service = case.facts.virtual_service(case.flow.service())?;
    let servers = service.servers.iter().map(|server| server.address.address);
    let mut servers = servers.filter(|_| loss.dropped.freed_in(&["ip_vs_"]));
    servers.find(|&to| case.route_to(to).link().is_none() && !case.facts.is_local(to))
}

/// A tunnel's device drops a packet before it wraps it, if the outer packet would have no route.
fn tunnel_unroutable(case: &Case) -> Option<Finding> {
    let (facts, (link, _)) = (case.facts, case.trip.sent?);
    let device = facts.link(link).filter(|_| case.trip.tunnel.is_none())?;
    let finding = |message: String| {
        Finding::new(Code::NoRoute, message.clone(), message)
            .seen(format!("{} was dropped by {} before it was wrapped", case.packet(), device.name))
            .seen(case.outcome())
    };
    if let LinkKind::Vxlan { local: Some(local), .. } = device.kind
        && !facts.is_local(local)
    {
        let message =
            format!("{} sends from {local}, which is not one of the node's addresses", device.name);
        return Some(finding(message).fix(
            "restart the CNI's agent, so that it makes the tunnel again with the node's present \
             address, and keep that address from changing",
        ));
    }
    let remote = facts.remote_for(link, case.route().next_hop(case.trip.tuple.dst))?;
    let underlay = Some(facts.route(RouteQuery::to(remote))).filter(|it| it.link().is_none())?;
    let message = format!("the node has no route to {remote}, the remote end of {}", device.name);
    let route = underlay.kind().map(|_| format!("route: {}", facts.decision_text(underlay)));
    Some(finding(message).node(route).fix(format!(
        "add a route to {remote}, or have that node advertise an address that this one can reach"
    )))
}

/// What the node sends is routed again after DNAT, inside netfilter, which drops it if that fails.
pub fn own_packet(case: &Case) -> Option<Finding> {
    const LOCALNET: &str = "net.ipv4.conf.all.route_localnet";
    let loss = case.node_loss().filter(|loss| loss.dropped.by_netfilter())?;
    let by_rule = loss.rule.as_ref().is_some_and(|rule| rule.basis == Basis::Observed);
    let wire = case.wire();
    if by_rule
        || case.trip.entry.is_some()
        || !case.flow.has_dnat()
        || case.facts.is_local(wire.dst)
    {
        return None;
    }
    if !(wire.src.is_loopback() && wire.src.is_ipv4() && case.facts.number(LOCALNET) == Some(0)) {
        return unroutable(case, wire.dst);
    }
    let message = format!("a packet from {} cannot be routed out of the node", wire.src);
    let finding = Finding::new(Code::NoRoute, LOCALNET, message)
        .inferred()
        .seen(case.translation())
        .seen(format!("{} was dropped when it was routed again", case.packet()))
        .seen(case.outcome())
        .node(case.setting(LOCALNET))
        .fix(
            "call the node's own address in place of localhost; kube-proxy serves NodePorts there only \
             in iptables mode, with --iptables-localhost-nodeports",
        );
    Some(finding)
}

fn unroutable(case: &Case, to: IpAddr) -> Option<Finding> {
    let decision = case.route_to(to);
    let route = format!("route: {}", case.facts.decision_text(decision));
    let message = match decision.kind() {
        None => format!("the node has no route to {to}"),
        Some(RouteKind::Blackhole) => format!("a blackhole route swallows packets to {to}"),
        Some(RouteKind::Unreachable | RouteKind::Prohibit) => {
            format!("a route declares {to} unreachable")
        }
        Some(_) => return None,
    };
    let block =
        "a CNI puts such a route over the node's own pod block, so a pod's /32 route is missing";
    let finding = Finding::new(Code::NoRoute, &route, message)
        .inferred_if(to != case.wire().dst)
        .seen(case.translation())
        .seen(format!("{} was dropped at routing", case.packet()))
        .seen(case.outcome())
        .node(decision.kind().map(|_| route))
        .also((decision.kind() == Some(RouteKind::Blackhole) && case.flow.has_dnat()).then(|| block.to_owned()))
        .fix(format!("add a route to {to}; if that is a pod, check that it exists and restart the CNI's agent"));
    Some(finding)
}

pub fn reverse_path(case: &Case) -> Option<Finding> {
    let loss = routing_loss(case)?;
    let link = in_link(case, loss)?;
    let (wire, name) = (case.wire(), case.facts.link_name(link));
    let switches =
        [link_setting(false, &name, "rp_filter"), link_setting(false, "all", "rp_filter")];
    let mode = switches.iter().filter_map(|switch| case.facts.number(switch)).max().unwrap_or(0);
    // The kernel routes the packet's mirror image, as if it came from where this one is going.
    let back =
        RouteQuery { to: wire.src, from: Some(wire.dst), in_link: case.route().link(), mark: 0 };
    let back = case.facts.route(back);
    let fails = back.link().is_none_or(|out| out != link && mode == 1);
    let named = loss.dropped.reason_is(&["IP_RPFILTER"]);
    if !named && (wire.src.is_ipv6() || mode == 0 || !fails) {
        return None;
    }
    let message = match back.link() {
        Some(out) => format!(
            "the reverse path filter dropped a packet that came in on {name}, because {} is reached by {}",
            wire.src,
            case.facts.link_name(out)
        ),
        None => format!(
            "the reverse path filter dropped a packet on {name}: no route leads back to {}",
            wire.src
        ),
    };
    let finding = Finding::new(Code::ReversePathFilter, &name, message)
        .inferred_if(!named)
        .seen(format!("{} was dropped at routing", case.packet()))
        .seen(case.outcome())
        .node(list(switches.iter().filter_map(|switch| case.setting(switch))))
        .node(format!("route back: {}", case.facts.decision_text(back)))
        .fix(format!("route {} back through {name}, or sysctl -w {}=2", wire.src, switches[0]));
    Some(finding)
}
