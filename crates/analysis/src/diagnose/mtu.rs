//! Packets that are too big for an interface.

use tracer_model::{
    decision::Engine,
    finding::{Bottleneck, Cause},
    packet::IcmpMeaning,
    record::Link,
};

use super::case::Case;
use crate::candidate::{Candidate, PathStage, Support};
use crate::{exchange::RequestKind, flow::PacketDrop};

/// No IPv6 interface, and hardly any other, has a smaller MTU.
const SMALLEST_MTU: u32 = 1280;
/// Where a veth or a bridge's port refuses what is too big for the interface's other end.
const FAR_END_FUNCTIONS: &[&str] = &["dev_forward_skb", "veth_", "br_dev_queue_push", "br_forward"];

fn wire_length(case: &Case) -> u32 {
    let packet = case.packet();
    packet.length + packet.tunnel.map_or(0, |tunnel| tunnel.overhead.into())
}

pub(super) fn exceeded(case: &Case) -> Option<Candidate> {
    let was_too_big = matches!(case.drop(), Some(drop) if drop.dropped.is_too_big());
    let suspect =
        case.node_drop().filter(|drop| was_too_big || drop.decision.engine == Engine::Unknown);
    let told = case.icmp().map(|icmp| (icmp.from, icmp.error.meaning));
    let (bottleneck, support) = if let Some(link) = suspect.and_then(|drop| narrow_link(case, drop))
    {
        let (link, mtu) = (case.facts.named_link(link.index), link.mtu);
        (Bottleneck::Link { link, mtu }, Support::Observed)
    } else if let Some((from, IcmpMeaning::TooBig { mtu })) = told {
        let is_here = case.facts.is_local(from);
        let at = if is_here { Bottleneck::Path { mtu } } else { Bottleneck::Remote { from, mtu } };
        (at, Support::Observed)
    } else if let Some(drop) = suspect
        && wire_length(case) >= SMALLEST_MTU
        && drop.dropped.freed_in(FAR_END_FUNCTIONS)
    {
        let beyond = Bottleneck::Beyond(case.named_link(drop.link));
        (narrow_pod(case, drop).unwrap_or(beyond), Support::observed_if(was_too_big))
    } else if was_too_big {
        (Bottleneck::Unknown, Support::Observed)
    } else {
        return None;
    };
    Some(Candidate::new(Cause::TooBig(bottleneck), PathStage::Egress, support))
}

/// Of the interfaces that the packet was on its way out of, one that it does not fit.
fn narrow_link<'a>(case: &Case<'a>, drop: &PacketDrop) -> Option<&'a Link> {
    // Neither the packet's device nor its route says which port Open vSwitch chose.
    if drop.decision.engine == Engine::Ovs {
        return None;
    }
    let facts = case.facts;
    let device = if drop.link == drop.in_link { None } else { drop.link };
    let bridge = case.packet().in_link.and_then(|port| Some(facts.bridge_of(port)?.index));
    let routed = drop.route_link.or(case.route().link()).or(bridge);
    let mut links = [device, routed].into_iter().filter_map(|link| facts.link(link?));
    links.find(|link| link.mtu < wire_length(case))
}

/// The pod's end of the interface that dropped the packet, if the packet does not fit it.
fn narrow_pod(case: &Case, drop: &PacketDrop) -> Option<Bottleneck> {
    let pod = case.facts.pod(drop.link?)?;
    let link =
        pod.facts.link(pod.pod_netns.own_link?).filter(|link| link.mtu < wire_length(case))?;
    let pod = case.facts.named_link(drop.link?);
    Some(Bottleneck::InPod { pod, link: link.name.clone(), mtu: link.mtu })
}

fn longest_acknowledged(case: &Case) -> u32 {
    case.flow.progress.streams[case.packet().direction as usize].longest_acknowledged
}

/// Whether the packet is TCP data of a size that some path may not carry, and that this one has not carried yet.
pub(super) fn is_first_full_size(case: &Case) -> bool {
    matches!(case.exchange.request, RequestKind::Data { .. })
        && case.is_answered()
        && wire_length(case) >= SMALLEST_MTU
        && case.packet().length > longest_acknowledged(case)
}

/// Without this an outage looks the same. An answer after the data was last sent may only be the end of one.
fn smaller_packets_get_through(case: &Case) -> bool {
    let sent = &case.exchange.sent;
    let answered = case.flow.progress.streams[sent.direction as usize].smaller_answered;
    case.receiver_is_alive() || answered.is_some_and(|time| time < sent.time)
}

/// Small packets get through and full-size ones do not, with no word of why.
pub(super) fn black_hole(case: &Case) -> Option<Candidate> {
    let (facts, packet, out_link) = (case.facts, case.packet(), case.left_by()?);
    let cause = match case.exchange.request {
        _ if is_first_full_size(case) && smaller_packets_get_through(case) => {
            Cause::MtuBlackHole { link: facts.named_link(out_link), mtu: facts.link(out_link)?.mtu }
        }
        RequestKind::Gap { start, end } if longest_acknowledged(case) < SMALLEST_MTU => {
            Cause::MtuGap {
                link: facts.named_link(packet.in_link?),
                mtu: facts.link(packet.in_link?)?.mtu,
                missing: end.wrapping_sub(start),
            }
        }
        _ => return None,
    };
    Some(Candidate::new(cause, PathStage::Egress, Support::Silence))
}
