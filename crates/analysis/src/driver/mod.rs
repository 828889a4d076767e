//! Takes the records of one node or several through the analysis, to one output.
//!
//! Each node has its own flows and exchanges, and all share one table of findings. A lone node's diagnoses go
//! straight there. Once there is a second node, packets and flows get the same numbers on every node, and a
//! diagnosis is first checked against what the other nodes saw.

mod findings;
mod neighbours;
mod objects;
mod packets;
mod summary;

use std::{io, net::SocketAddr, time::Duration};

use tracer_model::{
    bounded_map::BoundedMap,
    facts::Facts,
    filter::Filter,
    finding::FlowId,
    record::{End, Ending, Fact, LostEvents, Point, Record, Start, View, WatchCounters},
    time::Time,
};

use crate::{
    backends::CountedBackends,
    changes::{alters_the_node, removes_a_name},
    findings::FindingTable,
    flow::{self, Step},
    ids::NodeId,
    multi_node::{Correlator, CrossCheck, Skew, Timeline},
    node::NodeState,
    output::{Changed, Counts, Notice, Output, TargetChange},
    select::{self, FollowedFlows, Selection, SelectionError},
    targets::TracedTargets,
    view::DisplayFilter,
};

/// The user is told of clocks that differ by more than this.
const NOTABLE_SKEW: Duration = Duration::from_millis(10);

#[derive(Clone, Debug, Default)]
pub struct DriverOptions {
    /// Picks flows as a live trace would. Its `drops` is ignored here, since `view` decides what is shown.
    pub filter: Filter,
    pub view: View,
    /// What `view` leaves unset is taken from the live trace that made the capture, if there is only one node.
    pub as_recorded: bool,
    /// Keeps every flow that came to harm, for [`Driver::take_harmed_flows`].
    pub lists_harmed_flows: bool,
    /// How many of the slowest requests the summary lists.
    pub slowest: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Status {
    /// How many traces have begun.
    pub nodes: usize,
    pub counts: Counts,
    pub findings: usize,
    pub has_error: bool,
    /// As many packets have been shown as the options ask for.
    pub is_satisfied: bool,
}

#[derive(Default)]
pub struct Driver {
    options: DriverOptions,
    nodes: Vec<NodeState>,

    followed: FollowedFlows,
    shown: DisplayFilter,
    findings: FindingTable,
    is_multi_node: bool,
    correlator: Correlator,
    cross_check: CrossCheck,
    /// What any node knows of the cluster, for the summary of several.
    names: Facts,
    notices: Vec<Notice>,
    steps: Vec<Step>,
    watch_counters: Option<WatchCounters>,
    counted: CountedBackends,
    /// What each subject last changed to. Every node tells of the same change.
    changed: BoundedMap<Changed, Vec<SocketAddr>, 256>,
}

impl Driver {
    pub fn new(options: DriverOptions) -> Self {
        let mut driver = Self::default();
        driver.shown.view = options.view;
        driver.findings.harmed_flows = options.lists_harmed_flows.then(Vec::new);
        driver.options = options;
        driver
    }

    /// What is known of a node, if any of its records has come.
    pub fn facts(&self, id: NodeId) -> Option<&Facts> {
        Some(&self.nodes.get(id.0)?.facts)
    }

    pub fn take_harmed_flows(&mut self) -> Vec<FlowId> {
        self.findings.harmed_flows.take().unwrap_or_default()
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }

    pub fn status(&self) -> Status {
        // A live trace that had the same limit went on for a moment, and so does its replay.
        let live_limit = self.nodes.first().and_then(|node| node.start.as_ref()?.view.limit);
        let replays_limit =
            self.options.as_recorded && !self.is_multi_node && live_limit == self.shown.view.limit;
        let mut counts = self.shown.counts;
        for node in &self.nodes {
            counts.add_losses(&node.counts);
        }
        Status {
            nodes: self.nodes.iter().filter(|node| node.start.is_some()).count(),
            counts,
            findings: self.findings.findings().count(),
            has_error: self.findings.has_error(),
            is_satisfied: self.shown.is_full() && !replays_limit,
        }
    }

