//! Merges the records of one watch's captures into one trace, each record once.

use std::{
    collections::{BTreeMap, VecDeque},
    hash::{Hash, Hasher},
    mem,
    time::Duration,
};

use rustc_hash::FxHashMap;
use tracer_model::{
    bounded_map::BoundedMap,
    net::Tuple,
    record::{End, Ending, Observation, Record, SamplingEnd, Start},
    time::Time,
};

use super::{WatchId, facts};
use crate::{Error, TraceId, TraceRecord, note::JsonNote, trace_state::TraceState};

/// At the end of a trace, the analysis does not judge a request that has waited for less than this.
const TOO_SOON: Duration = Duration::from_secs(1);
/// For each capture. A watch keeps fewer records than this.
const MAX_FLOWS: usize = 16_384;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FileId(pub usize);

/// Earlier releases gave one trace id to two captures that begin with the same record.
pub(super) type CaptureId = (FileId, TraceId);
pub(super) type ResultQueue = VecDeque<Result<TraceRecord, Error>>;

pub(super) struct SplicedTrace {
    pub watch: WatchId,
    /// That of its first capture.
    trace: TraceId,
    state: TraceState,
    /// The capture that first had each of the latest records, by the record's hash.
    emitted: BoundedMap<u64, CaptureId, 65_536>,
    open: BTreeMap<CaptureId, FxHashMap<Tuple, LastDirection>>,
    /// For the flows that a capture's end cut off. They are emitted only if the trace goes on.
    sampling_ends: Vec<SamplingEnd>,
    ticked: Time,
    end: Option<End>,
}

/// The direction of a flow's latest packets, and when the first of them came.
struct LastDirection {
    tuple: Tuple,
    since: Time,
}

impl SplicedTrace {
    pub(super) fn new(watch: WatchId, trace: TraceId) -> Self {
        let (state, emitted, open, sampling_ends, ticked, end) = Default::default();
        Self { watch, trace, state, emitted, open, sampling_ends, ticked, end }
    }

    pub(super) fn begin(
        &mut self,
        id: CaptureId,
        opening: Vec<Record>,
        start: Start,
        out: &mut ResultQueue,
    ) {
        self.open.insert(id, FxHashMap::default());
        if self.state.start.is_none() {
            self.state.start = Some(start.clone());
            opening.into_iter().chain([Record::Start(start)]).for_each(|it| self.emit(it, out));
            return;
        }
        let later = facts::of(&opening);
        // In reverse, so that a route goes before its interface.
        let known = self.state.current_facts().iter().rev();
        let removals: Vec<_> = known.filter_map(|fact| facts::removal(fact, &later)).collect();
        removals.into_iter().for_each(|fact| self.emit(Record::Fact(start.time, fact), out));
        for record in opening {
            if !matches!(&record, Record::Fact(_, fact) if self.state.knows(fact)) {
                self.emit(record, out);
            }
        }
    }

    pub(super) fn take(&mut self, id: CaptureId, record: Record, out: &mut ResultQueue) {
        match &record {
            Record::End(end) => return self.close(id, end),
            Record::Tick(time) if *time < self.ticked => return,
            Record::Tick(time) => self.ticked = *time,
            Record::Observation(observation) => self.follow(id, observation),
            _ => {}
        }
        let hash = hash(&record);
        if self.emitted.peek(&hash).is_none_or(|first| *first == id) {
            self.emitted.insert(hash, id);
            self.emit(record, out);
        }
    }

    pub(super) fn finish(self, out: &mut ResultQueue) {
        let mut end = self.end.unwrap_or_default();
        if !self.open.is_empty() {
            end.add(&End::early(self.state.now, Ending::CutShort));
        }
        out.push_back(Ok(TraceRecord { trace: self.trace, record: Record::End(end) }));
    }

    fn follow(&mut self, id: CaptureId, observation: &Observation) {
        let Some(flows) = self.open.get_mut(&id).filter(|it| it.len() < MAX_FLOWS) else { return };
        let (tuple, since) = (observation.headers.flow(), observation.context.time);
        let last = flows.entry(tuple.either_direction()).or_insert(LastDirection { tuple, since });
        if last.tuple != tuple {
            *last = LastDirection { tuple, since };
        }
    }

    /// A reply that was about to come when a capture ended is in no capture, and the next capture's ticks would
    /// make a time-out of that. So such flows are marked as no longer sampled.
    fn close(&mut self, id: CaptureId, end: &End) {
        let flows = self.open.remove(&id).unwrap_or_default();
        let cut_off = flows.into_iter().filter(|(flow, last)| {
            end.time.since(last.since) < TOO_SOON
                && self.open.values().all(|others| !others.contains_key(flow))
        });
        self.sampling_ends.extend(cut_off.map(|(tuple, _)| SamplingEnd { time: end.time, tuple }));
        self.end.get_or_insert_default().add(end);
    }

    fn emit(&mut self, record: Record, out: &mut ResultQueue) {
        match &record {
            Record::Fact(_, fact) => self.state.learn(fact),
            Record::Lost(_) => {}
            _ => self.state.now = self.state.now.max(record.time()),
        }
        let records = self.sampling_ends.drain(..).map(Record::SamplingEnd).chain([record]);
        out.extend(records.map(|record| Ok(TraceRecord { trace: self.trace, record })));
    }
}

/// An observation's hash leaves out its NAT rules, which a capture repeats with the first packet that it has of
/// a flow.
fn hash(record: &Record) -> u64 {
    let mut hasher = siphasher::sip::SipHasher13::new();
    record.time().hash(&mut hasher);
    match record {
        Record::Observation(Observation { context: at, bytes, .. }) => {
            (at.skb, at.link, mem::discriminant(&at.point), bytes).hash(&mut hasher)
        }
        _ => serde_json::to_vec(&JsonNote::of(record)).ok().hash(&mut hasher),
    }
    hasher.finish()
}
