//! The latest records of a running trace, from which small captures are cut.

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    time::Duration,
};

use bytes::Bytes;
use tracer_model::{
    record::{End, Ending, Observation, Record, Start},
    time::Time,
};

use crate::{
    TraceId, Writer,
    memory::Memory,
    relevance::{Relevance, Wanted},
};

/// Every exchange has been judged this long after its last packet, so later ticks and facts add nothing.
const JUDGED_WITHIN: Duration = Duration::from_secs(6);

pub struct History {
    capacity: usize,
    traces: BTreeMap<TraceId, Kept>,
}

#[derive(Default)]
struct Kept {
    /// What was known before the oldest of the records.
    before: Memory,
    records: VecDeque<Record>,
    /// It has been told all that happened up to this time.
    now: Time,
}

impl History {
    /// It keeps this many records of each node.
    pub fn new(capacity: usize) -> Self {
        Self { capacity, traces: BTreeMap::new() }
    }

    pub fn push(&mut self, trace: TraceId, record: &Record) {
        let kept = self.traces.entry(trace).or_default();
        if !matches!(record, Record::Lost(_)) {
            kept.now = kept.now.max(record.time());
        }
        let record = match record {
            Record::Start(start) => return kept.before.start = Some(start.clone()),
            Record::Fact(_, fact) if kept.before.start.is_none() => return kept.before.learn(fact),
            Record::End(_) => return,
            // Its bytes are a part of a whole batch, which they would keep in memory.
            Record::Observation(seen) => Record::Observation(Observation {
                bytes: Bytes::copy_from_slice(&seen.bytes),
                ..seen.clone()
            }),
            other => other.clone(),
        };
        if kept.records.len() >= self.capacity
            && let Some(Record::Fact(_, fact)) = kept.records.pop_front()
        {
            kept.before.learn(&fact);
        }
        kept.records.push_back(record);
    }

    /// A whole capture of what is wanted, or `None` if nothing of that is kept.
    pub fn excerpt(&self, wanted: &Wanted) -> io::Result<Option<Vec<u8>>> {
        let mut bytes = Vec::new();
        let mut writer = Writer::new(&mut bytes);
        let mut is_empty = true;
        for (trace, kept) in &self.traces {
            for record in kept.excerpt(wanted).unwrap_or_default() {
                writer.write_from(*trace, &record)?;
                is_empty = false;
            }
        }
        writer.flush()?;
        drop(writer);
        Ok(if is_empty { None } else { Some(bytes) })
    }
}

impl Kept {
    fn excerpt(&self, wanted: &Wanted) -> Option<Vec<Record>> {
        let mut relevance = Relevance::new(wanted);
        let chosen = relevance.choose(&self.records);
        let is_due =
            |record: &Record| matches!(wanted.since, Some(since) if record.time() >= since);
        let first =
            self.records.iter().zip(&chosen).position(|(it, chosen)| *chosen || is_due(it))?;
        let began = self.records[first].time();

        let mut memory = Memory::default();
        let later_facts = self.records.iter().take(first).filter_map(|record| match record {
            Record::Fact(_, fact) => Some(fact),
            _ => None,
        });
        for fact in self.before.facts().iter().chain(later_facts) {
            if relevance.needs(fact) {
                memory.learn(fact);
            }
        }
        memory.now = began;
        memory.start =
            Some(Start { time: began, view: Default::default(), ..self.before.start.clone()? });
        let mut excerpt: Vec<_> = memory.opening().collect();

        let last = chosen.iter().rposition(|chosen| *chosen).unwrap_or(first).max(first);
        let ends = self.now.min(self.records[last].time() + JUDGED_WITHIN);
        let mut latest_chosen = began;
        for (record, is_chosen) in self.records.iter().zip(chosen).skip(first) {
            let is_kept = match record {
                _ if is_chosen => {
                    latest_chosen = record.time();
                    true
                }
                Record::Fact(time, fact) => *time <= ends && relevance.needs(fact),
                Record::Tick(time) => time.since(latest_chosen) <= JUDGED_WITHIN,
                Record::Lost(lost) => lost.time <= ends,
                _ => false,
            };
            if is_kept {
                excerpt.push(record.clone());
            }
        }
        excerpt.push(Record::End(End::early(ends, Ending::Finished)));
        Some(excerpt)
    }
}
