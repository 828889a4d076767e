//! Emits each packet once its path through a node is known: to the exchanges, and to the output.

use super::Driver;
use crate::{
    flow::{self, Disposition, Hop, Packet},
    ids::NodeId,
    multi_node::Skew,
    output::{Output, TracedPacket},
};
use std::io;
use tracer_model::{net::Direction, packet::Transport, record::Call, time::Time};

impl Driver {
    /// Takes in a call of which no packet was seen, as if that packet had been.
    pub(super) fn unsent(&mut self, id: NodeId, call: Call) {
        let node = &mut self.nodes[id.0];
        let placeholder = node.calls.placeholder(&call);
        node.selection.note_call(&call, &placeholder, &node.facts, &mut self.followed);
        if node.selection.wants(&placeholder, &node.facts, &mut self.followed) {
            node.observe(&placeholder, Some(Box::new(call)));
        }
    }

    pub(super) fn take_overdue_calls(&mut self, id: NodeId, now: Time, is_end: bool) {
        let node = &mut self.nodes[id.0];
        for call in node.calls.take_overdue(now, is_end, &node.facts) {
            // Its packet may be among the events that were lost.
            if !self.nodes[id.0].gaps.touch(call.time, now) {
                self.unsent(id, call);
            }
        }
    }

    /// Emits all nodes' due packets, the earliest first. Otherwise a node's packets would wait for its own next
    /// record. `now` gives each node's time, or `None` to emit everything.
    pub(super) fn pass_in_turn(
        &mut self,
        skew: &Skew,
        now: impl Fn(NodeId) -> Option<Time>,
        out: &mut dyn Output,
    ) -> io::Result<()> {
        loop {
            let nodes = self.nodes.iter().zip((0..).map(NodeId));
            let waiting = nodes
                .filter_map(|(node, id)| Some((skew.common(id, node.tracker.next_due()?), id)));
            let Some((_, id)) = waiting.min() else { return Ok(()) };
            if !self.pass_next(id, now(id), skew, out)? {
                return Ok(());
            }
        }
    }

    /// Emits one of a node's packets, if one is due.
    pub(super) fn pass_next(
        &mut self,
        id: NodeId,
        now: Option<Time>,
        skew: &Skew,
        out: &mut dyn Output,
    ) -> io::Result<bool> {
        let node = &mut self.nodes[id.0];
        let Some((mut packet, direction)) = node.tracker.due(now, &node.facts) else {
            return Ok(false);
        };
        let Some(flow) = node.tracker.flows.get(packet.flow) else { return Ok(true) };
        let direction = direction_of_self_ping(&packet).unwrap_or(direction);
        let mut hop = Hop::new(&packet, direction, flow, &node.facts);
        let may_move = matches!(hop.disposition, Disposition::Inside);
        self.show(id, &mut packet, &mut hop, skew, out)?;
        let tracker = &mut self.nodes[id.0].tracker;
        if may_move {
            tracker.hold(packet)
        } else {
            tracker.forget(packet)
        }
        self.collect_changes(id, skew);
        self.collect_results(id, skew);
        Ok(true)
    }

    /// Takes a packet into its node's exchanges, and shows its steps.
    fn show(
        &mut self,
        id: NodeId,
        packet: &mut Packet,
        hop: &mut Hop,
        skew: &Skew,
        out: &mut dyn Output,
    ) -> io::Result<()> {
        let node = &mut self.nodes[id.0];
        let common = |time| skew.common(id, time);
        let Some(flow) = node.tracker.flows.get(packet.flow) else { return Ok(()) };
        flow.learn_from(packet, hop);
        let ids = match self.is_multi_node {
            true => self.correlator.packet(id, packet, flow, hop, &node.facts, common),
            false => self.correlator.keep(packet),
        };
        node.note_packet(packet, hop);
        node.match_packet(packet, hop);

        let Some(flow) = node.tracker.flows.get(packet.flow) else { return Ok(()) };
        let resumed = if self.is_multi_node { packet.is_resumed() } else { packet.shown };
        flow::steps(packet, hop, flow, &node.facts, &mut self.steps);
        let admitted = match self.is_multi_node {
            _ if self.steps.is_empty() => None,
            true => self.shown.admit_multi_node(ids.packet, ids.flow, hop),
            false => self.shown.admit(packet, flow, hop).then_some(false),
        };
        let Some(was_shown) = admitted else { return Ok(()) };
        self.shown.counts.events += self.steps.len() as u64;
        hop.time = common(hop.time);
        for step in &mut self.steps {
            step.time = common(step.time);
        }
        // With several nodes, the correlator has given the numbers.
        let earlier_flow = flow.continues().filter(|_| !self.is_multi_node);
        let continued = packet.continues.filter(|_| !self.is_multi_node);
        let traced = TracedPacket {
            flow,
            packet,
            hop,
            steps: &self.steps,
            resumed,
            flow_id: earlier_flow.unwrap_or(ids.flow),
            packet_id: continued.unwrap_or(ids.packet),
            node: if self.is_multi_node { Some(&node.label) } else { None },
            onward: (was_shown || continued.is_some()) && !resumed,
        };
        out.packet(&traced, &node.facts)
    }
}

/// A ping to the sender's own address has the same tuple both ways, so only the ICMP type tells its direction.
fn direction_of_self_ping(packet: &Packet) -> Option<Direction> {
    let headers = &packet.first().headers;
    let Transport::Echo { request, .. } = headers.transport else { return None };
    let direction = if request { Direction::Original } else { Direction::Reply };
    (headers.tuple.src == headers.tuple.dst).then_some(direction)
}
