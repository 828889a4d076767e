//! Observations to packets to flows. Pure: time comes from the records.
//!
//! [`Tracker`] gathers the observations of one packet and hands the [`Packet`] on once it has been quiet
//! for a moment, because only then is its fate known: a drop may be of a spare copy, and a packet that
//! left for a pod may yet be dropped there. A packet that has neither left nor been dropped is waiting
//! in some queue, and is handed on a second time if it moves.

mod backends;
mod harm;
mod packet;
mod progress;
mod steps;
mod table;
mod tcp;
mod tracker;
mod trip;

pub use backends::{Backend, Backends, Way};
pub use harm::Harm;
pub use packet::{Hop, Packet, PacketId};
pub use progress::{Awaited, Notice, Progress, Trouble, Wait};
use serde::Serialize;
pub use steps::{Step, StepKind, steps};
pub use table::{Flow, FlowId};
pub use tracker::{Tracker, before_change};
pub use trip::{Fate, Loss, Trip};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Direction {
    /// From the client.
    Original,
    Reply,
}

impl Direction {
    pub fn opposite(self) -> Self {
        match self {
            Self::Original => Self::Reply,
            Self::Reply => Self::Original,
        }
    }
}
