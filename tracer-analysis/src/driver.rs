//! Takes the records of one node or several through the analysis, to one output.
//!
//! Each node has its own flows and exchanges, and all share one list of incidents. A lone node's
//! judgements go straight there. From the moment that there is a second node, packets and flows get the
//! same numbers on every node, and judgements go by way of the settlement.

use std::{io, time::Duration};

use tracer_model::{
    facts::Facts,
    filter::Filter,
    finding::Remark,
    record::{End, Ending, Fact, LossCause, LostEvents, Record, Start, View},
    time::Time,
};

use crate::{
    backends::Backends,
    changes::alters_the_node,
    exchange::Request,
    flow::{self, Fate, Packet, Step, Transit},
    incident::Incidents,
    judgement::{NodeId, Report},
    node::Node,
    nodes::{Cluster, Join, Settlement, Skew, Timeline},
    output::{Counts, Notice, Output, Summary, TracedPacket},
    patterns::patterns,
    select::{self, Followed, Selection, SelectionError},
    view::Shown,
};

/// The user is told of clocks that differ by more than this.
const NOTABLE_SKEW: Duration = Duration::from_millis(10);

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Picks flows as a live trace would. Its `drops` is the view's business.
    pub filter: Filter,
    pub view: View,
    /// Where `view` is silent, a lone node's trace shows what it showed live.
    pub as_recorded: bool,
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

/// What the driver alone knows of a node.
struct Lane {
    selection: Selection,
    /// Its end has come, and waits for its last packets to take their turn with the other nodes'.
    is_closing: bool,
    is_clock_told: bool,
}

#[derive(Default)]
pub struct Driver {
    options: Options,
    nodes: Vec<Node>,
    lanes: Vec<Lane>,
    followed: Followed,
    shown: Shown,
    incidents: Incidents,
    is_joined: bool,
    join: Join,
    settlement: Settlement,
    /// What any node knows of the cluster, for the summary of several.
    names: Facts,
    notices: Vec<Notice>,
    steps: Vec<Step>,
}

impl Driver {
    pub fn new(options: Options) -> Self {
        let mut driver = Self::default();
        driver.shown.view = options.view;
        driver.options = options;
        driver
    }

    /// What is known of a node, if any of its records has come.
    pub fn facts(&self, id: NodeId) -> Option<&Facts> {
        Some(&self.nodes.get(id.0)?.facts)
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }

    pub fn status(&self) -> Status {
        // A live trace that had the same limit went on for a moment, and so does its replay.
        let live_limit = self.nodes.first().and_then(|node| node.start.as_ref()?.view.limit);
        let replays_limit =
            self.options.as_recorded && !self.is_joined && live_limit == self.shown.view.limit;
        let mut counts = self.shown.counts;
        for node in &self.nodes {
            counts.add_losses(&node.counts);
        }
        Status {
            nodes: self.nodes.iter().filter(|node| node.start.is_some()).count(),
            counts,
            findings: self.incidents.findings().count(),
            has_error: self.incidents.has_error(),
            is_satisfied: self.shown.is_full() && !replays_limit,
        }
    }

    pub fn record(
        &mut self,
        id: NodeId,
        record: Record,
        timeline: &dyn Timeline,
        out: &mut dyn Output,
    ) -> io::Result<()> {
        self.add_nodes_up_to(id);
        let skew = timeline.skew();
        self.is_joined = self.is_joined || timeline.has_several();
        if self.is_joined {
            self.pass_in_turn(skew, |id| Some(timeline.read_up_to(id)), out)?;
            self.close_ended(skew, out)?;
        }
        let (node, lane) = (&mut self.nodes[id.0], &mut self.lanes[id.0]);
        if !matches!(record, Record::Lost(_)) {
            node.now = node.now.max(record.time());
        }
        match record {
            Record::Start(start) => self.start(id, start, timeline, out)?,
            Record::Observation(observation) => {
                if self.is_joined {
                    self.settlement.observe(id, &observation, &node.facts);
                }
                if lane.selection.wants(&observation, &node.facts, &mut self.followed) {
                    let now = observation.context.time;
                    node.observe(observation);
                    while self.pass_next(id, Some(now), skew, out)? {}
                }
            }
            Record::NatChoice(choice) => node.tracker.nat_choice(&choice),
            Record::Fact(time, fact) => self.fact(id, time, &fact, skew, out)?,
            Record::Lost(lost) => {
                node.note_loss(&lost);
                out.lost(&LostEvents { time: skew.common(id, lost.time), ..lost })?;
            }
            Record::Tick(now) => {
                while self.pass_next(id, Some(now), skew, out)? {}
                self.judge(id, now, false, skew, out)?;
                self.compare_clock(id, skew);
                out.tick(skew.common(id, now))?;
            }
            Record::End(end) => {
                self.end(id, end, skew);
                if !self.is_joined {
                    while self.pass_next(id, None, skew, out)? {}
                    self.close_ended(skew, out)?;
                }
            }
        }
        Ok(())
    }

