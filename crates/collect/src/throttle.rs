//! Limits the share of time that is spent on reading kernel state.
//!
//! Dumping a ruleset or entering a namespace takes longer on a larger node, so a fixed rate would
//! not bound the cost. Both types here measure how long the work took, and delay the next run in
//! proportion.

use std::{
    thread,
    time::{Duration, Instant},
};

/// How many pauses may be outstanding before a run for a drop has to wait too.
const BURST: usize = 4;

/// Whether a run has to wait for the pause that follows the previous one.
#[derive(Clone, Copy)]
pub(crate) enum ReadPriority {
    Routine,
    /// A drop is about to be explained. Stale state could give it a wrong cause, so the run may
    /// start during a pause.
    Drop,
}

/// Enforces a pause after each run. A run for a drop may start early. Its pause is then queued
/// behind the outstanding ones, so the long-term share of time stays the same.
///
/// The pause lasts at least `PAUSE_MS` milliseconds, and at least `FACTOR` times as long as the
/// work took.
#[derive(Default)]
pub(crate) struct Throttle<const PAUSE_MS: u64, const FACTOR: u32> {
    /// When the pauses of the latest runs end, oldest first. Each begins no earlier than the one
    /// before it ends.
    pause_ends: [Option<Instant>; BURST],
}

impl<const PAUSE_MS: u64, const FACTOR: u32> Throttle<PAUSE_MS, FACTOR> {
    /// Does the work, unless it was done too recently.
    pub(crate) fn run<T>(&mut self, work: impl FnOnce() -> T) -> Option<T> {
        self.run_at(ReadPriority::Routine, work)
    }

    pub(crate) fn run_at<T>(
        &mut self,
        priority: ReadPriority,
        work: impl FnOnce() -> T,
    ) -> Option<T> {
        let start = self.begin_at(priority)?;
        let result = work();
        self.end(start);
        Some(result)
    }

    /// The start time to pass to [`Self::end`], or `None` if the work was done too recently.
    pub(crate) fn begin(&self) -> Option<Instant> {
        self.begin_at(ReadPriority::Routine)
    }

    fn begin_at(&self, priority: ReadPriority) -> Option<Instant> {
        Some(Instant::now()).filter(|&now| self.allows(priority, now))
    }

    pub(crate) fn end(&mut self, start: Instant) {
        self.add_pause(start, Instant::now());
    }

    /// Sleeps until the work may be done again.
    pub(crate) fn wait(&self) {
        if let Some(time) = self.not_before(ReadPriority::Routine) {
            thread::sleep(time.saturating_duration_since(Instant::now()));
        }
    }

    fn not_before(&self, priority: ReadPriority) -> Option<Instant> {
        match priority {
            ReadPriority::Routine => self.pause_ends[BURST - 1],
            ReadPriority::Drop => self.pause_ends[0],
        }
    }

    fn allows(&self, priority: ReadPriority, now: Instant) -> bool {
        self.not_before(priority).is_none_or(|time| now >= time)
    }

    fn add_pause(&mut self, start: Instant, end: Instant) {
        let took = end - start;
        let from = self.not_before(ReadPriority::Routine).map_or(start, |time| time.max(start));
        self.pause_ends.rotate_left(1);
        let pause = Duration::from_millis(PAUSE_MS).max(took * FACTOR);
        self.pause_ends[BURST - 1] = Some(from + took + pause);
    }
}

/// A token bucket of time: it allows a burst of work, and then a fixed share of the time.
#[derive(Default)]
pub(crate) struct TimeBudget {
    /// When the bucket will be full again.
    paid_until: Option<Instant>,
}

impl TimeBudget {
    /// In the long run, work may take one part in this many of the time.
    const SHARE: u32 = 10;
    /// How long an empty bucket takes to fill. A burst can thus do `CREDIT / SHARE` of work.
    const CREDIT: Duration = Duration::from_secs(10);

    /// The start time to pass to [`Self::end`], or `None` if the bucket is empty.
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

#[cfg(test)]
mod tests {
    use super::*;

    /// The times, in milliseconds, at which 10 ms of work runs when it is requested at these times.
    fn runs(requests: impl IntoIterator<Item = (u64, ReadPriority)>) -> Vec<u64> {
        let (mut throttle, origin) = (Throttle::<1, 9>::default(), Instant::now());
        let at = |millis| origin + Duration::from_millis(millis);
        let mut runs = Vec::new();
        for (millis, priority) in requests {
            if throttle.allows(priority, at(millis)) {
                throttle.add_pause(at(millis), at(millis + 10));
                runs.push(millis);
            }
        }
        runs
    }

    #[test]
    fn a_drop_does_not_wait_behind_routine_work() {
        let priority =
            |millis| if millis == 220 { ReadPriority::Drop } else { ReadPriority::Routine };
        let requests = (0..600).step_by(10).map(|millis| (millis, priority(millis)));
        assert_eq!(runs(requests), [0, 100, 200, 220, 400, 500]);
    }

    #[test]
    fn a_flood_of_drops_gets_one_burst_and_then_the_routine_share() {
        let requests = (0..400).step_by(10).map(|millis| (millis, ReadPriority::Drop));
        assert_eq!(runs(requests), [0, 10, 20, 30, 100, 200, 300]);
    }
}
