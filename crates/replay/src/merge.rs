//! Puts the records of several sources in the order of their times.
//!
//! Each input is a file or a live stream, and holds one trace or several. A trace is one node's records, timed by that
//! node's clock. Every trace has a queue, and the record that goes next is the earliest at the head of any queue, once
//! [`Skew`] has put their times on a common clock.
//!
//! `Skew` needs packets that two nodes have both seen. So files are read ahead, and the clocks are compared before the
//! order depends on them. If that shows only one trace in one file, its packets bypass the queue from then on.
//!
//! A live input cannot be read ahead. While it may still send an earlier record, the others wait, but only for
//! [`LIVE_WAIT`], so that one silent node does not stop the output.

use std::{
    collections::VecDeque,
    sync::mpsc::{self, Receiver},
    thread,
    time::{Duration, Instant},
};

use tracer_analysis::{NodeId, Skew, Timeline};
use tracer_capture::TraceId;
use tracer_model::{
    record::{End, Ending, Record},
    time::Time,
};

use crate::{
    message::ReplayMessage,
    source::{Item, MAX_QUEUED, RecordSource},
};

/// How far the merge reads ahead, in each trace's own time.
const LOOK_AHEAD: Duration = Duration::from_secs(30);
/// The capacity that a queue keeps when it is empty.
const SHORT_QUEUE: usize = 4;
/// How long a record waits for live sources that may yet send an earlier one.
const LIVE_WAIT: Duration = Duration::from_secs(1);

pub(crate) enum MergeItem<'a> {
    Record(NodeId, &'a Record),
    Message(ReplayMessage),
}

pub(crate) struct RecordMerge {
    inputs: Vec<MergeInput>,
    /// Indexed by `NodeId`.
    traces: Vec<TraceQueue>,
    /// From the live sources' threads: the input's index, with an item or with `None` at its end.
    arrivals: Option<Receiver<(usize, Option<Item>)>>,
    messages: VecDeque<ReplayMessage>,
    skew: Skew,
    /// The common time of the last record that was given, if any was.
    now: Option<Time>,
    /// The records in all queues together.
    queued: usize,
}

struct MergeInput {
    name: String,
    /// `None` for a live source, whose thread has the iterator.
    records: Option<Box<dyn Iterator<Item = Item> + Send>>,
    is_open: bool,
    is_only_trace: bool,
    /// The traces seen in it so far. One has no `NodeId` if it is a duplicate, and is read from another input.
    traces: Vec<(Option<TraceId>, Option<NodeId>)>,
}

/// The records of one trace that have been read and not yet passed on.
#[derive(Default)]
struct TraceQueue {
    /// Each has the trace's latest time up to it, which never decreases, and its time of arrival if it is live.
    records: VecDeque<(Time, Option<Instant>, Record)>,
    latest: Time,
    /// The node's name, once the trace's `Start` has been read.
    node: Option<String>,
    has_ended: bool,
}

impl Timeline for RecordMerge {
    fn skew(&self) -> &Skew {
        &self.skew
    }

    fn has_several(&self) -> bool {
        let silent = self.inputs.iter().filter(|input| input.is_open && input.traces.is_empty());
        self.traces.len() + silent.count() > 1
    }

    fn has_namesake(&self, id: NodeId, name: &str) -> bool {
        let mut traces = self.traces.iter().enumerate();
        traces.any(|(index, trace)| index != id.0 && trace.node.as_deref() == Some(name))
    }

    fn read_up_to(&self, id: NodeId) -> Time {
        let trace = &self.traces[id.0];
        let last = if trace.has_ended { Time(u64::MAX) } else { trace.latest };
        let next = trace.records.front().map_or(last, |(time, ..)| *time);
        self.skew.own(id, self.now.unwrap_or_default()).min(next)
    }
}

