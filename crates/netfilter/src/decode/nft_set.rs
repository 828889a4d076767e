//! Decodes nftables sets and their elements.

use super::nft_attr as attr;
use super::nft_scope::TableScope;
use crate::{
    abi,
    attrs::Attrs,
    model::{Element, Handle, Set, Word},
};

/// nft's number for the key type of `numgen`'s maps.
const TYPE_INTEGER: u32 = 4;

pub(super) fn set(table: Handle, set: Attrs<'_>) -> Option<Set> {
    let flags = set.be32(attr::SET_FLAGS).unwrap_or(0).cast_signed();
    Some(Set {
        name: set.text(attr::SET_NAME)?.into_owned(),
        identity: (table, Handle(set.be64(attr::SET_HANDLE)?)),
        anonymous: flags & abi::NFT_SET_ANONYMOUS != 0,
        intervals: flags & abi::NFT_SET_INTERVAL != 0,
        volatile: flags & (abi::NFT_SET_EVAL | abi::NFT_SET_TIMEOUT) != 0,
        key_len: set.be32(attr::SET_KEY_LEN)? as usize,
        numbered: set.nested(attr::SET_DESCRIPTION).be32(attr::DESCRIPTION_SIZE).filter(|_| {
            flags == abi::NFT_SET_ANONYMOUS | abi::NFT_SET_CONSTANT | abi::NFT_SET_MAP
                && set.be32(attr::SET_KEY_TYPE) == Some(TYPE_INTEGER)
        }),
        elements: Vec::new(),
    })
}

/// An element as the kernel lists it. An interval over one field comes as two of these: its first
/// key, and the key after its last.
pub(super) struct Edge {
    element: Element,
    ends_interval: bool,
}

pub(super) fn edge(table: &TableScope, element: Attrs<'_>) -> Edge {
    let value = |kind| element.nested(kind).get(attr::DATA_VALUE).map(Box::from);
    let flags = element.be32(attr::ELEMENT_FLAGS).unwrap_or(0).cast_signed();
    Edge {
        element: Element {
            key: value(attr::ELEMENT_KEY).unwrap_or_default(),
            last: value(attr::ELEMENT_KEY_END),
            verdict: table.verdict(element.nested(attr::ELEMENT_DATA)),
            data: value(attr::ELEMENT_DATA),
            comment: element.comment(attr::ELEMENT_USERDATA),
        },
        ends_interval: flags & abi::NFT_SET_ELEM_INTERVAL_END != 0,
    }
}

/// Sorts the elements, and joins the two edges of each interval.
pub(super) fn elements(intervals: bool, mut edges: Vec<Edge>) -> Vec<Element> {
    edges.sort_unstable_by(|a, b| {
        a.element.key.cmp(&b.element.key).then(b.ends_interval.cmp(&a.ends_interval))
    });
    let mut elements = Vec::with_capacity(edges.len());
    let mut edges = edges.into_iter().peekable();
    while let Some(Edge { mut element, ends_interval }) = edges.next() {
        if ends_interval {
            continue;
        }
        if intervals && element.last.is_none() && !element.key.is_empty() {
            let next = edges.peek().map_or(0, |next| Word::new(&next.element.key).bits());
            element.last =
                Some(Word::from_bits(next.wrapping_sub(1), element.key.len()).bytes().into());
        }
        elements.push(element);
    }
    elements
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn joins_adjacent_and_open_intervals() {
        let edge = |key: u16, ends_interval| Edge {
            element: Element { key: key.to_be_bytes().into(), ..Element::default() },
            ends_interval,
        };
        let edges = [(900, false), (0, true), (256, false), (256, true), (80, false), (300, true)];
        let port = |bytes: &[u8]| Word::new(bytes).as_port();
        let ranges: Vec<_> = elements(true, edges.map(|(key, end)| edge(key, end)).into())
            .iter()
            .map(|element| (port(&element.key), port(element.last.as_ref().unwrap())))
            .collect();
        assert_eq!(ranges, [(80, 255), (256, 299), (900, 65535)]);
    }
}
