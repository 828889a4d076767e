//! Next hops that do not answer ARP or neighbour discovery.

use tracer_model::{
    facts::RouteQuery,
    net::IfIndex,
    packet::IcmpMeaning,
    record::{LinkKind, NeighbourState},
};

use super::{Code, Finding, case::Case};
use crate::flow::{Fate, Harm};

pub fn failed(case: &Case) -> Option<Finding> {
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
    let in_pod = loss.filter(|loss| loss.dropped.in_pod).and_then(|loss| loss.link);
    if let Some(finding) = in_pod.and_then(|link| gateway(case, link, protocol)) {
        return Some(finding);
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
            (case.unreached(), format!("at {}", case.facts.named_node(from)))
        }
        (None, _) => {
            let (link, hop) = waited_for(case)?;
            (hop, format!("on {}", case.link(link)))
        }
    };
    let is_peer = case.failed_in_tunnel()
        || case.facts.link_is(case.trip.sent.map(|sent| sent.0), |kind| kind.is_tunnel());
    let out = loss.and_then(|loss| loss.route_link.or(loss.link));
    let (role, fix) = match hop {
        _ if case.trip.tunnel.is_none() && case.facts.link_is(out, LinkKind::is_tunnel) => (
            Some(format!("{hop} is the far end of the tunnel to {}", wire.dst)),
            "restart the CNI's agent on this node, which writes a tunnel's neighbour entries",
        ),
        _ if is_peer => (
            Some(format!(
                "{hop} is on the way to the tunnel's remote end, for {}",
                case.trip.tuple.dst
            )),
            "check that the peer node is up, and the address that it advertises to the CNI; a node with \
             several can pick the wrong one",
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

/// A pod asks for its gateway unless the destination is on its own subnet, which is the node's on that link.
fn gateway(case: &Case, pod_link: IfIndex, protocol: &str) -> Option<Finding> {
    let (facts, to) = (case.facts, case.wire().dst);
    let link = facts.routed_link(pod_link);
    let own = || facts.addresses().filter(|own| own.link == link);
    if own().any(|own| own.net.contains(&to)) {
        return None;
    }
    let message = format!(
        "the pod behind {} gets no answer to {protocol} from its gateway",
        case.link(pod_link)
    );
    let finding = Finding::new(Code::NeighbourFailed, pod_link.get(), message)
        .seen(format!("{} waited for the gateway's address, and never left the pod", case.packet()))
        .seen(case.outcome());
    let name = facts.link_name(link);
    Some(match facts.bridge_of(pod_link) {
        Some(_) => {
            let is_bare = to.is_ipv4() && !own().any(|own| own.net.addr().is_ipv4());
            finding.node(is_bare.then(|| format!("{name} has no address"))).fix(format!(
                "check that {name} is up, and has the address that the pod's default route goes by"
            ))
        }
        None => finding.fix(format!(
            "check that the node answers for the gateway on {name}; with Calico that takes proxy_arp \
             there, and a default route on the node"
        )),
    })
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
