//! Shows a watch's times by the wall clock, which may have been stepped since the watch began.
//!
//! Every time moves by the present offset, those from before the step too. So a finding keeps its duration, and
//! never ends before it began.

use std::io;

use tracer_analysis::{Output, Summary};
use tracer_model::{
    facts::Facts,
    finding::Finding,
    record::{End, LostEvents, Start},
    time::{ClockOffset, Time},
};

pub struct WallClockOutput {
    inner: Box<dyn Output>,
    pub(super) offset: ClockOffset,
}

impl WallClockOutput {
    pub fn new(inner: Box<dyn Output>) -> Self {
        Self { inner, offset: ClockOffset::default() }
    }

    fn shifted(&self, finding: &Finding) -> Finding {
        Finding {
            first_seen: self.offset.to_wall(finding.first_seen),
            last_seen: self.offset.to_wall(finding.last_seen),
            resolved: finding.resolved.map(|time| self.offset.to_wall(time)),
            ..finding.clone()
        }
    }
}

impl Output for WallClockOutput {
    fn ready(&mut self, start: &Start, facts: &Facts) -> io::Result<()> {
        self.inner.ready(start, facts)
    }

    fn finding(&mut self, finding: &Finding) -> io::Result<()> {
        self.inner.finding(&self.shifted(finding))
    }

    fn resolved(&mut self, finding: &Finding, time: Time) -> io::Result<()> {
        self.inner.resolved(&self.shifted(finding), self.offset.to_wall(time))
    }

    fn lost(&mut self, lost: &LostEvents) -> io::Result<()> {
        self.inner.lost(&LostEvents { time: self.offset.to_wall(lost.time), ..*lost })
    }

    fn tick(&mut self, now: Time) -> io::Result<()> {
        self.inner.tick(self.offset.to_wall(now))
    }

    fn summary(&mut self, summary: &Summary, facts: &Facts) -> io::Result<()> {
        let findings: Vec<_> = summary.findings.iter().map(|it| self.shifted(it)).collect();
        let end = End { time: self.offset.to_wall(summary.end.time), ..summary.end.clone() };
        let findings = findings.iter().collect();
        self.inner.summary(&Summary { findings, end, ..summary.clone() }, facts)
    }
}
