//! The table of the flows being followed, each under every tuple that it has had.
//!
//! Two processors that put different tuples in the same bucket at the same moment may choose the same word. The
//! tuple that loses is then found again as any forgotten one is, by its conntrack entry or its next request.

use aya_ebpf::{macros::map, maps::Array};
use tracer_common::{FLOW_BUCKETS, FLOW_WAYS, FlowKey, FlowWord};

use crate::{
    kernel::opaque,
    maps::{counters, is_watching},
    shared::Shared,
};

type Bucket = [Shared<u64>; FLOW_WAYS];

#[map]
static FLOWS: Array<Bucket> = Array::with_max_entries(FLOW_BUCKETS as u32, 0);

/// The lease that goes with each word. Only a watch has more than one bucket of them.
#[map]
static BUDGET_IDS: Array<[Shared<u16>; FLOW_WAYS]> = Array::with_max_entries(1, 0);

/// A word of the table.
pub(crate) struct Slot {
    bucket: &'static Bucket,
    key: FlowKey,
    way: u64,
}

/// Runs the code for each way of a bucket in turn, with no loop for the verifier to follow.
macro_rules! for_each_way {
    ($way:ident => $code:expr) => {
        for_each_way!($way => $code; 0 1 2 3 4 5 6 7)
    };
    ($way:ident => $code:expr; $($number:literal)+) => {$({
        let $way: usize = $number;
        $code;
    })+};
}

impl Slot {
    /// The word that holds the key, though its flow may have been idle for too long.
    #[inline(always)]
    pub(crate) fn find(key: FlowKey) -> Option<Self> {
        let bucket = FLOWS.get(key.bucket() as u32)?;
        // With no branch for each way, the verifier checks what follows once, and not eight times.
        let mut place = 0;
        for_each_way!(way => {
            let differs = FlowWord(bucket[way].get()).difference(key);
            place |= (opaque(differs.wrapping_sub(1)) >> 63) << way;
        });
        (place != 0).then(|| Self { bucket, key, way: lowest_bit(place) })
    }

    /// The word to give to a key that has none: an empty one, or else the one that was used longest ago.
    #[inline(always)]
    fn oldest(key: FlowKey, time: u64) -> Option<Self> {
        let bucket = FLOWS.get(key.bucket() as u32)?;
        let mut oldest = 0u64;
        for_each_way!(way => {
            let rank = FlowWord(bucket[way].get()).age(time) * FLOW_WAYS as u64 + way as u64;
            let if_older = opaque(oldest.wrapping_sub(rank)).cast_signed() >> 63;
            oldest ^= (oldest ^ rank) & opaque(if_older.cast_unsigned());
        });
        Some(Self { bucket, key, way: oldest })
    }

    #[inline(always)]
    fn way(&self) -> usize {
        opaque(self.way) as usize % FLOW_WAYS
    }

    #[inline(always)]
    pub(crate) fn get(&self) -> FlowWord {
        FlowWord(self.bucket[self.way()].get())
    }

    #[inline(always)]
    pub(crate) fn set(&self, word: FlowWord) {
        self.bucket[self.way()].set(word.0);
    }

    #[inline(always)]
    pub(crate) fn budget(&self) -> Option<&'static Shared<u16>> {
        if is_watching() {
            Some(&BUDGET_IDS.get(self.key.bucket() as u32)?[self.way()])
        } else {
            None
        }
    }
}

/// The number of the lowest of eight bits that is set.
#[inline(always)]
fn lowest_bit(bits: u64) -> u64 {
    // Each bit, times a de Bruijn sequence, has three bits of its own, which pick a digit.
    let sequence = ((bits & bits.wrapping_neg()) * 0x1d) >> 5 & 7;
    0x3457_2610 >> (sequence * 4) & 7
}

/// Begins to follow a tuple, or begins anew.
#[unsafe(no_mangle)]
#[inline(never)]
pub(crate) extern "C" fn insert_flow(key: u64, time: u64, budget: u16) -> bool {
    let key = FlowKey(key);
    let (Some(counters), Some(slot)) =
        (counters(), Slot::find(key).or_else(|| Slot::oldest(key, time)))
    else {
        return false;
    };
    let before = slot.get();
    counters.evicted.add(u64::from(!before.holds(key) && before.is_live(time)));
    if let Some(place) = slot.budget() {
        place.set(budget);
    }
    slot.set(FlowWord::new(key, time));
    true
}
