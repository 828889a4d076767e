//! The packets that have entered the Open vSwitch datapath and have not been seen to leave it.
//!
//! An upcall gives a packet a new skb, and NAT gives it a new tuple, so it is identified by a
//! fingerprint of its other header fields. Mistaking one packet for another does no harm: a drop is
//! only synthesized if `ofproto/trace` confirms it.

use rustc_hash::FxHashMap;
use tracer_model::{packet::Fingerprint, record::Observation, time::Time};

use super::flow_key::FlowLookup;

const MAX_PACKETS: usize = 4096;

pub(super) struct InFlightPacket {
    /// Its latest lookup. `None` if no complete flow key is known for it.
    pub lookup: Option<FlowLookup>,
    pub since: Time,
    /// Its drop, if the kernel reported one. It is held back until the verdict arrives.
    pub drop: Option<Observation>,
}

#[derive(Default)]
pub(super) struct InFlightPackets {
    packets: FxHashMap<Fingerprint, Vec<InFlightPacket>>,
    count: usize,
}

impl InFlightPackets {
    /// Returns the packet if the table is full. Nothing is evicted, since that could lose a held
    /// drop.
    pub(super) fn add(
        &mut self,
        fingerprint: Fingerprint,
        packet: InFlightPacket,
    ) -> Option<InFlightPacket> {
        if self.count >= MAX_PACKETS {
            return Some(packet);
        }
        self.count += 1;
        self.packets.entry(fingerprint).or_default().push(packet);
        None
    }

    /// Removes the packet that `observation` shows again: the one with the same skb, or else the
    /// latest with the same fingerprint.
    pub(super) fn take(&mut self, observation: &Observation) -> Option<InFlightPacket> {
        let fingerprint = observation.headers.fingerprint();
        let same_fingerprint = self.packets.get_mut(&fingerprint)?;
        let skb = observation.context.skb;
        let is_in_skb = |packet: &InFlightPacket| {
            packet.lookup.as_ref().is_some_and(|it| it.observation.context.skb == skb)
        };
        let undropped = same_fingerprint.iter().enumerate().filter(|(_, it)| it.drop.is_none());
        let (index, _) = undropped.max_by_key(|(_, it)| is_in_skb(it))?;
        let packet = same_fingerprint.remove(index);
        if same_fingerprint.is_empty() {
            self.packets.remove(&fingerprint);
        }
        self.count -= 1;
        Some(packet)
    }

    pub(super) fn retain(&mut self, mut keep: impl FnMut(&mut InFlightPacket) -> bool) {
        self.packets.retain(|_, same_fingerprint| {
            same_fingerprint.retain_mut(&mut keep);
            !same_fingerprint.is_empty()
        });
        self.count = self.packets.values().map(Vec::len).sum();
    }
}
