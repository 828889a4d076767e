//! Netlink attributes (`struct nlattr`), for every netlink family that viptrace reads as bytes.
//!
//! They are read in place: a large ruleset has millions of them, and those of WireGuard and xfrm hold keys that must
//! not be copied.

use std::{borrow::Cow, ffi::CStr};

const HEADER: usize = 4;
const NLA_F_NESTED: u16 = 1 << 15;
/// The type, without the flags in its top two bits.
const NLA_TYPE_MASK: u16 = 0x3fff;

/// A run of attributes. Netfilter's integers are big-endian, and most others are in native order.
#[derive(Clone, Copy)]
pub struct Attrs<'a>(pub &'a [u8]);

impl<'a> Attrs<'a> {
    /// The type and payload of each attribute. Stops at a malformed one.
    pub fn iter(self) -> impl Iterator<Item = (u16, &'a [u8])> {
        let mut rest = self.0;
        std::iter::from_fn(move || {
            let &[a, b, c, d, ..] = rest else { return None };
            let len = usize::from(u16::from_ne_bytes([a, b]));
            let payload = rest.get(HEADER..len)?;
            rest = rest.get(len.next_multiple_of(4)..).unwrap_or_default();
            Some((u16::from_ne_bytes([c, d]) & NLA_TYPE_MASK, payload))
        })
    }

    pub fn get(self, kind: u16) -> Option<&'a [u8]> {
        self.iter().find(|(found, _)| *found == kind).map(|(_, payload)| payload)
    }

    /// Empty if absent.
    pub fn nested(self, kind: u16) -> Self {
        Self(self.get(kind).unwrap_or_default())
    }

    /// The entries of a nested list, whatever their types.
    pub fn items(self, kind: u16) -> impl Iterator<Item = Attrs<'a>> {
        self.nested(kind).iter().map(|(_, item)| Attrs(item))
    }

    /// The first `N` bytes of a payload.
    pub fn array<const N: usize>(self, kind: u16) -> Option<[u8; N]> {
        self.get(kind)?.first_chunk().copied()
    }

    pub fn u8(self, kind: u16) -> Option<u8> {
        self.array(kind).map(u8::from_ne_bytes)
    }

    pub fn be16(self, kind: u16) -> Option<u16> {
        self.array(kind).map(u16::from_be_bytes)
    }

    pub fn be32(self, kind: u16) -> Option<u32> {
        self.array(kind).map(u32::from_be_bytes)
    }

    pub fn be64(self, kind: u16) -> Option<u64> {
        self.array(kind).map(u64::from_be_bytes)
    }

    pub fn ne16(self, kind: u16) -> Option<u16> {
        self.array(kind).map(u16::from_ne_bytes)
    }

    pub fn ne32(self, kind: u16) -> Option<u32> {
        self.array(kind).map(u32::from_ne_bytes)
    }

    pub fn text(self, kind: u16) -> Option<Cow<'a, str>> {
        self.get(kind).map(until_nul)
    }

    /// The comment in an nftables userdata attribute: records of type, length and value.
    pub(crate) fn comment(self, kind: u16) -> Option<Box<str>> {
        const COMMENT: u8 = 0;
        let mut rest = self.get(kind)?;
        while let [record, len, tail @ ..] = rest {
            let (value, after) = tail.split_at_checked(usize::from(*len))?;
            if *record == COMMENT {
                return Some(until_nul(value).into());
            }
            rest = after;
        }
        None
    }
}

/// A C string that may lack its NUL.
pub(crate) fn until_nul(bytes: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(CStr::from_bytes_until_nul(bytes).map_or(bytes, CStr::to_bytes))
}

/// Attributes to send.
#[derive(Default)]
pub struct AttrsBuilder(pub Vec<u8>);

impl AttrsBuilder {
    pub fn bytes(self, kind: u16, payload: &[u8]) -> Self {
        let mut out = self.0;
        out.extend(((HEADER + payload.len()) as u16).to_ne_bytes());
        out.extend(kind.to_ne_bytes());
        out.extend(payload);
        out.resize(out.len().next_multiple_of(4), 0);
        Self(out)
    }

    pub fn text(self, kind: u16, text: &str) -> Self {
        self.bytes(kind, &[text.as_bytes(), &[0]].concat())
    }

    pub fn be32(self, kind: u16, value: u32) -> Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    pub fn nested(self, kind: u16, inner: Self) -> Self {
        self.bytes(kind | NLA_F_NESTED, &inner.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_was_built() {
        let built =
            AttrsBuilder::default().text(1, "nat").nested(4, AttrsBuilder::default().be32(2, 7));
        let attrs = Attrs(&built.0);
        assert_eq!(attrs.text(1).as_deref(), Some("nat"));
        assert_eq!(attrs.nested(4).be32(2), Some(7));
        assert_eq!(attrs.be32(3), None);
    }

    #[test]
    fn stops_at_a_bad_length() {
        for len in [0u16, 3, 200] {
            let bytes = [&len.to_ne_bytes()[..], &[1, 0, 0, 0, 0, 0]].concat();
            assert_eq!(Attrs(&bytes).iter().count(), 0, "length {len}");
        }
    }

    #[test]
    fn finds_the_comment_among_other_userdata() {
        let built =
            AttrsBuilder::default().bytes(7, b"\x01\x02ab\x00\x03hi\0").bytes(8, b"\x00\x09x");
        assert_eq!(Attrs(&built.0).comment(7).as_deref(), Some("hi"));
        assert_eq!(Attrs(&built.0).comment(8), None);
    }
}
