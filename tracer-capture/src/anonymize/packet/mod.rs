//! A packet's bytes. Headers and DNS are rewritten in place, and whatever follows them is cut off.

mod checksum;
mod options;
#[cfg(test)]
mod tests;

use std::ops::Range;

use tracer_model::{
    net::{Mac, Proto},
    packet::{Headers, Ip},
};

use super::Anonymizer;

const UDP_HEADER: usize = 8;
const ICMP_HEADER: usize = 8;
const ICMP_REDIRECT: u8 = 5;
/// From the UDP header of a VXLAN packet: its inner MAC addresses, and its inner IP header.
const VXLAN_MACS: Range<usize> = 16..28;
const VXLAN_INNER: usize = 30;

/// The layers that may yet follow. They are those that [`Headers`] reads.
#[derive(Clone, Copy)]
struct Expected {
    /// Where a tunnel's inner packet starts, from the start of the present IP header.
    inner_at: Option<usize>,
    is_quoted: bool,
}

impl Anonymizer {
    pub(super) fn packet(&self, bytes: &[u8], inner_at: Option<u16>) -> Vec<u8> {
        let mut bytes = bytes.to_vec();
        let expected = Expected { inner_at: inner_at.map(usize::from), is_quoted: false };
        let safe = self.ip(&mut bytes, expected);
        bytes.truncate(safe);
        bytes
    }

    /// Like each layer's function, returns how many bytes are now safe to keep.
    fn ip(&self, bytes: &mut [u8], expected: Expected) -> usize {
        let Some(ip) = Ip::parse(bytes) else { return 0 };
        // What the packet's own layer says, without a look inside a tunnel.
        let headers = Headers::parse(bytes, None, 0);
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
        let safe = self.transport(rest, &headers, Expected { inner_at, ..expected });
        let length = (ip.length as usize).saturating_sub(ip.header_length);
        checksum::set_transport(&mut rest[..safe], ip.proto, &header[addresses], length);
        header.len() + safe
    }

    fn transport(&self, bytes: &mut [u8], headers: &Headers, expected: Expected) -> usize {
        if bytes.len() < 8 {
            return 0;
        }
        let inside = Expected { inner_at: None, ..expected };
        let dns = |message: Option<&mut [u8]>| {
            let message = message.filter(|_| headers.is_dns() && !expected.is_quoted);
            message.map_or(0, |message| self.dns(message))
        };
        match (headers.tuple.proto, expected.inner_at) {
            (Proto::IPIP | Proto::IPV6, Some(0)) => self.ip(bytes, inside),
            (Proto::UDP, Some(VXLAN_INNER))
                if bytes.get(VXLAN_INNER..).and_then(Ip::parse).is_some() =>
            {
                for mac in bytes[VXLAN_MACS].as_chunks_mut().0 {
                    *mac = self.mac(Mac(*mac)).0;
                }
                VXLAN_INNER + self.ip(&mut bytes[VXLAN_INNER..], inside)
            }
            (Proto::UDP, _) => UDP_HEADER + dns(bytes.get_mut(UDP_HEADER..)),
            (Proto::TCP, _) => {
                let end = options::blank_tcp(bytes);
                // Over TCP, a message follows its length.
                match dns(bytes.get_mut(end + 2..)) {
                    0 => end,
                    safe => end + 2 + safe,
                }
            }
            // The common header, and the header of the first chunk.
            (Proto::SCTP, _) => bytes.len().min(16),
            (Proto::ICMP | Proto::ICMP6, _) if headers.error().is_some() && !expected.is_quoted => {
                let inner_at = expected.inner_at.and_then(|at| at.checked_sub(ICMP_HEADER));
                let quoted = Expected { inner_at, is_quoted: true };
                ICMP_HEADER + self.ip(&mut bytes[ICMP_HEADER..], quoted)
            }
            (Proto::ICMP, _) if bytes[0] == ICMP_REDIRECT => {
                self.address_bytes(&mut bytes[4..ICMP_HEADER]);
                ICMP_HEADER
            }
            (Proto::ICMP | Proto::ICMP6, _) => ICMP_HEADER,
            _ => 0,
        }
    }
}
