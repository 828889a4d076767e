//! Reserves room in the ring buffer, or counts an event as lost.
//!
//! When user space falls behind, events are shed by their [`EventPriority`], so that a flood of routine packets does
//! not push out the drop that explains it.

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_NO_WAKEUP};
use tracer_common::{EventHeader, EventSource, SamplingEndSection, Tuple};
use zerocopy::FromBytes;

use crate::maps::{EVENTS, config, counters, volatile};

/// Whether a packet is wanted, and how full the ring buffer may be for its event still to get room.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum EventPriority {
    Unwanted,
    Routine,
    /// One of a flow's first packets.
    NewFlow,
    /// A drop in the node's own namespace, or the end of a flow's sampling. These may fill the ring buffer.
    NodeDrop,
}

#[repr(C)]
pub(crate) struct RingRecord<S, const N: usize, T = Tuple> {
    pub event: EventHeader,
    pub entry: [T; 2],
    pub section: S,
    pub data: [u8; N],
}

/// Counts an event, and says whether it may have room. Routine events may fill five eighths of the ring buffer, and
/// first packets and drops inside pods seven eighths.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn offer_event(counter: usize, priority: EventPriority) -> bool {
    let (Some(counters), 1..) = (counters(), volatile!(RECORDING)) else { return false };
    let Some(offered) = counters.offered.get(counter) else { return false };
    offered.add(1);
    let limit = match priority {
        EventPriority::NodeDrop => return true,
        EventPriority::NewFlow => config().ring_bytes / 8 * 7,
        _ => config().ring_bytes / 8 * 5,
    };
    // This ends the deepest chain of calls, and 5.10 charges 32 bytes of stack for one more.
    EVENTS.query(BPF_RB_AVAIL_DATA.into()) < limit.into() || count_lost(counter)
}

/// Counts an event as lost. Always false, since a global function has to return something.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn lose_event(counter: usize) -> bool {
    count_lost(counter)
}

#[inline(always)]
fn count_lost(counter: usize) -> bool {
    if let Some(lost) = counters().and_then(|counters| counters.lost.get(counter)) {
        lost.add(1);
    }
    false
}

/// Submits a record with a section `S` and `N` bytes of data, all of which `fill` has to write.
#[inline(always)]
pub(crate) fn submit<S: FromBytes + 'static, const N: usize, T: FromBytes + 'static>(
    source: EventSource,
    priority: EventPriority,
    fill: impl FnOnce(&mut RingRecord<S, N, T>),
) {
    if !offer_event(source.counter(), priority) {
        return;
    }
    let Some(mut entry) = EVENTS.reserve::<RingRecord<S, N, T>>(0) else {
        lose_event(source.counter());
        return;
    };
    // SAFETY: ring buffer memory is initialised, and any bytes are a valid record.
    let record = unsafe { entry.assume_init_mut() };
    record.event.source = source as u8;
    record.event.section_bytes = size_of::<S>() as u16;
    fill(record);
    // User space polls. A wake-up would cost more than the rest of the probe.
    entry.submit(BPF_RB_NO_WAKEUP.into());
}

/// Reports that a tuple is no longer sampled. Of the event's header, only the time means anything.
#[inline(always)]
pub(crate) fn emit_sampling_end(tuple: &Tuple, time: u64) {
    submit::<SamplingEndSection, 0, Tuple>(
        EventSource::SamplingEnd,
        EventPriority::NodeDrop,
        |record| {
            (record.event.time, record.event.flags, record.event.captured) = (time, 0, 0);
            record.section.tuple = *tuple;
        },
    );
}
