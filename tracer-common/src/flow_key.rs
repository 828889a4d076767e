//! How the probes' flow table keeps a tuple: in one 64-bit word, with the time of its last use.
//!
//! A word is read and written at once, so the table needs no lock. A bucket is one cache line, so a search costs the
//! same however full the table is. A word holds a part of the tuple's hash in place of the tuple. With the bucket's
//! number that makes 51 bits, so even a full table mistakes only one unrelated tuple in 2^33 for a followed one.

use crate::{Address, Tuple};

const BUCKET_BITS: u32 = 15;
pub const FLOW_BUCKETS: usize = 1 << BUCKET_BITS;
pub const WORDS_PER_BUCKET: usize = 8;

/// A tick is about a millisecond. Their count wraps in 39 hours.
pub const TICK_BITS: u32 = 20;
const TIME_BITS: u32 = 27;
const TIME: u64 = (1 << TIME_BITS) - 1;
const NEW: u64 = 1 << TIME_BITS;
const TAG_SHIFT: u32 = TIME_BITS + 1;

/// A tuple that is idle for two minutes is forgotten, since its port may now be another flow's. A flow that
/// wakes up matches again.
const IDLE_TICKS: u64 = 120_000_000_000 >> TICK_BITS;
/// How long a flow's packets count as its first ones.
const FRESH_TICKS: u64 = 2;
/// A word's time is rewritten only this often. Every CPU reads the table, and each write takes a bucket out of the
/// others' caches.
const REFRESH_TICKS: u64 = 256;
/// A word's time may be this far ahead of a reader's, since another CPU may have read the clock later and written
/// sooner.
const AHEAD_TICKS: u64 = 1024;

/// A tuple's hash, which is the same for both directions of a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct FlowKey(pub u64);

#[inline(always)]
const fn mix(value: u64) -> u64 {
    let product = value.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 32
}

#[inline(always)]
const fn hash_end(address: Address, port: u16) -> u64 {
    mix(mix(mix(mix(address.head) ^ port as u64) ^ address.tail))
}

impl FlowKey {
    #[inline(always)]
    pub const fn of(tuple: &Tuple) -> Self {
        let ends = hash_end(tuple.src, tuple.sport).wrapping_add(hash_end(tuple.dst, tuple.dport));
        Self(mix(ends ^ tuple.proto as u64))
    }

    #[inline(always)]
    pub const fn bucket(self) -> usize {
        self.0 as usize & (FLOW_BUCKETS - 1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct FlowWord(pub u64);

impl FlowWord {
    pub const EMPTY: Self = Self(0);

    #[inline(always)]
    pub const fn new(key: FlowKey, nanos: u64) -> Self {
        Self(key.0 >> TAG_SHIFT << TAG_SHIFT | NEW | nanos >> TICK_BITS & TIME)
    }

    #[inline(always)]
    pub const fn holds(self, key: FlowKey) -> bool {
        self.difference(key) == 0
    }

    /// 0 if it holds the key. Its top bit is never set.
    #[inline(always)]
    pub const fn difference(self, key: FlowKey) -> u64 {
        (self.0 ^ key.0) >> TAG_SHIFT
    }

    /// It grows with the time since the word was written, and is greatest for an empty one.
    #[inline(always)]
    pub const fn age(self, nanos: u64) -> u64 {
        // It has no branch, since the verifier would follow each for every word of a bucket.
        let if_empty = ((self.0 | self.0.wrapping_neg()) >> 63).wrapping_sub(1);
        (((nanos >> TICK_BITS) + AHEAD_TICKS).wrapping_sub(self.0) | if_empty) & TIME
    }

    #[inline(always)]
    pub const fn is_live(self, nanos: u64) -> bool {
        self.age(nanos) <= AHEAD_TICKS + IDLE_TICKS + REFRESH_TICKS
    }

    #[inline(always)]
    pub const fn is_fresh(self, nanos: u64) -> bool {
        self.0 & NEW != 0 && self.age(nanos) <= AHEAD_TICKS + FRESH_TICKS
    }

    /// What to write for a packet at this time, if anything.
    #[inline(always)]
    pub const fn refreshed(self, nanos: u64) -> Option<Self> {
        if self.age(nanos) < AHEAD_TICKS + REFRESH_TICKS {
            return None;
        }
        Some(Self(self.0 >> TAG_SHIFT << TAG_SHIFT | nanos >> TICK_BITS & TIME))
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use core::net::IpAddr;
    use std::{collections::HashSet, vec};

    use super::*;

    const SECOND: u64 = 1_000_000_000;

    /// Neighbouring addresses and ports, as a node's flows have them.
    fn flow(number: u32, is_ipv6: bool) -> Tuple {
        let [_, client, port_high, port_low] = number.to_be_bytes();
        let address = |last: u8| match is_ipv6 {
            true => IpAddr::from([0x2001, 0xdb8, 0, last.into(), 0, 0, 0, 1]).into(),
            false => IpAddr::from([192, 0, 2, last]).into(),
        };
        let sport = u16::from_ne_bytes([port_high, port_low]);
        Tuple { src: address(client), dst: address(200 + port_low % 3), sport, dport: 80, proto: 6 }
    }

    #[test]
    fn a_key_is_the_same_for_a_reply_and_for_nothing_else() {
        let tuple @ Tuple { src, dst, sport, dport, .. } = flow(70_000, false);
        let key = FlowKey::of(&tuple);
        assert_eq!(
            FlowKey::of(&Tuple { src: dst, dst: src, sport: dport, dport: sport, ..tuple }),
            key
        );
        for other in [Tuple { src: dst, dst: src, ..tuple }, Tuple { proto: 17, ..tuple }] {
            assert!(!FlowWord::new(key, 0).holds(FlowKey::of(&other)), "{other:?}");
        }
    }

    #[test]
    fn a_nodes_flows_are_told_apart_and_spread_over_the_buckets() {
        for is_ipv6 in [false, true] {
            let keys = (0..1 << 19).map(|number| FlowKey::of(&flow(number, is_ipv6)));
            let kept: HashSet<_> =
                keys.clone().map(|key| (key.bucket(), FlowWord::new(key, 0).0)).collect();
            assert_eq!(kept.len(), 1 << 19);
            let mut filled = vec![0usize; FLOW_BUCKETS];
            keys.take(50_000).for_each(|key| filled[key.bucket()] += 1);
            let evicted: usize =
                filled.iter().map(|count| count.saturating_sub(WORDS_PER_BUCKET)).sum();
            assert!(evicted <= 5, "{evicted}");
        }
    }

    #[test]
    fn a_tuple_is_fresh_at_first_and_forgotten_after_two_idle_minutes() {
        let key = FlowKey::of(&flow(1, false));
        // For long enough that the count of ticks wraps twice.
        for begun in (1..300_000).step_by(7).map(|seconds| seconds * SECOND) {
            let word = FlowWord::new(key, begun);
            assert!(word.is_fresh(begun - SECOND / 100) && word.is_fresh(begun + SECOND / 1000));
            assert!(!word.is_fresh(begun + SECOND / 100));
            assert!(word.is_live(begun + 120 * SECOND) && !word.is_live(begun + 121 * SECOND));
            assert!(!FlowWord::EMPTY.is_live(begun));
            assert_eq!(word.refreshed(begun + SECOND / 10), None);
            let used = word.refreshed(begun + 100 * SECOND).expect("it is old enough");
            assert!(used.holds(key) && used.is_live(begun + 220 * SECOND));
            assert!(!used.is_fresh(begun + 100 * SECOND));
        }
    }
}
