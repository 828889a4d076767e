//! Replays the records of one node or several as one trace.
//!
//! Each node has an analysis of its own, so one node's replay is its live trace. With several,
//! `merge` puts their records in order, by clocks that `skew` compares. `join` gives a packet and its
//! flow the same numbers on every node, and `settle` replaces what a node could only infer with what
//! the others saw. Packets are known again by their headers alone; see `wire`.

mod ahead;
mod join;
mod merge;
mod node;
mod select;
mod settle;
mod skew;
mod source;
mod stage;
mod wire;

use std::{io, ops::ControlFlow};

use anyhow::Result;
use merge::{Merge, Next};
use node::{Node, NodeId};
use select::Followed;
use skew::Skew;
pub use source::{Source, open};
use stage::Stage;
use tracer_capture::TraceId;
use tracer_model::{
    facts::Facts,
    filter::Filter,
    record::{End, Ending, Record, Start},
    time::Time,
};

use crate::analysis::{Counts, Output, View};

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Picks flows as a live trace would. Its `drops` is the view's business.
    pub filter: Filter,
    pub view: View,
    /// Where `view` is silent, a lone node's trace shows what it showed live.
    pub as_recorded: bool,
}

/// Hears of what is no result. A closure that takes the notices will do.
pub trait Listener {
    /// A line for the user. It may hold text from a capture.
    fn notice(&mut self, line: String);

    /// Each record as it came, with what was known of its node before it.
    fn record(&mut self, _node: TraceId, _record: &Record, _facts: &Facts) -> io::Result<()> {
        Ok(())
    }

