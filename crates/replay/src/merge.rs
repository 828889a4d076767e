//! Puts the records of several sources in the order of their times.
//!
//! It reads ahead, so that the clocks are compared before the order depends on them. Once a file has
//! shown only one trace for that far, it is passed straight on.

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
    message::Message,
    source::{Item, MAX_QUEUED, Source},
};

/// How far the merge reads ahead, in each trace's own time.
const LOOK_AHEAD: Duration = Duration::from_secs(30);
const SHORT_QUEUE: usize = 4;
/// How long a record waits for live sources that may yet send an earlier one.
const PATIENCE: Duration = Duration::from_secs(1);

pub(crate) enum Next<'a> {
    Record(NodeId, &'a Record),
    Message(Message),
}

pub(crate) struct Merge {
    feeds: Vec<Feed>,
    lanes: Vec<Lane>,
    /// From the live sources' threads: a feed's index, and `None` at its end.
    arrivals: Option<Receiver<(usize, Option<Item>)>>,
    messages: VecDeque<Message>,
    skew: Skew,
    /// The common time of the last record that was given, if any was.
    now: Option<Time>,
    queued: usize,
}

struct Feed {
    name: String,
    /// `None` for a live source.
    records: Option<Box<dyn Iterator<Item = Item> + Send>>,
    is_open: bool,
    is_lone: bool,
    lanes: Vec<(Option<TraceId>, Option<NodeId>)>,
}

/// One trace.
#[derive(Default)]
struct Lane {
    /// With the trace's time at each, which never goes back, and when a live one came.
    queue: VecDeque<(Time, Option<Instant>, Record)>,
    latest: Time,
    node: Option<String>,
    has_ended: bool,
}

impl Timeline for Merge {
    fn skew(&self) -> &Skew {
        &self.skew
    }

    fn has_several(&self) -> bool {
        let silent = self.feeds.iter().filter(|feed| feed.is_open && feed.lanes.is_empty());
        self.lanes.len() + silent.count() > 1
    }

    fn has_namesake(&self, id: NodeId, name: &str) -> bool {
        let mut lanes = self.lanes.iter().enumerate();
        lanes.any(|(index, lane)| index != id.0 && lane.node.as_deref() == Some(name))
    }

    fn read_up_to(&self, id: NodeId) -> Time {
        let lane = &self.lanes[id.0];
        let last = if lane.has_ended { Time(u64::MAX) } else { lane.latest };
        let next = lane.queue.front().map_or(last, |(time, ..)| *time);
        self.skew.own(id, self.now.unwrap_or_default()).min(next)
    }
}

impl Merge {
    pub(crate) fn new(sources: Vec<Source>) -> Self {
        let (sender, receiver) = mpsc::sync_channel(1024);
        let arrivals = sources.iter().any(|source| source.is_live).then_some(receiver);
        let feeds = sources.into_iter().enumerate().map(
            |(index, Source { name, records, is_live, is_lone })| {
                let mut feed = Feed {
                    name,
                    records: Some(records),
                    is_open: true,
                    is_lone,
                    lanes: Vec::new(),
                };
                if let Some(records) = feed.records.take_if(|_| is_live) {
                    let sender = sender.clone();
                    let mut items = records.map(Some).chain([None]);
                    thread::spawn(move || {
                        items.try_for_each(|item| sender.send((index, item)).ok())
                    });
                }
                feed
            },
        );
        let (lanes, messages, skew, now, queued) = Default::default();
        Self { feeds: feeds.collect(), lanes, arrivals, messages, skew, now, queued }
    }

