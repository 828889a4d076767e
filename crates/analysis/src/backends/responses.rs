//! How long one backend takes from a request to the first byte of its answer.

use std::time::Duration;

use hdrhistogram::Histogram;

/// The times are kept to within one percent.
const SIGNIFICANT_DIGITS: u8 = 2;
/// A longer time counts as this, which bounds a histogram's size. The maximum is exact.
const LONGEST: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, Default)]
pub struct Responses {
    /// In microseconds. Many rows never have a response, and need none.
    times: Option<Box<Histogram<u32>>>,
    max: Duration,
    /// The waits in the node's own queues, all together.
    queued: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ResponseTimes {
    pub median: Duration,
    pub p99: Duration,
    pub max: Duration,
}

impl Responses {
    pub(crate) fn record(&mut self, took: Duration, queued: Duration) {
        self.record_many(took, 1);
        self.queued = self.queued.saturating_add(queued);
    }

    pub(super) fn record_many(&mut self, took: Duration, count: u32) {
        if self.times.is_none() {
            self.times = Histogram::new(SIGNIFICANT_DIGITS).ok().map(Box::new);
        }
        if let Some(times) = &mut self.times
            && times.record_n(took.min(LONGEST).as_micros() as u64, count).is_ok()
        {
            self.max = self.max.max(took);
        }
    }

    pub fn add(&mut self, other: &Self) {
        match (&mut self.times, &other.times) {
            (Some(own), Some(others)) => {
                own.add(&**others).expect("a histogram that grows takes any other")
            }
            (None, others) => self.times.clone_from(others),
            (_, None) => {}
        }
        self.max = self.max.max(other.max);
        self.queued = self.queued.saturating_add(other.queued);
    }

    pub(crate) fn count(&self) -> u64 {
        self.times.as_ref().map_or(0, |times| times.len())
    }

    pub(crate) fn mean_queued(&self) -> Duration {
        self.queued.checked_div(self.count().try_into().unwrap_or(u32::MAX)).unwrap_or_default()
    }

    pub fn times(&self) -> Option<ResponseTimes> {
        let times = self.times.as_ref()?;
        let at = |quantile| Duration::from_micros(times.value_at_quantile(quantile)).min(self.max);
        Some(ResponseTimes { median: at(0.5), p99: at(0.99), max: self.max })
    }
}
