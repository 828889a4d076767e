//! Finds the tuple of the flow that a packet belongs to: the inner packet's for a tunnel, and the quoted packet's for
//! an ICMP error.
//!
//! Every loop has a small fixed bound and ends in [`hide_from_verifier`], so that the verifier does not check the later
//! layers once for each kind of earlier one.

use core::mem::offset_of;

use network_types::{
    eth::{EthHdr, EtherType},
    ip::{IpProto, Ipv4Hdr, Ipv6Hdr},
    udp::UdpHdr,
};
use tracer_common::{Address, MEDIUM_DATA, Tuple};
use zerocopy::FromBytes;

use crate::{
    kernel::hide_from_verifier,
    prefilter::{is_geneve_port, is_tunnel_port},
};

pub(crate) const TCP: u8 = IpProto::Tcp as u8;
pub(crate) const UDP: u8 = IpProto::Udp as u8;
const SCTP: u8 = IpProto::Sctp as u8;
const ICMP: u8 = IpProto::Icmp as u8;
const ICMP6: u8 = IpProto::Ipv6Icmp as u8;
const IPV4_IN_IP: u8 = IpProto::Ipv4 as u8;
const IPV6_IN_IP: u8 = IpProto::Ipv6 as u8;
const GRE: u8 = IpProto::Gre as u8;
const ESP: u8 = IpProto::Esp as u8;
const HOP_OPTIONS: u8 = IpProto::HopOpt as u8;
const ROUTING: u8 = IpProto::Ipv6Route as u8;
const FRAGMENT: u8 = IpProto::Ipv6Frag as u8;
const DESTINATION_OPTIONS: u8 = IpProto::Ipv6Opts as u8;
const AUTHENTICATION: u8 = IpProto::Ah as u8;

/// TCP's flags.
pub(crate) const FIN: u8 = 1;
pub(crate) const SYN: u8 = 1 << 1;
pub(crate) const RST: u8 = 1 << 2;
pub(crate) const ACK: u8 = 1 << 4;

pub(crate) const DNS_PORT: u16 = 53u16.to_be();
/// IPsec's port, for ESP that has to pass NAT.
const ESP_PORT: u16 = 4500u16.to_be();
/// The part that VXLAN's and Geneve's headers both have, and the part of GRE's that is never left out.
const UDP_TUNNEL_HEADER: u32 = 8;
const GRE_HEADER: u32 = 4;
/// `ETH_P_TEB`: the protocol that Geneve and GRE give for a whole Ethernet frame.
const ETHERNET_INSIDE: u16 = 0x6558u16.to_be();
/// The longest TCP header, which is the longest transport header read.
const TRANSPORT_BYTES: u32 = 60;
const MAX_EXTENSION_HEADERS: usize = 6;
/// Enough for an ICMP error about a tunnel packet, or one inside a tunnel.
const MAX_LAYERS: usize = 3;

/// A packet's bytes, from its IP header on.
///
/// # Safety
/// When `copy` returns true it has written all `length` bytes, and it never writes more.
pub(crate) unsafe trait PacketBytes {
    /// How many can be read.
    fn available(&self) -> u32;

    /// Whether the IP packet at this offset matches the user's pcap expression.
    fn matches_expression(&self, offset: u32) -> bool;

    /// # Safety
    /// `to` has room for `length` bytes, and `length` is not zero.
    unsafe fn copy(&self, offset: u32, to: *mut u8, length: u32) -> bool;

    #[inline(always)]
    fn read<T: FromBytes>(&self, offset: u32) -> Option<T> {
        let mut value = core::mem::MaybeUninit::<T>::uninit();
        // SAFETY: `value` has room for a `T` and is fully written on success, and any bytes are a `T`.
        unsafe {
            self.copy(offset, value.as_mut_ptr().cast(), size_of::<T>() as u32)
                .then(|| value.assume_init())
        }
    }
}

#[repr(u8)]
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum FragmentKind {
    #[default]
    Whole,
    First,
    /// Has no transport header.
    Later,
}

#[derive(Default)]
pub(crate) struct Parsed {
    /// Of the innermost packet.
    pub tuple: Tuple,
    /// Of the packet around it, if `nested`.
    pub outer: Tuple,
    /// Header fields that NAT leaves alone, which tell one packet from the next in the same skb. The low half has
    /// IPv4's length and id, or IPv6's length and flow label. The high half has TCP's sequence number.
    pub fingerprint: u64,
    /// Where the next header starts.
    pub at: u32,
    /// Where a tunnel's inner packet starts, or 0.
    pub inner_at: u32,
    /// How many bytes can be read.
    pub available: u32,
    pub fragment_id: u16,
    /// Of the outermost packet.
    pub fragment: FragmentKind,
    pub nested: bool,
}

