//! The metrics of requests, which have series for each service and backend, and the bound on their labels.

use std::{collections::HashMap, time::Duration};

use prometheus::IntCounterVec;
use tracer_model::{
    facts::Facts, net::Endpoint, record::CountedRequests, request::RequestOutcome, time::Time,
};
use tracer_output::outcome_name;

const OTHER: &str = "other";
/// A pair of labels that has had no request for this long is dropped.
const KEPT_FOR: Duration = Duration::from_secs(600);
/// How many pairs of labels there may be: for what has a name or has answered, and for the rest, as in a port scan.
const MAX_RELIED_ON: usize = 1000;
const MAX_OTHERS: usize = 50;

struct LabelUse {
    is_relied_on: bool,
    last: Time,
}

pub(super) struct RequestSeries {
    requests: IntCounterVec,
    failed: IntCounterVec,
    failures: IntCounterVec,
    labels: HashMap<[String; 2], LabelUse>,
    /// How many of those are relied on.
    relied_on: usize,
}

impl RequestSeries {
    pub(super) fn new(
        requests: IntCounterVec,
        failed: IntCounterVec,
        failures: IntCounterVec,
    ) -> Self {
        Self { requests, failed, failures, labels: HashMap::new(), relied_on: 0 }
    }

    pub(super) fn add(&mut self, now: Time, counted: &CountedRequests, facts: &Facts) {
        let [service, backend] = &self.labels_for(now, counted, facts);
        let requests = &counted.requests;
        self.requests.with_label_values(&[service, backend]).inc_by(requests.total);
        // This starts it at 0: `rate()` misses the first increase of a series that did not exist before it.
        self.failed.with_label_values(&[service, backend]).inc_by(requests.failed());
        for outcome in RequestOutcome::FAILURES.into_iter().filter(|it| requests.of(*it) > 0) {
            let labels = [service, backend, outcome_name(outcome)];
            self.failures.with_label_values(&labels).inc_by(requests.of(outcome));
        }
    }

    fn labels_for(&mut self, now: Time, counted: &CountedRequests, facts: &Facts) -> [String; 2] {
        let label =
            |at: Endpoint| facts.name(at).map_or_else(|| at.to_string(), ToString::to_string);
        let wanted = [counted.service, counted.backend].map(label);
        if let Some(used) = self.labels.get_mut(&wanted) {
            used.last = now;
            return wanted;
        }
        let is_relied_on = counted.service != counted.backend
            || facts.service_at(counted.service).is_some()
            || counted.requests.of(RequestOutcome::Answered) > 0;
        let has_room = match is_relied_on {
            true => self.relied_on < MAX_RELIED_ON,
            false => self.labels.len() - self.relied_on < MAX_OTHERS,
        };
        if !has_room {
            return [OTHER, OTHER].map(str::to_owned);
        }
        self.relied_on += usize::from(is_relied_on);
        self.labels.insert(wanted.clone(), LabelUse { is_relied_on, last: now });
        wanted
    }

    pub(super) fn drop_idle(&mut self, now: Time) {
        for ([service, backend], used) in
            self.labels.extract_if(|_, used| now.since(used.last) >= KEPT_FOR)
        {
            self.relied_on -= usize::from(used.is_relied_on);
            // Removing fails only for a series that is not there.
            let _ = self.requests.remove_label_values(&[&service, &backend]);
            let _ = self.failed.remove_label_values(&[&service, &backend]);
            for outcome in RequestOutcome::FAILURES {
                let _ =
                    self.failures.remove_label_values(&[&service, &backend, outcome_name(outcome)]);
            }
        }
    }
}