    pub fn record(
        &mut self,
        id: NodeId,
        record: &Record,
        timeline: &dyn Timeline,
        out: &mut dyn Output,
    ) -> io::Result<()> {
        while self.nodes.len() <= id.0 {
            let node = self.nodes.push_mut(NodeState::default());
            node.selection = Selection::new(&self.options.filter);
            node.backends.slowest.limit = self.options.slowest;
        }
        let skew = timeline.skew();
        self.is_multi_node = self.is_multi_node || timeline.has_several();
        if self.is_multi_node {
            self.pass_in_turn(skew, |id| Some(timeline.read_up_to(id)), out)?;
            self.close_ended(skew, out)?;
        }
        let node = &mut self.nodes[id.0];
        if !matches!(record, Record::Lost(_)) {
            node.now = node.now.max(record.time());
        }
        match record {
            Record::Start(start) => self.start(id, start.clone(), timeline, out)?,
            Record::Observation(observation) => {
                let is_hit = !matches!(observation.context.point, Point::Function(_));
                if self.is_multi_node && is_hit {
                    self.cross_check.observe(id, observation, &node.facts);
                }
                let call = if is_hit { node.calls.claim(observation) } else { None };
                if let Some(call) = &call {
                    node.selection.note_call(call, observation, &node.facts, &mut self.followed);
                }
                if node.selection.wants(observation, &node.facts, &mut self.followed) {
                    let now = observation.context.time;
                    node.observe(observation, call);
                    while self.pass_next(id, Some(now), skew, out)? {}
                }
            }
            Record::Neighbour(packet) => self.neighbour(id, packet, skew, out)?,
            Record::Call(call) => {
                node.neighbours.requests.note_call(call);
                if let Some(ended) = node.calls.note(call.clone(), &node.facts) {
                    self.unsent(id, ended);
                }
            }
            Record::NatChoice(choice) => node.tracker.nat_choice(choice),
            Record::Snapshot(time, snapshot) => {
                let earlier = node.snapshot.replace((*time, snapshot.clone()));
                self.findings.note_snapshot(earlier.is_none());
            }
            Record::SamplingEnd(end) => node.stop_sampling(end),
            Record::FailedRequest(failure) => {
                node.failed_requests.insert(failure.tuple.either_direction(), *failure)
            }
            Record::Fact(time, fact) => self.fact(id, *time, fact, skew, out)?,
            Record::Lost(lost) => {
                node.note_loss(lost);
                out.lost(&LostEvents { time: skew.common(id, lost.time), ..*lost })?;
            }
            &Record::Tick(now) => {
                self.take_overdue_calls(id, now, false);
                while self.pass_next(id, Some(now), skew, out)? {}
                self.judge(id, now, false, skew, out)?;
                self.compare_clock(id, skew);
                out.tick(skew.common(id, now))?;
            }
            Record::End(end) => {
                self.end(id, end.clone(), skew);
                if !self.is_multi_node {
                    while self.pass_next(id, None, skew, out)? {}
                    self.close_ended(skew, out)?;
                }
            }
        }
        Ok(())
    }

    /// Fails if a target or an interface of the filter meant nothing on any node.
    pub fn check_selection(&mut self) -> Result<(), SelectionError> {
        let nodes = self.nodes.iter_mut().filter(|node| node.start.is_some());
        select::check(nodes.map(|node| (&mut node.selection, &node.facts)))
    }

    /// Ends the traces that are still running and, if any has begun, gives the summary.
    pub fn finish(&mut self, timeline: &dyn Timeline, out: &mut dyn Output) -> io::Result<()> {
        let skew = timeline.skew();
        for id in (0..self.nodes.len()).map(NodeId) {
            if let NodeState { start: Some(_), end: None, now, .. } = self.nodes[id.0] {
                self.end(id, End::early(now, Ending::Finished), skew);
            }
        }
        self.pass_in_turn(skew, |_| None, out)?;
        self.close_ended(skew, out)?;

        self.review(None, skew);
        self.findings.publish_totals();
        self.announce(out)?;
        self.summarize(false, out)
    }

    fn start(
        &mut self,
        id: NodeId,
        mut start: Start,
        timeline: &dyn Timeline,
        out: &mut dyn Output,
    ) -> io::Result<()> {
        if self.options.as_recorded && !self.is_multi_node {
            let view = &mut self.shown.view;
            view.only_drops |= start.view.only_drops;
            view.limit = view.limit.or(start.view.limit);
        }
        let is_taken =
            |label: &str| !label.is_empty() && self.nodes.iter().any(|node| node.label == label);
        if let Some(address) = self.nodes[id.0].address()
            && (timeline.has_namesake(id, &start.node) || is_taken(&start.node))
        {
            start.node = format!("{}@{address}", start.node);
        }
        if is_taken(&start.node) {
            start.node = format!("{}#{}", start.node, id.0 + 1);
        }
        let node = &mut self.nodes[id.0];
        node.selection.start(&start);
        node.label.clone_from(&start.node);
        node.since = node.now;
        if node.facts.is_packets_only() {
            self.notices.push(Notice::PacketsOnly { node: node.label.clone() });
        }
        out.ready(node.start.insert(start), &node.facts)
    }