impl Parsed {
    /// The most bytes that user space may need, whatever the length of the transport header.
    #[inline(always)]
    pub(crate) fn most_wanted_bytes(&self) -> u32 {
        if self.is_dns() { MEDIUM_DATA as u32 } else { self.at + TRANSPORT_BYTES }
    }

    /// Whether the innermost packet is a fragment with no transport header. Inside a tunnel, only its lack of ports
    /// shows that.
    #[inline(always)]
    pub(crate) fn is_later_fragment(&self) -> bool {
        let has_ports = matches!(self.tuple.proto as u8, TCP | UDP | SCTP);
        self.fragment == FragmentKind::Later
            || (has_ports && self.tuple.sport | self.tuple.dport == 0)
    }

    #[inline(always)]
    pub(crate) fn is_dns(&self) -> bool {
        self.tuple.sport == DNS_PORT || self.tuple.dport == DNS_PORT
    }

    #[inline(always)]
    pub(crate) fn is_esp(&self) -> bool {
        let Tuple { proto, sport, dport, .. } = self.tuple;
        proto == u32::from(ESP)
            || (proto == u32::from(UDP) && (sport == ESP_PORT || dport == ESP_PORT))
    }

    /// The field is laid out as IPv6 does it: the offset above, and "more fragments" in the lowest bit.
    #[inline(always)]
    fn set_fragment(&mut self, field: u16, id: u16) {
        if !self.nested {
            self.fragment_id = id;
        }
        self.fragment = match field {
            0 => FragmentKind::Whole,
            _ if field >> 3 != 0 => FragmentKind::Later,
            _ => FragmentKind::First,
        };
    }

    /// Of the outermost packet.
    #[inline(always)]
    pub(crate) fn outermost(&self) -> &Tuple {
        if self.nested { &self.outer } else { &self.tuple }
    }
}

#[inline(always)]
pub(crate) fn is_ip(ether_type: u16) -> bool {
    ether_type == EtherType::Ipv4 as u16 || ether_type == EtherType::Ipv6 as u16
}

#[inline(always)]
pub(crate) fn address_v6(words: &[u32; 4]) -> Address {
    Address {
        head: u64::from(words[0]) | u64::from(words[1]) << 32,
        tail: u64::from(words[2]) | u64::from(words[3]) << 32,
    }
}

/// Fills in `parsed`. False if the bytes are no IP packet.
#[inline(never)]
pub(crate) fn parse<B: PacketBytes>(bytes: &B, parsed: &mut Parsed) -> bool {
    parsed.available = bytes.available();
    let is_ip = layers(bytes, parsed);
    hide_from_verifier(parsed);
    is_ip
}

#[inline(always)]
fn layers<B: PacketBytes>(bytes: &B, parsed: &mut Parsed) -> bool {
    for layer in 0..MAX_LAYERS {
        let fragment = parsed.fragment;
        let Some(has_ports) = network(bytes, parsed) else { return layer > 0 };
        if layer > 0 {
            parsed.fragment = fragment;
        }
        if !has_ports || !transport(bytes, parsed) {
            break;
        }
        if layer == 0 {
            parsed.outer = parsed.tuple;
            parsed.nested = true;
        }
        hide_from_verifier(parsed);
    }
    true
}

/// Reads an IP header, and says whether a transport header follows it.
#[inline(always)]
fn network<B: PacketBytes>(bytes: &B, parsed: &mut Parsed) -> Option<bool> {
    let words: [u32; Ipv4Hdr::LEN / 4] = bytes.read(parsed.at)?;
    match words[0] as u8 >> 4 {
        4 => {
            parsed.tuple.src = Address::v4(words[offset_of!(Ipv4Hdr, src_addr) / 4]);
            parsed.tuple.dst = Address::v4(words[offset_of!(Ipv4Hdr, dst_addr) / 4]);
            parsed.tuple.proto = words[2] >> 8 & 0xff;
            parsed.at += (words[0] & 0xf) * 4;
            let id = words[1] as u16;
            parsed.fingerprint = u64::from(words[0] & 0xffff_0000 | u32::from(id));
            let field = u16::from_be((words[1] >> 16) as u16);
            parsed.set_fragment(field << 3 | (field >> 13 & 1), id);
        }
        6 => {
            let addresses: [[u32; 4]; 2] =
                bytes.read(parsed.at + offset_of!(Ipv6Hdr, src_addr) as u32)?;
            parsed.tuple.src = address_v6(&addresses[0]);
            parsed.tuple.dst = address_v6(&addresses[1]);
            parsed.tuple.proto = words[1] >> 16 & 0xff;
            parsed.at += Ipv6Hdr::LEN as u32;
            parsed.fingerprint = u64::from(words[0] ^ (words[1] & 0xffff));
            parsed.set_fragment(0, 0);
            for _ in 0..MAX_EXTENSION_HEADERS {
                if !extension(bytes, parsed) {
                    break;
                }
                hide_from_verifier(parsed);
            }
        }
        _ => return None,
    }
    (parsed.tuple.sport, parsed.tuple.dport) = (0, 0);
    Some(parsed.fragment != FragmentKind::Later)
}

