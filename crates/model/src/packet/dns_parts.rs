//! The one walk over a DNS message (RFC 1035, section 4). It yields the question and the records, each with its
//! offsets, up to the first that is cut short or malformed.
//!
//! Any program can use port 53. What is shown, stored or anonymized as DNS all goes by this walk, so other payload
//! is kept nowhere, and a message means the same after it has been cut. A probe keeps only the start of a long
//! message, which the DNS crates refuse to read.

use std::{iter::successors, ops::Range};

use super::field::word;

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
    pub name: DnsName,
    /// A record's RDATA. It ends where the part does, and is empty in the question.
    pub data: Range<usize>,
    pub content: DnsContent,
}

pub enum DnsContent {
    Question,
    /// Of an A or AAAA record.
    Address,
    /// One or two names. The rest of the data is numbers.
    Names(DnsName, Option<DnsName>),
    EdnsOptions,
    /// Of another type, or not in the form of its own.
    Opaque,
}

#[derive(Clone, Copy)]
pub struct DnsName {
    start: usize,
    pub end: usize,
    /// It is not too long, and any compression pointer leads to an earlier name.
    is_valid: bool,
}

impl DnsName {
    fn at(bytes: &[u8], start: usize) -> Option<Self> {
        let last = labels(bytes, start).last().map_or(start, |label| label.end);
        let (end, is_valid) = match *bytes.get(last)? {
            0 => (last + 1, true),
            0xc0.. => (last + 2, (HEADER..start).contains(&(word(bytes, last)? & 0x3fff).into())),
            _ => return None,
        };
        Some(Self { start, end, is_valid: is_valid && last - start < MAX_NAME })
    }

    /// The text of each label. A compression pointer ends a name, and is not followed.
    pub fn labels(self, message: &[u8]) -> impl Iterator<Item = Range<usize>> {
        labels(message, self.start)
    }
}

fn labels(bytes: &[u8], start: usize) -> impl Iterator<Item = Range<usize>> {
    let label = |at: usize| match usize::from(*bytes.get(at)?) {
        length @ 1..0x40 => Some(at + 1..at + 1 + length),
        _ => None,
    };
    successors(label(start), move |before| label(before.end))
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
    let adds_up = || {
        records(HEADER).fold((0, HEADER), |(n, _), it| (n + 1, it.data.end)) == (count, bytes.len())
    };
    let question = match word(bytes, 4)? {
        1 => Some(question(bytes)?),
        // A server may refuse without repeating the question. A header alone proves little, so all must add up.
        0 if flags & IS_RESPONSE != 0 && adds_up() => None,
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
    let name = DnsName::at(bytes, HEADER).filter(|name| name.is_valid)?;
    let (data, content) = (name.end + 4..name.end + 4, DnsContent::Question);
    is_class(word(bytes, name.end + 2)?).then_some(DnsPart { name, data, content })
}

fn record(bytes: &[u8], at: usize) -> Option<DnsPart> {
    let name = DnsName::at(bytes, at).filter(|name| name.is_valid)?;
    let (kind, class) = (word(bytes, name.end)?, word(bytes, name.end + 2)?);
    let start = name.end + FIXED;
    let end = start + usize::from(word(bytes, start - 2)?);
    let content = content(kind, bytes.get(..end)?, start).unwrap_or(DnsContent::Opaque);
    let is_valid = match (kind, class) {
        (OPT, _) => true,
        (A | AAAA, IN) => matches!(content, DnsContent::Address),
        (NS | CNAME | PTR, IN) => matches!(content, DnsContent::Names(name, _) if name.is_valid),
        _ => is_class(class),
    };
    is_valid.then_some(DnsPart { name, data: start..end, content })
}

/// The record's data runs from `start` to the end of the bytes.
fn content(kind: u16, bytes: &[u8], start: usize) -> Option<DnsContent> {
    let last_name = |at, after| DnsName::at(bytes, at).filter(|it| it.end + after == bytes.len());
    Some(match (kind, bytes.len() - start) {
        (A, 4) | (AAAA, 16) => DnsContent::Address,
        (NS | CNAME | PTR, _) => DnsContent::Names(last_name(start, 0)?, None),
        (MX, _) => DnsContent::Names(last_name(start + 2, 0)?, None),
        (SRV, _) => DnsContent::Names(last_name(start + 6, 0)?, None),
        (SOA, _) => {
            let server = DnsName::at(bytes, start)?;
            DnsContent::Names(server, Some(last_name(server.end, 20)?))
        }
        (OPT, 0 | 4..) => DnsContent::EdnsOptions,
        _ => return None,
    })
}

/// Multicast DNS has a flag in the highest bit (RFC 6762).
fn is_class(class: u16) -> bool {
    CLASSES.contains(&(class & 0x7fff))
}
