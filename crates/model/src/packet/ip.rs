//! IPv4 and IPv6 headers.

use std::{mem::offset_of, net::IpAddr};

use network_types::ip::{IpProto, Ipv4Hdr, Ipv6Hdr};

use super::field::field;
use crate::net::Proto;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fragment {
    Whole,
    First,
    /// At this offset in bytes. It has no transport header.
    Later(u16),
}

impl Fragment {
    fn new(offset: u16, more: bool) -> Self {
        match (offset, more) {
            (0, false) => Self::Whole,
            (0, true) => Self::First,
            (offset, _) => Self::Later(offset),
        }
    }

    pub fn is_later(self) -> bool {
        matches!(self, Self::Later(_))
    }
}

pub struct Ip {
    pub src: IpAddr,
    pub dst: IpAddr,
    pub proto: Proto,
    pub ttl: u8,
    pub id: u32,
    pub fragment: Fragment,
    /// With options and extension headers.
    pub header_length: usize,
    /// 0 if the packet is too long for the header to say.
    pub length: u32,
}

impl Ip {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        match bytes.first()? >> 4 {
            4 => Self::v4(bytes),
            6 => Self::v6(bytes),
            _ => None,
        }
    }

    fn v4(bytes: &[u8]) -> Option<Self> {
        let header: [u8; Ipv4Hdr::LEN] = field(bytes, 0)?;
        let word = |at: usize| u16::from_be_bytes([header[at], header[at + 1]]);
        let fragment = word(offset_of!(Ipv4Hdr, frags));
        Some(Self {
            src: field::<4>(bytes, offset_of!(Ipv4Hdr, src_addr))?.into(),
            dst: field::<4>(bytes, offset_of!(Ipv4Hdr, dst_addr))?.into(),
            proto: Proto(header[offset_of!(Ipv4Hdr, proto)]),
            ttl: header[offset_of!(Ipv4Hdr, ttl)],
            id: word(offset_of!(Ipv4Hdr, id)).into(),
            fragment: Fragment::new(fragment << 3, fragment & 0x2000 != 0),
            header_length: (usize::from(header[0] & 0xf) * 4).max(Ipv4Hdr::LEN),
            length: word(offset_of!(Ipv4Hdr, tot_len)).into(),
        })
    }

    fn v6(bytes: &[u8]) -> Option<Self> {
        let payload = u16::from_be_bytes(field(bytes, offset_of!(Ipv6Hdr, payload_len))?);
        let mut ip = Self {
            src: field::<16>(bytes, offset_of!(Ipv6Hdr, src_addr))?.into(),
            dst: field::<16>(bytes, offset_of!(Ipv6Hdr, dst_addr))?.into(),
            proto: Proto(*bytes.get(offset_of!(Ipv6Hdr, next_hdr))?),
            ttl: *bytes.get(offset_of!(Ipv6Hdr, hop_limit))?,
            id: 0,
            fragment: Fragment::Whole,
            header_length: Ipv6Hdr::LEN,
            length: if payload == 0 { 0 } else { u32::from(payload) + Ipv6Hdr::LEN as u32 },
        };
        while let Some(header) = field::<8>(bytes, ip.header_length)
            && !ip.fragment.is_later()
        {
            let is = |proto: IpProto| ip.proto.0 == proto as u8;
            let length = usize::from(header[1]);
            ip.header_length += if is(IpProto::Ipv6Frag) {
                let word = u16::from_be_bytes([header[2], header[3]]);
                ip.fragment = Fragment::new(word & !7, word & 1 != 0);
                ip.id = u32::from_be_bytes(field(&header, 4)?);
                8
            } else if is(IpProto::Ah) {
                (length + 2) * 4
            } else if is(IpProto::HopOpt) || is(IpProto::Ipv6Route) || is(IpProto::Ipv6Opts) {
                (length + 1) * 8
            } else {
                break;
            };
            ip.proto = Proto(header[0]);
        }
        Some(ip)
    }
}
