//! `-q`: findings, their ends and the summary.

use std::io;

use tracer_analysis::{Output, Summary};
use tracer_model::{
    facts::Facts,
    finding::Finding,
    record::{LostEvents, Start},
    time::Time,
};

/// Losses are still told of, and so is the start, which a program waits for.
pub struct Quiet(pub Box<dyn Output>);

impl Output for Quiet {
    fn ready(&mut self, start: &Start, facts: &Facts) -> io::Result<()> {
        self.0.ready(start, facts)
    }

    fn finding(&mut self, finding: &Finding) -> io::Result<()> {
        self.0.finding(finding)
    }

    fn resolved(&mut self, finding: &Finding, time: Time) -> io::Result<()> {
        self.0.resolved(finding, time)
    }

    fn lost(&mut self, lost: &LostEvents) -> io::Result<()> {
        self.0.lost(lost)
    }

    fn tick(&mut self, now: Time) -> io::Result<()> {
        self.0.tick(now)
    }

    fn summary(&mut self, summary: &Summary, facts: &Facts) -> io::Result<()> {
        self.0.summary(summary, facts)
    }
}
