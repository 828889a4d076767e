//! Finds a packet that left one node for another and did not arrive.
//!
//! That rests on absence, so it asks whether the other node could have seen it: by its filter, the time
//! that it was traced for, and its losses.

use std::time::Duration;

use tracer_model::{
    net::Tuple,
    packet::{Transport, TunnelKind},
    recent::Recent,
    record::Observation,
    time::Time,
};

use super::{Cause, Origin, Scene, carrier, seen};
use crate::{
    diagnose::{Basis, Code, Evidence, Finding, Label},
    flow::FlowId,
    story::{join::Departure, node::NodeId, select::Selection, wire::Print},
};

/// How far apart two clocks may be that no packet has compared.
const UNKNOWN_SKEW: Duration = Duration::from_secs(30);

/// What has reached each node from other machines.
#[derive(Default)]
pub struct Arrivals {
    packets: Recent<(NodeId, Print), (), 65_536>,
    /// The time of the last packet with each tuple, for when a print has been forgotten.
    flows: Recent<(NodeId, Tuple), Last, 65_536>,
}

#[derive(Clone, Copy)]
struct Last {
    time: Time,
    transport: Transport,
    payload: u32,
}

impl Arrivals {
    pub fn note(&mut self, node: NodeId, observation: &Observation) {
        let Observation { context, headers, .. } = observation;
        self.packets.insert((node, Print::of(headers)), ());
        let last =
            Last { time: context.time, transport: headers.transport, payload: headers.payload };
        self.flows.insert((node, headers.tuple), last);
    }

    fn has(&self, node: NodeId, departure: &Departure, left_at: Time) -> bool {
        let headers = &departure.headers;
        // Segments are merged as they arrive, so one may be inside another.
        let covers = |last: &Last| match (last.transport, headers.transport) {
            (Transport::Tcp { seq: start, .. }, Transport::Tcp { seq, .. })
                if headers.payload > 0 =>
            {
                seq.wrapping_sub(start) < last.payload
            }
            _ => last.time >= left_at,
        };
        self.packets.peek(&(node, Print::of(headers))).is_some()
            || self.flows.peek(&(node, headers.tuple)).is_some_and(covers)
    }
}

struct Missing<'a> {
    from: NodeId,
    to: NodeId,
    packet: &'a Departure,
    /// When it left, by the receiver's clock.
    time: Time,
    /// The receiver has seen the flow, and so follows it whatever its filter.
    is_followed: bool,
}

/// What becomes of a guess that no other node's finding explains.
pub fn settle(origin: Origin, flow: FlowId, arrivals: &Arrivals, scene: Scene) -> (Cause, Finding) {
    let mut finding = scene.retell(origin, Some(flow));
    let visits = scene.visits(origin.0, flow);
    let sent = visits.iter().flat_map(|visit| visit.departures().map(|it| (visit.node, it)));
    let missing = sent.filter_map(|(from, packet)| {
        let address =
            packet.headers.tunnel.map_or(packet.headers.tuple.dst, |tunnel| tunnel.outer.dst);
        let time = |to| scene.skew.own(to, scene.skew.common(from, packet.time));
        let owners = (0..scene.nodes.len())
            .map(NodeId)
            .filter(|&to| to != from && scene.nodes[to.0].owns(address));
        let is_missed = !owners.clone().any(|to| arrivals.has(to, packet, time(to)));
        // A node may have been traced more than once.
        let to = owners.min_by_key(|&to| outside(to, time(to), scene)).filter(|_| is_missed)?;
        let is_followed = visits.iter().any(|visit| visit.node == to);
        Some(Missing { from, to, packet, time: time(to), is_followed })
    });
    let first = missing.min_by_key(|it| {
        let is_outside = !outside(it.to, it.time, scene).is_zero();
        (blindness(it, scene).is_some(), is_outside, scene.skew.common(it.from, it.packet.time))
    });
    let Some(missing) = first else { return (Cause::Own(origin), finding) };
    if let Some(text) = blindness(&missing, scene) {
        finding.evidence.push(Evidence { label: Label::Also, text });
        return (Cause::Own(origin), finding);
    }
    describe(&mut finding, &missing, origin.0, scene);
    (Cause::Missing { code: finding.code, from: missing.from, to: missing.to }, finding)
}

