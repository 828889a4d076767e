//! Netlink attributes and fields, read in place.

use std::net::IpAddr;

use netlink_packet_core::{NLA_TYPE_MASK, NlasIterator};

pub(crate) fn attributes(bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    NlasIterator::new(bytes).map_while(Result::ok).filter_map(|it| {
        let (kind, length) = (it.kind() & NLA_TYPE_MASK, usize::from(it.length()));
        Some((kind, it.into_inner().get(4..length)?))
    })
}

pub(crate) fn attribute(bytes: &[u8], wanted: u16) -> Option<&[u8]> {
    attributes(bytes).find(|(kind, _)| *kind == wanted).map(|(_, value)| value)
}

pub(crate) fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

pub(crate) fn word(bytes: &[u8], at: usize) -> Option<u32> {
    field(bytes, at).map(u32::from_ne_bytes)
}

/// From a union of both families' addresses, such as `xfrm_address_t` or `nf_inet_addr`, and its 16-bit family.
pub(crate) fn ip_address(union: &[u8], family: &[u8]) -> Option<IpAddr> {
    match i32::from(u16::from_ne_bytes(field(family, 0)?)) {
        libc::AF_INET => field::<4>(union, 0).map(IpAddr::from),
        libc::AF_INET6 => field::<16>(union, 0).map(IpAddr::from),
        _ => None,
    }
}
