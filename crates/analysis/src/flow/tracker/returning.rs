//! Recognises a SYN that has left the node and comes back with another tuple, by its sequence number.
//!
//! The connection then crosses the node twice, with a conntrack entry for each crossing. They stay two flows, since
//! every segment is seen in both and would pass for a retransmission. They are shown under one number.

use std::time::Duration;

use tracer_model::{
    facts::Facts,
    finding::{FlowId, ReturnedCall},
    net::Tuple,
    packet::Transport,
    time::Time,
};

use super::Tracker;
use crate::flow::{
    packet::{PacketId, ProbeHit},
    progress::{Crossing, ReturnPath},
};

/// As long as the probes wait for it.
const RETURNS_WITHIN: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
pub(super) struct DepartedSyn {
    flow: FlowId,
    packet: PacketId,
    tuple: Tuple,
    time: Time,
    /// Its source address is the node's, or that of the pod that sent it.
    has_source_here: bool,
}

impl Tracker {
    /// Call it for each hit, once that has its packet and its flow.
    pub(super) fn note_handshake(
        &mut self,
        hit: &ProbeHit,
        packet: PacketId,
        flow: FlowId,
        facts: &Facts,
    ) {
        let Transport::Tcp { seq, flags, .. } = hit.headers.transport else { return };
        if !flags.syn() || facts.is_packets_only() {
            return;
        }
        if flags.ack() {
            return self.note_syn_ack(flow);
        }
        let is_at_uplink =
            hit.at.link.is_some_and(|link| facts.is_exit(link) && !facts.is_pod_link(link));
        if !is_at_uplink || hit.headers.tunnel.is_some() {
            return;
        }
        let (tuple, time) = (hit.headers.tuple, hit.at.time);
        if hit.is_egress() {
            let first = self.packets.get(packet).and_then(|it| it.hits.first());
            let is_pods = first.is_some_and(|it| {
                it.headers.tuple.src == tuple.src
                    && it.at.link.is_some_and(|link| facts.is_pod_link(link))
            });
            let has_source_here = is_pods || facts.is_local(tuple.src);
            self.departed.insert(seq, DepartedSyn { flow, packet, tuple, time, has_source_here });
        } else if hit.is_ingress()
            && let Some(&syn) = self.departed.peek(&seq)
            && syn.flow != flow
            && time.since(syn.time) < RETURNS_WITHIN
        {
            self.join(syn, hit, packet, flow, facts);
        }
    }

    fn join(
        &mut self,
        syn: DepartedSyn,
        hit: &ProbeHit,
        packet: PacketId,
        flow: FlowId,
        facts: &Facts,
    ) {
        let Some(link) = hit.at.link else { return };
        // A flow has one partner, so a third crossing is a flow of its own.
        let earlier = self.flows.peek(syn.flow).and_then(|it| it.progress.return_path.as_deref());
        if earlier.is_some_and(|it| it.crossing == Crossing::Second) {
            return;
        }
        if let Some(packet) = self.packets.get_mut(packet) {
            packet.continues = Some(syn.packet);
        }
        let call = ReturnedCall {
            left_as: syn.tuple,
            came_back_as: hit.headers.tuple,
            link: facts.named_link(link),
        };
        let has_own_source = syn.has_source_here && call.came_back_as.src == call.left_as.src;
        for (id, crossing, other) in
            [(syn.flow, Crossing::First, flow), (flow, Crossing::Second, syn.flow)]
        {
            if let Some(own) = self.flows.get(id).map(|it| &mut it.progress.return_path)
                && own.as_ref().is_none_or(|it| it.other != other)
            {
                let call = call.clone();
                *own = Some(Box::new(ReturnPath {
                    crossing,
                    other,
                    call,
                    has_own_source,
                    other_has_syn_ack: false,
                }));
            }
        }
    }

    fn note_syn_ack(&mut self, flow: FlowId) {
        let other =
            self.flows.peek(flow).and_then(|it| Some(it.progress.return_path.as_ref()?.other));
        if let Some(path) = other.and_then(|id| self.flows.get(id)?.progress.return_path.as_mut()) {
            path.other_has_syn_ack = true;
        }
    }

    /// The number that a lone node's flow is shown under.
    pub(crate) fn shown_as(&self, flow: FlowId) -> FlowId {
        self.flows.peek(flow).and_then(|it| it.continues()).unwrap_or(flow)
    }
}
