//! Records to findings, for one node or many. It is pure: it asks the kernel nothing, and its time comes from the
//! records, so a replay equals the live run.
//!
//! ```text
//! observations ─► packets ─► flows ─► exchanges ─► candidates ─► diagnoses ─► findings ─► Output
//!                      flow/           exchange/         diagnose/            findings/
//! ```
//!
//! The [`Driver`] takes each record through those stages. `node` holds them together for one node, and `multi_node`
//! compares several. The crate is internal to viptrace, and its Rust interface may change at any time.

mod backends;
mod candidate;
mod changes;
mod culprit;
mod diagnose;
mod diagnosis;
mod driver;
mod exchange;
mod failed_lookups;
mod findings;
mod flow;
mod gaps;
mod ids;
mod lookups;
mod losses;
mod multi_node;
mod neighbours;
mod node;
mod objects;
mod output;
mod patterns;
mod select;
mod servers;
mod targets;
#[cfg(test)]
mod tests;
mod view;
mod wire;

pub use backends::{
    BackendPath, BackendStats, ClientStats, ResponseTimes, Responses, SlowRequest, WaitingRequests,
};
pub use driver::{Driver, DriverOptions, Status};
pub use flow::{
    Disposition, Flow, FlowEnds, Hop, Packet, PacketDrop, PacketId, ProbeHit, ProxiedCall, Step,
    StepKind,
};
pub use ids::NodeId;
pub use multi_node::{OneNode, Skew, Timeline};
pub use output::{
    Changed, Counts, Notice, Output, Summary, TargetChange, TracedNeighbour, TracedPacket,
};
pub use select::SelectionError;
