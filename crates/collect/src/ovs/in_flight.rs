//! The packets that are inside Open vSwitch.
//!
//! A packet changes its buffer with each upcall and its tuple with each NAT, so it is known by the rest of its
//! headers. Taking a look-alike for it does no harm: a packet is only called dropped if the daemon says so.

use rustc_hash::FxHashMap;
use tracer_model::{packet::Fingerprint, record::Observation, time::Time};

use super::flow_key::FlowLookup;

const MAX_PACKETS: usize = 4096;

pub(super) struct InFlightPacket {
    /// None if the daemon cannot be asked about it.
    pub lookup: Option<FlowLookup>,
    pub since: Time,
    /// The kernel's report of its drop, which is kept back until the daemon has explained it.
    pub drop: Option<Observation>,
}

#[derive(Default)]
pub(super) struct InFlightPackets {
    packets: FxHashMap<Fingerprint, Vec<InFlightPacket>>,
    count: usize,
}

impl InFlightPackets {
    /// Gives it back if there is no room.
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

    /// Takes out the packet that has been seen again: the one in the same buffer, or else the latest.
    pub(super) fn take(&mut self, observation: &Observation) -> Option<InFlightPacket> {
        let fingerprint = observation.headers.fingerprint();
        let same_fingerprint = self.packets.get_mut(&fingerprint)?;
        let is_in_skb = |it: &InFlightPacket| matches!(&it.lookup, Some(lookup) if lookup.observation.context.skb == observation.context.skb);
        let (index, _) = same_fingerprint
            .iter()
            .enumerate()
            .filter(|(_, it)| it.drop.is_none())
            .max_by_key(|(_, it)| is_in_skb(it))?;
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
