//! Records: everything that a trace learns, in the order that it learns it.
//!
//! They are the only thing that crosses from the kernel and the cluster to the analysis, and they hold
//! no verdicts, so the same records give the same result live and from a file.

mod fact;
mod observation;

use std::{collections::BTreeMap, net::IpAddr};

pub use fact::*;
pub use observation::*;
use serde::{Deserialize, Serialize};

use crate::{filter::Filter, net::Tuple, time::Time};

#[derive(Clone, Debug, PartialEq)]
pub enum Record {
    /// Follows the facts that describe the node as the trace begins.
    Start(Start),
    Observation(Observation),
    NatChoice(NatChoice),
    Fact(Time, Fact),
    Lost(LostEvents),
    /// Every observation up to this time has been passed on. Ticks drive all time-outs.
    Tick(Time),
    End(End),
}

impl Record {
    pub fn time(&self) -> Time {
        match self {
            Self::Observation(observation) => observation.context.time,
            Self::Start(Start { time, .. })
            | Self::NatChoice(NatChoice { time, .. })
            | Self::Fact(time, _)
            | Self::Lost(LostEvents { time, .. })
            | Self::Tick(time)
            | Self::End(End { time, .. }) => *time,
        }
    }
}

/// Which packets are shown. All are diagnosed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct View {
    pub only_drops: bool,
    pub limit: Option<u64>,
}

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
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Probes {
    pub attached: Vec<String>,
    pub missing: Vec<MissingProbe>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MissingProbe {
    pub probe: String,
    pub reason: String,
    /// What the trace cannot show for lack of it.
    pub hides: String,
    /// The node does not use what it watches, so for now it hides nothing.
    pub unused: bool,
}

/// The kernel's NAT was told to rewrite a new flow.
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LostEvents {
    pub time: Time,
    pub count: u64,
    pub cause: LossCause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LossCause {
    /// Events that found no room.
    RingBuffer,
    /// Flows that were forgotten to make room for others.
    FlowTable,
    /// Times that the kernel skipped a probe because another was running, for any packet.
    MissedProbe,
    /// Frames that were taken out of a capture, or that only a later release can read.
    Capture,
}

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
