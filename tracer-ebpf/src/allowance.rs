//! For `viptrace watch`: the limits on how many flows are followed, and for how long.
//!
//! A followed flow holds a lease, which all of its tuples share and which is good for a number of events. When
//! that runs out, every probe lets go of the flow at the same moment, and an event says so. The analysis then
//! knows that the silence which follows is not the network's.

use aya_ebpf::{macros::map, maps::Array};

use crate::{maps::counters, shared::Shared};

pub(crate) const SECOND: u64 = 1_000_000_000;
/// An allowance can be saved up for this long.
const SAVED_FOR: u64 = 8 * SECOND;
const LEASE_EVENTS: u32 = 400;
const LEASES: usize = 1 << 12;

/// Why a flow is to be followed.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Occasion {
    None,
    /// Its destination is seldom called.
    Seldom,
    /// It is one of a few that stand for a busy destination's.
    Sample,
    /// Its destination has lately shown a sign of harm.
    Suspect,
    /// It shows one itself.
    Sign,
    /// Its `connect()` was chosen, and has been allowed for.
    Announced,
}

/// A token bucket, kept as the time up to which it has been spent.
#[repr(transparent)]
pub(crate) struct Allowance(Shared<u64>);

impl Allowance {
    #[inline(always)]
    pub(crate) fn allows(&self, time: u64, interval: u64) -> bool {
        self.0.get() + interval <= time + SAVED_FOR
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
pub(crate) struct Lease(pub u16);

#[repr(C)]
struct Balance {
    lease: Shared<u32>,
    events: Shared<u32>,
}

#[repr(C)]
struct Ledger {
    /// The whole node's, for each occasion, so that many of one kind leave room for the others.
    seldom: Allowance,
    samples: Allowance,
    suspects: Allowance,
    signs: Allowance,
    last_lease: Shared<u64>,
    balances: [Balance; LEASES],
}

#[map]
static LEDGER: Array<Ledger> = Array::with_max_entries(1, 0);

/// Whether the node can afford to follow one more flow.
#[inline(never)]
pub(crate) fn afford(occasion: Occasion, time: u64) -> bool {
    let (Some(ledger), Some(counters)) = (LEDGER.get(0), counters()) else { return false };
    let is_allowed = match occasion {
        Occasion::None => false,
        Occasion::Seldom => ledger.seldom.take(time, SECOND / 10),
        Occasion::Sample => ledger.samples.take(time, SECOND / 5),
        Occasion::Suspect => ledger.suspects.take(time, SECOND / 25),
        Occasion::Sign => ledger.signs.take(time, SECOND / 25),
        Occasion::Announced => true,
    };
    counters.passed_over.add(u64::from(!is_allowed && occasion == Occasion::Sign));
    is_allowed
}

impl Lease {
    pub(crate) const NONE: Self = Self(0);

    /// The oldest lease ends to make room.
    #[inline(never)]
    pub(crate) fn open() -> Self {
        let Some(ledger) = LEDGER.get(0) else { return Self::NONE };
        let lease = Self((ledger.last_lease.get() as u16).wrapping_add(1).max(1));
        ledger.last_lease.set(lease.0.into());
        let balance = &ledger.balances[usize::from(lease.0) % LEASES];
        balance.lease.set(lease.0.into());
        balance.events.set(LEASE_EVENTS);
        lease
    }

    /// Pays for one event. False if the lease is over.
    #[inline(always)]
    pub(crate) fn spend(self) -> bool {
        let Some(ledger) = LEDGER.get(0) else { return false };
        let balance = &ledger.balances[usize::from(self.0) % LEASES];
        let events = balance.events.get();
        if balance.lease.get() != u32::from(self.0) || events == 0 {
            return false;
        }
        balance.events.set(events - 1);
        true
    }
}
