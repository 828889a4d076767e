//! How a backend has fared lately.

use std::{collections::VecDeque, time::Duration};

use tracer_analysis::BackendStats;
use tracer_model::time::Time;

const WINDOW: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
struct RateSample {
    time: Time,
    requests: u64,
    failed: u64,
}

#[derive(Clone)]
pub(super) struct Rates(VecDeque<RateSample>);

impl Rates {
    /// For a backend that had no request by this time.
    pub(super) fn since(time: Time) -> Self {
        Self(VecDeque::from([RateSample { time, requests: 0, failed: 0 }]))
    }

    pub(super) fn read(&mut self, time: Time, row: &BackendStats) {
        self.0.push_back(RateSample {
            time,
            requests: row.requests.total,
            failed: row.requests.failed(),
        });
        while self.0.len() > 2 && time.since(self.0[1].time) >= WINDOW {
            self.0.pop_front();
        }
    }

    pub(super) fn requests_per_second(&self) -> f64 {
        let (Some(first), Some(last)) = (self.0.front(), self.0.back()) else { return 0.0 };
        let seconds = last.time.since(first.time).as_secs_f64().max(1.0);
        last.requests.saturating_sub(first.requests) as f64 / seconds
    }

    pub(super) fn recent_failures(&self) -> u64 {
        let (Some(first), Some(last)) = (self.0.front(), self.0.back()) else { return 0 };
        last.failed.saturating_sub(first.failed)
    }
}
