//! How much of a payload is DNS (RFC 1035, section 4).
//!
//! Any program can use port 53. What is shown, stored or anonymized as DNS goes by this one walk, so other payload
//! is kept nowhere, and a message means the same after it has been cut.

use super::field::word;

const HEADER: usize = 12;
const MAX_NAME: usize = 255;
/// A record's type, class, time to live and length.
const FIXED: usize = 10;

const IS_RESPONSE: u16 = 0x8000;
const RESERVED: u16 = 0x0040;
/// QUERY, IQUERY, STATUS, NOTIFY (RFC 1996) and UPDATE (RFC 2136).
const OPCODES: [u16; 5] = [0, 1, 2, 4, 5];

const IN: u16 = 1;
/// IN, CH, HS, NONE and ANY.
const CLASSES: [u16; 5] = [IN, 3, 4, 254, 255];

pub(super) const A: u16 = 1;
const NS: u16 = 2;
const CNAME: u16 = 5;
const PTR: u16 = 12;
pub(super) const AAAA: u16 = 28;
/// Its class is a size (RFC 6891).
const OPT: u16 = 41;

pub(super) struct ResourceRecord<'a> {
    pub kind: u16,
    pub data: &'a [u8],
    end: usize,
}

/// Where the last whole and valid part of a message ends. `None` if the bytes do not begin with one.
pub(super) fn valid_length(bytes: &[u8]) -> Option<usize> {
    let flags = word(bytes, 2)?;
    if flags & RESERVED != 0 || !OPCODES.contains(&(flags >> 11 & 0xf)) {
        return None;
    }
    let count =
        usize::from(word(bytes, 6)?) + usize::from(word(bytes, 8)?) + usize::from(word(bytes, 10)?);
    let walk =
        |start| records(bytes, start).take(count).fold((0, start), |(n, _), it| (n + 1, it.end));
    match word(bytes, 4)? {
        1 => Some(walk(question_end(bytes, |_| ())?).1),
        // A server may refuse without repeating the question. A header alone proves little, so all must add up.
        0 if flags & IS_RESPONSE != 0 && walk(HEADER) == (count, bytes.len()) => Some(bytes.len()),
        _ => None,
    }
}

pub(super) fn question_end(bytes: &[u8], label: impl FnMut(&[u8])) -> Option<usize> {
    let at = name_end(bytes, HEADER, label)?;
    is_class(word(bytes, at + 2)?).then_some(at + 4)
}

/// The records from this place on, up to one that is cut short or malformed.
pub(super) fn records(bytes: &[u8], start: usize) -> impl Iterator<Item = ResourceRecord<'_>> {
    std::iter::successors(record(bytes, start), |before| record(bytes, before.end))
}

fn record(bytes: &[u8], at: usize) -> Option<ResourceRecord<'_>> {
    let fixed = name_end(bytes, at, |_| ())?;
    let (kind, class, start) = (word(bytes, fixed)?, word(bytes, fixed + 2)?, fixed + FIXED);
    let end = start + usize::from(word(bytes, fixed + 8)?);
    let data = bytes.get(start..end)?;
    let is_valid = match (kind, class) {
        (OPT, _) => true,
        (A, IN) => data.len() == 4,
        (AAAA, IN) => data.len() == 16,
        (NS | CNAME | PTR, IN) => name_end(bytes, start, |_| ()) == Some(end),
        _ => is_class(class),
    };
    is_valid.then_some(ResourceRecord { kind, data, end })
}

/// Multicast DNS has a flag in the highest bit (RFC 6762).
fn is_class(class: u16) -> bool {
    CLASSES.contains(&(class & 0x7fff))
}

/// A compression pointer ends a name. It has to lead to an earlier one, and is not followed.
fn name_end(bytes: &[u8], start: usize, mut label: impl FnMut(&[u8])) -> Option<usize> {
    let mut at = start;
    while at - start < MAX_NAME {
        match usize::from(*bytes.get(at)?) {
            0 => return Some(at + 1),
            0xc0.. => {
                let to = usize::from(word(bytes, at)? & 0x3fff);
                return (HEADER..start).contains(&to).then_some(at + 2);
            }
            0x40.. => return None,
            length => {
                label(bytes.get(at + 1..at + 1 + length)?);
                at += 1 + length;
            }
        }
    }
    None
}
