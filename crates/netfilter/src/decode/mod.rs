//! From the kernel's bytes to the model: nftables' netlink messages, iptables-legacy's blobs, and ipset listings.

mod ipset;
mod legacy;
mod names;
mod nft;
pub mod nft_attr;
mod nft_rule;
mod nft_scope;
mod nft_set;
mod nft_statement;
mod raw;
mod xt;

pub use ipset::IpsetBuilder;
pub use legacy::{LegacyInfo, legacy_table};
pub use names::IndexNames;
pub use nft::{TableBuilder, policy_packets, rule_packets};
pub use xt::Extensions;