impl RecordMerge {
    pub(crate) fn new(sources: Vec<RecordSource>) -> Self {
        let (sender, receiver) = mpsc::sync_channel(1024);
        let arrivals = sources.iter().any(|source| source.is_live).then_some(receiver);
        let inputs = sources.into_iter().enumerate().map(|(index, source)| {
            let RecordSource { name, records, is_live, is_only_trace } = source;
            let mut records = Some(records);
            if let Some(records) = records.take_if(|_| is_live) {
                let sender = sender.clone();
                let mut items = records.map(Some).chain([None]);
                thread::spawn(move || items.try_for_each(|item| sender.send((index, item)).ok()));
            }
            MergeInput { name, records, is_open: true, is_only_trace, traces: Vec::new() }
        });
        let (traces, messages, skew, now, queued) = Default::default();
        Self { inputs: inputs.collect(), traces, arrivals, messages, skew, now, queued }
    }

    /// `None` at the end. The record is passed by reference, since it is large and every move copies it.
    pub(crate) fn with_next<T>(
        &mut self,
        consume: impl FnOnce(MergeItem<'_>, &Self) -> T,
    ) -> Option<T> {
        if let Some(records) = self.only_file() {
            let item = records.next();
            match &item {
                Some(Ok((trace_id, record @ (Record::Observation(_) | Record::Call(_)))))
                    if *trace_id == self.inputs[0].traces[0].0 =>
                {
                    let trace = &mut self.traces[0];
                    trace.latest = trace.latest.max(record.time());
                    self.now = Some(self.skew.common(NodeId(0), trace.latest));
                    return Some(consume(MergeItem::Record(NodeId(0), record), self));
                }
                _ => self.take(0, item, None),
            }
        }
        loop {
            self.fill();
            let heads = self.traces.iter().zip((0..).map(NodeId)).filter_map(|(trace, id)| {
                let (time, arrived, _) = trace.records.front()?;
                Some((self.skew.common(id, *time), id, *arrived))
            });
            let head = heads.min();
            // With one trace, an error is reported after the records that came before it in the file.
            if !self.messages.is_empty() && (head.is_none() || self.traces.len() > 1) {
                return Some(consume(MergeItem::Message(self.messages.pop_front()?), self));
            }
            let is_waiting =
                self.queued < MAX_QUEUED && self.inputs.iter().any(|input| self.lags(input));
            let timeout = match head {
                None if is_waiting => Duration::MAX,
                Some((.., arrived)) if is_waiting => arrived
                    .map_or(Duration::MAX, |arrived| LIVE_WAIT.saturating_sub(arrived.elapsed())),
                _ => Duration::ZERO,
            };
            if !timeout.is_zero() && self.receive(timeout) {
                continue;
            }
            let (now, id, _) = head?;
            let records = &mut self.traces[id.0].records;
            let (.., record) = records.pop_front()?;
            if records.is_empty() {
                // Reading ahead left a large ring, and single records would cycle through all of its memory.
                records.shrink_to(SHORT_QUEUE);
            }
            (self.now, self.queued) = (Some(now), self.queued - 1);
            return Some(consume(MergeItem::Record(id, &record), self));
        }
    }

    /// The iterator of the only input, if that is a file with one trace so far, and nothing is queued.
    fn only_file(&mut self) -> Option<&mut (dyn Iterator<Item = Item> + Send + 'static)> {
        let ([input], [trace]) = (&mut self.inputs[..], &self.traces[..]) else { return None };
        if self.queued > 0 || self.now.is_none() || !input.is_open || trace.has_ended {
            return None;
        }
        input.records.as_deref_mut()
    }

    /// The input's traces that have not ended.
    fn running<'a>(&'a self, input: &'a MergeInput) -> impl Iterator<Item = &'a TraceQueue> {
        let traces = input.traces.iter().filter_map(|(_, id)| self.traces.get((*id)?.0));
        traces.filter(|trace| !trace.has_ended)
    }

    /// Whether a live source may yet send a record that goes before those at hand.
    fn lags(&self, input: &MergeInput) -> bool {
        let is_idle = || self.running(input).all(|trace| trace.records.is_empty());
        let has_gap = || self.running(input).any(|trace| trace.records.is_empty());
        input.is_open && input.records.is_none() && (self.now.is_none() || is_idle() || has_gap())
    }

    /// Whether to read on in a file: because none of its records is queued, or to look ahead.
    fn wants_more(&self, input: &MergeInput) -> bool {
        if !input.is_open || input.records.is_none() {
            return false;
        }
        let traces = || input.traces.iter().filter_map(|(_, id)| self.traces.get((*id)?.0));
        let queued: usize = traces().map(|trace| trace.records.len()).sum();
        let is_short = |trace: &TraceQueue| {
            trace.records.front().is_none_or(|(time, ..)| trace.latest.since(*time) < LOOK_AHEAD)
        };
        let may_be_several = (self.now.is_none() && !input.is_only_trace) || self.traces.len() > 1;
        let looks_ahead = may_be_several && queued < MAX_QUEUED / self.inputs.len();
        let is_between_traces = || self.running(input).next().is_none();
        queued == 0 || (looks_ahead && (is_between_traces() || self.running(input).any(is_short)))
    }

    fn fill(&mut self) {
        for index in 0..self.inputs.len() {
            while self.wants_more(&self.inputs[index]) {
                let item = self.inputs[index].records.as_mut().and_then(Iterator::next);
                self.take(index, item, None);
            }
        }
        while self.queued < MAX_QUEUED && self.receive(Duration::ZERO) {}
    }

    /// Whether anything came from a live source in that time.
    fn receive(&mut self, timeout: Duration) -> bool {
        let Some(arrivals) = &self.arrivals else { return false };
        let arrival = match timeout {
            Duration::ZERO => arrivals.try_recv().ok(),
            _ => arrivals.recv_timeout(timeout).ok(),
        };
        arrival.map(|(index, item)| self.take(index, item, Some(Instant::now()))).is_some()
    }

    /// Handles an input's next item. At its end, or a fatal error, traces that lack an `End` are given one.
    fn take(&mut self, index: usize, item: Option<Item>, arrived: Option<Instant>) {
        let input = &mut self.inputs[index];
        let failure = match item {
            _ if !input.is_open => return,
            Some(Ok((trace, record))) => {
                if let Some(id) = self.node_of(index, trace) {
                    self.push(id, record, arrived);
                }
                return;
            }
            Some(Err(error)) if !error.is_final() => {
                return self.messages.push_back(ReplayMessage::about(&input.name, error));
            }
            Some(Err(error)) => Some(ReplayMessage::about(&input.name, error)),
            None if input.traces.is_empty() => Some(ReplayMessage::Empty(input.name.clone())),
            None => None,
        };
        input.is_open = false;
        self.messages.extend(failure);
        for id in input.traces.clone().into_iter().filter_map(|(_, id)| id) {
            let trace = &self.traces[id.0];
            if trace.node.is_some() {
                self.push(id, Record::End(End::early(trace.latest, Ending::CutShort)), arrived);
            }
        }
    }

    /// Gives a new trace its queue. `None` if another input has supplied the same trace first.
    fn node_of(&mut self, index: usize, trace: Option<TraceId>) -> Option<NodeId> {
        let find = |input: &MergeInput| {
            input.traces.iter().find(|(known, _)| *known == trace).map(|(_, id)| *id)
        };
        if let Some(id) = find(&self.inputs[index]) {
            return id;
        }
        let owner = self.inputs.iter().find(|input| trace.is_some() && find(input).is_some());
        let id = match owner {
            Some(owner) => {
                let (first, second) = (owner.name.clone(), self.inputs[index].name.clone());
                self.messages.push_back(ReplayMessage::Twice { first, second });
                None
            }
            None => {
                self.traces.push(TraceQueue::default());
                Some(NodeId(self.traces.len() - 1))
            }
        };
        self.inputs[index].traces.push((trace, id));
        id
    }

    fn push(&mut self, id: NodeId, record: Record, arrived: Option<Instant>) {
        let compares_clocks = self.now.is_none() || self.traces.len() > 1 || self.inputs.len() > 1;
        let trace = &mut self.traces[id.0];
        if trace.has_ended {
            return;
        }
        match &record {
            Record::Start(start) => trace.node = Some(start.node.clone()),
            Record::End(_) => trace.has_ended = true,
            _ => {}
        }
        // A loss is stamped when it is noticed, and the observations that follow it may be much older.
        if !matches!(record, Record::Lost(_)) {
            trace.latest = trace.latest.max(record.time());
        }
        if compares_clocks || matches!(record, Record::Fact(..)) {
            self.skew.record(id, &record);
        }
        trace.records.push_back((trace.latest, arrived, record));
        self.queued += 1;
    }
}
