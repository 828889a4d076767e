//! The one walk over a DNS message (RFC 1035, section 4). It yields the question and the records, each with its
//! offsets, up to the first that is cut short or malformed.
//!
//! Any program can use port 53. What is shown, stored or anonymized as DNS all goes by this walk, so other payload
//! is kept nowhere, and a message means the same after it has been cut. A probe keeps only the start of a long
//! message, which the DNS crates refuse to read.

use std::{iter::successors, net::IpAddr, ops::Range};

use super::field::{field, word};

const HEADER: usize = 12;
const MAX_NAME: usize = 255;
/// A record's TYPE, CLASS, TTL and RDLENGTH.
const FIXED: usize = 10;

pub(super) const IS_RESPONSE: u16 = 0x8000;
const RESERVED: u16 = 0x0040;
/// QUERY, IQUERY, STATUS, NOTIFY (RFC 1996) and UPDATE (RFC 2136).
const OPCODES: [u16; 5] = [0, 1, 2, 4, 5];

const IN: u16 = 1;
/// IN, CH, HS, NONE and ANY.
const CLASSES: [u16; 5] = [IN, 3, 4, 254, 255];

const A: u16 = 1;
const NS: u16 = 2;
const CNAME: u16 = 5;
const SOA: u16 = 6;
const PTR: u16 = 12;
const MX: u16 = 15;
const AAAA: u16 = 28;
const SRV: u16 = 33;
/// Its class is a size (RFC 6891).
const OPT: u16 = 41;

/// The question, or a resource record.
pub struct DnsPart {
    /// Its TYPE follows.
    pub name: Range<usize>,
    /// A record's RDATA. It ends where the part does, and is empty in the question.
    pub data: Range<usize>,
    pub content: DnsContent,
}

pub enum DnsContent {
    Question,
    Address(IpAddr),
    /// Where its one or two names start. The rest of the data is numbers.
    Names(usize, Option<usize>),
    EdnsOptions,
    /// Of another type, or not in the form of its own.
    Opaque,
}

/// `None` if the bytes do not begin with a DNS message.
pub fn dns_parts(bytes: &[u8]) -> Option<impl Iterator<Item = DnsPart>> {
    let flags = word(bytes, 2)?;
    if flags & RESERVED != 0 || !OPCODES.contains(&(flags >> 11 & 0xf)) {
        return None;
    }
    let count =
        [6, 8, 10].into_iter().map(|at| word(bytes, at).map(usize::from)).sum::<Option<_>>()?;
    let records =
        |start| successors(record(bytes, start), |it| record(bytes, it.data.end)).take(count);
    let walk = || records(HEADER).fold((0, HEADER), |(n, _), it| (n + 1, it.data.end));
    let question = match word(bytes, 4)? {
        1 => Some(question(bytes)?),
        // A server may refuse without repeating the question. A header alone proves little, so all must add up.
        0 if flags & IS_RESPONSE != 0 && walk() == (count, bytes.len()) => None,
        _ => return None,
    };
    let start = question.as_ref().map_or(HEADER, |it| it.data.end);
    Some(question.into_iter().chain(records(start)))
}

/// How many of the bytes are DNS.
pub(super) fn valid_length(bytes: &[u8]) -> Option<usize> {
    Some(dns_parts(bytes)?.last().map_or(HEADER, |part| part.data.end))
}

fn question(bytes: &[u8]) -> Option<DnsPart> {
    let (at, true) = name_end(bytes, HEADER)? else { return None };
    let part = DnsPart { name: HEADER..at, data: at + 4..at + 4, content: DnsContent::Question };
    is_class(word(bytes, at + 2)?).then_some(part)
}

fn record(bytes: &[u8], at: usize) -> Option<DnsPart> {
    let (fixed, true) = name_end(bytes, at)? else { return None };
    let (kind, class, start) = (word(bytes, fixed)?, word(bytes, fixed + 2)?, fixed + FIXED);
    let end = start + usize::from(word(bytes, fixed + 8)?);
    let content = content(kind, bytes.get(..end)?, start).unwrap_or(DnsContent::Opaque);
    let is_valid = match (kind, class) {
        (OPT, _) => true,
        (A | AAAA, IN) => matches!(content, DnsContent::Address(_)),
        (NS | CNAME | PTR, IN) => name_end(bytes, start) == Some((end, true)),
        _ => is_class(class),
    };
    is_valid.then_some(DnsPart { name: at..fixed, data: start..end, content })
}

/// The record's data runs from `start` to the end of the bytes.
fn content(kind: u16, bytes: &[u8], start: usize) -> Option<DnsContent> {
    let last_name = |at, after| (name_end(bytes, at)?.0 + after == bytes.len()).then_some(at);
    Some(match (kind, bytes.len() - start) {
        (A, 4) => DnsContent::Address(field::<4>(bytes, start)?.into()),
        (AAAA, 16) => DnsContent::Address(field::<16>(bytes, start)?.into()),
        (NS | CNAME | PTR, _) => DnsContent::Names(last_name(start, 0)?, None),
        (MX, _) => DnsContent::Names(last_name(start + 2, 0)?, None),
        (SRV, _) => DnsContent::Names(last_name(start + 6, 0)?, None),
        (SOA, _) => DnsContent::Names(start, Some(last_name(name_end(bytes, start)?.0, 20)?)),
        (OPT, 0 | 4..) => DnsContent::EdnsOptions,
        _ => return None,
    })
}

/// Where a name ends, and whether it is valid: not too long, and with no pointer but to an earlier name.
fn name_end(bytes: &[u8], start: usize) -> Option<(usize, bool)> {
    let last = dns_labels(bytes, start).last().map_or(start, |label| label.end);
    let (end, is_valid) = match *bytes.get(last)? {
        0 => (last + 1, true),
        0xc0.. => (last + 2, (HEADER..start).contains(&(word(bytes, last)? & 0x3fff).into())),
        _ => return None,
    };
    Some((end, is_valid && last - start < MAX_NAME))
}

/// The text of each label of a part's name. A compression pointer ends a name, and is not followed.
pub fn dns_labels(bytes: &[u8], start: usize) -> impl Iterator<Item = Range<usize>> {
    let length = |at: usize| bytes.get(at).filter(|it| (1..0x40).contains(*it));
    let text = move |at| Some(at + 1..at + 1 + usize::from(*length(at)?));
    successors(text(start), move |before| text(before.end))
}

/// Multicast DNS has a flag in the highest bit (RFC 6762).
fn is_class(class: u16) -> bool {
    CLASSES.contains(&(class & 0x7fff))
}
