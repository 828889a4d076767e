//! A packet's bytes. Headers and DNS are rewritten in place, and whatever follows them is cut off.

mod checksum;
mod options;
#[cfg(test)]
mod tests;

use std::ops::Range;

use tracer_model::{
    net::{Mac, Proto},
    packet::{Headers, Ip, TunnelHeader},
};

use super::Anonymizer;

const UDP_HEADER: usize = 8;
const ICMP_HEADER: usize = 8;
const ICMP_REDIRECT: u8 = 5;

/// The layers that may yet follow. They are those that [`Headers`] reads.
#[derive(Clone, Copy)]
struct ExpectedLayers {
    /// Where a tunnel's inner packet starts, from the start of the present IP header.
    inner_at: Option<usize>,
    is_quoted: bool,
}

impl Anonymizer {
    pub(super) fn packet(&self, bytes: &[u8], inner_at: Option<u16>) -> Vec<u8> {
        let mut bytes = bytes.to_vec();
        let expected = ExpectedLayers { inner_at: inner_at.map(usize::from), is_quoted: false };
        let safe = self.ip(&mut bytes, expected);
        bytes.truncate(safe);
        bytes
    }

    /// Like each layer's function, returns how many bytes are now safe to keep.
    fn ip(&self, bytes: &mut [u8], expected: ExpectedLayers) -> usize {
        let Some(ip) = Ip::parse(bytes) else { return 0 };
        // What the packet's own layer says, without a look inside a tunnel.
        let headers = Headers::parse(bytes, None, 0);
        let unquoted = headers.iter().filter(|_| !expected.is_quoted);
        let messages: Vec<_> = unquoted
            .flat_map(|headers| headers.dns_messages(bytes))
            .map(|it| it.start - ip.header_length..it.end - ip.header_length)
            .collect();
        let (header, rest) = bytes.split_at_mut(ip.header_length.min(bytes.len()));
        let addresses = if ip.src.is_ipv4() { 12..20 } else { 8..40 };
        let was_sound = checksum::is_sound(header);
        let half = addresses.len() / 2;
        header[addresses.clone()].chunks_mut(half).for_each(|it| self.address_bytes(it));
        if ip.src.is_ipv4() {
            header[addresses.end..].fill(0);
            checksum::set_ipv4(header, was_sound);
        } else {
            options::blank_extensions(header);
        }
        let Some(headers) = headers.filter(|_| !ip.fragment.is_later()) else {
            return header.len();
        };
        let inner_at = expected.inner_at.and_then(|at| at.checked_sub(ip.header_length));
        let safe =
            self.transport(rest, &headers, &messages, ExpectedLayers { inner_at, ..expected });
        let length = (ip.length as usize).saturating_sub(ip.header_length);
        checksum::set_transport(&mut rest[..safe], ip.proto, &header[addresses], length);
        header.len() + safe
    }

    /// `None` if the bytes are no tunnel's. Geneve's options and GRE's checksum are blanked.
    fn tunnel(&self, bytes: &mut [u8], proto: Proto, expected: ExpectedLayers) -> Option<usize> {
        let (headers, inner) = bytes.split_at_mut_checked(expected.inner_at?)?;
        let TunnelHeader { kind: _, extras, macs } = TunnelHeader::parse(proto, headers)?;
        Ip::parse(inner)?;
        headers[extras].fill(0);
        for mac in headers[macs.unwrap_or(0..0)].as_chunks_mut().0 {
            *mac = self.mac(Mac(*mac)).0;
        }
        Some(headers.len() + self.ip(inner, ExpectedLayers { inner_at: None, ..expected }))
    }

    /// `messages` are the offsets of DNS in the bytes.
    fn transport(
        &self,
        bytes: &mut [u8],
        headers: &Headers,
        messages: &[Range<usize>],
        expected: ExpectedLayers,
    ) -> usize {
        if bytes.len() < 8 {
            return 0;
        }
        if let Some(safe) = self.tunnel(bytes, headers.tuple.proto, expected) {
            return safe;
        }
        let dns = |bytes: &mut [u8]| {
            let rewrite = |it: &Range<usize>| self.dns(&mut bytes[it.clone()]).map(|()| it.end);
            messages.iter().map_while(rewrite).last()
        };
        match headers.tuple.proto {
            Proto::UDP => dns(bytes).unwrap_or(UDP_HEADER),
            Proto::TCP => {
                let end = options::blank_tcp(bytes);
                dns(bytes).unwrap_or(end)
            }
            // The common header, and the header of the first chunk.
            Proto::SCTP => bytes.len().min(16),
            Proto::ICMP | Proto::ICMP6 if headers.error().is_some() && !expected.is_quoted => {
                let inner_at = expected.inner_at.and_then(|at| at.checked_sub(ICMP_HEADER));
                let quoted = ExpectedLayers { inner_at, is_quoted: true };
                ICMP_HEADER + self.ip(&mut bytes[ICMP_HEADER..], quoted)
            }
            Proto::ICMP if bytes[0] == ICMP_REDIRECT => {
                self.address_bytes(&mut bytes[4..ICMP_HEADER]);
                ICMP_HEADER
            }
            Proto::ICMP | Proto::ICMP6 => ICMP_HEADER,
            _ => 0,
        }
    }
}
