//! Options and extension headers. They can hold addresses and secrets, so all but the harmless ones
//! become padding of the same length.

use network_types::ip::IpProto;

const TCP_HEADER: usize = 20;
const TCP_NOP: u8 = 1;
const IPV6_HEADER: usize = 40;
const IPV6_NEXT_HEADER: usize = 6;
/// A routing header's type for experiments (RFC 4727), which has no form to be held to.
const ROUTING_EXPERIMENT: u8 = 253;

/// Returns where the header ends, in bytes that hold at least its first eight.
pub(super) fn blank_tcp(bytes: &mut [u8]) -> usize {
    let Some(offset) = bytes.get(12) else { return bytes.len() };
    let end = (usize::from(offset >> 4) * 4).max(TCP_HEADER).min(bytes.len());
    let mut rest = &mut bytes[end.min(TCP_HEADER)..end];
    while let Some(&kind) = rest.first() {
        let length = match rest.get(1).map(|&length| usize::from(length)) {
            _ if kind == TCP_NOP => 1,
            Some(length @ 2..) if kind != 0 => length.min(rest.len()),
            _ => rest.len(),
        };
        let (option, after) = rest.split_at_mut(length);
        // Segment size, window scale, selective acknowledgements and time stamps.
        if !matches!((kind, length), (2, 4) | (3, 3) | (4, 2) | (5, 10 | 18 | 26 | 34) | (8, 10)) {
            option.fill(TCP_NOP);
        }
        rest = after;
    }
    end
}

/// Takes an IPv6 header with the extension headers that `Ip` found after it.
pub(super) fn blank_extensions(header: &mut [u8]) {
    let mut next = header[IPV6_NEXT_HEADER];
    let mut rest = &mut header[IPV6_HEADER..];
    while rest.len() >= 8 {
        let kind = std::mem::replace(&mut next, rest[0]);
        let is = |proto: IpProto| kind == proto as u8;
        let length = match usize::from(rest[1]) {
            _ if is(IpProto::Ipv6Frag) => 8,
            units if is(IpProto::Ah) => (units + 2) * 4,
            units => (units + 1) * 8,
        };
        let (extension, after) = rest.split_at_mut(length.min(rest.len()));
        // A jumbogram's length, or a router alert.
        let is_harmless = matches!(extension, [_, 0, 0xc2, 4, ..] | [_, 0, 5, 2, _, _, 1, 0]);
        if !(is(IpProto::Ipv6Frag) || is(IpProto::HopOpt) && is_harmless) {
            // To an options header, each zero is one byte of padding.
            extension[2..].fill(0);
        }
        if is(IpProto::Ipv6Route) {
            extension[2] = ROUTING_EXPERIMENT;
        }
        rest = after;
    }
}
