//! Text for a terminal, 100 columns wide.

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

use anstyle::{AnsiColor, Style};
use fold::{Count, Folds, Novelty};
use jiff::tz::TimeZone;
use page::{Page, SPACES, pad};
pub use way::{duration, label};

use tracer_model::{
    facts::Facts,
    record::{LossCause, LostEvents, Start},
    time::Time,
};

use crate::{
    analysis::{Output, Passage, Summary},
    diagnose::{Basis, Finding, Severity},
    flow::FlowId,
};

const PLAIN: Style = Style::new();
const BOLD: Style = Style::new().bold();
const DIM: Style = Style::new().dimmed();
const RED: Style = AnsiColor::Red.on_default().bold();
const YELLOW: Style = AnsiColor::Yellow.on_default().bold();
const CYAN: Style = AnsiColor::Cyan.on_default();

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
    losses: [u64; 4],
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
            losses: [0; 4],
            losses_shown: Time::default(),
        }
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
        const WHAT: [&str; 4] = [
            "events: the ring buffer was full; narrow the filter",
            "flows: the flow table was full",
            "probe runs, of any packet on the machine: another probe was running",
            "frames: they were taken out of the capture, or need a newer viptrace",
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

    fn passage(&mut self, passage: &Passage, facts: &Facts) -> io::Result<()> {
        let novelty = if self.verbose { Novelty::Way } else { self.folds.see(passage) };
        if novelty == Novelty::None {
            return Ok(());
        }
        if self.current.replace(passage.flow_id) != Some(passage.flow_id) {
            self.page.gap()?;
            let heading = way::heading(passage.flow_id, passage.flow, facts);
            self.page.compose(BOLD, |_, text| write!(text, "{heading}"))?;
            self.node.clear();
        }
        if let Some(node) = passage.node.filter(|node| *node != self.node) {
            node.clone_into(&mut self.node);
            self.page.line("", &format!("on {node}"), CYAN)?;
        }
        let way = way::Way { passage, facts, verbose: self.verbose, zone: &self.zone };
        if novelty == Novelty::Way {
            way.write(&mut self.page)
        } else {
            way.write_brief(&mut self.page)
        }
    }

    fn finding(&mut self, finding: &Finding) -> io::Result<()> {
        let folds = self.folds.take(|flow, _| finding.flows.contains(&flow));
        self.show_folds(folds)?;
        let style = match finding.severity {
            Severity::Error => RED,
            Severity::Warning => YELLOW,
            Severity::Info => BOLD,
        };
        let basis = if finding.basis == Basis::Inferred { " (inferred)" } else { "" };
        self.page.gap()?;
        let title =
            format!("{}[{}]: {}{basis}", finding.severity, finding.code.name(), finding.message);
        self.page.line("", &title, style)?;
        for evidence in &finding.evidence {
            self.page.line(&format!("{:>6}: ", evidence.label), &evidence.text, PLAIN)?;
        }
        self.page.line("   fix: ", &finding.fix, BOLD)?;
        self.current = None;
        self.page.out.flush()
    }

    fn lost(&mut self, lost: &LostEvents) -> io::Result<()> {
        let index = match lost.cause {
            LossCause::RingBuffer => 0,
            LossCause::FlowTable => 1,
            LossCause::MissedProbe => 2,
            LossCause::Capture => 3,
        };
        self.losses[index] = self.losses[index].saturating_add(lost.count);
        Ok(())
    }

    fn tick(&mut self, now: Time) -> io::Result<()> {
        let folds = self.folds.take_due(now);
        self.show_folds(folds)?;
        if self.losses != [0; 4] && now.since(self.losses_shown).as_secs() >= 1 {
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
        summary::write(&mut self.page, summary, facts)?;
        self.page.out.flush()
    }
}
