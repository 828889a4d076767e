//! The counters of each service and backend. User space reads them, and deletes those that are idle.

use aya_ebpf::{bindings::BPF_NOEXIST, macros::map, maps::HashMap};
use tracer_common::{
    BackendCounters, BackendKey, EventSource, FailedRequestSection, RequestEnd, RequestUpdate,
    Tuple, latency_bucket,
};

use super::{
    packet::CountedPacket,
    table::{Connection, field},
};
use crate::{
    budget::Trigger,
    kernel::hidden_from_compiler,
    maps::counters,
    relaxed::Relaxed,
    ring::{EventPriority, submit},
    sampler,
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
pub(super) fn count(connection: Connection, update: RequestUpdate, code: Option<u16>) {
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

/// Takes a token for a request that has failed. With one, it tells user space what it knows of the request.
#[inline(always)]
pub(super) fn report_failure(
    connection: Connection,
    packet: &CountedPacket,
    is_from_client: bool,
    (end, waited_us): (RequestEnd, u32),
    time: u64,
) -> Trigger {
    let Tuple { src, dst, sport, dport, .. } = &packet.tuple;
    let (server, port) = if is_from_client { (dst, dport) } else { (src, sport) };
    let trigger = sampler::on_failed_request(server.last_word(), *port);
    if trigger == Trigger::None {
        return trigger;
    }
    submit::<FailedRequestSection, 0, Tuple>(
        EventSource::FailedRequest,
        EventPriority::NewFlow,
        #[inline(always)]
        |record| {
            (record.event.time, record.event.flags, record.event.captured) = (time, 0, 0);
            let section = &mut record.section;
            section.tuple = packet.tuple;
            section.backend = field!(connection.head.key.backend);
            section.backend_port = field!(connection.head.key.backend_port);
            section.server_ttl = field!(connection.head.server_ttl);
            (section.is_from_client, section.waited_us) = (is_from_client.into(), waited_us);
            section.describe(end, &connection.with_tracker(|it| it.request()));
        },
    );
    trigger
}
