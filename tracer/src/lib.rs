//! An eBPF packet tracer for a Kubernetes node's datapath.
//!
//! The command line and its JSON are the stable interface. This library is how the binaries are put
//! together, and `ARCHITECTURE.md` shows how its modules fit.
#![doc(hidden)]

pub mod analysis;
pub mod anonymize;
pub mod capture;
#[cfg(live)]
mod check;
pub mod cli;
#[cfg(live)]
mod clock;
pub mod diagnose;
pub mod facts;
pub mod filter;
pub mod flow;
#[cfg(live)]
mod live;
#[cfg(live)]
mod node;
pub mod packet;
#[cfg(live)]
mod probe;
mod recent;
pub mod record;
pub mod render;
pub mod report;
pub mod story;
