//! Stands between the nodes' analyses and the one output.

use std::io;

use tracer_model::{
    facts::Facts,
    recent::Recent,
    record::{End, Ending, Fact, LostEvents, Observation, Start},
    time::Time,
};

use super::{
    Progress,
    join::Join,
    node::{Node, NodeId},
    settle::Settlement,
    skew::Skew,
};
use crate::{
    analysis::{Counts, Output, Passage, Summary, View},
    diagnose::{Finding, Reported, Severity, patterns},
    flow::{Backends, PacketId, Step, Trip},
};

pub struct Stage<'a> {
    out: &'a mut dyn Output,
    pub view: View,
    /// Until there is a second node, the first speaks for itself.
    is_joined: bool,
    join: Join,
    settlement: Settlement,
    /// Of what has been shown. Losses are counted by the nodes.
    counts: Counts,
    shown: Recent<PacketId, (), 16_384>,
    /// What any node knew of the cluster.
    names: Facts,
    steps: Vec<Step>,
}

impl<'a> Stage<'a> {
    pub fn new(out: &'a mut dyn Output, view: View) -> Self {
        let (join, settlement, counts, shown, names, steps) = Default::default();
        Self { out, view, is_joined: false, join, settlement, counts, shown, names, steps }
    }

    pub fn is_joined(&self) -> bool {
        self.is_joined
    }

    /// From now on the view is applied here, since the join needs every packet.
    pub fn begin_joining(&mut self, nodes: &mut [Node]) {
        self.is_joined = true;
        if let Some(first) = nodes.first_mut() {
            self.counts = first.analysis.counts();
            self.settlement.adopt(first.analysis.findings());
            first.analysis.set_view(View::default());
        }
    }

    pub fn learn(&mut self, fact: &Fact) {
        if matches!(fact, Fact::Cluster(_)) {
            self.names.apply(fact);
        }
    }

    /// Call for every observation, wanted or not.
    pub fn observed(&mut self, node: NodeId, observation: &Observation, facts: &Facts) {
        if self.is_joined {
            self.settlement.observed(node, observation, facts);
        }
    }

    pub fn trace_ended(&mut self, horizon: Time) {
        self.join.trace_ended(horizon);
    }

    pub fn for_node<'b>(&'b mut self, id: NodeId, label: &'b str, skew: &'b Skew) -> Voice<'a, 'b> {
        Voice { stage: self, id, label, skew }
    }

    /// Announces the findings that are settled by this time, or with none, all.
    pub fn settle(&mut self, now: Option<Time>, nodes: &[Node], skew: &Skew) -> io::Result<()> {
        if !self.is_joined {
            return Ok(());
        }
        let settled = self.settlement.advance(now, nodes, &self.join, skew);
        settled.iter().try_for_each(|finding| self.out.finding(finding))
    }

    fn findings<'b>(&'b self, nodes: &'b [Node]) -> &'b [Reported] {
        match nodes.first() {
            Some(only) if !self.is_joined => only.analysis.findings(),
            _ => self.settlement.reported(),
        }
    }

    pub fn has_error(&self, nodes: &[Node]) -> bool {
        self.findings(nodes).iter().any(|reported| reported.finding.severity == Severity::Error)
    }

    fn counts(&self, nodes: &[Node]) -> Counts {
        let each = || nodes.iter().map(|node| node.analysis.counts());
        let sum = |field: fn(Counts) -> u64| each().map(field).fold(0, u64::saturating_add);
        Counts {
            lost: sum(|counts| counts.lost),
            evicted_flows: sum(|counts| counts.evicted_flows),
            missed_probes: sum(|counts| counts.missed_probes),
            ..each().next().filter(|_| !self.is_joined).unwrap_or(self.counts)
        }
    }

    pub fn progress(&self, now: Time, nodes: &[Node]) -> Progress {
        let (counts, findings) = (self.counts(nodes), self.findings(nodes).len());
        let is_satisfied = self.view.limit.is_some_and(|limit| counts.packets >= limit);
        Progress { now, counts, findings, has_error: self.has_error(nodes), is_satisfied }
    }

    pub fn summarise(&mut self, nodes: &[Node]) -> io::Result<()> {
        if let [Node { analysis, end: Some(end), .. }] = nodes
            && !self.is_joined
        {
            return analysis.summarise(end, self.out);
        }
        let (mut backends, mut end) = (Backends::default(), End::default());
        for (node, id) in nodes.iter().zip((0..).map(NodeId)) {
            for mut row in node.analysis.backends().iter().cloned() {
                let counted = self
                    .join
                    .counted
                    .get(&(id, row.service))
                    .filter(|_| row.service == row.backend);
                let (attempts, answered) = counted.copied().unwrap_or_default();
                row.attempts = row.attempts.saturating_sub(attempts);
                row.answered = row.answered.saturating_sub(answered);
                row.failed = row.failed.min(row.attempts);
                backends.add(row);
            }
            node.end.iter().for_each(|own| add(&mut end, own));
        }
        let summary = Summary {
            counts: self.counts(nodes),
            patterns: patterns(&backends, &self.names),
            backends: &backends,
            findings: self.settlement.reported(),
            end: &end,
        };
        self.out.summary(&summary, &self.names)
    }
}

