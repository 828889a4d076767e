//! The metrics that have a series for each service, and the bound on their labels.
//!
//! Every value of `service` costs Prometheus a time series, and a port scan would supply values without end. So each
//! [`DestinationRank`] has a quota of them, and findings beyond it are counted under `other`.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap, VecDeque},
    time::Duration,
};

use prometheus::{IntCounterVec, IntGaugeVec};
use tracer_model::{
    facts::Facts,
    finding::{Code, DestinationRank, Finding, FindingId, Severity},
    time::Time,
};

const OTHER: &str = "other";
/// A series that has had no open finding for this long is dropped.
const KEPT_FOR: Duration = Duration::from_secs(3600);
const MAX_SERIES_PER_FINDING: usize = 8;

/// How many values of the `service` label each callee may have, whatever the others use.
fn max_labels(callee: DestinationRank) -> usize {
    match callee {
        DestinationRank::Service => 100,
        DestinationRank::Retried | DestinationRank::Unknown => 25,
    }
}

/// The labels of one series of open findings.
#[derive(Clone, PartialEq, Eq, Hash)]
struct SeriesLabels {
    code: Code,
    severity: Severity,
    service: String,
}

impl SeriesLabels {
    /// `findings_open` has all three, and `failures_total` the first two.
    fn labels(&self) -> [String; 3] {
        [self.code.to_string(), self.service.clone(), self.severity.to_string()]
    }
}

/// An open finding's part in the metrics.
#[derive(Default)]
struct Contribution {
    /// The series that it has counted in, newest first. It moves when it becomes an error, or its cause or service
    /// gets a name.
    series: VecDeque<SeriesLabels>,
    /// How many of its flows `failures_total` has counted.
    flows: u64,
}

pub(super) struct FindingSeries {
    open: IntGaugeVec,
    failures: IntCounterVec,
    /// How many findings each series has had, and when it last had one.
    in_use: HashMap<SeriesLabels, (u64, Time)>,
    /// The callee whose quota each value of `service` counts against, and when it last had a finding.
    labels: HashMap<String, (DestinationRank, Time)>,
    contributions: BTreeMap<FindingId, Contribution>,
}

impl FindingSeries {
    pub(super) fn new(open: IntGaugeVec, failures: IntCounterVec) -> Self {
        let (in_use, labels, contributions) = Default::default();
        Self { open, failures, in_use, labels, contributions }
    }

    /// Drops the series of a finding that was withdrawn or merged into another, unless other findings are in them too.
    /// Subtracting is no option: Prometheus takes any fall of a counter for a reset, and counts the rest again.
    pub(super) fn retract(&mut self, id: FindingId) {
        let Some(Contribution { series, .. }) = self.contributions.remove(&id) else { return };
        for series in series {
            let Some((findings, _)) = self.in_use.get_mut(&series) else { continue };
            *findings = findings.saturating_sub(1);
            if *findings == 0 {
                self.drop_series(|other, _| *other == series);
            }
        }
    }

    pub(super) fn update(&mut self, now: Time, open: &[&Finding], facts: &Facts) {
        let mut wanted: Vec<_> = open.iter().map(|it| (*it, service_label(it, facts))).collect();
        wanted.sort_by_key(|(finding, _)| Reverse(finding.callee));
        for (finding, service) in &wanted {
            if let Some((callee, last)) = self.labels.get_mut(service) {
                (*callee, *last) = (finding.callee.max(*callee), now);
            }
        }
        let (mut counts, mut contributions) = (HashMap::<_, i64>::new(), BTreeMap::new());
        for (finding, service) in wanted {
            let has_label = self.take_label(&service, finding.callee, now);
            let service = if has_label { service } else { OTHER.to_owned() };
            let series = SeriesLabels { code: finding.code(), severity: finding.severity, service };
            let mut contribution = self.contributions.remove(&finding.id).unwrap_or_default();
            if finding.severity == Severity::Error {
                let failures = self.failures.with_label_values(&series.labels()[..2]);
                failures.inc_by(finding.flow_count.saturating_sub(contribution.flows));
                contribution.flows = contribution.flows.max(finding.flow_count);
            }
            let (findings, last) = self.in_use.entry(series.clone()).or_default();
            *last = now;
            if !contribution.series.contains(&series) {
                *findings += 1;
                contribution.series.push_front(series.clone());
                contribution.series.truncate(MAX_SERIES_PER_FINDING);
            }
            *counts.entry(series).or_default() += 1;
            contributions.insert(finding.id, contribution);
        }
        self.contributions = contributions;
        self.drop_series(|_, last| now.since(last) >= KEPT_FOR);
        self.labels.retain(|_, (_, last)| now.since(*last) < KEPT_FOR);
        for series in self.in_use.keys() {
            let count = counts.get(series).copied().unwrap_or(0);
            self.open.with_label_values(&series.labels()).set(count);
        }
    }

    /// Whether `service` may be a label. If the quota is full, it replaces the label that has gone longest without an
    /// open finding. A label that has one is never replaced.
    fn take_label(&mut self, service: &str, callee: DestinationRank, now: Time) -> bool {
        if self.labels.contains_key(service) {
            return true;
        }
        let peers = || self.labels.iter().filter(|(_, (own, _))| *own == callee);
        if peers().count() >= max_labels(callee) {
            let idle = peers().filter(|(_, (_, last))| *last < now);
            let Some((_, idlest)) = idle.map(|(label, (_, last))| (*last, label.clone())).min()
            else {
                return false;
            };
            self.drop_series(|series, _| series.service == idlest);
            self.labels.remove(&idlest);
        }
        self.labels.insert(service.to_owned(), (callee, now));
        true
    }

    fn drop_series(&mut self, is_dropped: impl Fn(&SeriesLabels, Time) -> bool) {
        for (series, _) in self.in_use.extract_if(|series, (_, last)| is_dropped(series, *last)) {
            // Removing fails only for a series that is not there.
            let _ = self.open.remove_label_values(&series.labels());
            if series.severity == Severity::Error {
                let _ = self.failures.remove_label_values(&series.labels()[..2]);
            }
        }
    }
}

/// The name of what was called, or else its address.
fn service_label(finding: &Finding, facts: &Facts) -> String {
    let Some(witness) = &finding.witness else { return String::new() };
    let name = facts.name(witness.service.at).or(witness.service.name.as_ref());
    name.map_or(witness.service.at.to_string(), ToString::to_string)
}
