//! Members of the kernel's C structures, read in place by their offsets.

use std::net::IpAddr;

pub(crate) fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

/// A `u32` in native byte order.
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

/// From exactly 4 or 16 bytes.
pub(crate) fn ip_of_length(bytes: &[u8]) -> Option<IpAddr> {
    let ipv4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    ipv4.or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

pub(crate) fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}
