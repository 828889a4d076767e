//! What the analysis gives out, and where it goes.

use std::{io, net::SocketAddr, time::Duration};

use tracer_model::{
    cluster::ObjectName,
    facts::Facts,
    finding::{Finding, FlowId, Pattern, SlowBackend},
    net::{Endpoint, Tuple},
    record::{End, LostEvents, NeighbourPacket, Start, WatchCounters},
    time::Time,
};

use crate::{
    backends::{BackendStats, ClientStats, SlowRequest, WaitingRequests},
    flow::{Flow, Hop, Packet, PacketId, Step},
};

/// A packet's path, or what is new of it.
#[derive(Clone, Copy)]
pub struct TracedPacket<'a> {
    pub flow: &'a Flow,
    pub packet: &'a Packet,
    pub hop: &'a Hop,
    pub steps: &'a [Step],
    /// Its first steps were given before.
    pub resumed: bool,
    /// The numbers to show. In the trace of several nodes, a flow or a packet has the same on each.
    pub flow_id: FlowId,
    pub packet_id: PacketId,
    /// The node that it is on, in the trace of several.
    pub node: Option<&'a str>,
    /// The packet has been given before, on another node or as it left this one.
    pub onward: bool,
}

impl TracedPacket<'_> {
    /// The tuples that its flow's records are known by, each the same for both directions. Some come twice.
    pub fn tuples(&self) -> impl Iterator<Item = Tuple> {
        let seen =
            self.packet.hits.iter().filter(|hit| !hit.is_encrypted()).map(|hit| hit.headers.flow());
        [self.flow.ends.original, self.flow.ends.translated]
            .into_iter()
            .chain(seen)
            .map(Tuple::either_direction)
    }
}

/// An ARP or NDP packet that names a traced address.
#[derive(Clone, Copy)]
pub struct TracedNeighbour<'a> {
    pub packet: NeighbourPacket,
    /// It repeats no request, and tells of no new holder of an address.
    pub is_routine: bool,
    /// The node that it is on, in the trace of several.
    pub node: Option<&'a str>,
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

#[derive(Clone)]
pub struct Summary<'a> {
    pub counts: Counts,
    pub backends: Vec<BackendStats>,
    pub clients: Vec<ClientStats>,
    /// Empty unless the options ask for them.
    pub slowest: Vec<SlowRequest>,
    pub patterns: Vec<Pattern>,
    pub slow: Vec<SlowBackend>,
    pub waiting: Vec<WaitingRequests>,
    pub findings: Vec<&'a Finding>,
    /// For a trace that is still running, only its time means anything.
    pub end: End,
    pub is_running: bool,
    /// What a watch has counted in the kernel.
    pub watch_counters: Option<WatchCounters>,
}

/// A traced service's ready endpoints, or a traced pod's addresses, are no longer what they were.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TargetChange {
    pub time: Time,
    pub subject: Changed,
    /// Both are in order. A pod's address has port 0.
    pub before: Vec<SocketAddr>,
    pub after: Vec<SocketAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Changed {
    Service(ObjectName),
    /// An IPVS service that has no name.
    VirtualService(Endpoint),
    Pod(ObjectName),
}

/// Something about a trace itself that the user should know.
#[derive(Clone, Debug, PartialEq)]
pub enum Notice {
    /// The trace is a plain packet capture.
    PacketsOnly {
        node: String,
    },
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

/// An output passes over whatever it has no method for.
pub trait Output {
    /// Called once for each node.
    fn ready(&mut self, _start: &Start, _facts: &Facts) -> io::Result<()> {
        Ok(())
    }

    fn packet(&mut self, _packet: &TracedPacket, _facts: &Facts) -> io::Result<()> {
        Ok(())
    }

    fn neighbour(&mut self, _neighbour: &TracedNeighbour, _facts: &Facts) -> io::Result<()> {
        Ok(())
    }

    /// Called when a finding opens, and again when it escalates or is refined.
    fn finding(&mut self, finding: &Finding) -> io::Result<()>;

    fn resolved(&mut self, _finding: &Finding, _time: Time) -> io::Result<()> {
        Ok(())
    }

    fn change(&mut self, _change: &TargetChange) -> io::Result<()> {
        Ok(())
    }

    fn lost(&mut self, _lost: &LostEvents) -> io::Result<()> {
        Ok(())
    }

    /// Time has passed, and all that was given should now be visible.
    fn tick(&mut self, _now: Time) -> io::Result<()> {
        Ok(())
    }

    /// Called at the end, and before that whenever the summary so far is asked for.
    fn summary(&mut self, _summary: &Summary, _facts: &Facts) -> io::Result<()> {
        Ok(())
    }
}
