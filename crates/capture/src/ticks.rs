//! Evenly spaced ticks, stored as one note.
//!
//! An ordinary capture is given a hundred ticks and more after each lone packet. A frame for each would make a copy
//! of a sparse capture many times as large as the original.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tracer_model::time::Time;

/// The ticks that lead up to a note's own.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct EarlierTicks {
    count: u8,
    /// In nanoseconds.
    interval: u64,
}

impl EarlierTicks {
    pub(crate) fn before(self, last: Time) -> impl Iterator<Item = Time> {
        let interval = Duration::from_nanos(self.interval);
        (1..=self.count).rev().map(move |steps| last - interval * steps.into())
    }
}

pub(crate) struct TickRun {
    pub last: Time,
    earlier: EarlierTicks,
}

impl TickRun {
    pub(crate) fn new(time: Time) -> Self {
        Self { last: time, earlier: EarlierTicks::default() }
    }

    /// Whether the tick goes on with the run, and has been added to it.
    pub(crate) fn extend(&mut self, time: Time) -> bool {
        let EarlierTicks { count, interval } = self.earlier;
        let step = time.0.checked_sub(self.last.0).filter(|&step| count == 0 || step == interval);
        let (Some(count), Some(interval)) = (count.checked_add(1), step) else { return false };
        *self = Self { last: time, earlier: EarlierTicks { count, interval } };
        true
    }

    pub(crate) fn earlier(&self) -> Option<EarlierTicks> {
        Some(self.earlier).filter(|ticks| ticks.count > 0)
    }
}
