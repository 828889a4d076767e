//! A model of the kernel's datapath. It is pure: snapshots go in, and paths and culprits come out.
//!
//! [`simulate`] follows a [`Call`] through a [`World`] of snapshots in the kernel's own order, and gives every [`Path`]
//! that it can take. [`find_culprit`] holds those against what a trace saw. It then changes each thing that the failing
//! path read, in a copy of the snapshots, until the call works. Before there is a snapshot, and in a capture that has none,
//! [`explain`] follows the one packet that a trace saw through what the node's facts tell.
//!
//! The crate is internal to viptrace, and its Rust interface may change at any time.

mod call;
mod compare;
mod excerpt;
mod fib;
mod path;
mod prediction;
mod print;
mod rules;
mod search;
mod sighting;
mod simulate;
mod world;

pub use call::{Call, Intent, Origin};
pub use compare::{Observed, ObservedEnd, first_difference};
pub use path::{Obstacle, Path, Step, StepKind, Verdict};
pub use search::{find_culprit, find_culprit_of_path};
pub use sighting::{Sighting, SightingStart, explain};
pub use simulate::{simulate, simulate_each_backend, simulate_like};
pub use world::{DeviceId, NetnsId, World};
