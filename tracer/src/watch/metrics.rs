//! `--metrics`: what Prometheus is told. `docs/watch.md` lists the series.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use prometheus::{
    IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, core::Collector,
};
use tracer_model::{
    facts::Facts,
    finding::{Code, Finding, FindingId, Severity},
    record::{LossCause, LostEvents, Tally},
    time::Time,
};
use tracer_output::loss_name;

use super::server::{self, Pulse};

/// Further services share one label. A series that has had no open finding for this long is dropped, to make room.
const MAX_SERVICES: usize = 100;
const OTHER: &str = "other";
const KEPT_FOR: Duration = Duration::from_secs(3600);

/// The labels of one series of open findings.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Series {
    code: Code,
    severity: Severity,
    service: String,
}

impl Series {
    /// The failures have the first two.
    fn labels(&self) -> [String; 3] {
        [self.code.to_string(), self.service.clone(), self.severity.to_string()]
    }
}

/// What others have counted.
pub(super) struct Readings {
    pub tally: Tally,
    pub followed_flows: u64,
    pub folder_bytes: u64,
    pub failed_captures: u64,
    pub dropped_events: u64,
}

pub(crate) struct Metrics {
    open: IntGaugeVec,
    failures: IntCounterVec,
    lost: IntCounterVec,
    packets: IntCounter,
    calls: IntCounter,
    passed_over: IntCounter,
    followed_flows: IntCounter,
    failed_captures: IntCounter,
    dropped_events: IntCounter,
    folder_bytes: IntGauge,
    /// When each series last had an open finding.
    in_use: HashMap<Series, Time>,
    /// How many of each open error's flows are in `failures`.
    counted: BTreeMap<FindingId, u64>,
    pulse: Arc<Pulse>,
}

fn register<M: Collector + Clone + 'static>(
    registry: &Registry,
    metric: M,
) -> prometheus::Result<M> {
    registry.register(Box::new(metric.clone()))?;
    Ok(metric)
}

impl Metrics {
    pub(crate) fn serve(address: SocketAddr) -> anyhow::Result<Self> {
        let registry = Registry::new_custom(Some("viptrace".to_owned()), None)?;
        let metrics = Self::new(&registry)?;
        server::start(address, registry, metrics.pulse.clone())?;
        Ok(metrics)
    }

    fn new(registry: &Registry) -> prometheus::Result<Self> {
        let counter = |name, help| register(registry, IntCounter::new(name, help)?);
        let counters = |name, help, labels| {
            register(registry, IntCounterVec::new(Opts::new(name, help), labels)?)
        };
        let open = Opts::new("findings_open", "Findings that have not been resolved.");
        let folder_bytes =
            IntGauge::new("folder_bytes", "The size of the captures that are kept.")?;
        let metrics = Self {
            open: register(registry, IntGaugeVec::new(open, &["code", "service", "severity"])?)?,
            failures: counters(
                "failures_total",
                "Followed flows that failed.",
                &["code", "service"],
            )?,
            lost: counters(
                "lost_total",
                "Events and flows that there was no room for.",
                &["cause"],
            )?,
            packets: counter("packets_total", "Packets that entered the node.")?,
            calls: counter("calls_total", "New connections and flows, DNS queries and pings.")?,
            passed_over: counter(
                "signs_passed_over_total",
                "Signs of harm that came too fast to be followed.",
            )?,
            followed_flows: counter("flows_followed_total", "Flows that were followed in full.")?,
            failed_captures: counter("captures_failed_total", "Captures that could not be saved.")?,
            dropped_events: counter(
                "events_dropped_total",
                "Kubernetes Events that could not be written.",
            )?,
            folder_bytes: register(registry, folder_bytes)?,
            in_use: HashMap::new(),
            counted: BTreeMap::new(),
            pulse: Arc::default(),
        };
        // A rate is only seen in a series that was there before it rose.
        for cause in [
            LossCause::RingBuffer,
            LossCause::ProbeTable,
            LossCause::FlowTable,
            LossCause::MissedProbe,
        ] {
            metrics.lost.with_label_values(&[loss_name(cause)]).reset();
        }
        Ok(metrics)
    }

    pub(super) fn note_life(&self) {
        self.pulse.beat();
    }

    pub(super) fn lost(&self, lost: &LostEvents) {
        self.lost.with_label_values(&[loss_name(lost.cause)]).inc_by(lost.count);
    }

    pub(super) fn round(
        &mut self,
        now: Time,
        open: &[&Finding],
        facts: &Facts,
        readings: Readings,
    ) {
        self.note_life();
        for (counter, total) in [
            (&self.packets, readings.tally.packets),
            (&self.calls, readings.tally.calls),
            (&self.passed_over, readings.tally.passed_over),
            (&self.followed_flows, readings.followed_flows),
            (&self.failed_captures, readings.failed_captures),
            (&self.dropped_events, readings.dropped_events),
        ] {
            counter.inc_by(total.saturating_sub(counter.get()));
        }
        self.folder_bytes.set(readings.folder_bytes.cast_signed());
        self.count_findings(now, open, facts);
    }

    fn count_findings(&mut self, now: Time, open: &[&Finding], facts: &Facts) {
        let mut services: HashSet<_> =
            self.in_use.keys().map(|labels| labels.service.clone()).collect();
        let (mut counts, mut counted) = (HashMap::<_, i64>::new(), BTreeMap::new());
        for finding in open {
            let mut service = service_label(finding, facts);
            if services.len() >= MAX_SERVICES && !services.contains(&service) {
                OTHER.clone_into(&mut service);
            }
            services.insert(service.clone());
            let series = Series { code: finding.cause.code(), severity: finding.severity, service };
            if finding.severity == Severity::Error {
                let before = self.counted.get(&finding.id).copied().unwrap_or(0);
                let failures = self.failures.with_label_values(&series.labels()[..2]);
                failures.inc_by(finding.flow_count.saturating_sub(before));
                counted.insert(finding.id, finding.flow_count.max(before));
            }
            self.in_use.insert(series.clone(), now);
            *counts.entry(series).or_default() += 1;
        }
        self.counted = counted;
        for (series, _) in self.in_use.extract_if(|_, last| now.since(*last) >= KEPT_FOR) {
            // Removing fails only for a series that is not there.
            let _ = self.open.remove_label_values(&series.labels());
            if series.severity == Severity::Error {
                let _ = self.failures.remove_label_values(&series.labels()[..2]);
            }
        }
        for series in self.in_use.keys() {
            self.open
                .with_label_values(&series.labels())
                .set(counts.get(series).copied().unwrap_or(0));
        }
    }
}

/// The name of what was called, or else its address.
fn service_label(finding: &Finding, facts: &Facts) -> String {
    let Some(witness) = &finding.witness else { return String::new() };
    let name = facts.name(witness.service.at).or(witness.service.name.as_ref());
    name.map_or(witness.service.at.to_string(), ToString::to_string)
}
