//! Text for a terminal, 100 columns wide.

mod answer;
mod audit;
mod clients;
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

use finding::ShownFinding;
use fold::FoldedPackets;
use jiff::tz::TimeZone;
use packet::{PacketDetail, PacketText};
use page::{CYAN, DIM, TextPage, YELLOW, pad};
use path_lines::PathLines;
use repeats::{FlowFolds, FoldAction, HeldLines};

use crate::wording::{Wording, describe, neighbour_message, resolution_protocol, target_change};
pub use answer::{write_answer, write_object_answer};
pub use audit::{write_audit, write_cluster_audit};
pub(crate) use clock::DisplayClock;
pub(crate) use fold::PacketFolds;
pub(crate) use lines::{FlowLines, finding_text};
pub(crate) use packet::{label, named};
pub(crate) use path_lines::TEXT_COLUMN;

use tracer_analysis::{Output, Summary, TargetChange, TracedNeighbour, TracedPacket};
use tracer_model::{
    facts::Facts,
    finding::{Finding, FlowId},
    record::{LossCause, LostEvents, Start},
    time::Time,
};

pub struct Text<W> {
    page: TextPage<W>,
    /// Nothing is folded or left out.
    verbose: bool,
    folds: PacketFolds,
    repeats: FlowFolds,
    /// The flow whose heading is in force.
    current: Option<FlowId>,
    /// The node that was last named under that heading, in the trace of several.
    node: String,
    last_finding: Option<ShownFinding>,
    clock: DisplayClock,
    /// Losses not yet shown, by cause, and when some last were.
    losses: [u64; 6],
    losses_shown: Time,
}

impl<W: Write> Text<W> {
    pub fn new(out: W, colour: bool, verbose: bool, zone: TimeZone) -> Self {
        Self {
            page: TextPage::new(out, colour),
            verbose,
            folds: PacketFolds::default(),
            current: None,
            node: String::new(),
            last_finding: None,
            clock: DisplayClock::new(zone),
            repeats: FlowFolds::default(),
            losses: [0; 6],
            losses_shown: Time::default(),
        }
    }

    pub(crate) fn out(&mut self) -> &mut W {
        &mut self.page.out
    }

    pub(crate) fn write_finding(&mut self, finding: &Finding, wording: &Wording) -> io::Result<()> {
        if let Some((flow, held)) = self.repeats.reveal_one(&finding.flows) {
            self.show_held(flow, held)?;
        }
        let folds = self.folds.take(|flow, _| finding.flows.contains(&flow));
        self.show_folds(folds)?;
        let is_last_shown = self.current.take().is_none() && !self.verbose;
        let earlier = self.last_finding.replace(ShownFinding::of(finding, wording));
        finding::write(
            &mut self.page,
            finding,
            wording,
            &self.clock,
            earlier.filter(|_| is_last_shown),
        )
    }

    fn show_held(&mut self, flow: FlowId, held: HeldLines) -> io::Result<()> {
        (self.current, self.node) = (Some(flow), held.node);
        self.page.gap()?;
        held.lines.show(&mut self.page, &self.clock.zone)
    }

    fn show_repeats(&mut self, now: Option<Time>) -> io::Result<()> {
        let Some(count) = self.repeats.take_count(now) else { return Ok(()) };
        self.current = None;
        self.page.line("", &count, DIM)
    }

    fn show_folds(&mut self, counts: Vec<(FlowId, FoldedPackets)>) -> io::Result<()> {
        for (flow, count) in counts.into_iter().filter(|(flow, _)| self.repeats.is_shown(*flow)) {
            let is_current = self.current == Some(flow);
            let mut prefix = if is_current { String::new() } else { format!("#{}", flow.0) };
            pad(&mut prefix, 16);
            self.page.line(&prefix, &count.to_string(), DIM)?;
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
        let detail = if self.verbose { PacketDetail::Path } else { self.folds.see(traced) };
        if detail == PacketDetail::Folded {
            return Ok(());
        }
        let packet = PacketText { traced, facts, verbose: self.verbose };
        let action = (!self.verbose).then(|| self.repeats.see(traced, detail, facts));
        match action.unwrap_or(FoldAction::Show(None)) {
            FoldAction::Show(None) => {}
            FoldAction::Show(Some(held)) => self.show_held(traced.flow_id, held)?,
            FoldAction::Hold(HeldLines { lines, node }) => {
                if lines.size() == 0 {
                    packet.write_heading(lines).map_err(io::Error::other)?;
                }
                return packet.write_as(detail, node, lines).map_err(io::Error::other);
            }
            FoldAction::Skip => return Ok(()),
            FoldAction::Forget => {
                self.folds.forget(traced.flow_id);
                return Ok(());
            }
        }
        let mut lines = PathLines::default();
        if self.current.replace(traced.flow_id) != Some(traced.flow_id) {
            self.page.gap()?;
            packet.write_heading(&mut lines).map_err(io::Error::other)?;
            self.node.clear();
        }
        packet.write_as(detail, &mut self.node, &mut lines).map_err(io::Error::other)?;
        lines.show(&mut self.page, &self.clock.zone)
    }

    fn neighbour(&mut self, traced: &TracedNeighbour, facts: &Facts) -> io::Result<()> {
        let TracedNeighbour { packet, is_routine, node } = traced;
        if *is_routine && !self.verbose {
            return Ok(());
        }
        if self.current.take().is_some() {
            self.page.gap()?;
        }
        let (time, protocol) =
            (self.clock.show(packet.time), resolution_protocol(packet.message.target));
        let (step, link) =
            (if packet.is_outgoing { "egress" } else { "ingress" }, facts.link_name(packet.link));
        let node = node.map(|name| format!(" on {name}")).unwrap_or_default();
        let text = format!("{step} {link}{node}: {}", neighbour_message(&packet.message));
        self.page.line(&format!("{time} {protocol} "), &text, if *is_routine { DIM } else { CYAN })
    }

    fn change(&mut self, change: &TargetChange) -> io::Result<()> {
        self.current = None;
        self.page.gap()?;
        let prefix = format!("{} change: ", self.clock.show(change.time));
        self.page.line(&prefix, &target_change(change), CYAN)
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
