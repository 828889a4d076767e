//! From the kernel's bytes to the model. Nothing here makes a system call.

pub(crate) mod attrs;
pub(crate) mod ipset;
pub(crate) mod legacy;
pub(crate) mod nft;
pub(crate) mod nft_attr;
mod nft_phrase;
mod nft_rule;
mod nft_set;
mod raw;
pub(crate) mod xt;

/// Names for the things that rules refer to by number.
pub(crate) trait Names {
    fn ipset(&mut self, index: u16) -> Option<String>;
    fn interface(&mut self, index: u32) -> Option<String>;
}