    /// After each tick. A break ends the trace without reading on.
    fn progress(&mut self, progress: Progress) -> ControlFlow<()> {
        if progress.is_satisfied { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

impl<F: FnMut(String)> Listener for F {
    fn notice(&mut self, line: String) {
        self(line);
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Progress {
    pub now: Time,
    pub counts: Counts,
    pub findings: usize,
    pub has_error: bool,
    /// As many packets have been shown as the options ask for.
    pub is_satisfied: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Told {
    /// How many traces there were.
    pub nodes: usize,
    /// How many sources failed. The listener has been told why.
    pub failed: usize,
    pub has_error: bool,
}

/// Calls the output's `ready` for each node and, if there was any, its `summary` once.
pub fn tell(
    sources: Vec<Source>,
    options: &Options,
    out: &mut dyn Output,
    listener: &mut dyn Listener,
) -> Result<Told> {
    let mut merge = Merge::new(sources);
    let (nodes, followed) = Default::default();
    let mut story =
        Story { options, nodes, followed, stage: Stage::new(out, options.view), listener };
    let mut failed = 0;
    while let Some(next) = merge.next() {
        match next {
            Next::Record(id, record) => {
                if story.record(id, record, &merge)?.is_break() {
                    break;
                }
            }
            Next::Notice(line) => story.listener.notice(line),
            Next::Failure(line) => {
                failed += 1;
                story.listener.notice(format!("error: {line}"));
            }
        }
    }
    story.finish(&merge.skew)?;
    let nodes = story.nodes.iter().filter(|node| node.start.is_some()).count();
    Ok(Told { nodes, failed, has_error: story.stage.has_error(&story.nodes) })
}

struct Story<'a> {
    options: &'a Options,
    nodes: Vec<Node>,
    followed: Followed,
    stage: Stage<'a>,
    listener: &'a mut dyn Listener,
}

impl Story<'_> {
    fn record(&mut self, id: NodeId, mut record: Record, merge: &Merge) -> Result<ControlFlow<()>> {
        while self.nodes.len() <= id.0 {
            self.nodes.push(Node::new(&self.options.filter));
        }
        if !self.stage.is_joined() && merge.has_several() {
            self.stage.begin_joining(&mut self.nodes);
        }
        if self.stage.is_joined() {
            self.pass_due(&merge.skew, |id| Some(merge.read_up_to(id)))?;
            self.close_ended(&merge.skew)?;
        }
        let node = &mut self.nodes[id.0];
        self.listener.record(TraceId(id.0 as u32), &record, node.analysis.facts())?;
        node.note(&record);
        let tick = if let Record::Tick(now) = record { Some(now) } else { None };
        match &mut record {
            Record::Start(start) => self.start(id, start, merge),
            Record::Observation(observation) => {
                self.stage.observed(id, observation, node.analysis.facts());
                if !node.selection.wants(observation, node.analysis.facts(), &mut self.followed) {
                    return Ok(ControlFlow::Continue(()));
                }
            }
            Record::Fact(_, fact) => self.stage.learn(fact),
            Record::End(end) => {
                self.stage.trace_ended(merge.skew.common(id, node.horizon()));
                notice_of(end, &node.label).into_iter().for_each(|line| self.listener.notice(line));
                // Its last packets have to take their turn with the other nodes'.
                if self.stage.is_joined() {
                    node.is_closing = true;
                    return Ok(ControlFlow::Continue(()));
                }
            }
            _ => {}
        }
        self.feed(id, record, &merge.skew)?;
        let Some(now) = tick else { return Ok(ControlFlow::Continue(())) };
        let now = merge.skew.common(id, now);
        self.stage.settle(Some(now), &self.nodes, &merge.skew)?;
        self.tell_of_clock(id, &merge.skew);
        let mut progress = self.stage.progress(now, &self.nodes);
        // A live trace that had the same limit went on for a moment, and so does its replay.
        let live_limit = self.nodes[id.0].start.as_ref().and_then(|start| start.view.limit);
        let is_replay = self.options.as_recorded && !self.stage.is_joined();
        progress.is_satisfied &= !is_replay || self.stage.view.limit != live_limit;
        Ok(self.listener.progress(progress))
    }

    fn feed(&mut self, id: NodeId, record: Record, skew: &Skew) -> io::Result<()> {
        let Node { analysis, label, .. } = &mut self.nodes[id.0];
        analysis.record(record, &mut self.stage.for_node(id, label, skew))
    }

    fn start(&mut self, id: NodeId, start: &mut Start, merge: &Merge) {
        if self.options.as_recorded && !self.stage.is_joined() {
            let view = &mut self.stage.view;
            *view = View {
                only_drops: view.only_drops || start.view.only_drops,
                limit: view.limit.or(start.view.limit),
            };
        }
        let is_taken =
            |label: &str| !label.is_empty() && self.nodes.iter().any(|node| node.label == label);
        let mut label = start.node.clone();
        if merge.has_namesake(id, &label) || is_taken(&label) {
            label.extend(self.nodes[id.0].address().map(|address| format!("@{address}")));
        }
        if is_taken(&label) {
            label = format!("{label}#{}", id.0 + 1);
        }
        start.node.clone_from(&label);
        let node = &mut self.nodes[id.0];
        node.label = label;
        if !self.stage.is_joined() {
            node.analysis.set_view(self.stage.view);
        }
    }

    /// Hands on every node's packets that have been quiet for long enough, the earliest first. Left to
    /// itself, a node would wait for its own next record. `now` is each node's time, or `None` for all.
    fn pass_due(&mut self, skew: &Skew, now: impl Fn(NodeId) -> Option<Time>) -> io::Result<()> {
        loop {
            let nodes = self.nodes.iter().zip((0..).map(NodeId));
            let waiting = nodes
                .filter_map(|(node, id)| Some((skew.common(id, node.analysis.next_due()?), id)));
            let Some((_, id)) = waiting.min() else { return Ok(()) };
            let Node { analysis, label, .. } = &mut self.nodes[id.0];
            if !analysis.pass_next(now(id), &mut self.stage.for_node(id, label, skew))? {
                return Ok(());
            }
        }
    }

    /// Ends the analysis of each node whose trace has ended, once its packets have been handed on.
    fn close_ended(&mut self, skew: &Skew) -> io::Result<()> {
        for id in (0..self.nodes.len()).map(NodeId) {
            let node = &mut self.nodes[id.0];
            if node.is_closing
                && node.analysis.next_due().is_none()
                && let Some(end) = node.end.clone()
            {
                node.is_closing = false;
                self.feed(id, Record::End(end), skew)?;
            }
        }
        Ok(())
    }

    fn tell_of_clock(&mut self, id: NodeId, skew: &Skew) {
        let lead = skew.lead(id) as f64 / 1e9;
        if lead.abs() < 0.01 || std::mem::replace(&mut self.nodes[id.0].is_clock_told, true) {
            return;
        }
        let other = self.nodes.get(skew.reference(id).0).map_or("", |node| &node.label);
        self.listener.notice(format!(
            "The clock of {} is {:.3} s {} that of {other}, by which its times are shown.",
            self.nodes[id.0].label,
            lead.abs(),
            if lead > 0.0 { "ahead of" } else { "behind" },
        ));
    }

    fn finish(&mut self, skew: &Skew) -> Result<()> {
        for node in self.nodes.iter_mut().filter(|it| it.start.is_some() && it.end.is_none()) {
            node.note(&Record::End(End::early(node.now, Ending::Finished)));
            node.is_closing = true;
        }
        self.pass_due(skew, |_| None)?;
        self.close_ended(skew)?;
        if self.nodes.iter().all(|node| node.start.is_none()) {
            return Ok(());
        }
        select::check(
            self.nodes.iter_mut().map(|node| (&mut node.selection, node.analysis.facts())),
        )?;
        self.stage.settle(None, &self.nodes, skew)?;
        Ok(self.stage.summarise(&self.nodes)?)
    }
}

fn notice_of(end: &End, node: &str) -> Option<String> {
    let time = end.time.timestamp();
    match end.ending {
        Ending::Finished => None,
        Ending::Continued => {
            Some(format!("The trace of {node} goes on in a later file, from {time:.3}."))
        }
        Ending::CutShort => Some(format!(
            "warning: the capture of {node} was cut short at {time:.3}; what came before is shown"
        )),
    }
}
