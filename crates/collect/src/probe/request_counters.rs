//! Reads the maps in which a watch's probes count requests, and keeps room in them.

use std::{collections::hash_map::Entry, time::Duration};

use anyhow::Result;
use aya::{
    Ebpf,
    maps::{Array, HashMap, MapData},
};
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::time::{ClockId, clock_gettime};
use tracer_common::{
    BackendCounters, BackendKey, CONNECTIONS_PER_CHUNK, ConnectionHead, CountedConnection,
    MAX_COUNTED_BACKENDS, RequestOutcome, TICK_BITS, UNANSWERED_TICKS, bucket_micros,
};
use tracer_model::{
    net::{Endpoint, Proto},
    packet::Rcode,
    record::CountedRequests,
    request::RequestCounts,
};
use zerocopy::{FromBytes, FromZeros, transmute};

use super::programs::take_map;

/// A row that has not changed in this many reads is deleted. In a map that is nearly full, as after a port scan, one
/// read is enough for a backend that has never answered, and a few for any other.
const IDLE_READS: u32 = 600;
const IDLE_READS_IF_CROWDED: u32 = 5;
const CROWDED: usize = MAX_COUNTED_BACKENDS as usize * 3 / 4;

type KeyBytes = [u8; size_of::<BackendKey>()];
type Chunk = [u8; CONNECTIONS_PER_CHUNK * size_of::<CountedConnection>()];

struct RowAsRead {
    counters: BackendCounters,
    codes: FxHashMap<u16, u64>,
    idle_reads: u32,
}

pub(crate) struct RequestCounters {
    backends: HashMap<MapData, KeyBytes, [u8; size_of::<BackendCounters>()]>,
    codes: HashMap<MapData, KeyBytes, u64>,
    connections: Array<MapData, Chunk>,
    rows: FxHashMap<BackendKey, RowAsRead>,
    /// The unanswered SYNs and queries that have been counted, by their tags and times.
    unanswered: FxHashSet<(u32, u32)>,
}

/// The growth of each row since the last read.
#[derive(Default)]
struct Growth(FxHashMap<BackendKey, CountedRequests>);

impl Growth {
    fn of(&mut self, key: BackendKey) -> &mut CountedRequests {
        let end = |address: tracer_common::Address, port| {
            Endpoint::new(address.into(), u16::from_be(port), Proto(key.proto as u8))
        };
        self.0.entry(key).or_insert_with(|| CountedRequests {
            service: end(key.service, key.service_port),
            backend: end(key.backend, key.backend_port),
            requests: RequestCounts::default(),
            resets: 0,
            latencies: Vec::new(),
        })
    }
}

impl RequestCounters {
    pub(super) fn new(ebpf: &mut Ebpf) -> Result<Self> {
        Ok(Self {
            backends: take_map(ebpf, "BACKENDS")?.try_into()?,
            codes: take_map(ebpf, "CODES")?.try_into()?,
            connections: take_map(ebpf, "CONNECTIONS")?.try_into()?,
            rows: FxHashMap::default(),
            unanswered: FxHashSet::default(),
        })
    }

    /// What has been counted since the last call.
    pub(crate) fn read(&mut self) -> Result<Vec<CountedRequests>> {
        let mut growth = Growth::default();
        self.read_rows(&mut growth)?;
        self.read_codes(&mut growth)?;
        self.find_unanswered(&mut growth)?;
        self.delete_idle_rows()?;
        Ok(growth.0.into_values().collect())
    }

    fn read_rows(&mut self, growth: &mut Growth) -> Result<()> {
        for item in self.backends.iter() {
            let (key, counters) = item?;
            let (key, now): (BackendKey, BackendCounters) = (transmute!(key), transmute!(counters));
            let row = match self.rows.entry(key) {
                Entry::Occupied(row) => row.into_mut(),
                Entry::Vacant(row) => row.insert(RowAsRead {
                    counters: BackendCounters::new_zeroed(),
                    codes: FxHashMap::default(),
                    idle_reads: 0,
                }),
            };
            let before = std::mem::replace(&mut row.counters, now);
            row.idle_reads += 1;
            if before == now {
                continue;
            }
            row.idle_reads = 0;
            let grown = growth.of(key);
            grown.requests.total = now.requests - before.requests;
            grown.requests.outcomes =
                std::array::from_fn(|it| now.outcomes[it] - before.outcomes[it]);
            grown.resets = now.resets - before.resets;
            let buckets = now.latencies.into_iter().zip(before.latencies).enumerate();
            grown.latencies.extend(buckets.filter(|(_, (now, before))| now != before).map(
                |(bucket, (now, before))| {
                    (Duration::from_micros(bucket_micros(bucket)), now.wrapping_sub(before))
                },
            ));
        }
        Ok(())
    }

    fn read_codes(&mut self, growth: &mut Growth) -> Result<()> {
        for item in self.codes.iter() {
            let (key, now) = item?;
            let key @ BackendKey { code, .. } = transmute!(key);
            let key = BackendKey { code: 0, ..key };
            // A row that is newer than this read has its codes taken in the next.
            let Some(row) = self.rows.get_mut(&key) else { continue };
            let grown = now - row.codes.insert(code, now).unwrap_or(0);
            match Proto(key.proto as u8) {
                _ if grown == 0 => None,
                Proto::TCP => growth.of(key).requests.http.insert(code, grown),
                _ => growth.of(key).requests.dns.insert(Rcode((code - 1) as u8), grown),
            };
        }
        Ok(())
    }

    fn find_unanswered(&mut self, growth: &mut Growth) -> Result<()> {
        let now = Duration::try_from(clock_gettime(ClockId::Monotonic))?;
        let now = (now.as_nanos() >> TICK_BITS) as u32;
        let counted = std::mem::take(&mut self.unanswered);
        for index in 0..self.connections.len() {
            let chunk = self.connections.get(&index, 0)?;
            for bytes in chunk.chunks_exact(size_of::<CountedConnection>()) {
                let Ok((head, _)) = ConnectionHead::read_from_prefix(bytes) else { continue };
                // One that has begun since the clock was read has a negative age.
                let age = now.wrapping_sub(head.since).cast_signed();
                if head.state != ConnectionHead::OPENING || age < UNANSWERED_TICKS.cast_signed() {
                    continue;
                }
                self.unanswered.insert((head.tag, head.since));
                if !counted.contains(&(head.tag, head.since)) {
                    let requests = &mut growth.of(head.key).requests;
                    requests.total += 1;
                    requests.outcomes[RequestOutcome::Undelivered as usize] += 1;
                }
            }
        }
        Ok(())
    }

    fn delete_idle_rows(&mut self) -> Result<()> {
        let is_crowded = self.rows.len() > CROWDED;
        let is_idle = |row: &RowAsRead| match is_crowded {
            true if row.counters.outcomes[RequestOutcome::Answered as usize] == 0 => {
                row.idle_reads > 0
            }
            true => row.idle_reads >= IDLE_READS_IF_CROWDED,
            false => row.idle_reads >= IDLE_READS,
        };
        for (key, row) in self.rows.extract_if(|_, row| is_idle(row)) {
            self.backends.remove(&transmute!(key))?;
            for code in row.codes.into_keys() {
                self.codes.remove(&transmute!(BackendKey { code, ..key }))?;
            }
        }
        Ok(())
    }
}
