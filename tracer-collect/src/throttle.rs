//! Keeps work that is done on demand to a share of the time.

use std::{
    thread,
    time::{Duration, Instant},
};

pub(crate) struct Throttle {
    pause: Duration,
    /// The pause is at least this many times as long as the work took.
    factor: u32,
    not_before: Option<Instant>,
}

impl Throttle {
    pub(crate) const fn new(pause_millis: u64, factor: u32) -> Self {
        Self { pause: Duration::from_millis(pause_millis), factor, not_before: None }
    }

    /// Does the work, unless it was done too recently.
    pub(crate) fn run<T>(&mut self, work: impl FnOnce() -> T) -> Option<T> {
        let start = self.begin()?;
        let result = work();
        self.end(start);
        Some(result)
    }

    /// `None` if the work was done too recently.
    pub(crate) fn begin(&self) -> Option<Instant> {
        Some(Instant::now()).filter(|now| !matches!(self.not_before, Some(time) if *now < time))
    }

    pub(crate) fn end(&mut self, start: Instant) {
        let took = start.elapsed();
        self.not_before = Some(start + took + self.pause.max(took * self.factor));
    }

    /// Sleeps until the work may be done again.
    pub(crate) fn wait(&self) {
        if let Some(time) = self.not_before {
            thread::sleep(time.saturating_duration_since(Instant::now()));
        }
    }
}

/// Allows a burst of work, and after that a share of the time.
#[derive(Default)]
pub(crate) struct Budget {
    /// When the work so far will have been paid for.
    paid_until: Option<Instant>,
}

impl Budget {
    /// Work may take one part in this many, and run up this much debt.
    const SHARE: u32 = 10;
    const CREDIT: Duration = Duration::from_secs(10);

    /// `None` if the budget is spent.
    pub(crate) fn begin(&self) -> Option<Instant> {
        let now = Instant::now();
        match self.paid_until {
            Some(until) if until.saturating_duration_since(now) > Self::CREDIT => None,
            _ => Some(now),
        }
    }

    pub(crate) fn end(&mut self, start: Instant) {
        let from = self.paid_until.map_or(start, |until| until.max(start));
        self.paid_until = Some(from + start.elapsed() * Self::SHARE);
    }
}
