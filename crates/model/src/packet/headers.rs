//! A packet's IP and transport headers, read through a tunnel or an ICMP error's quote.

use std::ops::Range;

use super::{
    Dns, Fragment, IcmpError, Ip, MessageStart, Transport, Tunnel, TunnelHeader,
    dns_parts::valid_length, field::word, transport,
};
use crate::net::{Proto, Tuple};

const UDP_HEADER: usize = 8;
/// Over TCP a DNS message follows its length (RFC 1035, section 4.2.2).
const DNS_PREFIX: usize = 2;

/// A packet's headers; for a tunnel packet, those of the packet inside.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Headers {
    pub tuple: Tuple,
    pub transport: Transport,
    pub tunnel: Option<Tunnel>,
    pub fragment: Fragment,
    /// IPv4's identifier, or that of an IPv6 fragment.
    pub id: u32,
    pub ttl: u8,
    /// From the IP header on.
    pub length: u32,
    /// The bytes after the transport header.
    pub payload: u32,
    /// Where in the captured bytes the headers end.
    pub end: u16,
}

/// The header fields that NAT, routing and bridging leave alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fingerprint {
    proto: Proto,
    id: u32,
    offset: u16,
    numbers: u64,
    flags: u8,
}

impl Headers {
    /// `inner_at` is where the probe, which knows the ports of the node's tunnels, found an inner packet.
    pub fn parse(bytes: &[u8], inner_at: Option<u16>, length_kib: u16) -> Option<Self> {
        let inner_at = inner_at.map(usize::from);
        let mut headers = Self::through_tunnel(bytes, 0, inner_at, u32::from(length_kib) << 10)?;
        if let Transport::Error(error) = &mut headers.transport
            && let Some(quoted) = Self::through_tunnel(bytes, headers.end.into(), inner_at, 0)
        {
            error.about = Some(quoted.tuple);
            error.about_tunnel = quoted.tunnel.is_some();
            headers.end = quoted.end;
        }
        Some(headers)
    }

    fn through_tunnel(bytes: &[u8], at: usize, inner_at: Option<usize>, size: u32) -> Option<Self> {
        let (outer, transport_at) = Self::layer(bytes, at, size)?;
        let inner = inner_at.and_then(|inner_at| {
            let kind =
                TunnelHeader::parse(outer.tuple.proto, bytes.get(transport_at..inner_at)?)?.kind;
            let tunnel = Tunnel { outer: outer.tuple, kind, overhead: (inner_at - at) as u16 };
            Some(Self { tunnel: Some(tunnel), ..Self::layer(bytes, inner_at, size)?.0 })
        });
        Some(inner.unwrap_or(outer))
    }

    /// One IP header and what it carries, and where the latter starts.
    fn layer(bytes: &[u8], at: usize, size: u32) -> Option<(Self, usize)> {
        let ip = Ip::parse(bytes.get(at..)?)?;
        let transport_at = at + ip.header_length;
        let rest = bytes.get(transport_at..).filter(|_| !ip.fragment.is_later());
        let (transport, sport, dport, header_length) = transport::parse(ip.proto, rest);
        let length = if ip.length == 0 { size } else { ip.length };
        let headers = Self {
            tuple: Tuple { proto: ip.proto, src: ip.src, sport, dst: ip.dst, dport },
            transport,
            tunnel: None,
            fragment: ip.fragment,
            id: ip.id,
            ttl: ip.ttl,
            length,
            payload: length.saturating_sub((ip.header_length + header_length) as u32),
            end: (transport_at + header_length).min(bytes.len()).try_into().ok()?,
        };
        Some((headers, transport_at))
    }

    pub fn fingerprint(&self) -> Fingerprint {
        let (numbers, flags) = match self.transport {
            // Merging and splitting segments moves PSH, so its bit says whether there is any data.
            Transport::Tcp { seq, ack, flags, .. } => {
                let has_data = u8::from(self.payload > 0) << 3;
                (u64::from(seq) << 32 | u64::from(ack), flags.0 & 0x17 | has_data)
            }
            Transport::Udp { length } => (length.into(), 0),
            Transport::Sctp { chunk } => (self.payload.into(), chunk),
            Transport::Echo { request, seq } => (seq.into(), request.into()),
            Transport::Error(error) => (error.code.into(), error.kind),
            Transport::Other => (0, 0),
        };
        let offset = if let Fragment::Later(offset) = self.fragment { offset } else { 0 };
        Fingerprint { proto: self.tuple.proto, id: self.id, offset, numbers, flags }
    }

