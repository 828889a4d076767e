//! Reads, prints and evaluates a node's netfilter rules.
//!
//! `kernel` fetches bytes, and `decode` lifts nftables bytecode and legacy iptables blobs into one
//! `model`. From there, `print` writes a rule as its own tool would, `eval` follows a packet through
//! the chains, and `kube` and `cni` recognise the rules of kube-proxy and of network plugins.
//! `Rulebook` ties them together.
//!
//! The crate is internal to viptrace, and its Rust interface may change at any time.
#![cfg(target_os = "linux")]

mod abi;
pub mod attrs;
mod book;
mod cni;
mod decode;
mod eval;
mod kernel;
mod kube;
mod model;
mod packet;
mod print;
mod service;

pub use book::{DropOrigin, LikelyDnat, Rulebook};
pub use kernel::{Error, TraceSwitch};
pub use packet::{CtState, NfHook, PacketInfo};
pub use service::{ProxyMode, ServiceFrontend};
