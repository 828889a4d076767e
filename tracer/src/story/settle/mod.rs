//! Makes one list of the nodes' findings.
//!
//! What a node saw for itself stands, and gains the node's name. What it inferred of a packet that left
//! it is a guess. For each flow, a guess waits until the other nodes have had time to judge that flow
//! too. It then yields to their finding, or is replaced by where the packet went missing, or stands.

mod missing;

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use missing::Arrivals;
use tracer_model::{facts::Facts, packet::Headers, record::Observation, time::Time};

use super::{
    join::{Arrival, Join, Visit},
    node::{Node, NodeId},
    skew::Skew,
    wire::Side,
};
use crate::{
    diagnose::{Basis, Code, Evidence, Finding, Label, Reported, Severity},
    flow::FlowId,
};

/// How much later than the sender another node can be in judging a flow.
const WAIT: Duration = Duration::from_millis(2500);
const MAX_NAMED_FLOWS: usize = 64;

/// One of a node's findings, by its place in that node's list.
type Origin = (NodeId, usize);

/// Findings with the same cause are one.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Cause {
    Own(Origin),
    Missing { code: Code, from: NodeId, to: NodeId },
}

/// How much of a node's finding has been taken up.
#[derive(Default)]
struct Taken {
    named: usize,
    flows: u64,
    /// Where the last of its named flows was counted, as those that it does not name will be.
    counted_in: Option<usize>,
}

struct Guess {
    origin: Origin,
    /// The flow, by its number on the node.
    flow: FlowId,
    since: Time,
}

#[derive(Default)]
pub struct Settlement {
    reported: Vec<Reported>,
    causes: HashMap<Cause, usize>,
    taken: HashMap<Origin, Taken>,
    guesses: VecDeque<Guess>,
    arrivals: Arrivals,
    /// The places in `reported` of what is yet to be announced.
    news: Vec<usize>,
}

/// What is known of all the nodes.
#[derive(Clone, Copy)]
struct Scene<'a> {
    nodes: &'a [Node],
    join: &'a Join,
    skew: &'a Skew,
}

impl<'a> Scene<'a> {
    fn finding(self, (node, index): Origin) -> &'a Finding {
        &self.nodes[node.0].analysis.findings()[index].finding
    }

    fn label(self, node: NodeId) -> &'a str {
        &self.nodes[node.0].label
    }

    /// Where one of a node's flows has been.
    fn visits(self, node: NodeId, flow: FlowId) -> &'a [Visit] {
        let journey = self.join.flow(node, flow).and_then(|flow| self.join.journeys.peek(&flow));
        journey.map_or(&[], |journey| &journey.visits)
    }

    fn is_guess(self, finding: &Finding, visit: &Visit) -> bool {
        let has_left = visit.departures().next().is_some();
        finding.basis == Basis::Inferred && has_left && !visit.has_dropped
    }

    /// Whether a node on the flow's way has seen a cause that is as grave as the guess.
    fn is_explained(self, guess: &Guess) -> bool {
        let (severity, node) = (self.finding(guess.origin).severity, guess.origin.0);
        self.visits(node, guess.flow).iter().filter(|visit| visit.node != node).any(|visit| {
            self.nodes[visit.node.0].analysis.findings().iter().any(
                |Reported { finding, .. }| {
                    finding.flows.contains(&visit.flow)
                        && finding.severity >= severity
                        && !self.is_guess(finding, visit)
                },
            )
        })
    }

    /// A node's finding, as it reads for this flow in a story.
    fn retell(self, origin: Origin, flow: Option<FlowId>) -> Finding {
        let (mut finding, node) = (self.finding(origin).clone(), origin.0);
        if flow != finding.flows.first().copied() {
            finding.evidence.retain(|evidence| evidence.label != Label::Seen);
        }
        finding.message = match finding.message.strip_prefix("the node ") {
            Some(deed) => format!("{} {deed}", self.label(node)),
            None => format!("on {}, {}", self.label(node), finding.message),
        };
        let visits = flow.map_or(&[][..], |flow| self.visits(node, flow));
        let ways = visits.iter().filter_map(|visit| {
            let Arrival { from, noun, headers } = visit.arrival?;
            let (from, to) = (self.label(from), self.label(visit.node));
            Some(seen(format!("the {noun} left {from}{} and reached {to}", carrier(&headers))))
        });
        finding.evidence.splice(..0, ways.rev());
        finding
    }
}

fn seen(text: String) -> Evidence {
    Evidence { label: Label::Seen, text }
}

/// Such as ` in VXLAN`.
fn carrier(headers: &Headers) -> String {
    headers
        .tunnel
        .map_or(String::new(), |tunnel| format!(" in {}", tunnel.kind.name().to_uppercase()))
}

