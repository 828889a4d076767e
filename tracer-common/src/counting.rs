//! The maps in which a watch's probes count requests.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Address, RequestOutcome, RequestTracker, TICK_BITS};

pub const MAX_COUNTED_BACKENDS: u32 = 4096;
pub const MAX_COUNTED_CODES: u32 = 8192;
/// The table of connections is in chunks, so that user space reads it with few system calls.
pub const CONNECTION_CHUNKS: u32 = 64;
pub const CONNECTIONS_PER_CHUNK: usize = 512;
/// A SYN or a DNS query that has had no answer for this long has failed. No packet shows that moment, so user space
/// finds such connections in the table, and the probes count nothing more of that request.
pub const UNANSWERED_TICKS: u32 = (4_000_000_000u64 >> TICK_BITS) as u32;

/// A service and one of its backends. Ports are in network order.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
pub struct BackendKey {
    pub service: Address,
    pub backend: Address,
    pub service_port: u16,
    pub backend_port: u16,
    pub proto: u16,
    /// In the map of codes, an HTTP status, or 1 more than a DNS response code. Elsewhere it is 0.
    pub code: u16,
}

#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, Immutable)]
pub struct BackendCounters<Count = u64, Bucket = u32> {
    pub requests: Count,
    /// By [`RequestOutcome`].
    pub outcomes: [Count; RequestOutcome::COUNT],
    pub resets: Count,
    /// A histogram of the answers, by [`latency_bucket`].
    pub latencies: [Bucket; LATENCY_BUCKETS],
}

/// Four for each power of two, from 16 µs to 67 s.
pub const LATENCY_BUCKETS: usize = 4 * 22;
const LEAST_LATENCY_BITS: u32 = 4;

#[inline(always)]
pub fn latency_bucket(micros: u32) -> usize {
    let micros = micros.max(1 << LEAST_LATENCY_BITS);
    let bits = micros.ilog2();
    let bucket = 4 * (bits - LEAST_LATENCY_BITS) + (micros >> (bits - 2) & 3);
    (bucket as usize).min(LATENCY_BUCKETS - 1)
}

/// The middle of a bucket, which is within an eighth of every time in it.
pub fn bucket_micros(bucket: usize) -> u64 {
    (9 + 2 * (bucket as u64 % 4)) << (bucket as u32 / 4 + LEAST_LATENCY_BITS - 3)
}

/// A TCP connection or a DNS query, on its client's side of any NAT.
#[repr(C, align(64))]
#[derive(Clone, Copy)]
pub struct CountedConnection {
    pub head: ConnectionHead,
    pub tracker: RequestTracker,
}

/// The part that user space reads.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, Immutable)]
pub struct ConnectionHead {
    /// A hash of its ends. It is never 0.
    pub tag: u32,
    /// When it began, while it is opening, and afterwards when it last had data. In the flow table's ticks.
    pub since: u32,
    /// The client's next sequence number, and the server's.
    pub next: [u32; 2],
    pub state: u8,
    pub has_backend: u8,
    /// Requests that are to be counted once the backend is known.
    pub uncounted: u8,
    pub server_ttl: u8,
    /// Its client waits for an answer.
    pub is_waiting: u32,
    pub key: BackendKey,
}

impl ConnectionHead {
    /// The values of `state`. A closed connection's place is free, and until it is taken its last packets are known.
    pub const CLOSED: u8 = 0;
    pub const OPENING: u8 = 1;
    pub const OPEN: u8 = 2;
    /// Its server's packets bypass the probes, so nothing is counted.
    pub const ONE_SIDED: u8 = 3;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_is_within_an_eighth_of_its_times() {
        for micros in (16..60_000_000u32).step_by(997).chain(16..2000) {
            let middle = bucket_micros(latency_bucket(micros));
            assert!(middle.abs_diff(micros.into()) <= u64::from(micros) / 8, "{micros}: {middle}");
        }
        assert_eq!([0, u32::MAX].map(latency_bucket), [0, LATENCY_BUCKETS - 1]);
    }
}
