//! The part of a DNS message that tells what was asked and what came back (RFC 1035).
//!
//! A probe keeps only the start of a long message, so this reads as far as the bytes go, which the DNS
//! crates do not.

use std::{fmt, net::IpAddr};

use serde::{Serialize, Serializer};

use super::field;

const HEADER: usize = 12;
const MAX_NAME: usize = 255;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Dns {
    pub id: u16,
    /// The question. Bytes that are not printable ASCII appear as `\DDD`, as in a zone file.
    pub name: String,
    #[serde(rename = "type")]
    pub kind: RecordType,
    /// None in a query.
    pub rcode: Option<Rcode>,
    pub answers: Vec<IpAddr>,
    /// The answer did not fit, and has to be asked for over TCP.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub truncated: bool,
    /// Further messages follow it in its TCP segment.
    #[serde(skip)]
    pub has_sequel: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RecordType(pub u16);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rcode(pub u8);

impl Rcode {
    pub const NOERROR: Self = Self(0);
    pub const FORMERR: Self = Self(1);
    pub const SERVFAIL: Self = Self(2);
    pub const NXDOMAIN: Self = Self(3);
    pub const REFUSED: Self = Self(5);

    /// That a name does not exist is an answer like any other.
    pub fn is_failure(self) -> bool {
        self != Self::NOERROR && self != Self::NXDOMAIN
    }
}

impl Dns {
    pub const PORT: u16 = 53;

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let word = |at| field(bytes, at).map(u16::from_be_bytes);
        let flags = word(2)?;
        if word(4)? != 1 {
            return None;
        }
        let mut name = String::new();
        let mut at = skip_name(bytes, HEADER, |label| push_label(&mut name, label))?;
        let mut dns = Self {
            id: word(0)?,
            name: if name.is_empty() { ".".to_owned() } else { name },
            kind: RecordType(word(at)?),
            rcode: (flags & 0x8000 != 0).then_some(Rcode(flags as u8 & 0xf)),
            truncated: flags & 0x0200 != 0,
            has_sequel: false,
            answers: Vec::new(),
        };
        at += 4;
        for _ in 0..word(6)? {
            let Some(fixed) = skip_name(bytes, at, |_| ()) else { break };
            let (Some(kind), Some(length)) = (word(fixed), word(fixed + 8)) else { break };
            let data = fixed + 10;
            dns.answers.extend(match (kind, length) {
                (1, 4) => field::<4>(bytes, data).map(IpAddr::from),
                (28, 16) => field::<16>(bytes, data).map(IpAddr::from),
                _ => None,
            });
            at = data + usize::from(length);
        }
        Some(dns)
    }

    pub fn is_query(&self) -> bool {
        self.rcode.is_none()
    }
}

/// Where a name ends. A compression pointer ends it and is not followed; a question has none.
fn skip_name(bytes: &[u8], start: usize, mut label: impl FnMut(&[u8])) -> Option<usize> {
    let mut at = start;
    while at - start < MAX_NAME {
        match usize::from(*bytes.get(at)?) {
            0 => return Some(at + 1),
            0xc0.. => return Some(at + 2),
            0x40.. => return None,
            length => {
                label(bytes.get(at + 1..at + 1 + length)?);
                at += 1 + length;
            }
        }
    }
    None
}

fn push_label(name: &mut String, label: &[u8]) {
    if !name.is_empty() {
        name.push('.');
    }
    for &byte in label {
        if byte.is_ascii_graphic() && byte != b'.' && byte != b'\\' {
            name.push(byte.into());
        } else {
            name.push_str(&format!("\\{byte:03}"));
        }
    }
}

impl fmt::Display for RecordType {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self.0 {
            1 => "A",
            2 => "NS",
            5 => "CNAME",
            6 => "SOA",
            12 => "PTR",
            15 => "MX",
            16 => "TXT",
            28 => "AAAA",
            33 => "SRV",
            65 => "HTTPS",
            255 => "ANY",
            number => return write!(out, "TYPE{number}"),
        })
    }
}

impl fmt::Display for Rcode {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        const NAMES: [&str; 6] =
            ["NOERROR", "FORMERR", "SERVFAIL", "NXDOMAIN", "NOTIMP", "REFUSED"];
        match NAMES.get(usize::from(self.0)) {
            Some(name) => out.write_str(name),
            None => write!(out, "RCODE{}", self.0),
        }
    }
}

impl Serialize for RecordType {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl Serialize for Rcode {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl fmt::Display for Dns {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.name)?;
        let Some(rcode) = &self.rcode else { return f.write_str("?") };
        write!(f, ": {rcode}{}", if self.truncated { ", truncated" } else { "" })?;
        self.answers.iter().try_for_each(|answer| write!(f, " {answer}"))
    }
}
