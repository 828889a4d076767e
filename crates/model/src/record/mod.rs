//! Records: everything that a trace learns, in the order that it learns it.
//!
//! They are all that crosses from the kernel and the cluster to the analysis, so the same records give the same
//! findings live and from a file. They hold no findings. Most hold only what a probe saw or the node reported.
//!
//! But a capture stores no conntrack table, xfrm state or OpenFlow table, and rules only in a snapshot, which comes
//! after a failure. What needs those for each packet is worked out by a collector during the live trace, and recorded as its result. A replay cannot correct these:
//!
//! - Which netfilter rule decided, and what it is for: [`Dropped::rule`], [`Context::nat`], [`Redirect`] and
//!   [`Fact::ClusterCidrs`]. In [`Point::Rule`] the kernel reported the rule, but the jumps to it may be
//!   inferred.
//! - What else is behind a drop: [`Dropped::ovs`], [`Dropped::ipsec`], [`Dropped::program`],
//!   [`Dropped::table_full`] and [`Dropped::ports_taken`]. For a drop that Open vSwitch does not report, the
//!   whole observation is made up.
//! - What the node's tables mean: [`Fact::PodsRoutableFrom`], [`MappedService`], [`WireGuardRoute`],
//!   [`StaleServices`] and [`NeighbourPacket::is_translated`].

mod encryption;
mod fact;
mod limiter;
mod neighbour;
mod netns;
mod observation;
mod ovs;
mod own_call;
mod program;
mod request;
mod socket;
mod stale;

use std::{collections::BTreeMap, net::IpAddr, sync::Arc, time::Duration};

pub use encryption::*;
pub use fact::*;
pub use limiter::*;
pub use neighbour::*;
pub use netns::*;
pub use observation::*;
pub use ovs::*;
pub use own_call::*;
pub use program::*;
pub use request::*;
use serde::{Deserialize, Serialize};
pub use socket::*;
pub use stale::*;

use crate::{filter::Filter, net::Tuple, snapshot::Snapshot, time::Time};

#[derive(Clone, Debug, PartialEq)]
pub enum Record {
    /// Follows the facts that describe the node as the trace begins.
    Start(Start),
    Observation(Observation),
    NatChoice(NatChoice),
    Call(Call),
    Neighbour(NeighbourPacket),
    SamplingEnd(SamplingEnd),
    FailedRequest(FailedRequest),
    Fact(Time, Fact),
    /// Taken just before this time, because a call seemed to be failing.
    Snapshot(Time, Arc<Snapshot>),
    Lost(LostEvents),
    /// Every observation up to this time has been passed on. The analysis reads no clock, so ticks drive all
    /// time-outs.
    Tick(Time),
    End(End),
}

impl Record {
    pub fn time(&self) -> Time {
        match self {
            Self::Observation(observation) => observation.context.time,
            Self::Start(Start { time, .. })
            | Self::NatChoice(NatChoice { time, .. })
            | Self::Call(Call { time, .. })
            | Self::Neighbour(NeighbourPacket { time, .. })
            | Self::SamplingEnd(SamplingEnd { time, .. })
            | Self::FailedRequest(FailedRequest { time, .. })
            | Self::Fact(time, _)
            | Self::Snapshot(time, _)
            | Self::Lost(LostEvents { time, .. })
            | Self::Tick(time)
            | Self::End(End { time, .. }) => *time,
        }
    }
}

/// The options that limit which packets are shown. All are diagnosed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct View {
    pub only_drops: bool,
    pub limit: Option<u64>,
}

/// Which node was traced, for what, and with which probes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Start {
    pub time: Time,
    pub node: String,
    pub kernel: String,
    /// What the user asked for, in words.
    pub subject: String,
    /// The same as data, if it is known. It tells what the trace could have seen.
    pub filter: Option<Filter>,
    pub probes: Probes,
    /// What the live trace showed, which a replay shows too unless it is told otherwise.
    pub view: View,
    /// The trace is `viptrace watch`'s. It has only a sample of the flows and those with a symptom of harm,
    /// each until its event budget is spent.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_watch: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Probes {
    pub attached: Vec<String>,
    pub missing: Vec<MissingProbe>,
}

