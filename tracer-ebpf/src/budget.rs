//! For `viptrace watch`: the limits on how many flows are followed, and for how long.
//!
//! A followed flow holds a lease, which all of its tuples share and which is good for a number of events. When
//! that runs out, every probe lets go of the flow at the same moment, and an event says so. The analysis then
//! knows that the silence which follows is not the network's.

use aya_ebpf::{macros::map, maps::Array};

use crate::{maps::counters, relaxed::Relaxed};

pub(crate) const SECOND: u64 = 1_000_000_000;
/// An allowance can be saved up for this long.
const BURST: u64 = 8 * SECOND;
const EVENTS_PER_BUDGET: u32 = 400;
const MAX_BUDGETS: usize = 1 << 12;

/// Why a flow is to be followed.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Trigger {
    None,
    /// Its destination is seldom called.
    RareDestination,
    /// It is one of a few that stand for a busy destination's.
    Sample,
    /// Its destination has lately shown a sign of harm.
    Suspect,
    /// It shows one itself.
    Symptom,
    /// Its `connect()` was chosen, and has been allowed for.
    SampledConnect,
}

/// A token bucket, kept as the time up to which it has been spent.
#[repr(transparent)]
pub(crate) struct TokenBucket(Relaxed<u64>);

impl TokenBucket {
    #[inline(always)]
    pub(crate) fn allows(&self, time: u64, interval: u64) -> bool {
        self.0.get() + interval <= time + BURST
    }

    #[inline(always)]
    pub(crate) fn take(&self, time: u64, interval: u64) -> bool {
        if !self.allows(time, interval) {
            return false;
        }
        self.0.set(self.0.get().max(time) + interval);
        true
    }

    #[inline(always)]
    pub(crate) fn refill(&self) {
        self.0.set(0);
    }
}

/// Counts from 1, and wraps.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct EventBudget(pub u16);

#[repr(C)]
struct BudgetSlot {
    budget: Relaxed<u32>,
    events_left: Relaxed<u32>,
}

#[repr(C)]
struct RateLimits {
    /// The whole node's, for each occasion, so that many of one kind leave room for the others.
    rare_destinations: TokenBucket,
    samples: TokenBucket,
    suspects: TokenBucket,
    symptoms: TokenBucket,
    last_budget: Relaxed<u64>,
    budgets: [BudgetSlot; MAX_BUDGETS],
}

#[map]
static RATE_LIMITS: Array<RateLimits> = Array::with_max_entries(1, 0);

/// Whether the node can afford to follow one more flow.
#[inline(never)]
pub(crate) fn admit(trigger: Trigger, time: u64) -> bool {
    let (Some(limits), Some(counters)) = (RATE_LIMITS.get(0), counters()) else { return false };
    let is_allowed = match trigger {
        Trigger::None => false,
        Trigger::RareDestination => limits.rare_destinations.take(time, SECOND / 10),
        Trigger::Sample => limits.samples.take(time, SECOND / 5),
        Trigger::Suspect => limits.suspects.take(time, SECOND / 25),
        Trigger::Symptom => limits.symptoms.take(time, SECOND / 25),
        Trigger::SampledConnect => true,
    };
    counters.passed_over.add(u64::from(!is_allowed && trigger == Trigger::Symptom));
    is_allowed
}

impl EventBudget {
    pub(crate) const NONE: Self = Self(0);

    /// The oldest lease ends to make room.
    #[inline(never)]
    pub(crate) fn open() -> Self {
        let Some(limits) = RATE_LIMITS.get(0) else { return Self::NONE };
        let budget = Self((limits.last_budget.get() as u16).wrapping_add(1).max(1));
        limits.last_budget.set(budget.0.into());
        let slot = &limits.budgets[usize::from(budget.0) % MAX_BUDGETS];
        slot.budget.set(budget.0.into());
        slot.events_left.set(EVENTS_PER_BUDGET);
        budget
    }

    /// Pays for one event. False if the lease is over.
    #[inline(always)]
    pub(crate) fn spend(self) -> bool {
        let Some(limits) = RATE_LIMITS.get(0) else { return false };
        let slot = &limits.budgets[usize::from(self.0) % MAX_BUDGETS];
        let events_left = slot.events_left.get();
        if slot.budget.get() != u32::from(self.0) || events_left == 0 {
            return false;
        }
        slot.events_left.set(events_left - 1);
        true
    }
}
