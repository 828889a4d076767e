//! From the kernel's bytes to the model. Nothing here makes a system call.

pub(crate) mod ipset;
pub(crate) mod legacy;
mod names;
pub(crate) mod nft;
pub(crate) mod nft_attr;
mod nft_rule;
mod nft_scope;
mod nft_set;
mod nft_statement;
mod raw;
pub(crate) mod xt;

pub(crate) use names::IndexNames;
