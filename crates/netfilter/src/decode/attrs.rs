//! Netlink attributes, read in place: a large ruleset has millions of them.

use std::borrow::Cow;

use super::raw::Raw;

const HEADER: usize = 4;
const TYPE_MASK: u16 = 0x3fff;

/// Iterates over the type and payload of each attribute, and stops at a malformed one.
#[derive(Clone, Copy)]
pub(crate) struct List<'a>(pub &'a [u8]);

impl<'a> Iterator for List<'a> {
    type Item = (u16, &'a [u8]);

    fn next(&mut self) -> Option<Self::Item> {
        let &[a, b, c, d, ..] = self.0 else { return None };
        let len = usize::from(u16::from_ne_bytes([a, b]));
        let payload = self.0.get(HEADER..len)?;
        self.0 = self.0.get(len.next_multiple_of(4)..).unwrap_or_default();
        Some((u16::from_ne_bytes([c, d]) & TYPE_MASK, payload))
    }
}

/// Attributes by type. Netfilter's integers are big-endian.
#[derive(Clone, Copy)]
pub(crate) struct Attrs<'a>(pub &'a [u8]);

impl<'a> Attrs<'a> {
    pub(crate) fn get(self, kind: u16) -> Option<&'a [u8]> {
        List(self.0).find(|(found, _)| *found == kind).map(|(_, payload)| payload)
    }

    /// Empty if absent.
    pub(crate) fn nested(self, kind: u16) -> Self {
        Self(self.get(kind).unwrap_or_default())
    }

    pub(crate) fn items(self, kind: u16) -> impl Iterator<Item = Attrs<'a>> {
        List(self.nested(kind).0).map(|(_, item)| Attrs(item))
    }

    pub(crate) fn u8(self, kind: u16) -> Option<u8> {
        self.get(kind)?.first().copied()
    }

    pub(crate) fn u16(self, kind: u16) -> Option<u16> {
        Some(u16::from_be_bytes(*self.get(kind)?.first_chunk()?))
    }

    pub(crate) fn u32(self, kind: u16) -> Option<u32> {
        Some(u32::from_be_bytes(*self.get(kind)?.first_chunk()?))
    }

    pub(crate) fn u64(self, kind: u16) -> Option<u64> {
        Some(u64::from_be_bytes(*self.get(kind)?.first_chunk()?))
    }

    pub(crate) fn text(self, kind: u16) -> Option<Cow<'a, str>> {
        self.get(kind).map(|bytes| Raw(bytes).text(0, bytes.len()))
    }

    /// The comment in an nftables userdata attribute: records of type, length and value.
    pub(crate) fn comment(self, kind: u16) -> Option<Box<str>> {
        const COMMENT: u8 = 0;
        let mut rest = self.get(kind)?;
        while let [record, len, tail @ ..] = rest {
            let (value, after) = tail.split_at_checked(usize::from(*len))?;
            if *record == COMMENT {
                return Some(Raw(value).text(0, value.len()).into());
            }
            rest = after;
        }
        None
    }
}

/// Attributes to send.
#[derive(Default)]
pub(crate) struct Builder(pub Vec<u8>);

impl Builder {
    pub(crate) fn bytes(self, kind: u16, payload: &[u8]) -> Self {
        let mut out = self.0;
        out.extend(((HEADER + payload.len()) as u16).to_ne_bytes());
        out.extend(kind.to_ne_bytes());
        out.extend(payload);
        out.resize(out.len().next_multiple_of(4), 0);
        Self(out)
    }

    pub(crate) fn text(self, kind: u16, text: &str) -> Self {
        self.bytes(kind, &[text.as_bytes(), &[0]].concat())
    }

    pub(crate) fn u32(self, kind: u16, value: u32) -> Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    pub(crate) fn nested(self, kind: u16, inner: Self) -> Self {
        self.bytes(kind | libc::NLA_F_NESTED as u16, &inner.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_was_built() {
        let built = Builder::default().text(1, "nat").nested(4, Builder::default().u32(2, 7));
        let attrs = Attrs(&built.0);
        assert_eq!(attrs.text(1).as_deref(), Some("nat"));
        assert_eq!(attrs.nested(4).u32(2), Some(7));
        assert_eq!(attrs.u32(3), None);
    }

    #[test]
    fn stops_at_a_bad_length() {
        for len in [0u16, 3, 200] {
            let bytes = [&len.to_ne_bytes()[..], &[1, 0, 0, 0, 0, 0]].concat();
            assert_eq!(List(&bytes).count(), 0, "length {len}");
        }
    }

    #[test]
    fn finds_the_comment_among_other_userdata() {
        let built = Builder::default().bytes(7, b"\x01\x02ab\x00\x03hi\0").bytes(8, b"\x00\x09x");
        assert_eq!(Attrs(&built.0).comment(7).as_deref(), Some("hi"));
        assert_eq!(Attrs(&built.0).comment(8), None);
    }
}
