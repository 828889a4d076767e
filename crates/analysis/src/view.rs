//! Decides which packets are shown, and counts them. Every packet is diagnosed, shown or not.

use tracer_model::{bounded_map::BoundedMap, finding::FlowId, record::View};

use crate::{
    flow::{Flow, Hop, Packet, PacketId},
    output::Counts,
};

#[derive(Default)]
pub(crate) struct DisplayFilter {
    pub view: View,
    /// Only what has been shown is counted here.
    pub counts: Counts,
    /// With several nodes, the packets and flows that any of them has shown.
    packets: BoundedMap<PacketId, (), 16_384>,
    flows: BoundedMap<FlowId, (), 32_768>,
}

impl DisplayFilter {
    /// Whether as many packets have been shown as were asked for.
    pub(crate) fn is_full(&self) -> bool {
        matches!(self.view.limit, Some(limit) if self.counts.packets >= limit)
    }

    /// ARP and NDP packets count towards no limit, and none of them is a drop.
    pub(crate) fn shows_neighbours(&self) -> bool {
        !self.is_full() && !self.view.only_drops
    }

    fn wants(&self, hop: &Hop) -> bool {
        !self.is_full() && (!self.view.only_drops || hop.has_failed())
    }

    /// Whether to show the packet of a lone node.
    pub(crate) fn admit(&mut self, packet: &mut Packet, flow: &mut Flow, hop: &Hop) -> bool {
        if !packet.shown && self.wants(hop) {
            packet.shown = true;
            // What comes back to the node was counted as it left, unless only drops are shown.
            let is_counted = |has_returned: bool| has_returned && !self.view.only_drops;
            self.counts.packets += u64::from(!is_counted(packet.continues.is_some()));
            self.counts.flows += u64::from(!flow.shown && !is_counted(flow.continues().is_some()));
            flow.shown = true;
        }
        packet.shown
    }

    /// Whether to show a packet by the numbers that it has on all nodes, and if so whether some node has
    /// shown it before.
    pub(crate) fn admit_multi_node(
        &mut self,
        packet: PacketId,
        flow: FlowId,
        hop: &Hop,
    ) -> Option<bool> {
        let was_shown = self.packets.peek(&packet).is_some();
        if !was_shown {
            if !self.wants(hop) {
                return None;
            }
            self.packets.insert(packet, ());
            self.counts.packets += 1;
        }
        self.counts.flows += u64::from(self.flows.put(flow, ()).is_none());
        Some(was_shown)
    }
}
