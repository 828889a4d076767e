//! `viptrace watch`: takes a watch's records through the analysis, and its findings to wherever they are wanted.
//!
//! Nothing that fails here ends the watch, except its own standard output.

mod evidence;
mod folder;
mod herald;
mod lock;
mod metrics;
mod series;
mod server;
mod wall_clock;

use std::{io, time::Duration};

pub use evidence::Evidence;
pub use folder::Folder;
pub use herald::Herald;
pub use metrics::Metrics;
use tracer_analysis::{Driver, NodeId, OneNode, Options, Output, Summary, TracedPacket};
use tracer_collect::live::{Request, TraceHandle};
use tracer_model::{
    facts::Facts,
    finding::{Callee, Finding, Severity},
    net::{Direction, Endpoint},
    record::{Fact, LostEvents, Record, Start},
    time::Time,
};
pub use wall_clock::WallClock;

/// How often the open findings are gone through.
const ROUND_EVERY: Duration = Duration::from_millis(500);

pub struct Outlets {
    pub shown: WallClock,
    pub evidence: Option<Evidence>,
    pub metrics: Option<Metrics>,
    pub herald: Option<Herald>,
}

pub struct Watch {
    driver: Driver,
    outlets: Outlets,
    handle: TraceHandle,
    last_round: Time,
}

impl Watch {
    pub fn new(request: &Request, outlets: Outlets) -> Self {
        let driver = Driver::new(Options { filter: request.filter.clone(), ..Options::default() });
        Self { driver, outlets, handle: request.handle.clone(), last_round: Time::default() }
    }

    pub fn driver(&self) -> &Driver {
        &self.driver
    }

    pub fn record(&mut self, record: &Record) -> io::Result<()> {
        if let Some(evidence) = &mut self.outlets.evidence {
            evidence.record(record);
        }
        if let Record::Fact(_, Fact::ClockOffset(offset)) = *record {
            self.outlets.shown.offset = offset;
            self.outlets.herald.iter_mut().for_each(|herald| herald.set_clock_offset(offset));
        }
        let (time, timeline) = (record.time(), OneNode::default());
        let (is_tick, is_end) =
            (matches!(record, Record::Tick(_)), matches!(record, Record::End(_)));
        self.driver.record(NodeId::default(), record, &timeline, &mut self.outlets)?;
        if !is_tick && !is_end {
            return Ok(());
        }
        self.driver.set_tally(self.handle.tally());
        if is_end || time.since(self.last_round) >= ROUND_EVERY {
            self.last_round = time;
            self.round(time);
        }
        if is_end {
            self.outlets.evidence.iter_mut().for_each(|evidence| evidence.finish(&self.driver));
            self.driver.finish(&timeline, &mut self.outlets)?;
        } else if self.handle.take_summary_request() {
            self.driver.summary_so_far(&mut self.outlets)?;
        }
        Ok(())
    }

    /// A finding's counts change, and it may be forgotten, without any announcement.
    fn round(&mut self, now: Time) {
        let Some(facts) = self.driver.facts(NodeId::default()) else { return };
        let mut open: Vec<_> = self.driver.open_findings().collect();
        open.sort_by_key(|finding| finding.id);
        let since_last_round =
            |finding: &&&Finding| now.since(finding.last_seen) < 10 * ROUND_EVERY;
        for finding in
            open.iter().filter(|it| it.severity > Severity::Info).filter(since_last_round)
        {
            let ends =
                finding.witness.iter().flat_map(|witness| [witness.service.at, witness.backend.at]);
            ends.for_each(|end| self.handle.look_up(end));
            // Only the API server can tell when a client on another node has been deleted.
            if let Some(witness) = &finding.witness
                && finding.callee == Callee::Service
                && witness.direction == Direction::Original
            {
                self.handle.look_up(Endpoint { port: 0, ..witness.tuple.source() });
            }
        }
        let Outlets { evidence, metrics, herald, .. } = &mut self.outlets;
        if let Some(evidence) = evidence {
            evidence.round(now, &open);
        }
        if let Some(herald) = herald {
            herald.round(now, &open, facts);
        }
        if let Some(metrics) = metrics {
            let readings = metrics::Readings {
                tally: self.handle.tally(),
                followed_flows: self.driver.status().counts.flows,
                folder_bytes: evidence.as_ref().map_or(0, Evidence::size),
                failed_captures: evidence.as_ref().map_or(0, Evidence::failures),
                dropped_events: herald.as_ref().map_or(0, Herald::dropped),
            };
            metrics.round(now, &open, facts, readings);
        }
    }
}

impl Output for Outlets {
    fn ready(&mut self, start: &Start, facts: &Facts) -> io::Result<()> {
        self.metrics.iter().for_each(Metrics::note_life);
        self.shown.ready(start, facts)
    }

    fn packet(&mut self, traced: &TracedPacket, _: &Facts) -> io::Result<()> {
        self.evidence.iter_mut().for_each(|evidence| evidence.packet(traced));
        Ok(())
    }

    fn finding(&mut self, finding: &Finding) -> io::Result<()> {
        let capture = self.evidence.as_mut().and_then(|evidence| evidence.finding(finding));
        self.herald.iter_mut().for_each(|herald| herald.finding(finding));
        self.metrics.iter_mut().for_each(|metrics| metrics.finding(finding));
        self.shown.finding(&Finding { capture, ..finding.clone() })
    }

    fn resolved(&mut self, finding: &Finding, time: Time) -> io::Result<()> {
        self.evidence.iter_mut().for_each(|evidence| evidence.resolved(finding));
        self.herald.iter_mut().for_each(|herald| herald.resolved(finding, time));
        self.shown.resolved(finding, time)
    }

    fn lost(&mut self, lost: &LostEvents) -> io::Result<()> {
        self.metrics.iter().for_each(|metrics| metrics.lost(lost));
        self.shown.lost(lost)
    }

    fn tick(&mut self, now: Time) -> io::Result<()> {
        self.shown.tick(now)
    }

    fn summary(&mut self, summary: &Summary, facts: &Facts) -> io::Result<()> {
        self.shown.summary(summary, facts)
    }
}
