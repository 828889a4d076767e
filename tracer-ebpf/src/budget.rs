//! For `viptrace watch`: limits how many flows are sampled, and how many events each may emit.
//!
//! A node-wide token bucket for each kind of [`Trigger`] admits new flows. An admitted flow gets an [`EventBudget`],
//! which all of its tuples share, before and after NAT. When that is spent, every probe stops sampling the flow at the
//! same moment and emits `SamplingEnd`. The analysis then knows that the silence which follows is not the network's.

use aya_ebpf::{macros::map, maps::Array};

use crate::{maps::counters, relaxed::Relaxed};

pub(crate) const SECOND: u64 = 1_000_000_000;
/// A token bucket holds the tokens of this long a time.
const BURST: u64 = 8 * SECOND;
const EVENTS_PER_BUDGET: u32 = 400;
const MAX_BUDGETS: usize = 1 << 12;

/// Why a flow is to be sampled.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Trigger {
    None,
    /// It is a new call, and its destination is called so rarely that tokens are left over.
    RareDestination,
    /// It is a new call, and one of the few that are sampled of a busy destination.
    Sample,
    /// It is a new call, and its destination has lately shown a symptom.
    Suspect,
    /// The flow itself shows a symptom, such as a drop or a retransmission.
    Symptom,
    /// It was sampled at its `connect()`, which has already taken a token.
    SampledConnect,
}

/// A token bucket that gains a token every `interval`. It is stored as the time up to which its tokens are spent, so
/// nothing has to refill it.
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

/// The id of a sampled flow's [`BudgetSlot`]. Ids count from 1, and wrap.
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
    /// One node-wide bucket for each trigger, so that a storm of one kind leaves room for the others.
    rare_destinations: TokenBucket,
    samples: TokenBucket,
    suspects: TokenBucket,
    symptoms: TokenBucket,
    last_budget: Relaxed<u64>,
    budgets: [BudgetSlot; MAX_BUDGETS],
}

#[map]
static RATE_LIMITS: Array<RateLimits> = Array::with_max_entries(1, 0);

/// Takes a token from the trigger's node-wide bucket. False if no more flows may be sampled for that reason now.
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

    /// Starts a budget. The slots are used in turn, so this ends the oldest budget.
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

    /// Takes one event from the budget. False if it is spent, or if a newer budget has its slot.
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
