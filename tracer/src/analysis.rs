//! Drives records through flows and findings to an output. Pure.

use std::{collections::BTreeSet, io};

pub use tracer_model::record::View;
use tracer_model::{
    facts::Facts,
    record::{End, LossCause, LostEvents, Record, Start},
    time::Time,
};

use crate::{
    diagnose::{Diagnosis, Finding, Reported, Severity, patterns},
    flow::{self, Backends, Direction, Fate, Flow, FlowId, Packet, PacketId, Step, Tracker, Trip},
};

/// A packet's way, or what is new of it.
#[derive(Clone, Copy)]
pub struct Passage<'a> {
    pub flow: &'a Flow,
    pub packet: &'a Packet,
    pub trip: &'a Trip,
    pub steps: &'a [Step],
    /// Its first steps were given before.
    pub resumed: bool,
    /// The numbers to show. In the trace of several nodes, a flow or a packet has the same on each.
    pub flow_id: FlowId,
    pub packet_id: PacketId,
    /// The node that it is on, in the trace of several.
    pub node: Option<&'a str>,
    /// The packet has been given before, on another node.
    pub onward: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct Counts {
    pub packets: u64,
    pub events: u64,
    pub flows: u64,
    /// Events that found no room in the ring buffer, or are missing from the capture.
    pub lost: u64,
    pub evicted_flows: u64,
    pub missed_probes: u64,
}

pub struct Summary<'a> {
    pub counts: Counts,
    pub backends: &'a Backends,
    pub patterns: Vec<String>,
    pub findings: &'a [Reported],
    pub end: &'a End,
}

/// Where results go.
pub trait Output {
    fn ready(&mut self, start: &Start, facts: &Facts) -> io::Result<()>;
    fn passage(&mut self, passage: &Passage, facts: &Facts) -> io::Result<()>;
    fn finding(&mut self, finding: &Finding) -> io::Result<()>;
    fn lost(&mut self, lost: &LostEvents) -> io::Result<()>;
    /// Time has passed, and all that was given should now be visible.
    fn tick(&mut self, now: Time) -> io::Result<()>;
    fn summary(&mut self, summary: &Summary, facts: &Facts) -> io::Result<()>;
}

#[derive(Default)]
pub struct Analysis {
    view: View,
    facts: Facts,
    tracker: Tracker,
    backends: Backends,
    diagnosis: Diagnosis,
    /// The flows that may come to harm as time passes.
    pending: BTreeSet<FlowId>,
    counts: Counts,
    /// Evictions not yet announced.
    evicted: u64,
    started: bool,
    steps: Vec<Step>,
}

impl Analysis {
    pub fn new(view: View) -> Self {
        Self { view, ..Self::default() }
    }

    pub fn facts(&self) -> &Facts {
        &self.facts
    }

    pub fn set_view(&mut self, view: View) {
        self.view = view;
    }

    pub fn backends(&self) -> &Backends {
        &self.backends
    }

    pub fn counts(&self) -> Counts {
        self.counts
    }

    pub fn findings(&self) -> &[Reported] {
        self.diagnosis.reported()
    }

    pub fn has_error(&self) -> bool {
        self.findings().iter().any(|reported| reported.finding.severity == Severity::Error)
    }

    /// Whether as many packets have been shown as were asked for.
    pub fn is_satisfied(&self) -> bool {
        self.view.limit.is_some_and(|limit| self.counts.packets >= limit)
    }

    pub fn record(&mut self, record: Record, out: &mut dyn Output) -> io::Result<()> {
        match record {
            Record::Start(start) => {
                self.started = true;
                out.ready(&start, &self.facts)
            }
            Record::Observation(observation) => {
                let now = observation.context.time;
                self.tracker.observation(observation, &self.facts);
                while let Some((flow, was_active)) = self.tracker.evict(now) {
                    self.pending.remove(&flow.id);
                    self.evicted += u64::from(was_active);
                }
                self.hand_on(Some(now), out)
            }
            Record::NatChoice(choice) => {
                self.tracker.nat_choice(&choice);
                Ok(())
            }
            Record::Fact(time, fact) => {
                // The packets from before a change are read against the node as it was.
                if crate::diagnose::may_touch_flows(&fact) {
                    self.hand_on(Some(flow::before_change(time)), out)?;
                }
                if self.started
                    && let Some(finding) = self.diagnosis.change(time, &fact, &self.facts)
                {
                    out.finding(finding)?;
                }
                self.facts.apply(&fact);
                Ok(())
            }
            Record::Lost(lost) => self.lost(&lost, out),
            Record::Tick(now) => {
                self.hand_on(Some(now), out)?;
                self.judge(now, false, out)?;
                out.tick(now)
            }
            Record::End(end) => {
                self.hand_on(None, out)?;
                self.judge(end.time, true, out)?;
                self.summarise(&end, out)
            }
        }
    }

