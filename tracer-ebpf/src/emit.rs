//! Writes an event to the ring buffer, or counts it as lost.

use aya_ebpf::{
    bindings::{BPF_RB_AVAIL_DATA, BPF_RB_NO_WAKEUP},
    check_bounds_signed,
};
use tracer_common::{Event, LARGE_DATA, MEDIUM_DATA, RING_BYTES, SMALL_DATA, Source};
use zerocopy::FromBytes;

use crate::{
    follow::{Interest, Spot},
    maps::{EVENTS, RECORDING, counters, settings},
    parse::{Bytes, Parsed},
};

#[repr(C)]
pub(crate) struct Record<S, const N: usize> {
    pub event: Event,
    pub section: S,
    pub data: [u8; N],
}

/// As the ring buffer fills, routine events give way first, then first packets and drops inside pods,
/// and the node's own drops last.
#[inline(always)]
fn room_for(interest: Interest) -> bool {
    let limit = match interest {
        Interest::Urgent => return true,
        Interest::Fresh => RING_BYTES / 8 * 7,
        _ => RING_BYTES / 8 * 5,
    };
    EVENTS.query(BPF_RB_AVAIL_DATA.into()) < limit.into()
}

/// Submits a record with a section `S` and `N` bytes of data, which `fill` completes.
#[inline(always)]
pub(crate) fn emit<S: FromBytes + 'static, const N: usize>(
    source: Source,
    interest: Interest,
    spot: &Spot,
    fill: impl FnOnce(&mut Record<S, N>),
) {
    let (Some(counters), Some(1..)) = (counters(), RECORDING.get(0)) else { return };
    counters.offered[source.counter()].add(1);
    let entry = if room_for(interest) { EVENTS.reserve::<Record<S, N>>(0) } else { None };
    let Some(mut entry) = entry else {
        counters.lost[source.counter()].add(1);
        return;
    };
    // SAFETY: ring buffer memory is initialised, and any bytes are a valid record.
    let record = unsafe { entry.assume_init_mut() };
    record.event.source = source as u8;
    record.event.section_bytes = size_of::<S>() as u16;
    begin(&mut record.event, spot);
    fill(record);
    // User space polls. A wake-up would cost more than the rest of the probe.
    entry.submit(BPF_RB_NO_WAKEUP.into());
}

#[inline(never)]
fn begin(event: &mut Event, spot: &Spot) {
    event.time = spot.time;
    event.buffer = spot.buffer;
    event.ifindex = spot.ifindex;
    event.in_ifindex = spot.in_ifindex;
    (event.route_ifindex, event.mark) = (0, 0);
    (event.gso_size, event.captured, event.inner_at, event.length_kib) = (0, 0, 0, 0);
    let conntrack = spot.conntrack;
    event.ct_info = conntrack.info();
    event.flags = if conntrack.is_untracked() { Event::UNTRACKED } else { 0 };
    if conntrack.has_entry() {
        event.flags = Event::HAS_ENTRY;
        event.ct_status = conntrack.status();
        event.ct_zone = conntrack.zone();
        conntrack.original(&mut event.ct_original);
        conntrack.reply(&mut event.ct_reply);
    }
    event.flags |= spot.flags;
}

/// Copies up to `limit` bytes of the packet.
#[inline(always)]
pub(crate) fn capture<S, const N: usize, B: Bytes>(
    record: &mut Record<S, N>,
    bytes: &B,
    parsed: &Parsed,
    limit: usize,
) {
    record.event.inner_at = parsed.inner_at as u16;
    let length = i64::from(wanted_bytes(parsed).min(limit as u32));
    if !check_bounds_signed(length, 1, N as i64) {
        return;
    }
    // SAFETY: the length is checked against the data's size, in a way that the verifier can follow.
    if unsafe { bytes.copy(0, record.data.as_mut_ptr(), length as u32) } {
        record.event.captured = length as u16;
    }
}

#[inline(always)]
fn wanted_bytes(parsed: &Parsed) -> u32 {
    parsed.wanted_bytes().max(settings().snaplen.into()).min(parsed.available)
}

/// Submits an event with its packet, in the smallest record that holds it.
#[inline(always)]
pub(crate) fn emit_packet<S: FromBytes + 'static, B: Bytes>(
    source: Source,
    interest: Interest,
    spot: &Spot,
    (bytes, parsed): (&B, &Parsed),
    fill: impl Fn(&mut Event, &mut S),
) {
    macro_rules! sized {
        ($size:expr) => {
            emit::<S, $size>(source, interest, spot, |record| {
                fill(&mut record.event, &mut record.section);
                capture(record, bytes, parsed, $size);
            })
        };
    }
    let wanted = wanted_bytes(parsed) as usize;
    if wanted <= SMALL_DATA {
        sized!(SMALL_DATA);
    } else if wanted <= MEDIUM_DATA || usize::from(settings().snaplen) <= MEDIUM_DATA {
        sized!(MEDIUM_DATA);
    } else {
        sized!(LARGE_DATA);
    }
}
