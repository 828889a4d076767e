//! Checksums (RFC 1071). An old one would give away 16 bits of the old addresses, so each is made anew
//! from the bytes that are kept.

use tracer_model::net::Proto;

const IPV4_CHECKSUM: std::ops::Range<usize> = 10..12;

/// Each part but the last has an even length.
pub(super) fn checksum(parts: &[&[u8]]) -> u16 {
    let word = |pair: &[u8]| u64::from(pair[0]) << 8 | u64::from(pair.get(1).copied().unwrap_or(0));
    let mut sum: u64 = parts.iter().flat_map(|part| part.chunks(2)).map(word).sum();
    while sum > 0xffff {
        sum = (sum >> 16) + (sum & 0xffff);
    }
    !(sum as u16)
}

pub(super) fn is_sound(header: &[u8]) -> bool {
    checksum(&[header]) == 0
}

/// A header whose checksum was wrong keeps a wrong one.
pub(super) fn set_ipv4(header: &mut [u8], is_sound: bool) {
    header[IPV4_CHECKSUM].fill(0);
    let sum = checksum(&[header]) ^ u16::from(!is_sound);
    header[IPV4_CHECKSUM].copy_from_slice(&sum.to_be_bytes());
}

/// `length` is the segment's on the wire. What is missing of it counts as zeros.
pub(super) fn set_transport(segment: &mut [u8], proto: Proto, addresses: &[u8], length: usize) {
    let (at, size) = match proto {
        Proto::TCP => (16, 2),
        // Zero says that there is none.
        Proto::UDP if segment.get(6..8) != Some(&[0, 0]) => (6, 2),
        Proto::ICMP | Proto::ICMP6 => (2, 2),
        Proto::SCTP => (8, 4),
        _ => return,
    };
    segment.iter_mut().skip(at).take(size).for_each(|byte| *byte = 0);
    let sum = match proto {
        // Its CRC covers a payload that is gone.
        Proto::SCTP => return,
        Proto::ICMP => checksum(&[segment]),
        _ => checksum(&[addresses, &[0, proto.0], &(length as u32).to_be_bytes(), segment]),
    };
    let sum = if sum == 0 && proto == Proto::UDP { u16::MAX } else { sum };
    if let Some(field) = segment.get_mut(at..at + 2) {
        field.copy_from_slice(&sum.to_be_bytes());
    }
}
