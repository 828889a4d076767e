//! Reads, prints and evaluates a node's netfilter rules.
//!
//! `kernel` fetches bytes, and `decode` lifts nftables bytecode and legacy iptables blobs into one
//! `model`. From there, `print` writes a rule as its own tool would, `eval` follows a packet through
//! the chains, and `kube` recognises kube-proxy's rules. `Rulebook` ties them together.

mod packet;
mod service;
mod trail;

pub use packet::{CtState, Hook, Packet};
pub use service::{NoEndpoints, ProxyMode, ServiceFrontend};
pub use trail::{
    Action, Backend, Basis, Explanation, Family, Generation, NatExplanation, Rule, Trail,
};

#[cfg(all(feature = "live", target_os = "linux"))]
mod book;
#[cfg(all(feature = "live", target_os = "linux"))]
mod decode;
#[cfg(all(feature = "live", target_os = "linux"))]
mod eval;
#[cfg(all(feature = "live", target_os = "linux"))]
mod kernel;
#[cfg(all(feature = "live", target_os = "linux"))]
mod kube;
#[cfg(all(feature = "live", target_os = "linux"))]
mod model;
#[cfg(all(feature = "live", target_os = "linux"))]
mod print;

#[cfg(all(feature = "live", target_os = "linux"))]
pub use {
    book::Rulebook,
    kernel::{Error, TraceSwitch},
};