fn add(sum: &mut End, end: &End) {
    sum.time = sum.time.max(end.time);
    sum.offered = sum.offered.saturating_add(end.offered);
    sum.delivered = sum.delivered.saturating_add(end.delivered);
    for (probe, count) in &end.probes {
        let total = sum.probes.entry(probe.clone()).or_default();
        *total = total.saturating_add(*count);
    }
    if sum.ending != Ending::CutShort && end.ending != Ending::Finished {
        sum.ending = end.ending;
    }
}

/// The output as one node's analysis sees it.
pub struct Voice<'a, 'b> {
    stage: &'b mut Stage<'a>,
    id: NodeId,
    label: &'b str,
    skew: &'b Skew,
}

impl Output for Voice<'_, '_> {
    fn ready(&mut self, start: &Start, facts: &Facts) -> io::Result<()> {
        self.stage.out.ready(start, facts)
    }

    fn passage(&mut self, passage: &Passage, facts: &Facts) -> io::Result<()> {
        let Stage { out, view, is_joined, join, counts, shown, steps, .. } = &mut *self.stage;
        if !*is_joined {
            join.keep(passage);
            return out.passage(passage, facts);
        }
        let common = |time| self.skew.common(self.id, time);
        let ids = join.passage(self.id, passage, facts, common);
        let onward = shown.peek(&ids.packet).is_some();
        if !onward {
            let is_full = view.limit.is_some_and(|limit| counts.packets >= limit);
            if is_full || (view.only_drops && passage.trip.loss().is_none()) {
                return Ok(());
            }
            shown.insert(ids.packet, ());
            counts.packets += 1;
        }
        let was_shown =
            join.journeys.get(&ids.flow).map(|it| std::mem::replace(&mut it.shown, true));
        counts.flows += u64::from(was_shown == Some(false));
        counts.events += passage.steps.len() as u64;
        steps.clear();
        steps.extend(
            passage.steps.iter().map(|step| Step { time: common(step.time), ..step.clone() }),
        );
        let trip = &Trip { time: common(passage.trip.time), ..passage.trip.clone() };
        let (node, onward) = (Some(self.label), onward && !passage.resumed);
        out.passage(
            &Passage {
                flow_id: ids.flow,
                packet_id: ids.packet,
                node,
                onward,
                steps,
                trip,
                ..*passage
            },
            facts,
        )
    }

    /// Those of several nodes are fetched by the settlement.
    fn finding(&mut self, finding: &Finding) -> io::Result<()> {
        if self.stage.is_joined { Ok(()) } else { self.stage.out.finding(finding) }
    }

    fn lost(&mut self, lost: &LostEvents) -> io::Result<()> {
        self.stage.out.lost(&LostEvents { time: self.skew.common(self.id, lost.time), ..*lost })
    }

    fn tick(&mut self, now: Time) -> io::Result<()> {
        self.stage.out.tick(self.skew.common(self.id, now))
    }

    /// The story has one, when every node has ended.
    fn summary(&mut self, _: &Summary, _: &Facts) -> io::Result<()> {
        Ok(())
    }
}
