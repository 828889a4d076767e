//! Next hops that do not answer ARP or neighbour discovery.

use std::net::IpAddr;

use tracer_model::{
    decision::Engine,
    facts::{Facts, RouteQuery},
    finding::{Cause, NeighbourPlace, NeighbourRole},
    net::{Direction, IfIndex},
    packet::IcmpMeaning,
    record::{LinkKind, Namespace, NeighbourState},
    rule::Purpose,
};

use super::{case::Case, flood::AddressOwner};
use crate::candidate::{Candidate, PathStage, Support};
use crate::{
    exchange::Harm,
    flow::{Disposition, PacketDrop},
};

pub(super) fn failed(case: &Case) -> Option<Candidate> {
    if let Some(drop) = case.drop() {
        let has_given_up = drop.decision.engine == Engine::Neighbour;
        return if has_given_up { Some(dropped(case, drop)) } else { gone_from_bridge(case) };
    }
    if case.unsent().is_some() {
        return waited_for_in_pod(case);
    }
    let (address, place, stage) = match case.remote_icmp() {
        Some((from, IcmpMeaning::HostUnreachable)) => {
            let place = NeighbourPlace::Remote(case.facts.named_node(from));
            (case.unreached(), place, PathStage::Network)
        }
        _ => {
            let (link, address) = waited_for(case)?;
            (address, NeighbourPlace::Link(case.named_link(Some(link))), PathStage::Egress)
        }
    };
    let cause = Cause::NeighbourSilent { address, place, role: role(case, address, None) };
    Some(Candidate::new(cause, stage, Support::Deduced))
}

/// A neighbour entry outlives its pod by some seconds. Until it fails, frames go to a MAC address that no port has.
fn gone_from_bridge(case: &Case) -> Option<Candidate> {
    let frame = case.unclaimed_frame().filter(|frame| frame.owner == AddressOwner::Nobody)?;
    let (address, bridge) = (case.wire().dst, frame.bridge.index);
    let place = NeighbourPlace::Bridge(frame.bridge.name.clone());
    let cause = Cause::NeighbourSilent { address, place, role: role(case, address, Some(bridge)) };
    Some(Candidate::new(cause, PathStage::Egress, Support::Deduced))
}

/// The kernel gave up on the next hop, and dropped what had waited for it.
fn dropped(case: &Case, drop: &PacketDrop) -> Candidate {
    let to = case.wire().dst;
    let out_link = drop.route_link.or(drop.link);
    let (cause, stage) = if drop.dropped.reason_is(&["NEIGH_CREATEFAIL"]) {
        (Cause::NeighbourTableFull, PathStage::Egress)
    } else if drop.dropped.in_pod {
        let place = NeighbourPlace::Pod(case.named_link(drop.link));
        let on_own_subnet =
            Cause::NeighbourSilent { address: to, place, role: role(case, to, out_link) };
        (gateway(case, drop.link).unwrap_or(on_own_subnet), PathStage::SendingPod)
    } else {
        let address = case.route().next_hop(to);
        let place =
            NeighbourPlace::Link(case.named_link(out_link.map(|it| case.facts.routed_link(it))));
        let role = role(case, address, out_link);
        (Cause::NeighbourSilent { address, place, role }, PathStage::Egress)
    };
    Candidate::new(cause, stage, Support::Observed)
}

fn role(case: &Case, neighbour: IpAddr, asked_on: Option<IfIndex>) -> NeighbourRole {
    let (facts, packet) = (case.facts, case.packet());
    if packet.tunnel.is_none() && facts.link_is(asked_on, LinkKind::is_tunnel) {
        NeighbourRole::TunnelEnd
    } else if case.failed_in_tunnel() || facts.link_is(packet.out_link, LinkKind::is_tunnel) {
        NeighbourRole::TunnelUnderlay
    } else if neighbour != case.ends().original.dst && destinations(case).contains(&neighbour) {
        match case.dnat() {
            Some(rule) if rule.purpose == Some(Purpose::HostPort) => NeighbourRole::HostPort,
            _ => NeighbourRole::Backend,
        }
    } else {
        NeighbourRole::Other
    }
}

/// A pod asks for its gateway unless the destination is on its own subnet, which is the node's on that interface.
fn gateway(case: &Case, pod_link: Option<IfIndex>) -> Option<Cause> {
    let (facts, to, pod_link) = (case.facts, case.wire().dst, pod_link?);
    let link = facts.routed_link(pod_link);
    let own = || facts.addresses().filter(|own| own.link == link);
    if own().any(|own| own.net.contains(&to)) {
        return None;
    }
    // An IPv6 pod can route by the bridge's link-local address.
    let has_address = to.is_ipv6() || own().any(|own| own.net.addr().is_ipv4());
    let bridge = facts.bridge_of(pod_link).map(|bridge| (bridge.name.clone(), has_address));
    Some(Cause::GatewaySilent { pod: facts.named_link(pod_link), bridge })
}

/// Where the packet can be going. Without the NAT probe, a call to a service that never came out of the
/// node is on its way to one of the service's endpoints.
fn destinations(case: &Case) -> Vec<IpAddr> {
    let (ends, direction) = (case.ends(), case.packet().direction);
    match case.service() {
        Some(service) if direction == Direction::Original && !ends.has_dnat() => {
            service.endpoints.iter().filter(|it| it.ready).map(|it| it.address).collect()
        }
        _ if direction == Direction::Original => vec![ends.translated.dst],
        _ => vec![ends.original.src],
    }
}

/// The unresolved neighbour that a packet which is stuck in the node is waiting for.
fn waited_for(case: &Case) -> Option<(IfIndex, IpAddr)> {
    if !matches!(case.packet().disposition, Disposition::Inside)
        || case.harm != Harm::Unanswered
        || case.is_in_ovs()
    {
        return None;
    }
    let facts = case.facts;
    for to in destinations(case) {
        let Some((link, hop)) = next_hop(facts, to) else { continue };
        let underlay = facts.remote_for(link, hop).and_then(|remote| next_hop(facts, remote));
        for (link, hop) in [(link, hop)].into_iter().chain(underlay) {
            if is_unresolved(facts, link, hop) {
                return Some((link, hop));
            }
        }
    }
    None
}

/// A call that never left its pod, which is still asking for its next hop.
fn waited_for_in_pod(case: &Case) -> Option<Candidate> {
    let pod = case.packet().in_link.filter(|_| case.harm == Harm::Unanswered)?;
    let inside = case.facts.within(Namespace::Pod(pod))?;
    let (link, address) = next_hop(inside, case.wire().dst)?;
    if !is_unresolved(inside, link, address) {
        return None;
    }
    let place = NeighbourPlace::Pod(case.named_link(Some(pod)));
    let is_gateway =
        address != case.wire().dst && Some(link) == case.facts.pod(pod)?.pod_netns.own_link;
    let gateway = if is_gateway { gateway(case, Some(pod)) } else { None };
    let cause =
        gateway.unwrap_or(Cause::NeighbourSilent { address, place, role: NeighbourRole::Other });
    Some(Candidate::new(cause, PathStage::SendingPod, Support::Deduced))
}

fn is_unresolved(facts: &Facts, link: IfIndex, hop: IpAddr) -> bool {
    matches!(facts.neighbour(link, hop), Some(NeighbourState::Resolving | NeighbourState::Failed))
}

fn next_hop(facts: &Facts, to: IpAddr) -> Option<(IfIndex, IpAddr)> {
    let lookup = facts.route(RouteQuery::to(to));
    Some((lookup.link()?, lookup.next_hop(to)))
}
