//! Forwarding, routes, the reverse path filter and neighbours.

use super::{Code, Finding, case::Case, finding::list};
use crate::{
    facts::{RouteQuery, link_setting},
    flow::{Fate, Harm, Loss},
    packet::IcmpMeaning,
    record::{IfIndex, NeighbourState, RouteKind},
};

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
    let to = case.wire().dst;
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
    loss?;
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

pub fn neighbour(case: &Case) -> Option<Finding> {
    const FUNCTIONS: &[&str] = &["arp_error_report", "ndisc_error_report", "neigh_"];
    let wire = case.wire();
    let protocol = if wire.dst.is_ipv6() { "neighbour discovery" } else { "ARP" };
    let loss = case.loss().filter(|loss| {
        let dropped = &loss.dropped;
        dropped
            .reason
            .as_deref()
            .map_or(dropped.freed_in(FUNCTIONS), |name| name.starts_with("NEIGH_"))
    });
    if loss.is_some_and(|loss| loss.dropped.reason_is(&["NEIGH_CREATEFAIL"])) {
        let finding = Finding::new(Code::NeighbourFailed, "full", "the neighbour table is full")
            .seen(format!("{} was dropped for want of an entry for its next hop", case.packet()));
        return Some(
            finding.fix(
                "raise net.ipv4.neigh.default.gc_thresh2 and gc_thresh3, and their IPv6 twins",
            ),
        );
    }
    let (hop, place) = match (loss, case.remote_notice()) {
        (Some(loss), _) if loss.dropped.in_pod => {
            (wire.dst, format!("in the pod behind {}", case.link(loss.link)))
        }
        (Some(loss), _) => {
            let link = loss.route_link.or(loss.link).map(|link| case.facts.routed_link(link));
            (case.route().next_hop(wire.dst), format!("on {}", case.link(link)))
        }
        (None, Some((from, IcmpMeaning::HostUnreachable))) => {
            (wire.dst, format!("at {}", case.facts.named_node(from)))
        }
        (None, _) => {
            let (link, hop) = waited_for(case)?;
            (hop, format!("on {}", case.link(link)))
        }
    };
    let is_peer = case.trip.tunnel.is_some()
        || case.facts.link_is(case.trip.sent.map(|sent| sent.0), |kind| kind.is_tunnel());
    let (role, fix) = match hop {
        _ if is_peer => (
            Some(format!(
                "{hop} is on the way to the tunnel's remote end, for {}",
                case.trip.tuple.dst
            )),
            "check the address that the peer node advertises to the CNI; a node with several can pick the wrong one",
        ),
        _ if hop == case.flow.translated.dst && case.flow.has_dnat() => (
            case.translation(),
            "check that the pod still exists; if not, its endpoint is stale (kubectl get endpointslices)",
        ),
        _ => (None, "check that the address is up and on that link"),
    };
    let finding =
        Finding::new(
            Code::NeighbourFailed,
            hop,
            format!("{hop} does not answer {protocol} {place}"),
        )
        .inferred_if(loss.is_none())
        .seen(role)
        .seen(loss.map(|_| {
            format!("{} waited for its link-layer address, and was dropped", case.packet())
        }))
        .seen(case.outcome())
        .fix(fix);
    Some(finding)
}

/// The unresolved neighbour that a packet which is stuck in the node is waiting for.
fn waited_for(case: &Case) -> Option<(IfIndex, std::net::IpAddr)> {
    if !matches!((&case.trip.fate, case.harm), (Fate::Inside, Harm::Stalled(_))) {
        return None;
    }
    let facts = case.facts;
    let outgoing = case.flow.outgoing(case.trip.direction).dst;
    // Without the NAT probe, the backend of a packet that never came out is one of those on offer.
    let offered =
        case.flow.nat.iter().flat_map(|nat| nat.offered.iter().flatten()).map(|to| to.ip());
    [outgoing].into_iter().chain(offered).find_map(|to| {
        let step = |to| {
            let decision = facts.route(RouteQuery::to(to));
            Some((decision.link()?, decision.next_hop(to)))
        };
        let first = step(to)?;
        let underlay = facts.remote_for(first.0, first.1).and_then(step);
        [first].into_iter().chain(underlay).find(|&(link, hop)| {
            matches!(
                facts.neighbour(link, hop),
                Some(NeighbourState::Resolving | NeighbourState::Failed)
            )
        })
    })
}
