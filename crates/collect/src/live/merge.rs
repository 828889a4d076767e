//! Merges events and facts into one stream of records, in the order of their times.

use std::{collections::VecDeque, io, sync::mpsc::Receiver, time::Duration};

use anyhow::{Result, bail};
use tracer_model::{
    record::{Fact, Record, Start},
    time::Time,
};

use super::ring_reader::Message;
use crate::{clock::Clock, collectors::Collectors, throttle::Urgency};

/// How often the rules are read for a target's endpoints, when no packet calls for them.
const NAME_CHECK: Duration = Duration::from_secs(1);

pub(super) struct Merge {
    collectors: Collectors,
    clock: Clock,
    sources: [Receiver<(Time, Fact)>; 2],
    /// Facts that are newer than the events so far.
    early: VecDeque<(Time, Fact)>,
    /// The latest time in the stream.
    now: Time,
    /// When the rules were last read for the targets' sake, if there are targets.
    names_checked: Option<Time>,
}

impl Merge {
    pub(super) fn new(
        collectors: Collectors,
        clock: Clock,
        sources: [Receiver<(Time, Fact)>; 2],
        has_targets: bool,
    ) -> Self {
        let now = clock.now();
        Self {
            collectors,
            clock,
            sources,
            early: VecDeque::new(),
            now,
            names_checked: has_targets.then_some(now),
        }
    }

    pub(super) fn run(
        mut self,
        facts: Vec<Fact>,
        start: Start,
        messages: impl Iterator<Item = Message>,
        mut consume: impl FnMut(Record) -> io::Result<()>,
    ) -> Result<()> {
        self.early.extend(facts.into_iter().map(|fact| (Time::default(), fact)));
        self.receive_facts();
        self.advance(self.clock.now());
        self.collectors.begin(self.now);
        consume_all(&mut self.collectors.stream.records, &mut consume)?;
        consume(Record::Start(start))?;
        for message in messages {
            self.receive_facts();
            match message {
                Message::Events(batch) => {
                    for event in batch.events() {
                        if let Some(event) = self.collectors.read(event, &self.clock) {
                            self.advance(event.time);
                            self.collectors.event(&event, &self.clock);
                            consume_all(&mut self.collectors.stream.records, &mut consume)?;
                        }
                    }
                }
                Message::Lost(lost) => self.collectors.stream.records.push(Record::Lost(lost)),
                Message::Tick(read_up_to) => self.tick(read_up_to.unwrap_or(self.now)),
                Message::End { offered } => {
                    self.collectors.end(self.now, offered);
                    return Ok(consume_all(&mut self.collectors.stream.records, &mut consume)?);
                }
                Message::Failed(error) => return Err(error),
            }
            consume_all(&mut self.collectors.stream.records, &mut consume)?;
        }
        bail!("the ring buffer's reader ended early")
    }

    fn receive_facts(&mut self) {
        let before = self.early.len();
        self.early.extend(self.sources.iter().flat_map(Receiver::try_iter));
        if self.early.len() > before {
            self.early.make_contiguous().sort_by_key(|(time, _)| *time);
        }
    }

    /// Passes on the facts up to this time.
    fn advance(&mut self, time: Time) {
        self.now = self.now.max(time);
        while let Some((learnt, fact)) = self.early.pop_front_if(|(learnt, _)| *learnt <= time) {
            let learnt = if learnt == Time::default() { time } else { learnt };
            self.collectors.stream.fact(learnt, fact);
        }
    }

    fn tick(&mut self, time: Time) {
        self.advance(time);
        let stream = &mut self.collectors.stream;
        if let Some(offset) = self.clock.new_offset(stream.clock_offsets.latest()) {
            stream.clock_offsets.push(self.clock.now(), offset);
            stream.fact(time, Fact::ClockOffset(offset));
        }
        if let Some(checked) =
            self.names_checked.as_mut().filter(|checked| time.since(**checked) >= NAME_CHECK)
        {
            *checked = time;
            self.collectors.refresh(time, Urgency::Routine);
        }
        self.collectors.tick(time);
    }
}

fn consume_all(
    records: &mut Vec<Record>,
    consume: impl FnMut(Record) -> io::Result<()>,
) -> io::Result<()> {
    records.drain(..).try_for_each(consume)
}
