//! A Kubernetes node's datapath built from network namespaces, faults to put in it, and a way to
//! run the real viptrace on it.
//!
//! Text given to the lab may name addresses in braces, such as `{api}`: see [`lab::Family`].

pub mod capture;
pub mod environment;
mod kernel;
pub mod lab;
pub mod programs;
pub mod proxy;
pub mod scenario;
pub mod trace;
pub mod tracer;
pub mod traffic;
pub mod usage;
