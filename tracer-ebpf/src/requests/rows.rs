//! The counters of each service and backend. User space reads them, and deletes those that are idle.

use aya_ebpf::{bindings::BPF_NOEXIST, macros::map, maps::HashMap};
use tracer_common::{
    BackendCounters, BackendKey, RequestEnd, RequestOutcome, RequestUpdate, latency_bucket,
};

use super::{
    packet::{Failure, counted_packet},
    table::{Connection, Place, field},
};
use crate::{
    kernel::hidden_from_compiler,
    maps::{counters, is_watching},
    relaxed::Relaxed,
};

type Counters = BackendCounters<Relaxed<u64>, Relaxed<u32>>;

/// The loader gives these their sizes only in watch mode. They are preallocated, as [`STACKED`](crate::maps::STACKED) is.
#[map]
static BACKENDS: HashMap<BackendKey, Counters> = HashMap::with_max_entries(1, 0);
#[map]
static CODES: HashMap<BackendKey, Relaxed<u64>> = HashMap::with_max_entries(1, 0);

/// What a new row is copied from, which the stack has no room for.
#[unsafe(no_mangle)]
#[unsafe(link_section = ".bss.zeros")]
// SAFETY: it is made of integers, for which zero is a value.
static ZEROS: Counters = unsafe { core::mem::zeroed() };

/// `None` if the map is full.
#[inline(always)]
fn find_or_insert<V>(
    map: &HashMap<BackendKey, V>,
    key: &BackendKey,
    zero: &V,
) -> Option<&'static V> {
    let value = map.get_ptr(key).or_else(|| {
        // It fails if another CPU has been quicker.
        let _ = map.insert(key, zero, BPF_NOEXIST.into());
        map.get_ptr(key)
    });
    // SAFETY: a preallocated map's values stay valid, and these are only reached through `Relaxed`.
    value.map(|value| unsafe { &*value })
}

#[inline(always)]
pub(super) fn row(connection: Connection) -> Option<&'static Counters> {
    // SAFETY: only the helper reads the key, and any bytes are one.
    find_or_insert(&BACKENDS, unsafe { &*connection.key() }, &ZEROS)
}

/// Counts what a packet has done to its connection's requests. `code` is that of its answer, if it has one.
#[inline(always)]
fn count(connection: Connection, update: RequestUpdate, code: Option<u16>) {
    let Some(row) = row(connection) else {
        counters().inspect(|it| it.uncounted.add(update.new_requests.into()));
        return;
    };
    row.requests.atomic_add(u64::from(update.new_requests) + connection.take_uncounted());
    if let Some(outcome) = update.end.outcome()
        && let Some(count) = row.outcomes.get(hidden_from_compiler(outcome as u64) as usize)
    {
        count.atomic_add(1);
    }
    if update.end.is_answer() {
        let bucket = hidden_from_compiler(latency_bucket(update.waited_us) as u64);
        row.latencies.get(bucket as usize).inspect(|it| it.atomic_add(1));
    }
    if let Some(code) = code {
        let key = BackendKey { code, ..field!(connection.head.key) };
        find_or_insert(&CODES, &key, &ZEROS.requests).inspect(|it| it.atomic_add(1));
    }
}

/// Counts an update. True if it is a failure, which it leaves in the packet for `report_failed_request`.
/// `code` is 0, or an HTTP status, or 1 more than a DNS response code.
#[inline(always)]
pub(super) fn settle(place: u32, is_from_client: bool, update: RequestUpdate, code: u16) -> bool {
    let details = u32::from(update.end as u8) | u32::from(update.new_requests) << 8;
    settle_update(place, is_from_client.into(), details, update.waited_us, code.into())
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn settle_update(
    place: u32,
    is_from_client: u32,
    details: u32,
    waited_us: u32,
    code: u32,
) -> bool {
    // SAFETY: this uses only `failure`, which no caller touches.
    let packet = unsafe { counted_packet() }.filter(|_| is_watching());
    let (Some(packet), Some(connection)) = (packet, Place(place).connection()) else {
        return false;
    };
    field!(connection.head.is_waiting = connection.with_tracker(|it| it.is_waiting().into()));
    let update = RequestUpdate {
        waited_us,
        new_requests: (details >> 8) as u8,
        end: RequestEnd::from_number(details as u8),
    };
    if details == 0 {
        return false;
    }
    if update.end == RequestEnd::None && field!(connection.head.has_backend) == 0 {
        field!(
            connection.head.uncounted =
                field!(connection.head.uncounted).wrapping_add(update.new_requests)
        );
        return false;
    }
    let code = (code != 0 && update.end != RequestEnd::None).then_some(code as u16);
    count(connection, update, code);
    // A refusal and a retransmission are symptoms already.
    let is_symptom = !matches!(
        update.end.outcome(),
        None | Some(RequestOutcome::Answered | RequestOutcome::Undelivered)
    );
    if is_symptom {
        packet.failure = Failure {
            place,
            waited_us,
            end: update.end as u8,
            is_from_client: is_from_client != 0,
        };
    }
    is_symptom
}