    pub fn summarise(&self, end: &End, out: &mut dyn Output) -> io::Result<()> {
        let (backends, facts, findings) = (&self.backends, &self.facts, self.findings());
        let patterns = patterns(backends, facts);
        out.summary(&Summary { counts: self.counts, backends, patterns, findings, end }, facts)
    }

    fn lost(&mut self, lost: &LostEvents, out: &mut dyn Output) -> io::Result<()> {
        let count = match lost.cause {
            LossCause::RingBuffer | LossCause::Capture => {
                self.diagnosis.note_gap(lost.time);
                &mut self.counts.lost
            }
            LossCause::FlowTable => &mut self.counts.evicted_flows,
            LossCause::MissedProbe => &mut self.counts.missed_probes,
        };
        *count = count.saturating_add(lost.count);
        out.lost(lost)
    }

    fn hand_on(&mut self, now: Option<Time>, out: &mut dyn Output) -> io::Result<()> {
        while self.pass_next(now, out)? {}
        Ok(())
    }

    /// When the packet that will be handed on next was last seen.
    pub fn next_due(&self) -> Option<Time> {
        self.tracker.next_due()
    }

    /// Hands on one packet, if one is due.
    pub fn pass_next(&mut self, now: Option<Time>, out: &mut dyn Output) -> io::Result<bool> {
        let Some((mut packet, direction)) = self.tracker.due(now) else { return Ok(false) };
        let may_move = self.pass(&mut packet, direction, out)?;
        if may_move {
            self.tracker.hold(packet)
        } else {
            self.tracker.forget(packet)
        }
        Ok(true)
    }

    /// Takes in a packet and shows it, and says whether it may be seen again.
    fn pass(
        &mut self,
        packet: &mut Packet,
        direction: Direction,
        out: &mut dyn Output,
    ) -> io::Result<bool> {
        let has_room = !self.is_satisfied();
        let Some(flow) = self.tracker.flow(packet.flow) else { return Ok(false) };
        let facts = &self.facts;
        let trip = Trip::new(packet, direction, flow, facts);
        let was_pending = flow.progress.is_pending();
        flow.advance(packet, &trip);
        if flow.progress.is_pending() && !was_pending {
            self.pending.insert(flow.id);
        }
        self.backends.count(flow, &trip, facts);
        self.diagnosis.observe(flow, &trip, facts);

        let resumed = packet.shown;
        packet.shown |= has_room && (!self.view.only_drops || trip.loss().is_some());
        flow::steps(packet, &trip, flow, facts, &mut self.steps);
        if packet.shown && !self.steps.is_empty() {
            self.counts.packets += u64::from(!resumed);
            self.counts.events += self.steps.len() as u64;
            self.counts.flows += u64::from(!std::mem::replace(&mut flow.shown, true));
            out.passage(
                &Passage {
                    flow,
                    packet,
                    trip: &trip,
                    steps: &self.steps,
                    resumed,
                    flow_id: flow.id,
                    packet_id: packet.id,
                    node: None,
                    onward: false,
                },
                facts,
            )?;
        }
        Ok(matches!(trip.fate, Fate::Inside))
    }

    fn judge(&mut self, now: Time, ending: bool, out: &mut dyn Output) -> io::Result<()> {
        let mut new = Vec::new();
        self.pending.retain(|&id| {
            let Some(flow) = self.tracker.flow(id) else { return false };
            if let Some(harm) = flow.progress.harm(now, ending) {
                new.extend(self.diagnosis.judge(
                    (flow, harm),
                    &mut self.backends,
                    &self.facts,
                    now,
                ));
            }
            flow.progress.is_pending()
        });
        new.sort_unstable();
        new.dedup();
        for index in new {
            out.finding(self.diagnosis.complete(index, &self.backends, &self.facts))?;
        }
        match std::mem::take(&mut self.evicted) {
            0 => Ok(()),
            count => self.lost(&LostEvents { time: now, count, cause: LossCause::FlowTable }, out),
        }
    }
}
