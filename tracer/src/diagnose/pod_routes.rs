//! Packets for a pod that were routed past the way to it.

use tracer_model::{
    net::IfIndex,
    record::{Link, LinkKind},
};

use super::{Code, Finding, case::Case, silence::is_uplink};

/// The uplink by which an unanswered packet for a pod left, in no tunnel.
fn bare_exit(case: &Case) -> Option<IfIndex> {
    let (facts, to) = (case.facts, case.trip.tuple.dst);
    let link = case.left_by().filter(|&link| is_uplink(link, facts))?;
    (case.trip.tunnel.is_none() && facts.pod_networks(to).contains(to)).then_some(link)
}

/// A policy rule, such as a VPN's, overrode the CNI's route.
pub fn diverted(case: &Case) -> Option<Finding> {
    let (facts, to, link) = (case.facts, case.trip.tuple.dst, bare_exit(case)?);
    let decision = case.route();
    let rule = decision.rule?;
    let own = facts.main_route(to).filter(|route| route.to.prefix_len() > 0)?;
    if (own.link?, own.gateway) == (decision.link()?, decision.route?.gateway) {
        return None;
    }
    let message = format!("an ip rule sends packets for the pod at {to} past the route to it");
    let finding = Finding::new(Code::NoRoute, format!("rule {}", rule.priority), message)
        .inferred()
        .seen(format!("{} left by {}", case.packet(), case.link(link)))
        .seen(case.outcome())
        .node(format!("route: {}", facts.decision_text(decision)))
        .node(format!("the main table has {}", facts.route_text(own)))
        .fix(format!(
            "narrow that rule, or put one ahead of it: ip rule add pref {} to {} lookup main",
            rule.priority.saturating_sub(1),
            own.to
        ));
    Some(finding)
}

/// A packet for a pod took the default route, on a node that has ways of its own to other nodes' pods.
pub fn missing(case: &Case) -> Option<Finding> {
    let (facts, to) = (case.facts, case.trip.tuple.dst);
    let link = bare_exit(case).filter(|_| case.route().is_default())?;
    let pods = facts.pod_networks(to);
    let ends = facts.addresses().filter(|own| pods.contains(own.net.addr()));
    let tunnel = ends.filter_map(|own| facts.link(own.link)).find(|link| link.kind.is_tunnel());
    // A link that goes down loses its IPv6 addresses.
    let is_dead = |link: &&Link| !link.up && matches!(link.kind, LinkKind::Vxlan { .. });
    let tunnel = tunnel.or_else(|| facts.links().into_iter().find(is_dead));
    let other = facts.routes().find(|route| {
        route.gateway.is_some() && route.to.prefix_len() > 0 && pods.contains(route.to.addr())
    });
    let expected = match (tunnel, other) {
        (Some(tunnel), _) if !tunnel.up => format!("the tunnel {} is down", tunnel.name),
        (_, Some(route)) => format!("other pods have routes, such as {}", facts.route_text(route)),
        (Some(tunnel), None) => format!("other nodes' pods are reached through {}", tunnel.name),
        (None, None) => return None,
    };
    let message = format!("the node has no route to the pod at {to}, but for its default route");
    let finding = Finding::new(Code::NoRoute, "default", message)
        .inferred()
        .seen(case.translation().filter(|_| case.flow.translated.dst == to))
        .seen(format!("{} left by {}, in no tunnel", case.packet(), case.link(link)))
        .seen(case.outcome())
        .node(format!("route: {}", facts.decision_text(case.route())))
        .node(expected)
        .fix(
            "restart the CNI's agent on this node, so that it writes its routes again; if the route \
             stays away, check that the pod and its node still exist",
        );
    Some(finding)
}
