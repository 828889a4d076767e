//! How long a cause must stay away before it is over.
//!
//! After an outage, a few good seconds show the repair. A fault that hits one call in fifty leaves such seconds all
//! the time, so there the wait follows the gaps between its failures.

use std::time::Duration;

use tracer_model::time::Time;

use super::successes::{BackendKey, Successes};

pub(super) const AFTER_OUTAGE: Duration = Duration::from_secs(5);
/// One failure among successes has no rate yet. This is less than the `for` of the alert in `deploy/alerts.yaml`, so
/// that such a failure alone does not fire it.
const AFTER_LONE_FAILURE: Duration = Duration::from_secs(45);
/// A rate of 2% lets so many calls pass in one case of 400.
const CONVINCING_SUCCESSES: u32 = 300;
/// No wait is longer. A cause that comes back within this time is taken to have gone on.
const LONGEST: Duration = Duration::from_secs(300);
/// A failure counts as one among successes if its class works again this soon.
const PROMPTLY: Duration = Duration::from_secs(1);
/// The chance, at the first gap, that a fault which goes on is taken to be over.
const RISK: f64 = 0.001;

/// How many calls a cause hits while it holds, as far as that is known apart from the sequence of its failures.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FailingShare {
    /// It is a state of the server, so one success shows its end.
    All,
    /// A watch's counts say so. Its sampled successes are too few to show that.
    Few,
    Unknown,
}

/// Failures with no success between them.
#[derive(Clone, Copy)]
struct FailureRun {
    start: Time,
    latest: Time,
    /// That of its latest failure.
    key: BackendKey,
    failures: u32,
    follows_success: bool,
    is_followed_promptly: bool,
}

impl FailureRun {
    fn is_lone(self) -> bool {
        self.failures == 1 && self.follows_success && self.is_followed_promptly
    }
}

#[derive(Clone, Default)]
pub(super) struct Recurrence {
    first: Time,
    /// The latest run.
    run: Option<FailureRun>,
    earlier_runs: u32,
    has_had_lone_failure: bool,
    /// Between any two failures in a row.
    longest_gap: Duration,
    /// Since the latest failure.
    successes: u32,
}

impl Recurrence {
    pub(super) fn goes_on_at(&self, time: Time) -> bool {
        self.run.is_some_and(|run| time.since(run.latest) <= LONGEST)
    }

    pub(super) fn note_failure(&mut self, key: BackendKey, sent: Time, successes: &Successes) {
        let had_successes = std::mem::take(&mut self.successes) > 0;
        let is_followed_promptly = successes.any_between(&key, sent, sent + PROMPTLY);
        match &mut self.run {
            None => self.first = sent,
            Some(run) => {
                self.longest_gap = self.longest_gap.max(sent.since(run.latest));
                // `successes` remembers only the six seconds before a class's latest success.
                let is_far_apart = had_successes && sent.since(run.latest) > AFTER_OUTAGE;
                let has_worked = |key: &BackendKey| successes.any_between(key, run.latest, sent);
                if !is_far_apart && !has_worked(&key) && !has_worked(&run.key) {
                    run.failures = run.failures.saturating_add(1);
                    (run.latest, run.key) = (run.latest.max(sent), key);
                    return;
                }
                self.has_had_lone_failure |= run.is_lone();
                self.earlier_runs = self.earlier_runs.saturating_add(1);
            }
        }
        self.run = Some(FailureRun {
            start: sent,
            latest: sent,
            key,
            failures: 1,
            follows_success: self.earlier_runs > 0 || successes.any_before(&key, sent),
            is_followed_promptly,
        });
    }

    pub(super) fn note_success(&mut self, time: Time) {
        self.successes = self.successes.saturating_add(1);
        if let Some(run) = &mut self.run {
            run.is_followed_promptly |= time.since(run.latest) <= PROMPTLY;
        }
    }

    /// How long its clients must not have called to count as gone. They may be backing off, or run on a schedule.
    pub(super) fn wait_for_clients(&self) -> Duration {
        generous_gap(self.longest_gap)
    }

    pub(super) fn wait(&self, failing: FailingShare) -> Duration {
        let Some(run) = self.run else { return AFTER_OUTAGE };
        let is_intermittent = match failing {
            FailingShare::All => false,
            FailingShare::Few => true,
            FailingShare::Unknown => self.has_had_lone_failure || run.is_lone(),
        };
        match self.earlier_runs {
            0 if failing == FailingShare::Few => AFTER_LONE_FAILURE,
            0 if is_intermittent && self.successes < CONVINCING_SUCCESSES => AFTER_LONE_FAILURE,
            0 => AFTER_OUTAGE,
            1 if !is_intermittent => AFTER_OUTAGE,
            gaps => longest_likely_gap(run.start.since(self.first) / gaps, gaps),
        }
    }
}

/// Given the mean of `n` gaps of a Poisson process, the next exceeds `x` means with the chance `(1 + x / n) ^ -n`.
/// That chance is set to `RISK / n`, so that the sum over a long finding stays small.
fn longest_likely_gap(mean: Duration, gaps: u32) -> Duration {
    let n = f64::from(gaps);
    let means = n * ((n / RISK).powf(n.recip()) - 1.0);
    // A few gaps bound the rate so loosely that the formula gives hundreds of means.
    mean.min(LONGEST).mul_f64(means).clamp(AFTER_OUTAGE, generous_gap(mean))
}

fn generous_gap(gap: Duration) -> Duration {
    gap.saturating_mul(10).clamp(AFTER_LONE_FAILURE, LONGEST)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_shrinks_to_a_dozen_gaps_as_the_rate_becomes_known() {
        let wait = |millis, gaps| longest_likely_gap(Duration::from_millis(millis), gaps).as_secs();
        assert_eq!([1, 3, 10, 100].map(|gaps| wait(1000, gaps)), [45, 40, 15, 12]);
        assert_eq!([wait(10, 100), wait(10_000, 5), wait(200_000, 5)], [5, 100, 300]);
    }
}
