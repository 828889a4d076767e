//! Text for a terminal, 100 columns wide.

mod clock;
mod finding;
mod fold;
mod lines;
mod packet;
mod page;
mod path;
mod path_lines;
mod repeats;
mod rule;
mod step;
mod summary;

use std::io::{self, Write};

use fold::{Count, Folds};
use jiff::tz::TimeZone;
use packet::{Novelty, Way};
use page::{CYAN, DIM, Page, YELLOW, pad};
use path_lines::WayLines;
use repeats::{Draft, Fold, Repeats};

use crate::wording::{Wording, describe, target_change};
pub(crate) use clock::Clock;
pub(crate) use lines::{FlowLines, Narrator, finding_text};
pub(crate) use packet::{label, named};

use tracer_analysis::{Output, Summary, TargetChange, TracedPacket};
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
    repeats: Repeats,
    /// The flow whose heading is in force.
    current: Option<FlowId>,
    /// The node that was last named under that heading, in the trace of several.
    node: String,
    clock: Clock,
    /// Losses not yet shown, by cause, and when some last were.
    losses: [u64; 6],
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
            clock: Clock::new(zone),
            repeats: Repeats::default(),
            losses: [0; 6],
            losses_shown: Time::default(),
        }
    }

    pub(crate) fn write_finding(&mut self, finding: &Finding, wording: &Wording) -> io::Result<()> {
        if let Some((flow, draft)) = self.repeats.reveal_one(&finding.flows) {
            self.show_draft(flow, draft)?;
        }
        let folds = self.folds.take(|flow, _| finding.flows.contains(&flow));
        self.show_folds(folds)?;
        self.current = None;
        finding::write(&mut self.page, finding, wording, &self.clock)
    }

    fn show_draft(&mut self, flow: FlowId, draft: Draft) -> io::Result<()> {
        (self.current, self.node) = (Some(flow), draft.node);
        self.page.gap()?;
        draft.lines.show(&mut self.page, &self.clock.zone)
    }

    fn show_repeats(&mut self, now: Option<Time>) -> io::Result<()> {
        let Some(count) = self.repeats.take_count(now) else { return Ok(()) };
        self.current = None;
        self.page.line("", &count, DIM)
    }

    fn show_folds(&mut self, counts: Vec<(FlowId, Count)>) -> io::Result<()> {
        for (flow, count) in counts.into_iter().filter(|(flow, _)| self.repeats.is_shown(*flow)) {
            let is_current = self.current == Some(flow);
            let mut lead = if is_current { String::new() } else { format!("#{}", flow.0) };
            pad(&mut lead, 16);
            self.page.line(&lead, &count.to_string(), DIM)?;
        }
        Ok(())
    }

    fn show_losses(&mut self) -> io::Result<()> {
        const WHAT: [&str; 6] = [
            "events: the ring buffer was full; narrow the filter",
            "flows: the flow table was full",
            "probe runs, of any packet on the machine: another probe was running",
            "frames: they were taken out of the capture, or need a newer viptrace",
            "tuples that the probes followed: their table was full",
            "steps from this output: its reader was far behind; the capture has them",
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
    fn ready(&mut self, start: &Start, _: &Facts) -> io::Result<()> {
        self.clock.has_dates |= start.is_watch;
        Ok(())
    }

    fn packet(&mut self, traced: &TracedPacket, facts: &Facts) -> io::Result<()> {
        let novelty = if self.verbose { Novelty::Way } else { self.folds.see(traced) };
        if novelty == Novelty::None {
            return Ok(());
        }
        let way = Way { traced, facts, verbose: self.verbose };
        match if self.verbose { Fold::Show(None) } else { self.repeats.see(traced, novelty, facts) }
        {
            Fold::Show(None) => {}
            Fold::Show(Some(draft)) => self.show_draft(traced.flow_id, draft)?,
            Fold::Hold(Draft { lines, node }) => {
                if lines.size() == 0 {
                    way.write_heading(lines).map_err(io::Error::other)?;
                }
                return way.write_as(novelty, node, lines).map_err(io::Error::other);
            }
            Fold::Skip => return Ok(()),
            Fold::Forget => {
                self.folds.forget(traced.flow_id);
                return Ok(());
            }
        }
        let mut lines = WayLines::default();
        if self.current.replace(traced.flow_id) != Some(traced.flow_id) {
            self.page.gap()?;
            way.write_heading(&mut lines).map_err(io::Error::other)?;
            self.node.clear();
        }
        way.write_as(novelty, &mut self.node, &mut lines).map_err(io::Error::other)?;
        lines.show(&mut self.page, &self.clock.zone)
    }

    fn change(&mut self, change: &TargetChange) -> io::Result<()> {
        self.current = None;
        self.page.gap()?;
        let lead = format!("{} change: ", self.clock.show(change.time));
        self.page.line(&lead, &target_change(change), CYAN)
    }

    fn finding(&mut self, finding: &Finding) -> io::Result<()> {
        self.write_finding(finding, &describe(finding))
    }

    fn resolved(&mut self, finding: &Finding, time: Time) -> io::Result<()> {
        self.current = None;
        finding::write_resolved(&mut self.page, finding, time, &self.clock)
    }

    fn lost(&mut self, lost: &LostEvents) -> io::Result<()> {
        let index = match lost.cause {
            LossCause::RingBuffer => 0,
            LossCause::FlowTable => 1,
            LossCause::MissedProbe => 2,
            LossCause::Capture => 3,
            LossCause::ProbeTable => 4,
            LossCause::Output => 5,
        };
        self.losses[index] = self.losses[index].saturating_add(lost.count);
        Ok(())
    }

    fn tick(&mut self, now: Time) -> io::Result<()> {
        let folds = self.folds.take_due(now);
        self.show_folds(folds)?;
        self.show_repeats(Some(now))?;
        if self.losses != [0; 6] && now.since(self.losses_shown).as_secs() >= 1 {
            self.losses_shown = now;
            self.show_losses()?;
        }
        self.page.out.flush()
    }

    fn summary(&mut self, summary: &Summary, facts: &Facts) -> io::Result<()> {
        let folds = self.folds.take(|_, _| true);
        self.show_folds(folds)?;
        self.show_repeats(None)?;
        self.show_losses()?;
        self.current = None;
        self.page.gap()?;
        summary::write(&mut self.page, summary, facts, &self.clock)?;
        self.page.out.flush()
    }
}
