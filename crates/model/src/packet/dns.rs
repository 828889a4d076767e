//! The part of a DNS message that tells what was asked and what came back (RFC 1035).

use std::{fmt, net::IpAddr};

use serde::{Serialize, Serializer};

use super::{
    dns_parts::{DnsContent, IS_RESPONSE, dns_labels, dns_parts},
    field::word,
};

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

impl RecordType {
    pub const A: Self = Self(1);
    pub const AAAA: Self = Self(28);

    pub fn is_address(self) -> bool {
        matches!(self, Self::A | Self::AAAA)
    }
}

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

    /// `None` unless the bytes begin with a message that has a question.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut parts = dns_parts(bytes)?;
        let question = parts.next().filter(|it| matches!(it.content, DnsContent::Question))?;
        let word = |at| word(bytes, at);
        let flags = word(2)?;
        let mut name = String::new();
        dns_labels(bytes, question.name.start)
            .for_each(|label| push_label(&mut name, &bytes[label]));
        let answers = parts.take(word(6)?.into()).filter_map(|record| match record.content {
            DnsContent::Address(address) => Some(address),
            _ => None,
        });
        Some(Self {
            id: word(0)?,
            name: if name.is_empty() { ".".to_owned() } else { name },
            kind: RecordType(word(question.name.end)?),
            rcode: (flags & IS_RESPONSE != 0).then_some(Rcode(flags as u8 & 0xf)),
            truncated: flags & 0x0200 != 0,
            has_sequel: false,
            answers: answers.collect(),
        })
    }

    pub fn is_query(&self) -> bool {
        self.rcode.is_none()
    }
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
