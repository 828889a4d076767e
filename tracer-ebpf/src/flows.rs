//! The flow table: the flows that are followed, each under every tuple that it has had.
//!
//! It is a set-associative array, and not a BPF hash map, so that a search reads one cache line and takes no lock.
//! [`FlowWord`] has the format. Two CPUs that put different tuples in one bucket at the same moment may choose the same
//! word. The tuple that loses is found again as an evicted one is, by its conntrack entry or its next request.

use aya_ebpf::{macros::map, maps::Array};
use tracer_common::{FLOW_BUCKETS, FlowKey, FlowWord, Tuple, WORDS_PER_BUCKET};

use crate::{
    budget::EventBudget,
    kernel::{hidden_from_compiler, now},
    maps::{counters, is_watching},
    meta::PacketMeta,
    relaxed::Relaxed,
    ring::EventPriority,
};

type Bucket = [Relaxed<u64>; WORDS_PER_BUCKET];

#[map]
static FLOWS: Array<Bucket> = Array::with_max_entries(FLOW_BUCKETS as u32, 0);

/// The [`EventBudget`] of each word of [`FLOWS`]. The loader gives it that many buckets only in watch mode.
#[map]
static BUDGET_IDS: Array<[Relaxed<u16>; WORDS_PER_BUCKET]> = Array::with_max_entries(1, 0);

/// A word of the table.
pub(crate) struct FlowSlot {
    bucket: &'static Bucket,
    key: FlowKey,
    index: u64,
}

/// Runs the code for each word of a bucket in turn, with no loop for the verifier to follow.
macro_rules! for_each_index {
    ($index:ident => $code:expr) => {
        for_each_index!($index => $code; 0 1 2 3 4 5 6 7)
    };
    ($index:ident => $code:expr; $($number:literal)+) => {$({
        let $index: usize = $number;
        $code;
    })+};
}

impl FlowSlot {
    /// The word that holds the key, though its flow may have been idle for too long.
    #[inline(always)]
    pub(crate) fn find(key: FlowKey) -> Option<Self> {
        let bucket = FLOWS.get(key.bucket() as u32)?;
        // With no branch for each word, the verifier checks what follows once, and not eight times.
        let mut hits = 0;
        for_each_index!(index => {
            let differs = FlowWord(bucket[index].get()).difference(key);
            hits |= (hidden_from_compiler(differs.wrapping_sub(1)) >> 63) << index;
        });
        (hits != 0).then(|| Self { bucket, key, index: lowest_bit(hits) })
    }

    /// The word to give to a key that has none: an empty one, or else the one that was used longest ago.
    #[inline(always)]
    fn oldest(key: FlowKey, time: u64) -> Option<Self> {
        let bucket = FLOWS.get(key.bucket() as u32)?;
        let mut oldest = 0u64;
        for_each_index!(index => {
            let rank = FlowWord(bucket[index].get()).age(time) * WORDS_PER_BUCKET as u64 + index as u64;
            let if_older = hidden_from_compiler(oldest.wrapping_sub(rank)).cast_signed() >> 63;
            oldest ^= (oldest ^ rank) & hidden_from_compiler(if_older.cast_unsigned());
        });
        Some(Self { bucket, key, index: oldest })
    }

    #[inline(always)]
    fn index(&self) -> usize {
        hidden_from_compiler(self.index) as usize % WORDS_PER_BUCKET
    }

    #[inline(always)]
    pub(crate) fn get(&self) -> FlowWord {
        FlowWord(self.bucket[self.index()].get())
    }

    #[inline(always)]
    pub(crate) fn set(&self, word: FlowWord) {
        self.bucket[self.index()].set(word.0);
    }

    #[inline(always)]
    pub(crate) fn budget(&self) -> Option<&'static Relaxed<u16>> {
        if is_watching() {
            Some(&BUDGET_IDS.get(self.key.bucket() as u32)?[self.index()])
        } else {
            None
        }
    }
}

/// The number of the lowest of eight bits that is set.
#[inline(always)]
fn lowest_bit(bits: u64) -> u64 {
    // Multiplying a single bit by a de Bruijn sequence gives three bits that are unique to it. They pick a hex digit of
    // the constant, which is that bit's number.
    let sequence = ((bits & bits.wrapping_neg()) * 0x1d) >> 5 & 7;
    0x3457_2610 >> (sequence * 4) & 7
}

/// Puts a tuple in the table as a new flow, even if it is there already.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn insert_flow(key: u64, time: u64, budget: u16) -> bool {
    let key = FlowKey(key);
    let (Some(counters), Some(slot)) =
        (counters(), FlowSlot::find(key).or_else(|| FlowSlot::oldest(key, time)))
    else {
        return false;
    };
    let before = slot.get();
    counters.evicted.add(u64::from(!before.holds(key) && before.is_live(time)));
    if let Some(id) = slot.budget() {
        id.set(budget);
    }
    slot.set(FlowWord::new(key, time));
    true
}

/// Finds and refreshes a followed flow. Any other tuple is [`EventPriority::Unwanted`].
#[inline(never)]
pub(crate) fn lookup(tuple: &Tuple, meta: &mut PacketMeta) -> EventPriority {
    match FlowSlot::find(FlowKey::of(tuple)) {
        Some(slot) => touch(&slot, meta),
        None => EventPriority::Unwanted,
    }
}

/// Refreshes the flow in this slot, and gives the packet its time and budget. A flow that has been idle for too long is
/// removed instead.
#[inline(always)]
pub(crate) fn touch(slot: &FlowSlot, meta: &mut PacketMeta) -> EventPriority {
    let (word, time) = (slot.get(), now());
    if !word.is_live(time) {
        // The next packet need not come this far.
        slot.set(FlowWord::EMPTY);
        return EventPriority::Unwanted;
    }
    meta.time = time;
    if let Some(budget) = slot.budget() {
        meta.budget = EventBudget(budget.get());
    }
    if let Some(refreshed) = word.refreshed(time) {
        slot.set(refreshed);
    }
    if word.is_fresh(time) { EventPriority::NewFlow } else { EventPriority::Routine }
}

#[inline(never)]
pub(crate) fn add_tuple(tuple: &Tuple, time: u64, budget: EventBudget) -> bool {
    insert_flow(FlowKey::of(tuple).0, time, budget.0)
}