/// Moves past one of IPv6's extension headers, if one comes next.
#[inline(always)]
fn extension<B: PacketBytes>(bytes: &B, parsed: &mut Parsed) -> bool {
    let proto = parsed.tuple.proto as u8;
    let is_extension =
        matches!(proto, HOP_OPTIONS | ROUTING | FRAGMENT | DESTINATION_OPTIONS | AUTHENTICATION);
    if !is_extension || parsed.fragment == FragmentKind::Later {
        return false;
    }
    let Some(header) = bytes.read::<[u16; 4]>(parsed.at) else { return false };
    let length = u32::from(header[0] >> 8);
    parsed.at += match proto {
        AUTHENTICATION => (length + 2) * 4,
        FRAGMENT => {
            parsed.set_fragment(u16::from_be(header[1]) & !0b110, header[2] ^ header[3]);
            8
        }
        _ => (length + 1) * 8,
    };
    parsed.tuple.proto = (header[0] & 0xff).into();
    true
}

/// Reads a transport header, and says whether another IP header follows it.
#[inline(always)]
fn transport<B: PacketBytes>(bytes: &B, parsed: &mut Parsed) -> bool {
    let proto = parsed.tuple.proto as u8;
    if proto == IPV4_IN_IP || proto == IPV6_IN_IP {
        parsed.inner_at = parsed.at;
        return true;
    }
    let Some(words) = bytes.read::<[u16; 4]>(parsed.at) else { return false };
    match (proto, words[0] as u8) {
        (TCP | SCTP, _) => {
            (parsed.tuple.sport, parsed.tuple.dport) = (words[0], words[1]);
            parsed.fingerprint |= u64::from(words[2]) << 32 | u64::from(words[3]) << 48;
        }
        (UDP, _) => {
            (parsed.tuple.sport, parsed.tuple.dport) = (words[0], words[1]);
            if is_tunnel_port(words[1])
                && let Some(header) = bytes.read::<[u16; 2]>(parsed.at + UdpHdr::LEN as u32)
            {
                let length = UdpHdr::LEN as u32 + UDP_TUNNEL_HEADER;
                return match is_geneve_port(words[1]) {
                    // Geneve's options are counted in words.
                    true => {
                        enter(bytes, parsed, length + u32::from(header[0] & 0x3f) * 4, header[1])
                    }
                    false => enter(bytes, parsed, length, ETHERNET_INSIDE),
                };
            }
        }
        // A checksum, a key and a sequence number each take a word, if their flags are set.
        (GRE, flags) => {
            let optional = u32::from((flags >> 7) + (flags >> 5 & 1) + (flags >> 4 & 1));
            return enter(bytes, parsed, GRE_HEADER + optional * 4, words[1]);
        }
        // Echo reply and request.
        (ICMP, 0 | 8) | (ICMP6, 128 | 129) => {
            (parsed.tuple.sport, parsed.tuple.dport) = (words[2], words[2]);
        }
        // The errors, which quote the packet that they are about.
        (ICMP, 3 | 11 | 12) | (ICMP6, 1..=4) => {
            parsed.at += 8;
            return true;
        }
        _ => {}
    }
    false
}

/// Moves past a tunnel's headers, if what they carry is an IP packet or a frame with one.
#[inline(always)]
fn enter<B: PacketBytes>(bytes: &B, parsed: &mut Parsed, length: u32, protocol: u16) -> bool {
    let (mut inner, mut ether_type) = (parsed.at + length, protocol);
    if protocol == ETHERNET_INSIDE {
        inner += EthHdr::LEN as u32;
        ether_type = bytes.read(inner - 2).unwrap_or(0);
    }
    if !is_ip(ether_type) {
        return false;
    }
    (parsed.at, parsed.inner_at) = (inner, inner);
    true
}

/// A packet from its IP header on, as words in network byte order.
pub(crate) trait HeaderWords {
    fn word(&self, offset: usize) -> Option<u32>;

    /// The bits of the `MessageStart` of a TCP payload.
    fn message(&self, at: u32, length: u32) -> u16;
}