/// A probe that could not be attached.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MissingProbe {
    pub probe: String,
    pub reason: String,
    /// What the trace cannot show for lack of it.
    pub hides: String,
    /// The node does not use the kernel feature that it probes, so for now nothing is hidden.
    pub unused: bool,
    /// The one interface or node that it is missing on. The text above then holds that name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub site: Option<ProbeScope>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ProbeScope {
    Link(String),
    Node(String),
}

impl MissingProbe {
    pub fn at(site: ProbeScope, reason: String) -> Self {
        let (probe, hides) = match &site {
            ProbeScope::Link(name) => (format!("tc on {name}"), format!("packets on {name}")),
            ProbeScope::Node(name) => {
                (format!("tracer on {name}"), format!("everything on {name}"))
            }
        };
        Self { probe, reason, hides, unused: false, site: Some(site) }
    }
}

/// A watch has stopped sampling the flow that has this tuple, so a lack of later packets is no evidence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SamplingEnd {
    pub time: Time,
    pub tuple: Tuple,
}

/// What a watch has counted in the kernel since it began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct WatchCounters {
    pub packets: u64,
    /// New connections and flows, DNS queries and pings.
    pub calls: u64,
    /// Symptoms whose flows were not sampled, because the token bucket was empty.
    pub passed_over: u64,
    /// Connections and requests that are missing from the counts of requests.
    pub uncounted: u64,
}

/// `nf_nat_setup_info` was told to translate a new flow. It shows the backend of a packet that never leaves.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NatChoice {
    pub time: Time,
    pub original: Tuple,
    pub side: NatSide,
    /// The first address of the range to choose from.
    pub address: IpAddr,
    pub ports: Option<(u16, u16)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum NatSide {
    Source,
    Destination,
}

/// Part of the trace is missing, so the lack of a packet around this time proves nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LostEvents {
    /// When the loss was noticed. The observations in the stream may be far behind that.
    pub time: Time,
    /// How long before `time` it can have begun, if that is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub within: Option<Duration>,
    pub count: u64,
    pub cause: LossCause,
}

/// The count of missed probe runs is read less often than the others, so a run can be this much older than `within` says.
pub const MISSED_PROBES_READ_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LossCause {
    /// Events that found no room in the ring buffer.
    RingBuffer,
    /// Tuples that were evicted from the probes' flow table while still followed. A flow has several.
    #[serde(rename = "flow-table")]
    ProbeTable,
    /// Flows that the analysis evicted from its own table. No capture holds this.
    #[serde(skip)]
    FlowTable,
    /// Times that the kernel skipped a probe because another was running, for any packet.
    MissedProbe,
    /// Frames that were taken out of a capture, or that only a later release can read.
    Capture,
    /// Steps that were not shown, because the output's reader was far behind. The capture has them.
    #[serde(skip)]
    Output,
}

/// The last record of a trace.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct End {
    pub time: Time,
    /// Events that the probes offered to the ring buffer.
    pub offered: u64,
    /// Events that each probe delivered.
    pub probes: BTreeMap<String, u64>,
    /// Events read from the ring buffer.
    pub delivered: u64,
    pub ending: Ending,
}

impl End {
    /// An end that is not the live trace's own, and so has no counts.
    pub fn early(time: Time, ending: Ending) -> Self {
        Self { time, ending, ..Self::default() }
    }

    /// Makes it the end of another node's trace too.
    pub fn add(&mut self, other: &Self) {
        self.time = self.time.max(other.time);
        self.offered = self.offered.saturating_add(other.offered);
        self.delivered = self.delivered.saturating_add(other.delivered);
        for (probe, count) in &other.probes {
            let total = self.probes.entry(probe.clone()).or_default();
            *total = total.saturating_add(*count);
        }
        if self.ending != Ending::CutShort && other.ending != Ending::Finished {
            self.ending = other.ending;
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ending {
    #[default]
    Finished,
    /// The trace went on in another file.
    Continued,
    /// The capture stops with no word of why.
    CutShort,
}
