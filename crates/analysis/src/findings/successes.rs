//! When each class of exchange has lately worked.
//!
//! A success is known at once, and a failure up to four seconds after it was sent. So the successes are kept for
//! long enough to put each failure among them.

use std::time::Duration;

use tracer_model::{bounded_map::BoundedMap, net::Endpoint, time::Time};

use crate::{
    diagnosis::Success,
    ids::{ExchangeClass, NodeId},
};

const SLOT: Duration = Duration::from_millis(50);

/// A class of exchange on a node, with its backend. For a call that failed before DNAT, the service is the backend.
pub(super) type BackendKey = (NodeId, ExchangeClass, Endpoint);

#[derive(Clone, Copy)]
struct SuccessTimes {
    first: Time,
    latest: Time,
    /// Bit `n` is set if there was a success `n` slots before that of `latest`.
    slots: u128,
}

fn slot(time: Time) -> u64 {
    time.0 / SLOT.as_nanos() as u64
}

fn shifted(bits: u128, by: u64) -> u128 {
    u32::try_from(by).ok().and_then(|by| bits.checked_shl(by)).unwrap_or(0)
}

#[derive(Default)]
pub(super) struct Successes(BoundedMap<BackendKey, SuccessTimes, 2048>);

impl Successes {
    pub(super) fn note(&mut self, node: NodeId, success: &Success) {
        self.note_on((node, success.class, success.backend), success.time);
        if success.backend != success.class.service {
            self.note_on((node, success.class, success.class.service), success.time);
        }
    }

    fn note_on(&mut self, backend_key: BackendKey, time: Time) {
        let none_yet = || SuccessTimes { first: time, latest: time, slots: 0 };
        let times = self.0.get_or_insert_mut(backend_key, none_yet);
        let latest = times.latest.max(time);
        times.slots = shifted(times.slots, slot(latest) - slot(times.latest))
            | shifted(1, slot(latest) - slot(time));
        times.latest = latest;
    }

    pub(super) fn any_before(&self, backend_key: &BackendKey, time: Time) -> bool {
        self.0.peek(backend_key).is_some_and(|times| times.first < time)
    }

    pub(super) fn any_after(&self, backend_key: &BackendKey, time: Time) -> bool {
        self.0.peek(backend_key).is_some_and(|times| times.latest > time)
    }

    /// A success in the same slot as either time does not count, since their order is not known.
    pub(super) fn any_between(&self, backend_key: &BackendKey, start: Time, end: Time) -> bool {
        let Some(times) = self.0.peek(backend_key) else { return false };
        // The bits of the slots before this one.
        let before =
            |slot_of: u64| shifted(u128::MAX, (slot(times.latest) + 1).saturating_sub(slot_of));
        times.slots & before(slot(end)) & !before(slot(start) + 1) != 0
    }
}
