//! Fills in an event: its header, its conntrack tuples, and the packet's bytes.
//!
//! `bpf_ringbuf_reserve` takes only a size that the verifier knows, so packets go in records of a few fixed sizes.

use aya_ebpf::check_bounds_signed;
use tracer_common::{EventHeader, EventSource, LARGE_DATA, MEDIUM_DATA, SMALL_DATA, Tuple};
use zerocopy::FromBytes;

use crate::{
    kernel::hidden_from_verifier,
    maps::config,
    meta::PacketMeta,
    parse::{PacketBytes, Parsed, TCP},
    payload::{classify, payload_at},
    ring::{EventPriority, RingRecord, submit},
};

/// Submits a record with a section `S` and `N` bytes of data, which `fill` completes.
///
/// The closure must not become a function. One that returns nothing may leave a stack pointer where its result would
/// be, and the verifier of 5.10 refuses that.
#[inline(always)]
pub(crate) fn emit<S: FromBytes + 'static, const N: usize>(
    source: EventSource,
    priority: EventPriority,
    meta: &PacketMeta,
    fill: impl FnOnce(&mut RingRecord<S, N>),
) {
    submit(
        source,
        priority,
        #[inline(always)]
        |record| {
            begin(&mut record.event, &mut record.entry, meta);
            fill(record);
        },
    );
}

#[inline(never)]
fn begin(event: &mut EventHeader, [original, reply]: &mut [Tuple; 2], meta: &PacketMeta) {
    if meta.conntrack.has_entry() {
        meta.conntrack.tuples(original, reply);
    }
    fill_header(event, meta);
}

/// Writes the time, the interfaces and the conntrack state, and clears the fields that describe the skb and its bytes.
#[inline(always)]
pub(crate) fn fill_header(event: &mut EventHeader, meta: &PacketMeta) {
    event.time = meta.time;
    event.skb = meta.skb;
    event.ifindex = meta.ifindex;
    event.in_ifindex = meta.in_ifindex;
    (event.route_ifindex, event.mark, event.message) = (0, 0, 0);
    (event.gso_size, event.captured, event.inner_at, event.length_kib) = (0, 0, 0, 0);
    let conntrack = meta.conntrack;
    event.ct_info = conntrack.info();
    event.flags = if conntrack.is_untracked() { EventHeader::UNTRACKED } else { 0 };
    if conntrack.has_entry() {
        event.flags = EventHeader::HAS_ENTRY;
        event.ct_status = conntrack.status() as u16;
        event.ct_zone = conntrack.zone();
    }
    event.flags |= meta.flags;
}

/// Copies up to `limit` bytes of the packet.
#[inline(always)]
pub(crate) fn capture<S, const N: usize, T, B: PacketBytes>(
    record: &mut RingRecord<S, N, T>,
    bytes: &B,
    parsed: &Parsed,
    limit: usize,
) {
    let wanted = describe_payload(&mut record.event, bytes, parsed);
    copy_packet(record, bytes, wanted.min(limit as u32));
}

/// Classifies a TCP segment's payload, and returns how many bytes user space is to have: the headers, DNS, and what
/// `--snaplen` asks for.
#[inline(never)]
fn describe_payload<B: PacketBytes>(event: &mut EventHeader, bytes: &B, parsed: &Parsed) -> u32 {
    event.inner_at = parsed.inner_at as u16;
    let at = hidden_from_verifier(payload_at(bytes, parsed));
    if parsed.tuple.proto == u32::from(TCP) && !parsed.is_later_fragment() {
        event.message = classify(bytes, at, parsed.available.saturating_sub(at));
    }
    let needed = if parsed.is_dns() { MEDIUM_DATA as u32 } else { at };
    hidden_from_verifier(needed.max(config().snaplen.into()).min(parsed.available))
}

#[inline(always)]
pub(crate) fn copy_packet<S, const N: usize, T, B: PacketBytes>(
    record: &mut RingRecord<S, N, T>,
    bytes: &B,
    length: u32,
) {
    let length = i64::from(length);
    if !check_bounds_signed(length, 1, N as i64) {
        return;
    }
    // SAFETY: the length is checked against the data's size, in a way that the verifier can follow.
    if unsafe { bytes.copy(0, record.data.as_mut_ptr(), length as u32) } {
        record.event.captured = length as u16;
    }
}

#[inline(always)]
fn most_wanted_bytes(parsed: &Parsed) -> u32 {
    parsed.most_wanted_bytes().max(config().snaplen.into()).min(parsed.available)
}

/// Submits an event with its packet, in the smallest record that holds it.
#[inline(always)]
pub(crate) fn emit_packet<S: FromBytes + 'static, B: PacketBytes>(
    source: EventSource,
    priority: EventPriority,
    meta: &PacketMeta,
    (bytes, parsed): (&B, &Parsed),
    fill: impl Fn(&mut EventHeader, &mut S),
) {
    macro_rules! sized {
        ($size:expr) => {
            emit::<S, $size>(source, priority, meta, |record| {
                fill(&mut record.event, &mut record.section);
                capture(record, bytes, parsed, $size);
            })
        };
    }
    let wanted = most_wanted_bytes(parsed) as usize;
    if wanted <= SMALL_DATA {
        sized!(SMALL_DATA);
    } else if wanted <= MEDIUM_DATA || usize::from(config().snaplen) <= MEDIUM_DATA {
        sized!(MEDIUM_DATA);
    } else {
        sized!(LARGE_DATA);
    }
}
