//! Merges ring buffer events with facts from the other threads, in the order of their times.
//!
//! Events can wait in the ring buffer and the queue while the node changes. Each fact is therefore
//! held until the events reach its time, so that a packet is explained by the state that it met.

use std::{collections::VecDeque, io, sync::mpsc::Receiver, time::Duration};

use anyhow::{Result, bail};
use tracer_model::{
    record::{Fact, Record, Start},
    time::Time,
};

use super::ring_reader::RingMessage;
use crate::{clock::TraceClock, collectors::Collectors, throttle::ReadPriority};

/// How often the collectors are refreshed even if no packet arrives. A target's endpoints may come
/// from kube-proxy's rules, and the filter has to follow them.
const TARGET_REFRESH: Duration = Duration::from_secs(1);

pub(super) struct RecordMerger {
    collectors: Collectors,
    clock: TraceClock,
    sources: [Receiver<(Time, Fact)>; 2],
    /// Facts that are newer than the events so far.
    pending_facts: VecDeque<(Time, Fact)>,
    /// The latest time in the stream.
    now: Time,
    /// When the last such refresh was made. `None` if the filter has no targets.
    targets_refreshed: Option<Time>,
}

impl RecordMerger {
    pub(super) fn new(
        collectors: Collectors,
        clock: TraceClock,
        sources: [Receiver<(Time, Fact)>; 2],
        has_targets: bool,
    ) -> Self {
        let now = clock.now();
        let targets_refreshed = has_targets.then_some(now);
        Self { collectors, clock, sources, pending_facts: VecDeque::new(), now, targets_refreshed }
    }

    pub(super) fn run(
        mut self,
        facts: Vec<Fact>,
        start: Start,
        messages: impl Iterator<Item = RingMessage>,
        mut consume: impl FnMut(Record) -> io::Result<()>,
    ) -> Result<()> {
        self.pending_facts.extend(facts.into_iter().map(|fact| (Time::default(), fact)));
        self.receive_facts();
        self.advance(self.clock.now());
        self.collectors.begin(self.now);
        self.flush(&mut consume)?;
        consume(Record::Start(start))?;
        for message in messages {
            self.receive_facts();
            match message {
                RingMessage::Events(batch) => {
                    for event in batch.events() {
                        if let Some(event) = self.collectors.read(event, &self.clock) {
                            self.advance(event.time);
                            self.collectors.event(&event, &self.clock);
                            self.flush(&mut consume)?;
                        }
                    }
                }
                RingMessage::Lost(lost) => self.collectors.sink.records.push(Record::Lost(lost)),
                RingMessage::Tick(read_up_to) => self.tick(read_up_to.unwrap_or(self.now)),
                RingMessage::End(offered) => {
                    self.collectors.end(self.now, offered?);
                    return Ok(self.flush(&mut consume)?);
                }
            }
            self.flush(&mut consume)?;
        }
        bail!("the ring buffer's reader ended early")
    }

    fn flush(&mut self, consume: impl FnMut(Record) -> io::Result<()>) -> io::Result<()> {
        self.collectors.sink.records.drain(..).try_for_each(consume)
    }

    fn receive_facts(&mut self) {
        let before = self.pending_facts.len();
        self.pending_facts.extend(self.sources.iter().flat_map(Receiver::try_iter));
        if self.pending_facts.len() > before {
            self.pending_facts.make_contiguous().sort_by_key(|(time, _)| *time);
        }
    }

    /// Emits the pending facts up to `time`. Those of the initial state have no time, and get this
    /// one.
    fn advance(&mut self, time: Time) {
        self.now = self.now.max(time);
        while let Some((fact_time, fact)) =
            self.pending_facts.pop_front_if(|(fact_time, _)| *fact_time <= time)
        {
            let fact_time = if fact_time == Time::default() { time } else { fact_time };
            self.collectors.sink.fact(fact_time, fact);
        }
    }

    fn tick(&mut self, time: Time) {
        self.advance(time);
        let sink = &mut self.collectors.sink;
        if let Some(offset) = self.clock.new_offset(sink.clock_offsets.latest()) {
            sink.clock_offsets.push(self.clock.now(), offset);
            sink.fact(time, Fact::ClockOffset(offset));
        }
        if self.targets_refreshed.is_some_and(|then| time.since(then) >= TARGET_REFRESH) {
            self.targets_refreshed = Some(time);
            self.collectors.refresh(time, ReadPriority::Routine);
        }
        self.collectors.tick(time);
    }
}
