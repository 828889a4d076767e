//! Fetches a network namespace's rules from the kernel, for tracer-netfilter to decode, and keeps them current.
//!
//! Reading must leave no trace on the node. A request to nf_tables loads its module, and a request for a legacy table
//! creates that table, so each is made only once `/proc` shows that its subject is there.

mod counters;
mod error;
mod interval;
mod ipset;
mod legacy;
mod live;
mod module;
mod nft;
mod nftrace;
mod sockopt;

pub use error::RulesetError;
pub use live::LiveRuleset;
pub use nftrace::NftraceKey;
