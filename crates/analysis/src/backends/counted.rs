//! The requests that a watch's probes have counted. They take the place of those of its sampled flows.

use std::collections::{BTreeMap, BTreeSet};

use tracer_model::{
    bounded_map::BoundedMap,
    net::{Endpoint, Proto},
    packet::Dns,
    record::CountedRequests,
    request::{RequestCounts, RequestOutcome},
};

use super::{BackendStats, MAX_ROWS, Responses, RowKey};

/// A backend's latest readings in a row that each had a failed request.
#[derive(Clone, Copy, Default)]
struct FailingReadings {
    failed: u64,
    answered: u64,
    have_ended: bool,
}

#[derive(Default)]
pub(crate) struct CountedBackends {
    rows: BoundedMap<RowKey, BackendStats, MAX_ROWS>,
    failing: BoundedMap<RowKey, FailingReadings, 1024>,
}

impl CountedBackends {
    pub(crate) fn add(&mut self, counted: &CountedRequests) {
        let key = RowKey { service: Some(counted.service), backend: counted.backend };
        let row = self.rows.get_or_insert_mut(key, || BackendStats::new(key));
        row.requests.add(&counted.requests);
        row.resets += counted.resets;
        for &(took, count) in &counted.latencies {
            row.responses.record_many(took, count);
        }
        self.note_failures(key, &counted.requests);
    }

    fn note_failures(&mut self, key: RowKey, requests: &RequestCounts) {
        // What keeps one client from a backend may let all others through, so that is no rate.
        let failed = requests.failed() - requests.of(RequestOutcome::Undelivered);
        if failed == 0 {
            return self.failing.get(&key).into_iter().for_each(|it| it.have_ended = true);
        }
        let readings = self.failing.get_or_insert_mut(key, Default::default);
        if readings.have_ended {
            *readings = FailingReadings::default();
        }
        readings.failed += failed;
        readings.answered += requests.of(RequestOutcome::Answered);
    }

    /// Whether the backend answered most requests even while it last failed some.
    pub(crate) fn fails_rarely(&self, service: Endpoint, backend: Endpoint) -> bool {
        let readings = self.failing.peek(&RowKey { service: Some(service), backend });
        readings.is_some_and(|it| it.answered > it.failed)
    }

    /// Gives the rows of the sampled flows the kernel's counts, and adds those that had no flow sampled.
    pub(crate) fn complete(&self, sampled: Vec<BackendStats>) -> Vec<BackendStats> {
        if self.rows.is_empty() {
            return sampled;
        }
        let known: BTreeSet<_> =
            self.rows.iter().flat_map(|(_, row)| [row.service, row.backend]).collect();
        let mut rows = BTreeMap::new();
        for mut row in sampled {
            // The kernel counts no ping, and no call that fails before it has a packet.
            let is_counted = (row.service.proto == Proto::TCP || row.service.port == Dns::PORT)
                && (known.contains(&row.service) || known.contains(&row.backend));
            if is_counted {
                (row.requests, row.resets) = (RequestCounts::default(), 0);
                row.responses = Responses::default();
            }
            rows.insert(RowKey { service: Some(row.service), backend: row.backend }, row);
        }
        for (key, counted) in self.rows.iter() {
            rows.entry(*key).or_insert_with(|| BackendStats::new(*key)).add(counted);
        }
        rows.into_values().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After readings with so many answered and reset requests.
    fn fails_rarely(readings: &[(u64, u64)]) -> bool {
        let at = Endpoint::new([192, 0, 2, 1].into(), 80, Proto::TCP);
        let mut counted = CountedBackends::default();
        for &(answered, reset) in readings {
            let mut requests = RequestCounts::default();
            requests.outcomes[RequestOutcome::Answered as usize] = answered;
            requests.outcomes[RequestOutcome::Reset as usize] = reset;
            let latencies = Vec::new();
            counted.add(&CountedRequests {
                service: at,
                backend: at,
                requests,
                resets: 0,
                latencies,
            });
        }
        counted.fails_rarely(at, at)
    }

    #[test]
    fn only_the_readings_with_the_latest_failures_tell_an_outage_from_a_rare_failure() {
        assert!(!fails_rarely(&[(50, 0)]));
        assert!(fails_rarely(&[(50, 0), (49, 1), (50, 0)]));
        let outage = [(5000, 0), (40, 10), (0, 50), (0, 50), (40, 10), (5000, 0)];
        assert!(!fails_rarely(&outage));
        assert!(fails_rarely(&[&outage[..], &[(49, 1)]].concat()));
    }
}
