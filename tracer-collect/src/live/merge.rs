//! Merges events and facts into one stream of records, in the order of their times.

use std::{collections::VecDeque, io, sync::mpsc::Receiver, time::Duration};

use anyhow::{Result, bail};
use tracer_model::{
    record::{End, Fact, Record, Start},
    time::Time,
};

use super::pump::Message;
use crate::{
    clock::Clock,
    node::{Enricher, Watch},
    probe::{Decoded, Decoder},
};

/// How often the rules are read for a named target's endpoints, when no packet calls for them.
const NAME_CHECK: Duration = Duration::from_secs(1);

pub struct Merge {
    enricher: Enricher,
    decoder: Decoder,
    clock: Clock,
    sources: [Receiver<(Time, Fact)>; 2],
    /// Facts that are newer than the events so far.
    early: VecDeque<(Time, Fact)>,
    /// The latest time in the stream.
    now: Time,
    /// When the rules were last read for the targets' sake, if there are named targets.
    names_checked: Option<Time>,
    records: Vec<Record>,
}

impl Merge {
    pub fn new(
        enricher: Enricher,
        decoder: Decoder,
        clock: Clock,
        sources: [Receiver<(Time, Fact)>; 2],
        follows_names: bool,
    ) -> Self {
        let now = clock.now();
        let (early, records) = Default::default();
        Self {
            enricher,
            decoder,
            clock,
            sources,
            early,
            now,
            names_checked: follows_names.then_some(now),
            records,
        }
    }

    pub fn run(
        mut self,
        facts: Vec<Fact>,
        start: Start,
        messages: &Receiver<Message>,
        mut consume: impl FnMut(Record) -> io::Result<()>,
    ) -> Result<()> {
        self.early.extend(facts.into_iter().map(|fact| (Time::default(), fact)));
        self.receive_facts();
        self.advance(self.clock.now());
        consume_all(&mut self.records, &mut consume)?;
        consume(Record::Start(start))?;
        for message in messages {
            self.receive_facts();
            match message {
                Message::Events(batch) => {
                    for event in batch.events() {
                        if let Some(event) = self.decoder.decode(event, &self.clock) {
                            self.event(event);
                            consume_all(&mut self.records, &mut consume)?;
                        }
                    }
                }
                Message::Lost(lost) => self.records.push(Record::Lost(lost)),
                Message::Tick(read_up_to) => self.tick(read_up_to.unwrap_or(self.now)),
                Message::End { offered } => {
                    self.end(offered);
                    return Ok(consume_all(&mut self.records, &mut consume)?);
                }
                Message::Failed(error) => return Err(error),
            }
            consume_all(&mut self.records, &mut consume)?;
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
            self.enricher.fact(learnt, fact, &mut self.records);
        }
    }

    fn event(&mut self, event: Decoded) {
        if let Decoded::Observation(observation) = &event {
            self.advance(observation.context.time);
        }
        self.enricher.event(event, &mut self.records);
    }

    fn tick(&mut self, time: Time) {
        self.advance(time);
        if let Some(checked) =
            self.names_checked.as_mut().filter(|checked| time.since(**checked) >= NAME_CHECK)
        {
            *checked = time;
            self.enricher.check(time, &mut self.records);
        }
        self.records.push(Record::Tick(time));
    }

    fn end(&mut self, offered: u64) {
        // A packet that is still stuck is most likely waiting for a neighbour.
        let neighbours = Watch::open().and_then(|mut watch| watch.unresolved()).unwrap_or_default();
        for fact in neighbours {
            self.enricher.fact(self.now, fact, &mut self.records);
        }
        let (probes, delivered) = (self.decoder.counts(), self.decoder.delivered());
        self.records.push(Record::End(End {
            time: self.now,
            offered,
            probes,
            delivered,
            ..End::default()
        }));
    }
}

fn consume_all(
    records: &mut Vec<Record>,
    consume: impl FnMut(Record) -> io::Result<()>,
) -> io::Result<()> {
    records.drain(..).try_for_each(consume)
}
