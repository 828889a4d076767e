//! The sampler's state: direct-mapped tables of senders, of destinations, and of the calls sampled at `connect()`.

use aya_ebpf::{macros::map, maps::Array};
use tracer_common::Tuple;

use crate::{
    budget::{SECOND, TokenBucket, Trigger},
    kernel::now,
    maps::counters,
    relaxed::Relaxed,
};

/// The intervals of a destination's token buckets: between two sampled calls, between two while it is suspect, and
/// between two flows that are sampled for a symptom of their own.
const SAMPLE_EVERY: u64 = 2 * SECOND;
const SUSPECT_EVERY: u64 = SECOND / 5;
const SYMPTOM_EVERY: u64 = SECOND / 4;
const SUSPECT_FOR: u64 = 30 * SECOND;
/// A call that has had no reply for this long makes its destination suspect.
const REPLY_TIMEOUT: u64 = SECOND / 2;

/// One direction of a flow, on the interface that it enters by. It serves to detect retransmissions.
#[repr(C)]
pub(super) struct SenderState {
    pub tag: Relaxed<u32>,
    /// Just past the highest sequence number seen.
    pub next: Relaxed<u32>,
}

/// An address and port that has been called.
#[repr(C)]
pub(super) struct Destination {
    pub tag: Relaxed<u32>,
    /// The request id of the one call whose reply is waited for, or 0. It stands in for all the others.
    pub awaited: Relaxed<u32>,
    pub awaited_since: Relaxed<u64>,
    suspect_until: Relaxed<u64>,
    pub calls: TokenBucket,
    pub symptoms: TokenBucket,
}

/// The calls from one address to one destination that were sampled at `connect()`, and have no packet yet.
#[repr(C)]
pub(super) struct SampledConnects {
    pub tag: Relaxed<u32>,
    pub count: Relaxed<u32>,
}

#[repr(C)]
pub(super) struct SamplerTables {
    pub senders: [SenderState; 1 << 14],
    destinations: [Destination; 1 << 13],
    connects: [SampledConnects; 1 << 10],
    /// The sockets of the sampled calls, until their handshakes end.
    sockets: [Relaxed<u64>; 1 << 10],
    /// How many more UDP calls are examined at their route lookup, before they have a packet.
    pub udp_calls: Relaxed<u32>,
}

#[map]
pub(super) static SAMPLER: Array<SamplerTables> = Array::with_max_entries(1, 0);

/// An address's last four bytes, and a port.
#[derive(Clone, Copy)]
pub(super) struct AddressPort(pub u32, pub u16);

impl AddressPort {
    #[inline(always)]
    pub(super) fn hash(self) -> u32 {
        (self.0.wrapping_mul(0x9e37_79b1) ^ u32::from(self.1)).wrapping_mul(0x85eb_ca6b)
    }

    #[inline(always)]
    pub(super) fn destination_of(tuple: &Tuple) -> Self {
        Self(tuple.dst.last_word(), tuple.dport)
    }
}

impl SamplerTables {
    #[inline(always)]
    pub(super) fn destination(&self, hash: u32) -> &Destination {
        &self.destinations[(hash >> 19) as usize]
    }

    /// `None` if no call to it has been seen.
    #[inline(always)]
    pub(super) fn known_destination(&self, end: AddressPort) -> Option<&Destination> {
        Some(self.destination(end.hash())).filter(|it| it.tag.get() == end.hash())
    }

    #[inline(always)]
    pub(super) fn connects(&self, caller: u32, called: AddressPort) -> (&SampledConnects, u32) {
        let tag = (called.hash() ^ caller).wrapping_mul(0xc2b2_ae35);
        (&self.connects[(tag >> 22) as usize], tag)
    }

    #[inline(always)]
    pub(super) fn socket(&self, socket: u64) -> &Relaxed<u64> {
        &self.sockets[(socket.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 54) as usize]
    }
}

impl Destination {
    /// Raises the rate at which its calls are sampled, and starts with a full bucket.
    #[inline(always)]
    pub(super) fn mark_suspect(&self, time: u64) {
        if time > self.suspect_until.get() {
            self.calls.refill();
        }
        self.suspect_until.set(time + SUSPECT_FOR);
    }

    #[inline(always)]
    pub(super) fn call_interval(&self, time: u64) -> u64 {
        if time < self.suspect_until.get() { SUSPECT_EVERY } else { SAMPLE_EVERY }
    }

    #[inline(always)]
    pub(super) fn sample_call(&self, time: u64) -> Trigger {
        let interval = self.call_interval(time);
        if !self.calls.take(time, interval) {
            Trigger::None
        } else if interval == SUSPECT_EVERY {
            Trigger::Suspect
        } else if self.calls.allows(time, interval) {
            Trigger::RareDestination
        } else {
            Trigger::Sample
        }
    }
}

/// A new flow, DNS query or ping to the destination with this hash. `request_id` is a value that its reply will have
/// too, or 0 if it expects none.
#[inline(never)]
pub(super) fn on_request(called: u32, request_id: u32, is_sampled: bool) -> Trigger {
    let (Some(tables), Some(counters)) = (SAMPLER.get(0), counters()) else { return Trigger::None };
    counters.calls.add(1);
    let (destination, time) = (tables.destination(called), now());
    if destination.tag.get() != called {
        destination.tag.set(called);
        destination.awaited.set(0);
    }
    let is_waiting = destination.awaited.get() != 0;
    let has_timed_out = is_waiting && time > destination.awaited_since.get() + REPLY_TIMEOUT;
    if has_timed_out {
        destination.mark_suspect(time);
    }
    if has_timed_out || !is_waiting {
        destination.awaited.set(request_id);
        destination.awaited_since.set(time);
    }
    if is_sampled { Trigger::SampledConnect } else { destination.sample_call(time) }
}

/// Ends the wait for this reply. A reply is never a trigger.
#[inline(always)]
pub(super) fn on_reply(
    tables: &SamplerTables,
    server: AddressPort,
    request_id: u32,
) -> Option<Trigger> {
    let destination = tables.known_destination(server)?;
    if destination.awaited.get() == request_id {
        destination.awaited.set(0);
    }
    None
}

/// A flow to or from the server with this hash shows a symptom. That makes the server suspect, and triggers sampling if
/// its bucket for symptoms has a token.
#[inline(never)]
pub(super) fn on_symptom(server: u32) -> Trigger {
    let (Some(tables), Some(counters)) = (SAMPLER.get(0), counters()) else { return Trigger::None };
    let (destination, time) = (tables.destination(server), now());
    destination.mark_suspect(time);
    if destination.symptoms.take(time, SYMPTOM_EVERY) {
        return Trigger::Symptom;
    }
    counters.passed_over.add(1);
    Trigger::None
}

/// Whether a call to this port, and an address that ends in these four bytes, has been seen.
#[inline(always)]
pub(crate) fn has_been_called(address: u32, port: u16) -> bool {
    SAMPLER.get(0).is_some_and(|it| it.known_destination(AddressPort(address, port)).is_some())
}
