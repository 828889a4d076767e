//! DNS messages (RFC 1035), rewritten in place so that lengths and compression pointers hold.

use super::Anonymizer;

const HEADER: usize = 12;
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

pub(super) fn word(bytes: &[u8], at: usize) -> Option<u16> {
    bytes.get(at..)?.first_chunk().copied().map(u16::from_be_bytes)
}

fn record_count(message: &[u8]) -> usize {
    [6, 8, 10].into_iter().filter_map(|at| word(message, at)).map(usize::from).sum()
}

/// Why a walk through a message stopped.
enum Stop {
    /// The next byte that it needs is at this place, which is not there.
    Needs(usize),
    Malformed,
}

/// Whether its parts add up to exactly this length, as far as its bytes go. They have to reach the question's type.
fn is_well_formed(message: &[u8], length: usize) -> bool {
    /// An opcode other than a query's, and the bit that is reserved.
    const NEVER_SET: u16 = 0x7840;
    const CLASSES: [u16; 3] = [1, 3, 255];
    let (Some(flags), Some(1), Ok(name_end)) =
        (word(message, 2), word(message, 4), skip_name(message, HEADER))
    else {
        return false;
    };
    let has_class = word(message, name_end + 2).is_none_or(|class| CLASSES.contains(&class));
    if flags & NEVER_SET != 0 || word(message, name_end).is_none() || !has_class {
        return false;
    }
    let end = (0..record_count(message)).try_fold(name_end + 4, |at, _| {
        let data = skip_name(message, at)? + FIXED;
        Ok(data + usize::from(word(message, data - 2).ok_or(Stop::Needs(data - 1))?))
    });
    match end {
        Ok(end) => end == length,
        Err(Stop::Needs(place)) => place < length,
        Err(Stop::Malformed) => false,
    }
}

fn skip_name(message: &[u8], mut at: usize) -> Result<usize, Stop> {
    loop {
        match usize::from(*message.get(at).ok_or(Stop::Needs(at))?) {
            0 => return Ok(at + 1),
            // A pointer leads back to an earlier name.
            0xc0.. => {
                let to = usize::from(word(message, at).ok_or(Stop::Needs(at + 1))? & 0x3fff);
                return if (HEADER..at).contains(&to) { Ok(at + 2) } else { Err(Stop::Malformed) };
            }
            0x40.. => return Err(Stop::Malformed),
            length => at += 1 + length,
        }
    }
}

impl Anonymizer {
    /// Returns how many bytes are now safe to keep: the question and each whole record, or none of what is no DNS
    /// message. `length` is the message's before it was cut.
    pub(super) fn dns(&self, message: &mut [u8], length: usize) -> usize {
        let kept = message.len().min(length);
        let message = &mut message[..kept];
        let Some(name_end) =
            is_well_formed(message, length).then(|| self.dns_name(message, HEADER)).flatten()
        else {
            return 0;
        };
        let mut safe = message.len().min(name_end + 4);
        for _ in 0..record_count(message) {
            let Some(end) = self.dns_record(message, safe) else { break };
            safe = end;
        }
        safe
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
        assert_eq!(it.dns(&mut message, answer().len()), message.len());
        let dns = Dns::parse(&message).unwrap();
        assert_eq!(dns.name, it.name("secret.svc"));
        assert_eq!(dns.answers, [it.address([10, 20, 30, 40].into())]);
    }

    #[test]
    fn nothing_is_kept_of_what_only_resembles_a_message() {
        let query = b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0\x03svc\0\0\x01\0\x01";
        let changed = |at: usize, byte| [&query[..at], &[byte], &query[at + 1..]].concat();
        let kept = |message: &[u8]| keyed(1).dns(&mut message.to_vec(), message.len());
        assert_eq!(kept(query), query.len());
        for (what, message) in [
            ("a secret", b"key=\0\x01secret\0pass and more".to_vec()),
            ("bytes after its end", [&query[..], b"secret"].concat()),
            ("a record that is not there", changed(7, 1)),
            ("an opcode", changed(2, 0x21)),
            ("a class", changed(20, b'x')),
            ("half a question", query[..19].to_vec()),
        ] {
            assert_eq!(kept(&message), 0, "{what}");
        }
    }

    #[test]
    fn nothing_is_left_wherever_it_is_cut() {
        for length in 0..=answer().len() {
            let mut message = answer()[..length].to_vec();
            let was_dns = Dns::parse(&message).is_some();
            let safe = keyed(1).dns(&mut message, answer().len());
            let kept = &message[..safe];
            assert!(!kept.windows(3).any(|it| it == b"sec" || it == [10, 20, 30]), "{length}");
            assert_eq!(Dns::parse(kept).is_some(), was_dns, "{length}");
        }
    }
}