impl Settlement {
    pub fn reported(&self) -> &[Reported] {
        &self.reported
    }

    /// Takes over what the first node has announced while it was alone.
    pub fn adopt(&mut self, findings: &[Reported]) {
        for (index, Reported { finding, flows }) in findings.iter().enumerate() {
            let origin = (NodeId(0), index);
            self.causes.insert(Cause::Own(origin), index);
            self.taken.insert(
                origin,
                Taken { named: finding.flows.len(), flows: *flows, counted_in: Some(index) },
            );
            self.reported.push(Reported { finding: finding.clone(), flows: *flows });
        }
    }

    pub fn observed(&mut self, node: NodeId, observation: &Observation, facts: &Facts) {
        if Side::of(&observation.context, facts) == Some(Side::Arriving) {
            self.arrivals.note(node, observation);
        }
    }

    /// The findings to announce by this time. With none, the story is over.
    pub fn advance(
        &mut self,
        now: Option<Time>,
        nodes: &[Node],
        join: &Join,
        skew: &Skew,
    ) -> Vec<Finding> {
        let scene = Scene { nodes, join, skew };
        let origins = nodes.iter().zip((0..).map(NodeId)).flat_map(|(node, id)| {
            node.analysis
                .findings()
                .iter()
                .enumerate()
                .map(move |(index, reported)| ((id, index), reported))
        });
        for (origin, reported) in origins.clone() {
            self.take_up(origin, reported, now.unwrap_or_default(), scene);
        }
        let is_due = |guess: &mut Guess| now.is_none_or(|now| now.since(guess.since) >= WAIT);
        while let Some(guess) = self.guesses.pop_front_if(is_due) {
            self.settle(&guess, scene);
        }
        for (origin, reported) in origins {
            let is_waiting = self.guesses.iter().any(|guess| guess.origin == origin);
            if let Some(taken) =
                self.taken.get_mut(&origin).filter(|it| it.flows < reported.flows && !is_waiting)
            {
                let unnamed = reported.flows - std::mem::replace(&mut taken.flows, reported.flows);
                taken
                    .counted_in
                    .into_iter()
                    .for_each(|index| self.reported[index].flows += unnamed);
            }
        }
        self.news.sort_unstable();
        self.news.dedup();
        self.news.drain(..).map(|index| self.reported[index].finding.clone()).collect()
    }

    fn take_up(&mut self, origin: Origin, reported: &Reported, now: Time, scene: Scene) {
        let finding = &reported.finding;
        if finding.flows.is_empty() && !self.taken.contains_key(&origin) {
            self.count(Cause::Own(origin), origin, None, || scene.retell(origin, None));
        }
        let taken = self.taken.entry(origin).or_default();
        let new = &finding.flows[std::mem::replace(&mut taken.named, finding.flows.len())..];
        taken.flows += new.len() as u64;
        for &flow in new {
            let mut visits = scene.visits(origin.0, flow).iter();
            if visits.any(|visit| visit.node == origin.0 && scene.is_guess(finding, visit)) {
                self.guesses.push_back(Guess { origin, flow, since: now });
            } else {
                let id = scene.join.flow(origin.0, flow);
                self.count(Cause::Own(origin), origin, id, || scene.retell(origin, Some(flow)));
            }
        }
        // What was a warning is announced again when it becomes an error.
        if let Some(&index) = self.causes.get(&Cause::Own(origin))
            && finding.severity == Severity::Error
            && std::mem::replace(&mut self.reported[index].finding.severity, finding.severity)
                != finding.severity
        {
            self.news.push(index);
        }
    }

    fn settle(&mut self, guess: &Guess, scene: Scene) {
        let Guess { origin, flow, .. } = *guess;
        if scene.is_explained(guess) {
            self.taken.entry(origin).or_default().counted_in = None;
            return;
        }
        let id = scene.join.flow(origin.0, flow);
        let (cause, finding) = missing::settle(origin, flow, &self.arrivals, scene);
        self.count(cause, origin, id, || finding);
    }

    fn count(
        &mut self,
        cause: Cause,
        origin: Origin,
        flow: Option<FlowId>,
        finding: impl FnOnce() -> Finding,
    ) {
        let index = *self.causes.entry(cause).or_insert_with(|| {
            let mut finding = finding();
            finding.flows.clear();
            self.news.push(self.reported.len());
            self.reported.push(Reported { finding, flows: 0 });
            self.reported.len() - 1
        });
        self.taken.entry(origin).or_default().counted_in = Some(index);
        let Reported { finding, flows } = &mut self.reported[index];
        // Both ends can miss the same packet.
        if let Some(flow) = flow.filter(|flow| !finding.flows.contains(flow)) {
            *flows += 1;
            finding.flows.extend((finding.flows.len() < MAX_NAMED_FLOWS).then_some(flow));
        }
    }
}