    fn fact(
        &mut self,
        id: NodeId,
        time: Time,
        fact: &Fact,
        skew: &Skew,
        out: &mut dyn Output,
    ) -> io::Result<()> {
        // The packets from before a change are read against the node as it was.
        let alters_the_node = alters_the_node(fact, &self.nodes[id.0].facts);
        if alters_the_node || removes_a_name(fact) {
            while self.pass_next(id, Some(flow::before_change(time)), skew, out)? {}
        }
        if alters_the_node {
            self.nodes[id.0].prepare_for_change();
        }
        if let Some(change) = self.target_change(id, skew.common(id, time), fact)
            && self.changed.peek(&change.subject) != Some(&change.after)
        {
            self.changed.insert(change.subject.clone(), change.after.clone());
            out.change(&change)?;
        }
        let node = &mut self.nodes[id.0];
        if node.start.is_some()
            && let Some(announcement) = node.diagnoser.changes.note(time, fact, &node.facts)
        {
            node.announcements.push((time, announcement));
        }
        node.clients.note_fact(skew.common(id, time), fact, &node.facts);
        node.objects.note_fact(time, fact, &node.facts);
        node.facts.apply(fact);
        if let Fact::Sockets(sockets) = fact {
            node.note_sockets(sockets, time);
        }
        node.selection.note(fact, &node.facts);
        if matches!(fact, Fact::Cluster(_)) {
            self.names.apply(fact);
        }
        self.collect_changes(id, skew);
        self.announce(out)
    }

    fn target_change(&self, id: NodeId, time: Time, fact: &Fact) -> Option<TargetChange> {
        let NodeState { start, facts, backends, .. } = &self.nodes[id.0];
        let start = start.as_ref()?;
        let filter = match &start.filter {
            Some(own) if !self.options.filter.selects_flows() => own,
            _ => &self.options.filter,
        };
        let called = Some(backends).filter(|_| !start.is_watch);
        TracedTargets { targets: &filter.targets, called, facts }.change(time, fact)
    }

    fn collect_changes(&mut self, id: NodeId, skew: &Skew) {
        let node = &mut self.nodes[id.0];
        let label = if self.is_multi_node { Some(node.label.as_str()) } else { None };
        for (time, mut announcement) in node.announcements.drain(..) {
            if self.is_multi_node {
                let flows = announcement.flows.iter();
                announcement.flows = flows.filter_map(|&it| self.correlator.flow(id, it)).collect();
            }
            self.findings.note_change(id, label, skew.common(id, time), announcement);
        }
    }

    fn end(&mut self, id: NodeId, end: End, skew: &Skew) {
        self.take_overdue_calls(id, end.time, true);
        let node = &mut self.nodes[id.0];
        self.correlator.trace_ended(skew.common(id, node.arrival_cutoff()));
        self.cross_check.trace_ended(id);
        let (label, time) = (node.label.clone(), end.time);
        match end.ending {
            Ending::Finished => {}
            Ending::Continued => self.notices.push(Notice::Continued { node: label, time }),
            Ending::CutShort => self.notices.push(Notice::CutShort { node: label, time }),
        }
        node.end = Some(end);
        node.is_closing = true;
    }

    /// Judges for the last time each node whose trace has ended, once its packets have been emitted.
    fn close_ended(&mut self, skew: &Skew, out: &mut dyn Output) -> io::Result<()> {
        for id in (0..self.nodes.len()).map(NodeId) {
            let node = &self.nodes[id.0];
            if node.is_closing
                && node.tracker.next_due().is_none()
                && let Some(End { time, .. }) = node.end
            {
                self.nodes[id.0].is_closing = false;
                self.judge(id, time, true, skew, out)?;
            }
        }
        Ok(())
    }

    fn compare_clock(&mut self, id: NodeId, skew: &Skew) {
        let by = Duration::from_nanos(skew.lead(id).unsigned_abs());
        // A node has no name until its trace begins.
        let has_begun = |id: NodeId| self.nodes.get(id.0).is_some_and(|node| node.start.is_some());
        if by < NOTABLE_SKEW
            || self.nodes[id.0].is_clock_told
            || ![id, skew.reference(id)].into_iter().all(has_begun)
        {
            return;
        }
        self.nodes[id.0].is_clock_told = true;
        let label =
            |id: NodeId| self.nodes.get(id.0).map(|node| node.label.clone()).unwrap_or_default();
        let (node, reference) = (label(id), label(skew.reference(id)));
        let is_ahead = skew.lead(id) > 0;
        self.notices.push(Notice::ClockDiffers { node, reference, by, is_ahead });
    }
}
