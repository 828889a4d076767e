//! From the kernel's bytes to the model. Nothing here makes a system call.

pub mod attrs;
pub mod ipset;
pub mod legacy;
pub mod nft;
pub mod nft_attr;
mod nft_phrase;
mod nft_rule;
mod nft_set;
mod raw;
pub mod xt;

/// Names for the things that rules refer to by number.
pub trait Names {
    fn ipset(&mut self, index: u16) -> Option<String>;
    fn interface(&mut self, index: u32) -> Option<String>;
}
