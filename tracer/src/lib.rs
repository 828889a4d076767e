//! An eBPF packet tracer for a Kubernetes node's datapath.
//!
//! The command line and its JSON are the stable interface. This library is how the binaries are put
//! together, and `ARCHITECTURE.md` shows how its modules fit.
#![doc(hidden)]

pub mod analysis;
#[cfg(live)]
mod check;
pub mod cli;
pub mod diagnose;
pub mod flow;
pub mod render;
pub mod report;
pub mod story;