    /// Fails if a target or an interface of the filter meant nothing on any node.
    pub fn check_selection(&mut self) -> Result<(), SelectionError> {
        let nodes = self.lanes.iter_mut().zip(&self.nodes).filter(|(_, node)| node.start.is_some());
        select::check(nodes.map(|(lane, node)| (&mut lane.selection, &node.facts)))
    }

    /// Ends the traces that are still running and, if any has begun, gives the summary.
    pub fn finish(&mut self, timeline: &dyn Timeline, out: &mut dyn Output) -> io::Result<()> {
        let skew = timeline.skew();
        for id in (0..self.nodes.len()).map(NodeId) {
            if let Node { start: Some(_), end: None, now, .. } = self.nodes[id.0] {
                self.end(id, End::early(now, Ending::Finished), skew);
            }
        }
        self.pass_in_turn(skew, |_| None, out)?;
        self.close_ended(skew, out)?;
        self.settle(None, skew);
        self.announce(out)?;
        let Some(first) = self.nodes.iter().find(|node| node.start.is_some()) else {
            return Ok(());
        };
        let facts = if self.is_joined { &self.names } else { &first.facts };
        let backends = Backends::rows(self.nodes.iter().map(|node| &node.backends));
        let mut end = End::default();
        for own in self.nodes.iter().filter_map(|node| node.end.as_ref()) {
            end.add(own);
        }
        let (counts, findings) = (self.status().counts, self.incidents.findings().collect());
        out.summary(
            &Summary { counts, patterns: patterns(&backends, facts), backends, findings, end },
            facts,
        )
    }

    fn add_nodes_up_to(&mut self, id: NodeId) {
        while self.nodes.len() <= id.0 {
            let selection = Selection::new(&self.options.filter);
            self.nodes.push(Node::default());
            self.lanes.push(Lane { selection, is_closing: false, is_clock_told: false });
        }
    }

