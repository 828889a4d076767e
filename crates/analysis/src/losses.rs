//! Counts the requests to each other machine that get through only when they are sent again.
//!
//! One lost packet is ordinary life. A count starts with a loss, and ends when losses have become rare.

use std::{net::IpAddr, time::Duration};

use tracer_model::{bounded_map::BoundedMap, time::Time};

/// Fewer losses are chance, and so is less than one in this many requests.
const MIN_LOST: u32 = 2;
const ONE_IN: u32 = 50;
const FORGET_AFTER: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Default)]
pub(crate) struct LossCount {
    pub lost: u32,
    pub sent: u32,
    last_loss: Time,
}

#[derive(Default)]
pub(crate) struct Losses(BoundedMap<IpAddr, LossCount, 1024>);

impl Losses {
    pub(crate) fn got_through(&mut self, peer: IpAddr) {
        let Some(count) = self.0.get(&peer) else { return };
        count.sent = count.sent.saturating_add(1);
        if count.sent / ONE_IN > count.lost {
            self.0.remove(&peer);
        }
    }

    /// Returns the count, if it is now more than chance.
    pub(crate) fn lost(&mut self, peer: IpAddr, time: Time) -> Option<LossCount> {
        let count = self.0.get_or_insert_mut(peer, LossCount::default);
        if time.since(count.last_loss) >= FORGET_AFTER {
            *count = LossCount::default();
        }
        count.lost = count.lost.saturating_add(1);
        count.sent = count.sent.saturating_add(1);
        count.last_loss = time;
        Some(*count).filter(|count| count.lost >= MIN_LOST)
    }
}
