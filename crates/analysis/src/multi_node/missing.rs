//! Finds a packet that left one node for another and did not arrive.
//!
//! That rests on absence, so it asks whether the other node could have seen it: by its filter, the time
//! that it was traced for, and its losses.

use std::{collections::BTreeMap, time::Duration};

use tracer_model::{
    bounded_map::BoundedMap,
    finding::{Cause, Code, MissingPacket, Remark},
    net::Tuple,
    packet::Transport,
    record::Observation,
    time::Time,
};

use super::{
    correlate::{DepartedPacket, FlowOnNode},
    traced_nodes::TracedNodes,
};
use crate::{
    candidate::Support, diagnosis::Diagnosis, gaps::Gaps, ids::NodeId, select::Selection,
    wire::WireHash,
};

/// How far apart two clocks may be that no packet has compared.
const UNKNOWN_SKEW: Duration = Duration::from_secs(30);
/// A watch's capture ends this long after its last packet, at the latest.
const CAPTURE_OUTLASTS: Duration = Duration::from_secs(6);

/// What has reached each node from other machines.
#[derive(Default)]
pub(super) struct Arrivals {
    packets: BoundedMap<(NodeId, WireHash), (), 65_536>,
    /// The last packet with each tuple, for when a packet's hash has been evicted.
    flows: BoundedMap<(NodeId, Tuple), LastArrival, 65_536>,
    /// The times around each node's packets. Between them, a watch may have no capture.
    coverage: BTreeMap<NodeId, Gaps>,
}

#[derive(Clone, Copy)]
struct LastArrival {
    time: Time,
    transport: Transport,
    payload: u32,
}

impl Arrivals {
    pub(super) fn note(&mut self, node: NodeId, observation: &Observation) {
        let Observation { context, headers, .. } = observation;
        self.packets.insert((node, WireHash::of(headers)), ());
        let (time, transport, payload) = (context.time, headers.transport, headers.payload);
        self.flows.insert((node, headers.tuple), LastArrival { time, transport, payload });
    }

    pub(super) fn note_coverage(&mut self, node: NodeId, time: Time) {
        self.coverage.entry(node).or_default().add(time, time + CAPTURE_OUTLASTS);
    }

    fn covers(&self, node: NodeId, time: Time, slack: Duration) -> bool {
        self.coverage.get(&node).is_some_and(|spans| spans.touch(time - slack, time + slack))
    }

    fn has(&self, node: NodeId, departure: &DepartedPacket, left_at: Time) -> bool {
        let headers = &departure.headers;
        // GRO merges segments as they arrive, so one may be inside another.
        let covers = |last: &LastArrival| match (last.transport, headers.transport) {
            (Transport::Tcp { seq: start, .. }, Transport::Tcp { seq, .. })
                if headers.payload > 0 =>
            {
                seq.wrapping_sub(start) < last.payload
            }
            _ => last.time >= left_at,
        };
        self.packets.peek(&(node, WireHash::of(headers))).is_some()
            || matches!(self.flows.peek(&(node, headers.tuple)), Some(last) if covers(last))
    }
}

struct MissedDeparture<'a> {
    from: NodeId,
    to: NodeId,
    packet: &'a DepartedPacket,
    /// When it left, by the receiver's clock.
    time: Time,
    /// The receiver has seen the flow, and so follows it whatever its filter.
    is_followed: bool,
}