    /// The outermost tuple, which is the one that routes, rules and switches see.
    pub fn wire(&self) -> Tuple {
        self.tunnel.map_or(self.tuple, |tunnel| tunnel.outer)
    }

    pub fn error(&self) -> Option<&IcmpError> {
        match &self.transport {
            Transport::Error(error) => Some(error),
            _ => None,
        }
    }

    /// Whether conntrack sees it as a tunnel's packet, or as an error about one.
    pub fn is_of_tunnel(&self) -> bool {
        self.tunnel.is_some() || matches!(self.error(), Some(error) if error.about_tunnel)
    }

    /// The flow that it belongs to, in the direction that it travels.
    pub fn flow(&self) -> Tuple {
        self.error().and_then(|error| error.about).map_or(self.tuple, Tuple::reversed)
    }

    pub fn is_dns(&self) -> bool {
        matches!(self.tuple.proto, Proto::TCP | Proto::UDP)
            && (self.tuple.sport == Dns::PORT || self.tuple.dport == Dns::PORT)
    }

    /// What a TCP segment's payload starts with, if the bytes that these headers came from go that far.
    pub fn message_start(&self, bytes: &[u8]) -> MessageStart {
        match (self.transport, bytes.get(self.end.into()..)) {
            (Transport::Tcp { .. }, Some(rest)) => MessageStart::of_captured(rest, self.payload),
            _ => MessageStart::default(),
        }
    }

    /// The first DNS message in the bytes that these headers came from.
    pub fn dns(&self, bytes: &[u8]) -> Option<Dns> {
        let (message, next) = self.first_dns_message(self.without_trailer(bytes))?;
        let payload_end = usize::from(self.end) + self.payload as usize;
        let has_sequel = next.is_some_and(|next| next < payload_end);
        Some(Dns { has_sequel, ..Dns::parse(&bytes[message])? })
    }

    /// Where in the bytes each DNS message is, as far as it is whole and valid.
    pub fn dns_messages(&self, bytes: &[u8]) -> impl Iterator<Item = Range<usize>> {
        let bytes = self.without_trailer(bytes);
        let messages = std::iter::successors(self.first_dns_message(bytes), |(message, next)| {
            prefixed_dns_message(bytes, next.filter(|&next| next == message.end)?)
        });
        messages.map(|(message, _)| message)
    }

    /// How many of the bytes are headers or DNS. The rest is payload, which is stored only if the user asks.
    pub fn length_without_payload(&self, bytes: &[u8]) -> usize {
        self.dns_messages(bytes).last().map_or(self.end.into(), |message| message.end)
    }

    fn first_dns_message(&self, bytes: &[u8]) -> Option<DnsMessage> {
        let start = usize::from(self.end);
        let bare = |bytes: &[u8]| Some((start..start + valid_length(bytes.get(start..)?)?, None));
        match self.transport {
            _ if !self.is_dns() => None,
            Transport::Udp { length } => {
                // A jumbogram's length is 0 (RFC 2675).
                let end = usize::from(length).checked_sub(UDP_HEADER).map(|it| start + it);
                bare(end.and_then(|end| bytes.get(..end)).unwrap_or(bytes))
            }
            // Some programs send the length in a segment of its own.
            Transport::Tcp { .. } => prefixed_dns_message(bytes, start).or_else(|| bare(bytes)),
            _ => None,
        }
    }

    /// A frame can go on after its IP packet, with padding or a trailer.
    fn without_trailer<'a>(&self, bytes: &'a [u8]) -> &'a [u8] {
        let end = usize::from(self.end) + self.payload as usize;
        bytes.get(..end).filter(|_| self.length > 0).unwrap_or(bytes)
    }
}

/// The valid part of a message and, if a length precedes it as over TCP, where the next would begin.
type DnsMessage = (Range<usize>, Option<usize>);

fn prefixed_dns_message(bytes: &[u8], at: usize) -> Option<DnsMessage> {
    let start = at + DNS_PREFIX;
    let next = start + usize::from(word(bytes, at)?);
    let length = valid_length(bytes.get(start..next.min(bytes.len()))?)?;
    Some((start..start + length, Some(next)))
}
