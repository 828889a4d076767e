//! The packets that are inside Open vSwitch.
//!
//! A packet changes its buffer with each upcall and its tuple with each NAT, so it is known by the rest of its
//! headers. Taking a look-alike for it does no harm: a packet is only called dropped if the daemon says so.

use rustc_hash::FxHashMap;
use tracer_model::{packet::Fingerprint, record::Observation, time::Time};

use super::flow_key::Pass;

const MAX_PACKETS: usize = 4096;

pub(super) struct Waiting {
    /// None if the daemon cannot be asked about it.
    pub pass: Option<Pass>,
    pub since: Time,
    /// The kernel's report of its drop, which is kept back until the daemon has explained it.
    pub drop: Option<Observation>,
}

#[derive(Default)]
pub(super) struct Inside {
    packets: FxHashMap<Fingerprint, Vec<Waiting>>,
    count: usize,
}

impl Inside {
    /// Gives it back if there is no room.
    pub(super) fn add(&mut self, fingerprint: Fingerprint, waiting: Waiting) -> Option<Waiting> {
        if self.count >= MAX_PACKETS {
            return Some(waiting);
        }
        self.count += 1;
        self.packets.entry(fingerprint).or_default().push(waiting);
        None
    }

    /// Takes out the packet that has been seen again: the one in the same buffer, or else the latest.
    pub(super) fn take(&mut self, observation: &Observation) -> Option<Waiting> {
        let fingerprint = observation.headers.fingerprint();
        let alike = self.packets.get_mut(&fingerprint)?;
        let is_in_skb = |it: &Waiting| matches!(&it.pass, Some(pass) if pass.observation.context.skb == observation.context.skb);
        let (place, _) = alike
            .iter()
            .enumerate()
            .filter(|(_, it)| it.drop.is_none())
            .max_by_key(|(_, it)| is_in_skb(it))?;
        let waiting = alike.remove(place);
        if alike.is_empty() {
            self.packets.remove(&fingerprint);
        }
        self.count -= 1;
        Some(waiting)
    }

    pub(super) fn retain(&mut self, mut keep: impl FnMut(&mut Waiting) -> bool) {
        self.packets.retain(|_, alike| {
            alike.retain_mut(&mut keep);
            !alike.is_empty()
        });
        self.count = self.packets.values().map(Vec::len).sum();
    }
}