/// Replaces a guess that no other node's finding explains with the packet that went missing, if one did.
pub(super) fn look_for_missing_packet(
    guess: &mut Diagnosis,
    guesser: NodeId,
    on_nodes: &[FlowOnNode],
    arrivals: &Arrivals,
    traced: TracedNodes,
) {
    let all = on_nodes.iter().flat_map(|on| {
        on.departures().filter_map(|it| missed(on.node, it, on_nodes, arrivals, traced))
    });
    let Some(missing) = all.min_by_key(|it| {
        let is_outside = !outside(it.to, it.time, traced).is_zero();
        let is_blind = why_not_captured(it, arrivals, traced).is_some();
        (is_blind, is_outside, traced.skew.common(it.from, it.packet.time))
    }) else {
        return;
    };
    if let Some(remark) = why_not_captured(&missing, arrivals, traced) {
        return guess.remarks.push(remark);
    }
    let DepartedPacket { link, headers, direction, .. } = *missing.packet;
    let link = link.map(|link| traced.node(missing.from).facts.link_name(link).into_owned());
    let packet = MissingPacket {
        headers,
        direction,
        from: traced.label(missing.from),
        to: traced.label(missing.to),
        link: link.unwrap_or_default(),
        left_the_guesser: missing.from == guesser,
        receiver_lost_events: traced.node(missing.to).gaps.touch(missing.time, Time(u64::MAX)),
        receiver_was_traced: outside(missing.to, missing.time, traced).is_zero(),
        clocks_compared: is_compared(&missing, traced),
    };
    // Another guess, such as at the MTU, says why packets go missing, and gains only the evidence.
    let candidate = &mut guess.candidate;
    let says_no_more = matches!(candidate.cause.code(), Code::TunnelNoReply | Code::NoReply);
    if says_no_more && packet.receiver_was_traced && !packet.receiver_lost_events {
        candidate.support = Support::Observed;
    }
    let guess = Box::new(candidate.cause.clone());
    candidate.cause = Cause::NeverArrived { packet: Box::new(packet), guess };
}

fn missed<'a>(
    from: NodeId,
    packet: &'a DepartedPacket,
    on_nodes: &[FlowOnNode],
    arrivals: &Arrivals,
    traced: TracedNodes,
) -> Option<MissedDeparture<'a>> {
    let address = packet.headers.tunnel.map_or(packet.headers.tuple.dst, |tunnel| tunnel.outer.dst);
    let time = |to| traced.skew.own(to, traced.skew.common(from, packet.time));
    let nodes = (0..traced.nodes.len()).map(NodeId);
    let owners = nodes.filter(|&to| to != from && traced.node(to).owns(address));
    if owners.clone().any(|to| arrivals.has(to, packet, time(to))) {
        return None;
    }
    // A node may have been traced more than once.
    let to = owners.min_by_key(|&to| outside(to, time(to), traced))?;
    let is_followed = on_nodes.iter().any(|on_node| on_node.node == to);
    Some(MissedDeparture { from, to, packet, time: time(to), is_followed })
}

/// How far a time is from those that the node was traced at.
fn outside(node: NodeId, time: Time, traced: TracedNodes) -> Duration {
    let node = traced.node(node);
    if node.start.is_none() {
        return Duration::MAX;
    }
    node.since.since(time).max(time.since(node.arrival_cutoff()))
}

fn is_compared(missing: &MissedDeparture, traced: TracedNodes) -> bool {
    traced.skew.reference(missing.from) == traced.skew.reference(missing.to)
}

/// Why the receiver's capture would not have the packet even if it had arrived.
fn why_not_captured(
    missing: &MissedDeparture,
    arrivals: &Arrivals,
    traced: TracedNodes,
) -> Option<Remark> {
    let (receiver, headers) = (traced.node(missing.to), &missing.packet.headers);
    let node = receiver.label.clone();
    let slack = if is_compared(missing, traced) { Duration::ZERO } else { UNKNOWN_SKEW };
    let start = match &receiver.start {
        Some(start) if outside(missing.to, missing.time, traced) <= slack => start,
        _ => return Some(Remark::ReceiverNotTraced { node }),
    };
    if start.is_watch && !arrivals.covers(missing.to, missing.time, slack) {
        return Some(Remark::ReceiverNotTraced { node });
    }
    let would_match = match &start.filter {
        Some(filter) if filter.selects_flows() || !filter.drops => {
            Selection::new(filter).would_take(headers, &receiver.facts)
        }
        _ => false,
    };
    if would_match || missing.is_followed {
        return None;
    }
    let subject = start.subject.clone();
    Some(Remark::ReceiverFiltered { node, subject, address: headers.tuple.dst })
}
