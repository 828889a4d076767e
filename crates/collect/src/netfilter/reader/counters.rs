//! What rule and policy counters say about who dropped a packet.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::kernel::{LegacyTable, NftReader};
use crate::model::{ChainId, NfRule, NfTable, RulePosition};

/// How long after a counter moved it still accounts for a drop: events wait in a queue.
pub(super) const RECENT: Duration = Duration::from_secs(2);
const READS_PER_SECOND: f64 = 500.0;
/// Copying this much of a legacy table counts as one read.
const BYTES_PER_READ: f64 = 16_384.0;

/// From the least to the most telling.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Evidence {
    /// No packet has ever matched.
    Zero,
    /// It has matched, but not since the rules were read.
    Still,
    /// It has no counter, or the counter could not be read.
    Unknown,
    Moved,
    JustMoved,
}

/// A rule, or a base chain's policy.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Counted {
    pub table_index: usize,
    pub base: ChainId,
    pub rule: Option<RulePosition>,
}

struct Reading {
    packets: u64,
    moved: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Counters {
    readings: HashMap<Counted, Reading>,
    /// When the reads made so far will have been paid for.
    paid_until: Option<Instant>,
}

impl Counters {
    pub(super) fn forget(&mut self) {
        self.readings.clear();
    }

    /// Allows a second's worth of reads in a burst.
    fn afford(&mut self, reads: f64) -> bool {
        let now = Instant::now();
        let from = self.paid_until.map_or(now, |until| until.max(now));
        let allowed = from - now < Duration::from_secs(1);
        if allowed {
            self.paid_until = Some(from + Duration::from_secs_f64(reads / READS_PER_SECOND));
        }
        allowed
    }

    /// Reads the counters of one table again, as far as the rate limit allows.
    pub(super) fn update(
        &mut self,
        nft: &mut NftReader,
        table: &NfTable,
        legacy: Option<&LegacyTable>,
        wanted: &[Counted],
    ) {
        let blob = legacy.map(|legacy| {
            self.afford(1.0 + legacy.size() as f64 / BYTES_PER_READ).then(|| legacy.counters())
        });
        for counted in wanted {
            let Some((entry, at_first)) = entry(table, counted).and_then(|e| Some((e, e.packets?)))
            else {
                continue;
            };
            let packets = match &blob {
                Some(None) => continue,
                Some(Some(counters)) => counters.as_ref().map(|packets| packets(entry.handle)),
                None if !self.afford(1.0) => continue,
                None => {
                    let chain = counted.rule.map_or(counted.base, |position| position.chain);
                    nft.packets(table, chain, counted.rule.map(|_| entry.handle))
                }
            };
            let Some(packets) = packets else {
                self.readings.remove(counted);
                continue;
            };
            let reading =
                self.readings.entry(*counted).or_insert(Reading { packets: at_first, moved: None });
            if packets != reading.packets {
                *reading = Reading { packets, moved: Some(Instant::now()) };
            }
        }
    }

    pub(super) fn evidence(&self, counted: &Counted) -> Evidence {
        match self.readings.get(counted) {
            None => Evidence::Unknown,
            Some(Reading { moved: Some(at), .. }) if at.elapsed() < RECENT => Evidence::JustMoved,
            Some(Reading { moved: Some(_), .. }) => Evidence::Moved,
            Some(Reading { packets: 0, .. }) => Evidence::Zero,
            Some(_) => Evidence::Still,
        }
    }
}

fn entry<'a>(table: &'a NfTable, counted: &Counted) -> Option<&'a NfRule> {
    match counted.rule {
        Some(position) => Some(&table[position]),
        None => table[counted.base].base.as_ref().map(|base| &base.policy),
    }
}