    /// `None` at the end. A record is only lent, since it is large and each move of it costs.
    pub(crate) fn with_next<T>(&mut self, consume: impl FnOnce(Next<'_>, &Self) -> T) -> Option<T> {
        if let Some(records) = self.lone_file() {
            let item = records.next();
            match &item {
                Some(Ok((trace, record @ (Record::Observation(_) | Record::Call(_)))))
                    if *trace == self.feeds[0].lanes[0].0 =>
                {
                    let lane = &mut self.lanes[0];
                    lane.latest = lane.latest.max(record.time());
                    self.now = Some(self.skew.common(NodeId(0), lane.latest));
                    return Some(consume(Next::Record(NodeId(0), record), self));
                }
                _ => self.take(0, item, None),
            }
        }
        loop {
            self.fill();
            let heads = self.lanes.iter().zip((0..).map(NodeId)).filter_map(|(lane, id)| {
                lane.queue.front().map(|(time, came, _)| (self.skew.common(id, *time), id, *came))
            });
            let head = heads.min();
            // With one trace, what went wrong is told where it did.
            if !self.messages.is_empty() && (head.is_none() || self.lanes.len() > 1) {
                return Some(consume(Next::Message(self.messages.pop_front()?), self));
            }
            let is_waiting =
                self.queued < MAX_QUEUED && self.feeds.iter().any(|feed| self.lags(feed));
            let patience = match head {
                None if is_waiting => Duration::MAX,
                Some((.., came)) if is_waiting => {
                    came.map_or(Duration::MAX, |came| PATIENCE.saturating_sub(came.elapsed()))
                }
                _ => Duration::ZERO,
            };
            if !patience.is_zero() && self.receive(patience) {
                continue;
            }
            let (now, id, _) = head?;
            let queue = &mut self.lanes[id.0].queue;
            let (.., record) = queue.pop_front()?;
            if queue.is_empty() {
                // Records that are passed straight on would go round all the room that reading ahead took.
                queue.shrink_to(SHORT_QUEUE);
            }
            (self.now, self.queued) = (Some(now), self.queued - 1);
            return Some(consume(Next::Record(id, &record), self));
        }
    }

    /// The records of the only source, if that is a file with one trace so far, and none waits before them.
    fn lone_file(&mut self) -> Option<&mut (dyn Iterator<Item = Item> + Send + 'static)> {
        let ([feed], [lane]) = (&mut self.feeds[..], &self.lanes[..]) else { return None };
        if self.queued > 0 || self.now.is_none() || !feed.is_open || lane.has_ended {
            return None;
        }
        feed.records.as_deref_mut()
    }

    fn running<'a>(&'a self, feed: &'a Feed) -> impl Iterator<Item = &'a Lane> {
        let lanes = feed.lanes.iter().filter_map(|(_, id)| self.lanes.get((*id)?.0));
        lanes.filter(|lane| !lane.has_ended)
    }

    /// Whether a live source may yet send a record that goes before those at hand.
    fn lags(&self, feed: &Feed) -> bool {
        let is_idle = || self.running(feed).all(|lane| lane.queue.is_empty());
        let has_gap = || self.running(feed).any(|lane| lane.queue.is_empty());
        feed.is_open && feed.records.is_none() && (self.now.is_none() || is_idle() || has_gap())
    }

    fn wants_more(&self, feed: &Feed) -> bool {
        if !feed.is_open || feed.records.is_none() {
            return false;
        }
        let lanes = || feed.lanes.iter().filter_map(|(_, id)| self.lanes.get((*id)?.0));
        let queued: usize = lanes().map(|lane| lane.queue.len()).sum();
        let is_short = |lane: &Lane| {
            lane.queue.front().is_none_or(|(time, ..)| lane.latest.since(*time) < LOOK_AHEAD)
        };
        let may_be_several = (self.now.is_none() && !feed.is_lone) || self.lanes.len() > 1;
        let looks_ahead = may_be_several && queued < MAX_QUEUED / self.feeds.len();
        queued == 0
            || (looks_ahead
                && (self.running(feed).next().is_none() || self.running(feed).any(is_short)))
    }

    fn fill(&mut self) {
        for index in 0..self.feeds.len() {
            while self.wants_more(&self.feeds[index]) {
                let item = self.feeds[index].records.as_mut().and_then(Iterator::next);
                self.take(index, item, None);
            }
        }
        while self.queued < MAX_QUEUED && self.receive(Duration::ZERO) {}
    }

    /// Whether anything came from a live source in that time.
    fn receive(&mut self, patience: Duration) -> bool {
        let Some(arrivals) = &self.arrivals else { return false };
        let arrival = match patience {
            Duration::ZERO => arrivals.try_recv().ok(),
            _ => arrivals.recv_timeout(patience).ok(),
        };
        arrival.map(|(index, item)| self.take(index, item, Some(Instant::now()))).is_some()
    }

    fn take(&mut self, index: usize, item: Option<Item>, came: Option<Instant>) {
        let feed = &mut self.feeds[index];
        let failure = match item {
            _ if !feed.is_open => return,
            Some(Ok((trace, record))) => {
                if let Some(id) = self.lane(index, trace) {
                    self.push(id, record, came);
                }
                return;
            }
            Some(Err(error)) if !error.is_final() => {
                return self.messages.push_back(Message::about(&feed.name, error));
            }
            Some(Err(error)) => Some(Message::about(&feed.name, error)),
            None if feed.lanes.is_empty() => Some(Message::Empty(feed.name.clone())),
            None => None,
        };
        feed.is_open = false;
        self.messages.extend(failure);
        for id in feed.lanes.clone().into_iter().filter_map(|(_, id)| id) {
            let lane = &self.lanes[id.0];
            if lane.node.is_some() {
                self.push(id, Record::End(End::early(lane.latest, Ending::CutShort)), came);
            }
        }
    }

    /// `None` for a trace that another source has given first.
    fn lane(&mut self, index: usize, trace: Option<TraceId>) -> Option<NodeId> {
        let find =
            |feed: &Feed| feed.lanes.iter().find(|(known, _)| *known == trace).map(|(_, id)| *id);
        if let Some(id) = find(&self.feeds[index]) {
            return id;
        }
        let owner = self.feeds.iter().find(|feed| trace.is_some() && find(feed).is_some());
        let id = match owner {
            Some(owner) => {
                let (first, second) = (owner.name.clone(), self.feeds[index].name.clone());
                self.messages.push_back(Message::Twice { first, second });
                None
            }
            None => {
                self.lanes.push(Lane::default());
                Some(NodeId(self.lanes.len() - 1))
            }
        };
        self.feeds[index].lanes.push((trace, id));
        id
    }

    fn push(&mut self, id: NodeId, record: Record, came: Option<Instant>) {
        let compares_clocks = self.now.is_none() || self.lanes.len() > 1 || self.feeds.len() > 1;
        let lane = &mut self.lanes[id.0];
        if lane.has_ended {
            return;
        }
        match &record {
            Record::Start(start) => lane.node = Some(start.node.clone()),
            Record::End(_) => lane.has_ended = true,
            _ => {}
        }
        // A loss has the time that it was noticed at, which the observations may be far behind.
        if !matches!(record, Record::Lost(_)) {
            lane.latest = lane.latest.max(record.time());
        }
        if compares_clocks || matches!(record, Record::Fact(..)) {
            self.skew.record(id, &record);
        }
        lane.queue.push_back((lane.latest, came, record));
        self.queued += 1;
    }
}