    fn start(
        &mut self,
        id: NodeId,
        mut start: Start,
        timeline: &dyn Timeline,
        out: &mut dyn Output,
    ) -> io::Result<()> {
        if self.options.as_recorded && !self.is_joined {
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
        self.lanes[id.0].selection.start(&start);
        let node = &mut self.nodes[id.0];
        node.label.clone_from(&start.node);
        node.since = node.now;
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
        if alters_the_node(fact, &self.nodes[id.0].facts) {
            while self.pass_next(id, Some(flow::before_change(time)), skew, out)? {}
            self.nodes[id.0].prepare_for_change();
        }
        let node = &mut self.nodes[id.0];
        if node.start.is_some()
            && let Some(mut news) = node.changes.note(time, fact, &node.facts)
        {
            let label = if self.is_joined { Some(node.label.as_str()) } else { None };
            if self.is_joined {
                news.flows =
                    news.flows.iter().filter_map(|&flow| self.join.flow(id, flow)).collect();
            }
            self.incidents.note_change(id, label, skew.common(id, time), news);
        }
        node.facts.apply(fact);
        self.lanes[id.0].selection.note(fact);
        if matches!(fact, Fact::Cluster(_)) {
            self.names.apply(fact);
        }
        self.announce(out)
    }

    fn end(&mut self, id: NodeId, end: End, skew: &Skew) {
        let node = &mut self.nodes[id.0];
        self.join.trace_ended(skew.common(id, node.horizon()));
        match end.ending {
            Ending::Finished => {}
            Ending::Continued => {
                self.notices.push(Notice::Continued { node: node.label.clone(), time: end.time })
            }
            Ending::CutShort => {
                self.notices.push(Notice::CutShort { node: node.label.clone(), time: end.time })
            }
        }
        node.end = Some(end);
        self.lanes[id.0].is_closing = true;
    }

    /// Judges for the last time each node whose trace has ended, once its packets have been handed on.
    fn close_ended(&mut self, skew: &Skew, out: &mut dyn Output) -> io::Result<()> {
        for id in (0..self.nodes.len()).map(NodeId) {
            let node = &self.nodes[id.0];
            if self.lanes[id.0].is_closing
                && node.tracker.next_due().is_none()
                && let Some(End { time, .. }) = node.end
            {
                self.lanes[id.0].is_closing = false;
                self.judge(id, time, true, skew, out)?;
            }
        }
        Ok(())
    }

    /// Hands on every node's packets that have been quiet for long enough, the earliest first. Left to
    /// itself, a node would wait for its own next record. `now` is each node's time, or `None` for all.
    fn pass_in_turn(
        &mut self,
        skew: &Skew,
        now: impl Fn(NodeId) -> Option<Time>,
        out: &mut dyn Output,
    ) -> io::Result<()> {
        loop {
            let nodes = self.nodes.iter().zip((0..).map(NodeId));
            let waiting = nodes
                .filter_map(|(node, id)| Some((skew.common(id, node.tracker.next_due()?), id)));
            let Some((_, id)) = waiting.min() else { return Ok(()) };
            if !self.pass_next(id, now(id), skew, out)? {
                return Ok(());
            }
        }
    }

    /// Hands on one of a node's packets, if one is due.
    fn pass_next(
        &mut self,
        id: NodeId,
        now: Option<Time>,
        skew: &Skew,
        out: &mut dyn Output,
    ) -> io::Result<bool> {
        let node = &mut self.nodes[id.0];
        let Some((mut packet, direction)) = node.tracker.due(now) else { return Ok(false) };
        let Some(flow) = node.tracker.flow(packet.flow) else { return Ok(true) };
        let mut transit = Transit::new(&packet, direction, flow, &node.facts);
        let may_move = matches!(transit.fate, Fate::Inside);
        self.show(id, &mut packet, &mut transit, skew, out)?;
        let tracker = &mut self.nodes[id.0].tracker;
        if may_move {
            tracker.hold(packet)
        } else {
            tracker.forget(packet)
        }
        self.collect_reports(id, skew);
        Ok(true)
    }

    /// Takes a packet into its node's exchanges, and shows its steps.
    fn show(
        &mut self,
        id: NodeId,
        packet: &mut Packet,
        transit: &mut Transit,
        skew: &Skew,
        out: &mut dyn Output,
    ) -> io::Result<()> {
        let node = &mut self.nodes[id.0];
        let common = |time| skew.common(id, time);
        let Some(flow) = node.tracker.flow(packet.flow) else { return Ok(()) };
        flow.learn_from(packet, transit);
        let ids = match self.is_joined {
            true => self.join.packet(id, packet, flow, transit, &node.facts, common),
            false => self.join.keep(packet),
        };
        node.take_in(packet, transit);

        let Some(flow) = node.tracker.flow(packet.flow) else { return Ok(()) };
        let resumed = if self.is_joined { packet.is_resumed() } else { packet.shown };
        flow::steps(packet, transit, flow, &node.facts, &mut self.steps);
        let (is_shown, onward) = match self.is_joined {
            _ if self.steps.is_empty() => (false, false),
            true => match self.shown.admit_joined(ids.packet, ids.flow, transit) {
                Some(was_shown) => (true, was_shown && !resumed),
                None => (false, false),
            },
            false => (self.shown.admit(packet, flow, transit), false),
        };
        if !is_shown {
            return Ok(());
        }
        self.shown.counts.events += self.steps.len() as u64;
        transit.time = common(transit.time);
        for step in &mut self.steps {
            step.time = common(step.time);
        }
        let traced = TracedPacket {
            flow,
            packet,
            transit,
            steps: &self.steps,
            resumed,
            flow_id: ids.flow,
            packet_id: ids.packet,
            node: if self.is_joined { Some(&node.label) } else { None },
            onward,
        };
        out.packet(&traced, &node.facts)
    }

    fn judge(
        &mut self,
        id: NodeId,
        tick: Time,
        is_end: bool,
        skew: &Skew,
        out: &mut dyn Output,
    ) -> io::Result<()> {
        self.nodes[id.0].judge(tick, is_end);
        self.collect_reports(id, skew);
        let now = skew.common(id, tick);
        self.settle(Some(now), skew);
        self.announce(out)?;
        let may_yet_fail = |id: NodeId, path, before| {
            self.nodes[id.0].exchanges.iter().any(|exchange| {
                let is_suspect =
                    !matches!(exchange.request, Request::Data { .. }) || exchange.repeats > 0;
                is_suspect && exchange.path() == path && skew.common(id, exchange.opened) <= before
            })
        };
        for finding in self.incidents.resolve(now, may_yet_fail) {
            out.resolved(&finding, now)?;
        }
        let node = &mut self.nodes[id.0];
        if node.evicted > 0 {
            let count = std::mem::take(&mut node.evicted);
            let lost = LostEvents { time: now, within: None, count, cause: LossCause::FlowTable };
            node.note_loss(&lost);
            out.lost(&lost)?;
        }
        Ok(())
    }

    /// Takes what a node has concluded to the incidents, with its times by the common clock.
    fn collect_reports(&mut self, id: NodeId, skew: &Skew) {
        let mut reports = std::mem::take(&mut self.nodes[id.0].reports);
        let node = &self.nodes[id.0];
        for mut report in reports.drain(..) {
            if let Report::Harm(judgement) = &mut report {
                judgement.first_seen = skew.common(id, judgement.first_seen);
                judgement.last_seen = skew.common(id, judgement.last_seen);
            }
            match report {
                Report::Worked(mut success) => {
                    success.time = skew.common(id, success.time);
                    self.incidents
                        .note_success(id, &success, |it| node.has_lost_backend(success.flow, it));
                }
                _ if self.is_joined => {
                    self.settlement.submit(id, report, skew.common(id, node.now), &self.join)
                }
                Report::Harm(judgement) => drop(self.incidents.report(id, None, *judgement)),
                Report::Abandoned(exchange) => self.incidents.abandon(id, exchange),
            }
        }
        self.nodes[id.0].reports = reports;
    }

    /// Passes on the judgements of several nodes that are due by this time or, with none, all of them.
    fn settle(&mut self, now: Option<Time>, skew: &Skew) {
        let cluster = Cluster { nodes: &self.nodes, join: &self.join, skew };
        self.settlement.advance(now, cluster, &mut self.incidents);
    }

    /// Announces the findings that are new or have changed, each with what its service's other flows show.
    fn announce(&mut self, out: &mut dyn Output) -> io::Result<()> {
        while let Some((id, finding)) = self.incidents.next_news() {
            if let Some(witness) = &finding.witness {
                let node = &self.nodes[id.0];
                let rows = node.backends.of_service(witness.service.at);
                finding.remarks.retain(|remark| !matches!(remark, Remark::Pattern(_)));
                finding
                    .remarks
                    .extend(patterns(&rows, &node.facts).into_iter().map(Remark::Pattern));
            }
            out.finding(finding)?;
        }
        Ok(())
    }

    fn compare_clock(&mut self, id: NodeId, skew: &Skew) {
        let by = Duration::from_nanos(skew.lead(id).unsigned_abs());
        if by < NOTABLE_SKEW || self.lanes[id.0].is_clock_told {
            return;
        }
        self.lanes[id.0].is_clock_told = true;
        let label =
            |id: NodeId| self.nodes.get(id.0).map(|node| node.label.clone()).unwrap_or_default();
        let (node, reference) = (label(id), label(skew.reference(id)));
        self.notices.push(Notice::ClockDiffers {
            node,
            reference,
            by,
            is_ahead: skew.lead(id) > 0,
        });
    }
}
