//! Reads the packet counters of the rules that may have dropped a packet, and notes when each last moved.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use tracer_model::rule::Backend;
use tracer_netfilter::{CounterId, CounterState, Ruleset};

use super::{legacy::LegacyReader, nft::NftReader};

/// How long after a counter moved it still accounts for a drop: events wait in a queue.
pub(super) const RECENT: Duration = Duration::from_secs(2);
const READS_PER_SECOND: f64 = 500.0;
/// Copying this much of a legacy table counts as one read.
const BYTES_PER_READ: f64 = 16_384.0;

struct CounterReading {
    packets: u64,
    moved: Option<Instant>,
}

#[derive(Default)]
pub(super) struct CounterReader {
    /// At most one for each rule.
    readings: HashMap<CounterId, CounterReading>,
    /// The rate limit: when the reads made so far would have ended at `READS_PER_SECOND`.
    busy_until: Option<Instant>,
}

impl CounterReader {
    /// The ids hold only until the rules change.
    pub(super) fn forget(&mut self) {
        self.readings.clear();
    }

    /// Allows a second's worth of reads in a burst.
    fn may_read(&mut self, reads: f64) -> bool {
        let now = Instant::now();
        let from = self.busy_until.map_or(now, |until| until.max(now));
        let allowed = from - now < Duration::from_secs(1);
        if allowed {
            self.busy_until = Some(from + Duration::from_secs_f64(reads / READS_PER_SECOND));
        }
        allowed
    }

    /// Reads the counters again, as far as the rate limit allows. The others keep their last readings.
    pub(super) fn update(
        &mut self,
        ruleset: &Ruleset,
        ids: &[CounterId],
        nft: &mut NftReader,
        legacy: &LegacyReader,
    ) {
        let counters = || ids.iter().filter_map(|&id| Some((id, ruleset.counter(id)?)));
        // nftables gives one rule at a time.
        for (id, counter) in counters() {
            if counter.table.backend != Backend::IptablesLegacy && self.may_read(1.0) {
                self.note(id, counter.packets, nft.packets(&counter));
            }
        }
        // A legacy table comes only whole, so one copy serves all of its rules.
        for table in &legacy.tables {
            let mut own = counters().filter(|(_, counter)| table.is(counter.table)).peekable();
            if own.peek().is_some() && self.may_read(1.0 + table.size() as f64 / BYTES_PER_READ) {
                let now = table.counters();
                for (id, counter) in own {
                    self.note(id, counter.packets, now.as_ref().map(|now| now(counter.handle)));
                }
            }
        }
    }

    /// `at_first` is the count when the rules were read. `now` is `None` if the counter could not be read.
    fn note(&mut self, id: CounterId, at_first: u64, now: Option<u64>) {
        let Some(packets) = now else {
            self.readings.remove(&id);
            return;
        };
        let last =
            self.readings.entry(id).or_insert(CounterReading { packets: at_first, moved: None });
        if packets != last.packets {
            *last = CounterReading { packets, moved: Some(Instant::now()) };
        }
    }

    pub(super) fn state(&self, id: CounterId) -> CounterState {
        let Some(reading) = self.readings.get(&id) else { return CounterState::Unknown };
        match reading.moved {
            Some(at) if at.elapsed() < RECENT => CounterState::JustMoved,
            Some(_) => CounterState::Moved,
            None if reading.packets == 0 => CounterState::Zero,
            None => CounterState::Still,
        }
    }
}
