//! Takes a watch's records through the analysis, and its findings to the terminal, the folder, the metrics and
//! Kubernetes Events.
//!
//! The analysis announces a finding when it opens, changes or is resolved. Its counts also grow, and it may expire,
//! with no announcement. So twice a second a *round* hands all open findings to each sink.
//!
//! Findings are ranked by their [`DestinationRank`]. A port scan can open hundreds, so each sink keeps most of its room or rate
//! for the findings about services. No failure of a sink ends the watch, except one of standard output.

mod capture_saver;
mod event_publisher;
mod folder;
mod lock;
mod metrics;
mod replay;
mod request_series;
mod series;
mod server;
mod wall_clock;

use std::{io, time::Duration};

pub use capture_saver::CaptureSaver;
pub use event_publisher::EventPublisher;
pub use folder::Folder;
pub use metrics::Metrics;
use tracer_analysis::{Driver, DriverOptions, NodeId, OneNode, Output, Summary, TracedPacket};
use tracer_collect::live::{TraceHandle, TraceRequest};
use tracer_model::{
    facts::Facts,
    finding::{DestinationRank, Finding, Severity},
    net::{Direction, Endpoint},
    record::{Fact, LostEvents, Record, Start},
    time::Time,
};
pub use wall_clock::WallClockOutput;

/// The time between rounds.
const ROUND_EVERY: Duration = Duration::from_millis(500);

/// Where findings go. Each optional one has a flag that turns it on.
pub struct FindingSinks {
    pub terminal: WallClockOutput,
    pub saver: Option<CaptureSaver>,
    pub metrics: Option<Metrics>,
    pub publisher: Option<EventPublisher>,
}

pub struct Watch {
    driver: Driver,
    sinks: FindingSinks,
    handle: TraceHandle,
    last_round: Time,
}

impl Watch {
    pub fn new(request: &TraceRequest, sinks: FindingSinks) -> Self {
        let driver = Driver::new(DriverOptions {
            filter: request.filter.clone(),
            ..DriverOptions::default()
        });
        Self { driver, sinks, handle: request.handle.clone(), last_round: Time::default() }
    }

    pub fn driver(&self) -> &Driver {
        &self.driver
    }

    pub fn record(&mut self, record: &Record) -> io::Result<()> {
        if let Some(saver) = &mut self.sinks.saver {
            saver.record(record);
        }
        if let Record::Fact(_, Fact::ClockOffset(offset)) = *record {
            self.sinks.terminal.offset = offset;
            self.sinks
                .publisher
                .iter_mut()
                .for_each(|publisher| publisher.set_clock_offset(offset));
        }
        let (time, timeline) = (record.time(), OneNode::default());
        let (is_tick, is_end) =
            (matches!(record, Record::Tick(_)), matches!(record, Record::End(_)));
        self.driver.record(NodeId::default(), record, &timeline, &mut self.sinks)?;
        if !is_tick && !is_end {
            return Ok(());
        }
        self.driver.set_watch_counters(self.handle.watch_counters());
        self.take_counted_requests(time);
        if is_end || time.since(self.last_round) >= ROUND_EVERY {
            self.last_round = time;
            self.round(time);
        }
        if is_end {
            self.sinks.saver.iter_mut().for_each(|saver| saver.finish(&self.driver));
            self.driver.finish(&timeline, &mut self.sinks)?;
        } else if self.handle.take_summary_request() {
            self.driver.summary_so_far(&mut self.sinks)?;
        }
        Ok(())
    }

    fn take_counted_requests(&mut self, now: Time) {
        for counted in self.handle.take_counted_requests() {
            if self.driver.add_counted_requests(&counted)
                && let (Some(metrics), Some(facts)) =
                    (&mut self.sinks.metrics, self.driver.facts(NodeId::default()))
            {
                metrics.requests.add(now, &counted, facts);
            }
        }
    }

    fn round(&mut self, now: Time) {
        let Some(facts) = self.driver.facts(NodeId::default()) else { return };
        let mut open: Vec<_> = self.driver.open_findings().collect();
        open.sort_by_key(|finding| finding.id);
        let is_recent = |finding: &Finding| now.since(finding.last_seen) < 10 * ROUND_EVERY;
        for finding in open.iter().filter(|it| it.severity > Severity::Info && is_recent(it)) {
            self.look_up_addresses(finding);
        }
        let FindingSinks { saver, metrics, publisher, .. } = &mut self.sinks;
        if let Some(saver) = saver {
            saver.round(now, &open);
        }
        if let Some(publisher) = publisher {
            publisher.round(now, &open, facts);
        }
        if let Some(metrics) = metrics {
            let totals = metrics::RunningTotals {
                kernel: self.handle.watch_counters(),
                followed_flows: self.driver.status().counts.flows,
                folder_bytes: saver.as_ref().map_or(0, CaptureSaver::size),
                failed_captures: saver.as_ref().map_or(0, CaptureSaver::failures),
                dropped_events: publisher.as_ref().map_or(0, EventPublisher::dropped),
            };
            metrics.round(now, &open, facts, totals);
        }
    }

    /// A watch asks the API server only about the addresses of its findings. The answers come among the records.
    fn look_up_addresses(&self, finding: &Finding) {
        let Some(witness) = &finding.witness else { return };
        self.handle.look_up(witness.service.at);
        self.handle.look_up(witness.backend.at);
        // Only the API server can tell when a client on another node has been deleted.
        if finding.callee == DestinationRank::Service && witness.direction == Direction::Original {
            self.handle.look_up(Endpoint { port: 0, ..witness.tuple.source() });
        }
    }
}

impl Output for FindingSinks {
    fn ready(&mut self, start: &Start, facts: &Facts) -> io::Result<()> {
        self.metrics.iter().for_each(Metrics::mark_alive);
        self.terminal.ready(start, facts)
    }

    fn packet(&mut self, traced: &TracedPacket, _: &Facts) -> io::Result<()> {
        self.saver.iter_mut().for_each(|saver| saver.packet(traced));
        Ok(())
    }

    fn finding(&mut self, finding: &Finding) -> io::Result<()> {
        let capture = self.saver.as_mut().and_then(|saver| saver.finding(finding));
        self.publisher.iter_mut().for_each(|publisher| publisher.finding(finding));
        self.metrics.iter_mut().for_each(|metrics| metrics.finding(finding));
        self.terminal.finding(&Finding { capture, ..finding.clone() })
    }

    fn resolved(&mut self, finding: &Finding, time: Time) -> io::Result<()> {
        self.saver.iter_mut().for_each(|saver| saver.resolved(finding));
        self.publisher.iter_mut().for_each(|publisher| publisher.resolved(finding, time));
        self.terminal.resolved(finding, time)
    }

    fn lost(&mut self, lost: &LostEvents) -> io::Result<()> {
        self.metrics.iter().for_each(|metrics| metrics.lost(lost));
        self.terminal.lost(lost)
    }

    fn tick(&mut self, now: Time) -> io::Result<()> {
        self.terminal.tick(now)
    }

    fn summary(&mut self, summary: &Summary, facts: &Facts) -> io::Result<()> {
        self.terminal.summary(summary, facts)
    }
}
