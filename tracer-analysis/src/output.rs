//! What the analysis gives out, and where it goes.

use std::{io, time::Duration};

use tracer_model::{
    facts::Facts,
    finding::{Finding, FlowId, Pattern, SlowBackend},
    record::{End, LostEvents, Start},
    time::Time,
};

use crate::{
    backends::Backend,
    flow::{Flow, Packet, PacketId, Step, Transit},
};

/// A packet's way, or what is new of it.
#[derive(Clone, Copy)]
pub struct TracedPacket<'a> {
    pub flow: &'a Flow,
    pub packet: &'a Packet,
    pub transit: &'a Transit,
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
    /// These three count what has been shown.
    pub packets: u64,
    pub events: u64,
    pub flows: u64,
    /// Events that found no room in the ring buffer, or are missing from the capture.
    pub lost: u64,
    pub evicted_flows: u64,
    pub evicted_tuples: u64,
    pub missed_probes: u64,
    /// Flows with an exchange that lost events, or a lack of room, kept from being judged.
    pub unjudged_flows: u64,
}

impl Counts {
    pub(crate) fn add_losses(&mut self, other: &Self) {
        self.lost = self.lost.saturating_add(other.lost);
        self.evicted_flows = self.evicted_flows.saturating_add(other.evicted_flows);
        self.evicted_tuples = self.evicted_tuples.saturating_add(other.evicted_tuples);
        self.missed_probes = self.missed_probes.saturating_add(other.missed_probes);
        self.unjudged_flows = self.unjudged_flows.saturating_add(other.unjudged_flows);
    }
}

pub struct Summary<'a> {
    pub counts: Counts,
    pub backends: Vec<Backend>,
    pub patterns: Vec<Pattern>,
    pub slow: Vec<SlowBackend>,
    pub findings: Vec<&'a Finding>,
    pub end: End,
}

/// Something about a trace itself that the user should know.
#[derive(Clone, Debug, PartialEq)]
pub enum Notice {
    Continued {
        node: String,
        time: Time,
    },
    CutShort {
        node: String,
        time: Time,
    },
    /// The node's times are shown by the clock of `reference`.
    ClockDiffers {
        node: String,
        reference: String,
        by: Duration,
        is_ahead: bool,
    },
}

pub trait Output {
    /// Called once for each node.
    fn ready(&mut self, start: &Start, facts: &Facts) -> io::Result<()>;
    fn packet(&mut self, packet: &TracedPacket, facts: &Facts) -> io::Result<()>;
    /// Called when a finding opens, and again when it escalates or is refined.
    fn finding(&mut self, finding: &Finding) -> io::Result<()>;
    fn resolved(&mut self, finding: &Finding, time: Time) -> io::Result<()>;
    fn lost(&mut self, lost: &LostEvents) -> io::Result<()>;
    /// Time has passed, and all that was given should now be visible.
    fn tick(&mut self, now: Time) -> io::Result<()>;
    fn summary(&mut self, summary: &Summary, facts: &Facts) -> io::Result<()>;
}
