//! Requests, and the counts of how they end. The probes run the same [`RequestTracker`] as the analysis.

use std::{collections::BTreeMap, time::Duration};

pub use tracer_common::{
    DataSegment, IDLE_MS, LONG_WAIT_MS, Protocol, RequestDetail, RequestEnd, RequestOutcome,
    RequestTracker, RequestUpdate,
};

use crate::packet::Rcode;

pub const LONG_WAIT: Duration = Duration::from_millis(LONG_WAIT_MS as u64);

/// A request is data on a TCP connection that awaits an answer, a DNS query or a ping. A connection that fails before
/// it carries one counts as one too.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RequestCounts {
    pub total: u64,
    /// By [`RequestOutcome`].
    pub outcomes: [u64; RequestOutcome::COUNT],
    pub http: BTreeMap<u16, u64>,
    pub dns: BTreeMap<Rcode, u64>,
}

impl RequestCounts {
    pub fn of(&self, outcome: RequestOutcome) -> u64 {
        self.outcomes[outcome as usize]
    }

    pub fn failed(&self) -> u64 {
        RequestOutcome::FAILURES.into_iter().map(|outcome| self.of(outcome)).sum()
    }

    /// Those that are still waiting, that may have needed no answer, or whose end was not seen.
    pub fn unjudged(&self) -> u64 {
        self.total.saturating_sub(self.outcomes.iter().sum())
    }

    pub fn count(&mut self, update: RequestUpdate) {
        self.total += u64::from(update.new_requests);
        if let Some(outcome) = update.end.outcome() {
            self.outcomes[outcome as usize] += 1;
        }
    }

    pub fn add(&mut self, other: &Self) {
        self.total += other.total;
        for (own, count) in self.outcomes.iter_mut().zip(other.outcomes) {
            *own += count;
        }
        for (status, count) in &other.http {
            *self.http.entry(*status).or_default() += count;
        }
        for (rcode, count) in &other.dns {
            *self.dns.entry(*rcode).or_default() += count;
        }
    }
}
