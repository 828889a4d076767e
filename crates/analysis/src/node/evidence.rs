//! Collects the traffic that contradicts causes which were inferred from silence.
//!
//! Only a round trip counts. A firewall that blocks a tunnel in one direction still lets the peer's own packets in.

use std::{ops::Range, time::Duration};

use tracer_model::{
    finding::{FlowId, NoAnswerClaim},
    net::{Direction, Endpoint},
    packet::Transport,
    record::{LinkKind, SamplingEnd},
    time::Time,
};

use super::state::NodeState;
use crate::{
    diagnosis::{RequestId, RoundTrip, TrafficEvidence},
    exchange::{Exchange, FULL_SIZE, RequestKind},
    flow::{Disposition, FlowEnds, Hop, Packet},
};

/// A flow's first packet has crossed the node by then.
const FIRST_PACKET: Duration = Duration::from_millis(10);

impl NodeState {
    /// Call it before the packet is taken into its flow's exchanges.
    pub(crate) fn note_packet(&mut self, packet: &Packet, hop: &Hop) {
        let Some(flow) = self.tracker.flows.get(packet.flow) else { return };
        self.sidecars.note_packet(flow, packet, hop, &self.facts);
        let request = RequestId::of(flow.id, hop.transport, packet.dns.as_deref());
        if hop.direction == Direction::Original {
            self.clients.note_sender(flow.ends.original.src, hop.in_link, &self.facts);
            let is_first_datagram = matches!(hop.transport, Transport::Udp { .. })
                && request.is_none()
                && hop.time <= flow.first_seen + FIRST_PACKET;
            if is_first_datagram
                && flow.has_known_client()
                && matches!(hop.disposition, Disposition::Left(link) if !self.facts.is_pod_link(link))
            {
                self.objects.note_datagram(flow.id, &flow.ends_of(hop), hop.time, &self.facts);
            }
            return self.evidence.extend(request.map(TrafficEvidence::Request));
        }
        // A client that has closed its socket drops the answer, and has failed all the same.
        let was_taken = hop.arrived() && hop.packet_drop().is_none();
        if let Some(request) = request.filter(|_| was_taken && hop.receiver(&self.facts).is_some())
        {
            self.evidence.push(TrafficEvidence::Answer(request, hop.time));
        }
        if flow.progress.answered || !flow.has_known_client() {
            return;
        }
        let (ends, sent) = (flow.ends_of(hop), flow.first_seen);
        let is_refusal = hop.transport.tcp_flags().rst()
            || hop.transport == Transport::SCTP_ABORT
            || packet.first().headers.error().is_some();
        if !is_refusal {
            self.evidence.push(TrafficEvidence::Server(ends.service()));
        }
        // A refusal and a plain datagram end no exchange, and still show that the request crossed the tunnel.
        if let Some(tunnel) = hop.came_in {
            let peer = Endpoint::new(tunnel.outer.src, tunnel.outer.dport, tunnel.outer.proto);
            self.round_trip(NoAnswerClaim::Tunnel(peer), packet.flow, &ends, sent..hop.time);
        }
    }

    /// Notes every claim that an exchange disproves by having been answered.
    pub(super) fn note_answer(&mut self, exchange: &Exchange, flow: FlowId, answered: Time) {
        let (sent, facts) = (&exchange.sent, &self.facts);
        let Some(link) = sent.out_link.filter(|_| sent.arrived()) else { return };
        let (from, to) = (sent.tuple.src, sent.tuple.dst);
        let is_data = matches!(exchange.request, RequestKind::Data { .. });
        if !is_data && !exchange.request.expects_answer() {
            return;
        }
        let outer = sent.tunnel.map(|tunnel| tunnel.outer.destination());
        let is_in_device = facts.link_is(Some(link), LinkKind::is_tunnel);
        let wire_to = outer.map_or(to, |outer| outer.address);
        // Each connection's first exchange says all that its later ones would about a route.
        let is_first = !is_data || sent.transport.tcp_flags().syn();
        let has_pods_source = || {
            from == exchange.ends.original.src
                && sent.in_link.is_some_and(|link| facts.is_pod_link(link))
        };
        let leaves_cluster = || {
            outer.is_none()
                && facts.is_uplink(link)
                && !facts.may_be_in_cluster(to)
                && !facts.is_node_or_gateway(to)
        };
        let is_unmasqueraded = is_first && has_pods_source() && leaves_cluster();
        let claims = [
            outer.map(NoAnswerClaim::Tunnel),
            facts.wireguard_route(link, wire_to).and_then(NoAnswerClaim::wireguard),
            (is_in_device && outer.is_none()).then_some(NoAnswerClaim::TunnelDevice(link)),
            is_unmasqueraded.then_some(NoAnswerClaim::Unmasqueraded(link)),
            is_first.then_some(NoAnswerClaim::Route { from: None, to, link }),
            is_first.then_some(NoAnswerClaim::Route { from: Some(from), to, link }),
            (is_data && sent.length >= FULL_SIZE)
                .then_some(NoAnswerClaim::Length { to, length: sent.length }),
        ];
        for claim in claims.into_iter().flatten() {
            // Which sending was answered cannot be told, so the first stands for all.
            self.round_trip(claim, flow, &exchange.ends, exchange.first_sent..answered);
        }
    }

    /// Watch mode has stopped sampling a flow, which has spent its event budget and goes on unseen.
    pub(crate) fn stop_sampling(&mut self, end: &SamplingEnd) {
        self.tracker.flows.stop_sampling(end.tuple);
        let tunnel = self.tunnel_flows.peek(&end.tuple.either_direction());
        self.evidence.extend(tunnel.copied().map(TrafficEvidence::Unsampled));
    }

    fn round_trip(
        &mut self,
        claim: NoAnswerClaim,
        flow: FlowId,
        ends: &FlowEnds,
        took: Range<Time>,
    ) {
        if matches!(claim, NoAnswerClaim::Tunnel(_)) && self.is_watch() {
            for tuple in [ends.original, ends.translated] {
                self.tunnel_flows.insert(tuple.either_direction(), claim);
            }
            // A packet is emitted a moment after it was seen, by when sampling may have stopped.
            if self.tracker.flows.peek(flow).is_some_and(|flow| flow.progress.is_unsampled) {
                self.evidence.push(TrafficEvidence::Unsampled(claim));
            }
        }
        let (client, service, backend) = (ends.original.src, ends.service(), ends.backend());
        let (sent, answered) = (took.start, took.end);
        let trip = RoundTrip { claim, flow, client, service, backend, sent, answered };
        self.evidence.push(TrafficEvidence::RoundTrip(trip));
    }
}
