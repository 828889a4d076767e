//! The latest records of a running trace, from which small captures are cut.

use std::{
    collections::{BTreeMap, VecDeque},
    io,
};

use bytes::Bytes;
use tracer_model::{
    record::{Fact, Observation, Record},
    time::{ClockOffset, Time},
};

use crate::{ExcerptFilter, ExcerptPlanner, TraceId, Writer, trace_state::TraceState};

const MAX_SNAPSHOTS: usize = 6;

pub struct History {
    capacity: usize,
    traces: BTreeMap<TraceId, TraceHistory>,
}

#[derive(Default)]
struct TraceHistory {
    /// What was known before the oldest of the records.
    before: TraceState,
    records: VecDeque<Record>,
    clock_offset: ClockOffset,
}

impl History {
    /// It keeps this many records of each node.
    pub fn new(capacity: usize) -> Self {
        Self { capacity, traces: BTreeMap::new() }
    }

    pub fn push(&mut self, trace: TraceId, record: &Record) {
        let kept = self.traces.entry(trace).or_default();
        let record = match record {
            Record::Start(start) => return kept.before.start = Some(start.clone()),
            Record::Fact(_, Fact::ClockOffset(offset)) => return kept.clock_offset = *offset,
            Record::Fact(_, fact) if kept.before.start.is_none() => return kept.before.learn(fact),
            Record::End(_) => return,
            // Its bytes are a part of a whole batch, which they would keep in memory.
            Record::Observation(seen) => Record::Observation(Observation {
                bytes: Bytes::copy_from_slice(&seen.bytes),
                ..seen.clone()
            }),
            Record::Snapshot(..) => {
                kept.forget_old_snapshots();
                record.clone()
            }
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
    pub fn excerpt(&self, wanted: &ExcerptFilter) -> io::Result<Option<Vec<u8>>> {
        self.cut(wanted).as_ref().map(Excerpt::to_capture).transpose()
    }

    /// The records of such a capture. Their times are by the wall clock as it now stands.
    pub fn cut(&self, wanted: &ExcerptFilter) -> Option<Excerpt> {
        let cut = |(trace, kept): (&TraceId, &TraceHistory)| Some((*trace, kept.excerpt(wanted)?));
        let traces: Vec<_> = self.traces.iter().filter_map(cut).collect();
        (!traces.is_empty()).then_some(Excerpt { traces })
    }
}

/// A part of a [`History`].
pub struct Excerpt {
    traces: Vec<(TraceId, Vec<Record>)>,
}

impl Excerpt {
    /// One trace after the other.
    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.traces.iter().flat_map(|(_, records)| records)
    }

    /// A copy for each of its snapshots, newest first, that has no other. With no snapshot, there is one copy.
    pub fn with_each_snapshot(&self) -> impl Iterator<Item = Self> {
        let snapshot_time = |record: &Record| match record {
            Record::Snapshot(time, _) => Some(*time),
            _ => None,
        };
        let mut times: Vec<_> = self.records().filter_map(snapshot_time).collect();
        times.resize(times.len().max(1), Time::default());
        times.into_iter().rev().map(move |kept| {
            let mut traces = self.traces.clone();
            for (_, records) in &mut traces {
                records.retain(|record| snapshot_time(record).is_none_or(|time| time == kept));
            }
            Self { traces }
        })
    }

    pub fn to_capture(&self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let mut writer = Writer::new(&mut bytes);
        for (trace, records) in &self.traces {
            // Two of a watch's captures can begin with the same record. With one trace id, a file that they are
            // merged into would have the frames of one pass for copies of the other's.
            if records.iter().any(|it| matches!(it, Record::Start(start) if start.is_watch)) {
                writer.salt = records.iter().flat_map(|it| it.time().0.to_le_bytes()).collect();
            }
            records.iter().try_for_each(|record| writer.write_from(*trace, record))?;
        }
        writer.flush()?;
        drop(writer);
        Ok(bytes)
    }
}

impl TraceHistory {
    /// Makes room for one more. A snapshot is thousands of times the size of any other record.
    fn forget_old_snapshots(&mut self) {
        let is_snapshot = |record: &Record| matches!(record, Record::Snapshot(..));
        let mut left = self.records.iter().filter(|it| is_snapshot(it)).count();
        self.records.retain(|record| {
            left -= usize::from(is_snapshot(record));
            !is_snapshot(record) || left + 1 < MAX_SNAPSHOTS
        });
    }

    fn excerpt(&self, wanted: &ExcerptFilter) -> Option<Vec<Record>> {
        let known =
            self.before.facts().iter().map(|fact| Record::Fact(Time::default(), fact.clone()));
        let opening: Vec<_> = known.chain([Record::Start(self.before.start.clone()?)]).collect();
        let records = || opening.iter().chain(&self.records);
        let mut plan = ExcerptPlanner::new(wanted);
        records().for_each(|record| plan.see(record));
        let (mut cut, mut excerpt) = (plan.into_cut()?, Vec::new());
        records().for_each(|record| cut.take(record, &mut excerpt));
        excerpt.push(cut.end());
        excerpt.iter_mut().for_each(|record| to_wall_clock(record, self.clock_offset));
        Some(excerpt)
    }
}

fn to_wall_clock(record: &mut Record, offset: ClockOffset) {
    let shift = |time: &mut Time| *time = offset.to_wall(*time);
    match record {
        Record::Start(start) => shift(&mut start.time),
        Record::Observation(observation) => shift(&mut observation.context.time),
        Record::NatChoice(choice) => shift(&mut choice.time),
        Record::Call(call) => shift(&mut call.time),
        Record::Neighbour(packet) => shift(&mut packet.time),
        Record::SamplingEnd(end) => shift(&mut end.time),
        Record::FailedRequest(failure) => shift(&mut failure.time),
        Record::Lost(lost) => shift(&mut lost.time),
        Record::Tick(time) | Record::Snapshot(time, _) => shift(time),
        Record::End(end) => shift(&mut end.time),
        Record::Fact(time, fact) => {
            shift(time);
            match fact {
                Fact::TunnelDrop(drop) => shift(&mut drop.time),
                Fact::CpuThrottling(throttling) => shift(&mut throttling.until),
                Fact::WireGuard(route) => {
                    route.peer.iter_mut().flat_map(|peer| &mut peer.last_handshake).for_each(shift)
                }
                _ => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tracer_model::record::Start;

    use super::*;
    use crate::Reader;

    #[test]
    fn an_excerpt_has_all_its_times_by_the_clock_as_it_now_stands() {
        let times = |offset: Option<i64>| {
            let mut history = History::new(2);
            let start = Record::Start(Start { time: Time(1000), ..Start::default() });
            let step =
                offset.map(|it| Record::Fact(Time(2500), Fact::ClockOffset(ClockOffset(it))));
            let records =
                [Some(start), Some(Record::Tick(Time(2000))), step, Some(Record::Tick(Time(3000)))];
            records.iter().flatten().for_each(|record| history.push(TraceId::default(), record));
            let wanted = ExcerptFilter { since: Some(Time(2000)), ..ExcerptFilter::default() };
            let capture = io::Cursor::new(history.excerpt(&wanted).unwrap().unwrap());
            Reader::new(Box::new(capture))
                .map(|record| record.unwrap().time().0)
                .collect::<Vec<_>>()
        };
        assert_eq!(times(None), [2000, 2000, 3000, 3000]);
        assert_eq!(times(Some(500)), [2500, 2500, 3500, 3500]);
        assert_eq!(times(Some(-500)), [1500, 1500, 2500, 2500]);
    }
}
