//! DNS messages (RFC 1035), rewritten in place so that lengths and compression pointers hold.

use super::Anonymizer;

const HEADER: usize = 12;
const TYPE_AND_CLASS: usize = 4;
/// A record's type, class, time to live and length.
const FIXED: usize = 10;

const A: u16 = 1;
const NS: u16 = 2;
const CNAME: u16 = 5;
const SOA: u16 = 6;
/// Holds anything.
const NULL: u16 = 10;
const PTR: u16 = 12;
const MX: u16 = 15;
const AAAA: u16 = 28;
const SRV: u16 = 33;
const OPT: u16 = 41;
/// The EDNS option of RFC 7830.
const PADDING: u16 = 12;

fn word(bytes: &[u8], at: usize) -> Option<u16> {
    bytes.get(at..)?.first_chunk().copied().map(u16::from_be_bytes)
}

impl Anonymizer {
    /// Rewrites a message that `Headers::dns_messages` has found. `None` if a part of it is left as it was.
    pub(super) fn dns(&self, message: &mut [u8]) -> Option<()> {
        let mut at = HEADER;
        for _ in 0..word(message, 4)? {
            at = self.dns_name(message, at)? + TYPE_AND_CLASS;
        }
        while at < message.len() {
            at = self.dns_record(message, at)?;
        }
        Some(())
    }

    /// Returns where the record ends.
    fn dns_record(&self, message: &mut [u8], at: usize) -> Option<usize> {
        let fixed = self.dns_name(message, at)?;
        let (kind, length) = (word(message, fixed)?, word(message, fixed + 8)?);
        let end = fixed + FIXED + usize::from(length);
        let data = message.get_mut(fixed + FIXED..end)?;
        let size = data.len();
        let is_rewritten = match (kind, size) {
            (A, 4) | (AAAA, 16) => {
                self.address_bytes(data);
                true
            }
            (NS | CNAME | PTR, _) => self.dns_name(data, 0) == Some(size),
            (MX, _) => self.dns_name(data, 2) == Some(size),
            (SRV, _) => self.dns_name(data, 6) == Some(size),
            // Two names, and five numbers.
            (SOA, _) => (self.dns_name(data, 0).and_then(|at| self.dns_name(data, at)))
                .is_some_and(|at| at + 20 == size),
            (OPT, 0) => true,
            // Options hold the client's subnet, and cookies.
            (OPT, 4..) => {
                data.fill(0);
                data[..2].copy_from_slice(&PADDING.to_be_bytes());
                data[2..4].copy_from_slice(&(length - 4).to_be_bytes());
                true
            }
            _ => false,
        };
        if !is_rewritten {
            data.fill(0);
            message[fixed..fixed + 2].copy_from_slice(&NULL.to_be_bytes());
        }
        Some(end)
    }

    /// Returns where the name ends. What a pointer leads to is rewritten where it stands.
    fn dns_name(&self, bytes: &mut [u8], start: usize) -> Option<usize> {
        let (mut at, mut labels) = (start, Vec::new());
        let end = loop {
            match usize::from(*bytes.get(at)?) {
                0 => break at + 1,
                0xc0.. => break at + 2,
                0x40.. => return None,
                length => {
                    labels.push(bytes.get(at + 1..at + 1 + length)?);
                    at += 1 + length;
                }
            }
        };
        at = start;
        for label in self.labels(&labels) {
            bytes[at + 1..][..label.len()].copy_from_slice(label.as_bytes());
            at += 1 + label.len();
        }
        Some(end)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use tracer_model::packet::Dns;

    use super::*;
    use crate::anonymize::keyed;

    /// An answer with a name or an address in each kind of record.
    pub(crate) fn answer() -> Vec<u8> {
        let record = |kind: u16, data: &[u8]| {
            let length = (data.len() as u16).to_be_bytes();
            [&[0xc0, 12][..], &kind.to_be_bytes(), &[0, 1, 0, 0, 0, 30], &length, data].concat()
        };
        [
            b"\x12\x34\x81\x80\0\x01\0\x04\0\x01\0\x01\x06secret\x03svc\0\0\x01\0\x01".to_vec(),
            record(CNAME, b"\x07secret2\xc0\x0c"),
            record(16, b"\x06secret"),
            record(SRV, b"\0\0\0\0\0\x50\x06secret\0"),
            record(A, &[10, 20, 30, 40]),
            record(SOA, &[&b"\x06secret\0\x06secret\0"[..], &[1; 20]].concat()),
            record(OPT, &[0, 8, 0, 8, 0, 1, 32, 0, 10, 20, 30, 40]),
        ]
        .concat()
    }

    #[test]
    fn a_whole_message_keeps_its_length_and_its_meaning() {
        let (it, mut message) = (keyed(1), answer());
        assert_eq!(it.dns(&mut message), Some(()));
        let dns = Dns::parse(&message).unwrap();
        assert_eq!(dns.name, it.name("secret.svc"));
        assert_eq!(dns.answers, [it.address([10, 20, 30, 40].into())]);
    }
}
