//! Observations to packets, and packets to flows.
//!
//! The [`Tracker`] gathers the observations of one packet, and hands the [`Packet`] on once it has been
//! quiet for a moment. Only then is its fate known: a drop may be of a spare copy, and a packet that left
//! for a pod may yet be dropped there. A packet that has neither left nor been dropped is waiting in some
//! queue, and is handed on a second time if it moves.

mod consumed;
mod esp;
mod hop;
mod key;
mod numbered;
mod packet;
mod programs;
mod progress;
mod state;
mod steps;
mod table;
mod tracker;
mod transparent;

pub use hop::{Disposition, Hop, PacketDrop};
pub use packet::{Packet, PacketId, ProbeHit};
pub(crate) use progress::{FlowProgress, OpenRequest, is_before};
pub use state::{Flow, FlowEnds};
pub(crate) use steps::steps;
pub use steps::{Step, StepKind};
pub(crate) use tracker::{Tracker, before_change};
