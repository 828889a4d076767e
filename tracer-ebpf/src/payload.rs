//! Finds where a packet's payload starts, and classifies the first bytes of TCP's.
//!
//! Those bytes are read onto the stack, and only their [`MessageStart`] goes into an event.

use aya_ebpf::check_bounds_signed;
use network_types::ip::IpProto;
use tracer_common::{CLASSIFIED_BYTES, MessageStart};

use crate::parse::{PacketBytes, Parsed, TCP};

const TCP_DATA_OFFSET_AT: u32 = 12;
/// The header of UDP, ICMP and ESP, and as much as an ICMP error has to quote of any other.
const SHORT_HEADER: u32 = 8;
/// SCTP's common header with that of its first chunk, or a UDP header with the ESP header after it.
const DOUBLE_HEADER: u32 = 16;

/// Where the headers end.
#[inline(always)]
pub(crate) fn payload_at(bytes: &impl PacketBytes, parsed: &Parsed) -> u32 {
    let header = match parsed.tuple.proto as u8 {
        // It has no transport header.
        _ if parsed.is_later_fragment() => 0,
        TCP => match bytes.read::<u8>(parsed.at + TCP_DATA_OFFSET_AT) {
            Some(offset) => u32::from(offset >> 4) * 4,
            None => SHORT_HEADER,
        },
        proto if proto == IpProto::Sctp as u8 || parsed.is_esp() => DOUBLE_HEADER,
        _ => SHORT_HEADER,
    };
    parsed.at + header
}

/// The bits of the [`MessageStart`] of a payload of `length` bytes. It is unread if there is none, or if a tracepoint
/// finds it outside the skb's linear area.
#[inline(always)]
pub(crate) fn classify(bytes: &impl PacketBytes, at: u32, length: u32) -> u16 {
    let mut first = [0u64; 2];
    let wanted = i64::from(length.min(CLASSIFIED_BYTES as u32));
    // SAFETY: the length is checked against the size of `first`, in a way that the verifier can follow.
    let is_read = check_bounds_signed(wanted, 1, CLASSIFIED_BYTES as i64)
        && unsafe { bytes.copy(at, first.as_mut_ptr().cast(), wanted as u32) };
    if is_read { classify_words(first[0], first[1] as u32, length) as u16 } else { 0 }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn classify_words(head: u64, tail: u32, length: u32) -> u32 {
    MessageStart::of(head, tail, length).to_bits().into()
}