/// How far a time is from those that the node was traced at.
fn outside(node: NodeId, time: Time, scene: Scene) -> Duration {
    let node = &scene.nodes[node.0];
    if node.start.is_none() {
        return Duration::MAX;
    }
    node.since.since(time).max(time.since(node.horizon()))
}

fn is_compared(missing: &Missing, scene: Scene) -> bool {
    scene.skew.reference(missing.from) == scene.skew.reference(missing.to)
}

/// Why the receiver's capture would not have the packet even if it had arrived.
fn blindness(missing: &Missing, scene: Scene) -> Option<String> {
    let (node, headers) = (&scene.nodes[missing.to.0], &missing.packet.headers);
    let slack = if is_compared(missing, scene) { Duration::ZERO } else { UNKNOWN_SKEW };
    let Some(start) =
        node.start.as_ref().filter(|_| outside(missing.to, missing.time, scene) <= slack)
    else {
        return Some(format!(
            "the node that it was sent to, {}, was not being traced then",
            node.label
        ));
    };
    let would_match = start.filter.as_ref().is_some_and(|filter| {
        (filter.selects_flows() || !filter.drops)
            && Selection::new(filter).meets(headers, None, node.analysis.facts())
    });
    (!would_match && !missing.is_followed).then(|| {
        let (subject, address) = (&start.subject, headers.tuple.dst);
        format!(
            "{} traced {subject}, which may not show this packet; trace {address} there",
            node.label
        )
    })
}

fn describe(finding: &mut Finding, missing: &Missing, guesser: NodeId, scene: Scene) {
    let Departure { noun, link, headers, .. } = missing.packet;
    let (from, to) = (scene.label(missing.from), scene.label(missing.to));
    let receiver = &scene.nodes[missing.to.0];
    let link = link.map(|link| scene.nodes[missing.from.0].analysis.facts().link_name(link));
    let outer = headers.tunnel.map_or(String::new(), |tunnel| format!(" inside {}", tunnel.outer));
    let way =
        format!("the {noun} {} left {from} by {}{outer}", headers.tuple, link.unwrap_or_default());
    // The guess has told of the same packet, without the node.
    let told = format!("the {noun} {} left by", headers.tuple);
    let end = finding.evidence.iter().take_while(|it| it.label == Label::Seen).count();
    let place = finding.evidence.iter().position(|it| it.text.starts_with(&told));
    finding.evidence.splice(
        place.map_or(end..end, |at| at..at + 1),
        [seen(way), seen(format!("{to} did not see it arrive"))],
    );

    let has_gap = receiver.gap.is_some_and(|gap| gap >= missing.time);
    let is_covered = outside(missing.to, missing.time, scene).is_zero();
    let doubts = [
        has_gap.then(|| format!("{to} lost events, and this packet's may be among them")),
        (!is_compared(missing, scene)).then(|| match is_covered {
            true => format!("{to} was being traced then if the clocks agree; no packet is in both captures to check that"),
            false => format!("by its own clock {to} was not being traced then; this holds only if the clocks differ"),
        }),
    ];
    finding
        .evidence
        .extend(doubts.into_iter().flatten().map(|text| Evidence { label: Label::Also, text }));
    // Another guess, such as at the MTU, says why packets go missing, and gains only the evidence.
    if !matches!(finding.code, Code::TunnelNoReply | Code::NoReply) {
        return;
    }
    finding.basis = if is_covered && !has_gap { Basis::Observed } else { Basis::Inferred };
    finding.message = format!("packets left {from}{}, and never reached {to}", carrier(headers));
    // A guess that names a cause, such as a wrong tunnel address, has the better fix.
    if missing.from == guesser && finding.evidence.iter().any(|it| it.label == Label::Node) {
        return;
    }
    let traffic = headers.tunnel.map(|tunnel| match tunnel.kind {
        TunnelKind::Vxlan { .. } => format!("UDP port {}", tunnel.outer.dport),
        TunnelKind::Ipip => format!("IP protocol {}", tunnel.outer.proto.0),
    });
    finding.fix = match traffic {
        Some(traffic) => format!(
            "allow {traffic} from {from} to {to} in the firewalls and security groups between them"
        ),
        None => format!(
            "have the network between {from} and {to} carry packets from {} to {}: check its routes, its \
             firewalls, and a cloud's check of source and destination addresses",
            headers.tuple.src, headers.tuple.dst
        ),
    };
}
