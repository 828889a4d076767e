//! Decodes, prints and evaluates netfilter rules. It makes no system call, and builds on any system.
//!
//! `decode` turns nftables bytecode and legacy iptables blobs into the form of `tracer_model::ruleset`. From there, `print` writes a rule as
//! its own tool would, `eval` follows a packet through the chains, and `kube` and `cni` recognise the rules of
//! kube-proxy and of network plugins. [`Ruleset`] holds a namespace's tables as plain data, and answers questions
//! about packets. The code that fetches the bytes from the kernel is in tracer-collect.
//!
//! The crate is internal to viptrace, and its Rust interface may change at any time.

mod abi;
pub mod attrs;
mod cni;
pub mod decode;
pub mod eval;
mod kube;
mod packet;
pub mod print;
mod ruleset;
mod service;
mod summary;

pub use kube::DISPATCH_CHAINS;
pub use model::{ChainId, Handle, Ipset, Ipsets, NfHook, NfTable, Set};
pub use packet::{CtState, PacketInfo};
pub use ruleset::{
    Counter, CounterId, CounterState, DropOrigin, LikelyDnat, Ruleset, TracedRule, TracedVerdict,
    excerpt,
};
pub use service::{ProxyMode, ServiceFrontend};
pub use summary::RulesSummary;
use tracer_model::ruleset as model;
