//! Text for a terminal, 100 columns wide.

mod finding;
mod fold;
mod page;
mod rule;
mod step;
mod summary;
mod way;

use std::{
    fmt::Write as _,
    io::{self, Write},
};

use fold::{Count, Folds, Novelty};
use jiff::tz::TimeZone;
use page::{BOLD, CYAN, DIM, Page, YELLOW, pad};

use crate::wording::{Wording, describe};
pub(crate) use finding::span;
pub(crate) use way::label;

use tracer_analysis::{Output, Summary, TracedPacket};
use tracer_model::{
    facts::Facts,
    finding::{Finding, FlowId},
    record::{LossCause, LostEvents, Start},
    time::Time,
};

pub struct Text<W> {
    page: Page<W>,
    /// Nothing is folded or left out.
    verbose: bool,
    folds: Folds,
    /// The flow whose heading is in force.
    current: Option<FlowId>,
    /// The node that was last named under that heading, in the trace of several.
    node: String,
    zone: TimeZone,
    /// Losses not yet shown, by cause, and when some last were.
    losses: [u64; 5],
    losses_shown: Time,
}

impl<W: Write> Text<W> {
    pub fn new(out: W, colour: bool, verbose: bool, zone: TimeZone) -> Self {
        Self {
            page: Page::new(out, colour),
            verbose,
            folds: Folds::default(),
            current: None,
            node: String::new(),
            zone,
            losses: [0; 5],
            losses_shown: Time::default(),
        }
    }

    pub(crate) fn write_finding(&mut self, finding: &Finding, wording: &Wording) -> io::Result<()> {
        let folds = self.folds.take(|flow, _| finding.flows.contains(&flow));
        self.show_folds(folds)?;
        self.current = None;
        finding::write(&mut self.page, finding, wording, &self.zone)
    }

    fn show_folds(&mut self, counts: Vec<(FlowId, Count)>) -> io::Result<()> {
        for (flow, count) in counts {
            self.page.compose(DIM, |lead, text| {
                if self.current != Some(flow) {
                    write!(lead, "#{}", flow.0)?;
                }
                pad(lead, 16);
                write!(text, "{count}")
            })?;
        }
        Ok(())
    }

    fn show_losses(&mut self) -> io::Result<()> {
        const WHAT: [&str; 5] = [
            "events: the ring buffer was full; narrow the filter",
            "flows: the flow table was full",
            "probe runs, of any packet on the machine: another probe was running",
            "frames: they were taken out of the capture, or need a newer viptrace",
            "tuples that the probes followed: their table was full",
        ];
        for (count, what) in std::mem::take(&mut self.losses).into_iter().zip(WHAT) {
            if count > 0 {
                self.page.line("", &format!("lost {count} {what}"), YELLOW)?;
            }
        }
        Ok(())
    }
}

impl<W: Write> Output for Text<W> {
    fn ready(&mut self, _: &Start, _: &Facts) -> io::Result<()> {
        Ok(())
    }

    fn packet(&mut self, traced: &TracedPacket, facts: &Facts) -> io::Result<()> {
        let novelty = if self.verbose { Novelty::Way } else { self.folds.see(traced) };
        if novelty == Novelty::None {
            return Ok(());
        }
        if self.current.replace(traced.flow_id) != Some(traced.flow_id) {
            self.page.gap()?;
            let heading = way::heading(traced.flow_id, traced.flow, facts);
            self.page.compose(BOLD, |_, text| write!(text, "{heading}"))?;
            self.node.clear();
        }
        if let Some(node) = traced.node.filter(|node| *node != self.node) {
            node.clone_into(&mut self.node);
            self.page.line("", &format!("on {node}"), CYAN)?;
        }
        let way = way::Way { traced, facts, verbose: self.verbose, zone: &self.zone };
        if novelty == Novelty::Way {
            way.write(&mut self.page)
        } else {
            way.write_brief(&mut self.page)
        }
    }

    fn finding(&mut self, finding: &Finding) -> io::Result<()> {
        self.write_finding(finding, &describe(finding))
    }

    fn resolved(&mut self, finding: &Finding, time: Time) -> io::Result<()> {
        self.current = None;
        finding::write_resolved(&mut self.page, finding, time, &self.zone)
    }

    fn lost(&mut self, lost: &LostEvents) -> io::Result<()> {
        let index = match lost.cause {
            LossCause::RingBuffer => 0,
            LossCause::FlowTable => 1,
            LossCause::MissedProbe => 2,
            LossCause::Capture => 3,
            LossCause::ProbeTable => 4,
        };
        self.losses[index] = self.losses[index].saturating_add(lost.count);
        Ok(())
    }

    fn tick(&mut self, now: Time) -> io::Result<()> {
        let folds = self.folds.take_due(now);
        self.show_folds(folds)?;
        if self.losses != [0; 5] && now.since(self.losses_shown).as_secs() >= 1 {
            self.losses_shown = now;
            self.show_losses()?;
        }
        self.page.out.flush()
    }

    fn summary(&mut self, summary: &Summary, facts: &Facts) -> io::Result<()> {
        let folds = self.folds.take(|_, _| true);
        self.show_folds(folds)?;
        self.show_losses()?;
        self.page.gap()?;
        summary::write(&mut self.page, summary, facts, &self.zone)?;
        self.page.out.flush()
    }
}
