//! DNS messages (RFC 1035), rewritten in place so that lengths and compression pointers hold.

use tracer_model::packet::{DnsContent, DnsPart, dns_labels, dns_parts};

use super::Anonymizer;

/// The type of record that may hold anything.
const NULL: u16 = 10;
/// The EDNS option of RFC 7830.
const PADDING: u16 = 12;

impl Anonymizer {
    /// Rewrites a message that `Headers::dns_messages` has found. `None` if any of it would be left as it was.
    pub(super) fn dns(&self, message: &mut [u8]) -> Option<()> {
        let parts: Vec<_> = dns_parts(message)?.collect();
        if parts.last().is_some_and(|last| last.data.end != message.len()) {
            return None;
        }
        for DnsPart { name, data, content } in parts {
            self.dns_name(message, name.start);
            match content {
                DnsContent::Question => {}
                DnsContent::Address(_) => self.address_bytes(&mut message[data]),
                DnsContent::Names(first, second) => {
                    [first].into_iter().chain(second).for_each(|it| self.dns_name(message, it));
                }
                // Options hold the client's subnet, and cookies.
                DnsContent::EdnsOptions => {
                    if let Some((header, rest)) = message[data].split_first_chunk_mut::<4>() {
                        let fields = [PADDING, rest.len() as u16].map(u16::to_be_bytes);
                        header.copy_from_slice(fields.as_flattened());
                        rest.fill(0);
                    }
                }
                DnsContent::Opaque => {
                    message[data].fill(0);
                    message[name.end..][..2].copy_from_slice(&NULL.to_be_bytes());
                }
            }
        }
        Some(())
    }

    /// What a compression pointer leads to is rewritten where it stands.
    fn dns_name(&self, message: &mut [u8], start: usize) {
        let ranges: Vec<_> = dns_labels(message, start).collect();
        let labels: Vec<_> = ranges.iter().map(|range| &message[range.clone()]).collect();
        for (range, label) in ranges.iter().zip(self.labels(&labels)) {
            message[range.clone()].copy_from_slice(label.as_bytes());
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use tracer_model::packet::Dns;

    use crate::anonymize::keyed;

    const A: u16 = 1;
    const CNAME: u16 = 5;
    const SOA: u16 = 6;
    const SRV: u16 = 33;
    const OPT: u16 = 41;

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
        assert_eq!(it.dns(&mut [&message[..], b"secret"].concat()), None);
        assert_eq!(it.dns(&mut message), Some(()));
        let dns = Dns::parse(&message).unwrap();
        assert_eq!(dns.name, it.name("secret.svc"));
        assert_eq!(dns.answers, [it.address([10, 20, 30, 40].into())]);
    }
}
