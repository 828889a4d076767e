//! `--metrics`: what Prometheus is told. `docs/watch.md` lists the series.

use std::{net::SocketAddr, sync::Arc};

use prometheus::{
    IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, core::Collector,
};
use tracer_model::{
    facts::Facts,
    finding::Finding,
    record::{LossCause, LostEvents, WatchCounters},
    time::Time,
};
use tracer_output::loss_name;

use super::{
    request_series::RequestSeries,
    series::FindingSeries,
    server::{self, Heartbeat},
};

/// Running totals that other parts of the watch keep, and that each round copies into the metrics.
pub(super) struct RunningTotals {
    pub kernel: WatchCounters,
    pub followed_flows: u64,
    pub folder_bytes: u64,
    pub failed_captures: u64,
    pub dropped_events: u64,
}

pub struct Metrics {
    findings: FindingSeries,
    pub(super) requests: RequestSeries,
    uncounted: IntCounter,
    lost: IntCounterVec,
    packets: IntCounter,
    calls: IntCounter,
    passed_over: IntCounter,
    followed_flows: IntCounter,
    failed_captures: IntCounter,
    dropped_events: IntCounter,
    folder_bytes: IntGauge,
    heartbeat: Arc<Heartbeat>,
}

fn register<M: Collector + Clone + 'static>(
    registry: &Registry,
    metric: M,
) -> prometheus::Result<M> {
    registry.register(Box::new(metric.clone()))?;
    Ok(metric)
}

impl Metrics {
    pub fn serve(address: SocketAddr) -> anyhow::Result<Self> {
        let registry = Registry::new_custom(Some("viptrace".to_owned()), None)?;
        let metrics = Self::new(&registry)?;
        server::start(address, registry, metrics.heartbeat.clone())?;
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
            findings: FindingSeries::new(
                register(registry, IntGaugeVec::new(open, &["code", "service", "severity"])?)?,
                counters("failures_total", "Followed flows that failed.", &["code", "service"])?,
            ),
            requests: RequestSeries::new(
                counters(
                    "requests_total",
                    "Requests on TCP connections, and DNS queries.",
                    &["service", "backend"],
                )?,
                counters(
                    "requests_failed_total",
                    "Requests that failed.",
                    &["service", "backend"],
                )?,
                counters(
                    "request_failures_total",
                    "The same, by how they failed.",
                    &["service", "backend", "outcome"],
                )?,
            ),
            uncounted: counter(
                "requests_uncounted_total",
                "Connections and requests that could not be counted.",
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
                "Symptoms that came too fast for their flows to be sampled.",
            )?,
            followed_flows: counter("flows_followed_total", "Flows that were followed in full.")?,
            failed_captures: counter("captures_failed_total", "Captures that could not be saved.")?,
            dropped_events: counter(
                "events_dropped_total",
                "Kubernetes Events that could not be written.",
            )?,
            folder_bytes: register(registry, folder_bytes)?,
            heartbeat: Arc::default(),
        };
        // Start these at 0: `rate()` misses the first increase of a series that did not exist before it.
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

    pub(super) fn mark_alive(&self) {
        self.heartbeat.beat();
    }

    pub(super) fn finding(&mut self, finding: &Finding) {
        if finding.withdraws.is_some() || finding.same_as.is_some() {
            self.findings.retract(finding.id);
        }
    }

    pub(super) fn lost(&self, lost: &LostEvents) {
        self.lost.with_label_values(&[loss_name(lost.cause)]).inc_by(lost.count);
    }

    pub(super) fn round(
        &mut self,
        now: Time,
        open: &[&Finding],
        facts: &Facts,
        totals: RunningTotals,
    ) {
        self.mark_alive();
        for (counter, total) in [
            (&self.packets, totals.kernel.packets),
            (&self.calls, totals.kernel.calls),
            (&self.passed_over, totals.kernel.passed_over),
            (&self.uncounted, totals.kernel.uncounted),
            (&self.followed_flows, totals.followed_flows),
            (&self.failed_captures, totals.failed_captures),
            (&self.dropped_events, totals.dropped_events),
        ] {
            counter.inc_by(total.saturating_sub(counter.get()));
        }
        self.folder_bytes.set(totals.folder_bytes.cast_signed());
        self.findings.update(now, open, facts);
        self.requests.drop_idle(now);
    }
}
