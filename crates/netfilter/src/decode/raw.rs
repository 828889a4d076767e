//! Reads the members of a C structure. What lies past the end reads as zero.

use crate::{attrs::until_nul, model::Word};

#[derive(Clone, Copy)]
pub(super) struct Raw<'a>(pub &'a [u8]);

impl<'a> Raw<'a> {
    pub(super) fn slice(self, at: usize, len: usize) -> &'a [u8] {
        let rest = self.0.get(at..).unwrap_or_default();
        &rest[..len.min(rest.len())]
    }

    fn array<const N: usize>(self, at: usize) -> [u8; N] {
        self.slice(at, N).try_into().unwrap_or([0; N])
    }

    pub(super) fn u8(self, at: usize) -> u8 {
        self.0.get(at).copied().unwrap_or(0)
    }

    pub(super) fn u16(self, at: usize) -> u16 {
        u16::from_ne_bytes(self.array(at))
    }

    pub(super) fn be16(self, at: usize) -> u16 {
        u16::from_be_bytes(self.array(at))
    }

    pub(super) fn u32(self, at: usize) -> u32 {
        u32::from_ne_bytes(self.array(at))
    }

    pub(super) fn u64(self, at: usize) -> u64 {
        u64::from_ne_bytes(self.array(at))
    }

    pub(super) fn word(self, at: usize, len: usize) -> Word {
        Word::new(self.slice(at, len)).resized(len)
    }

    /// A string that ends at a NUL or after `len` bytes.
    pub(super) fn text(self, at: usize, len: usize) -> std::borrow::Cow<'a, str> {
        until_nul(self.slice(at, len))
    }
}
