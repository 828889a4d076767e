//! Judgements to incidents. An incident is one cause over time: it opens, may escalate, and is resolved.
//!
//! A warning that rests on silence is provisional. If its exchange then shows a cause, the incident takes
//! that cause and keeps its number. An incident is resolved once exchanges on one of its paths have worked
//! for a while and none has failed. Everything here is bounded, and ages out.

mod assign;
mod resolve;

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;
use tracer_model::{
    finding::{Callee, Cause, CauseKind, Finding, FindingId, FlowId, Severity, Subject},
    net::Endpoint,
    recent::Recent,
    rule::Basis,
    time::Time,
};

use crate::{
    candidate::Support,
    changes::Announcement,
    exchange::{ExchangeId, Path},
    judgement::{Judgement, NodeId},
};

/// With this many open, further causes are told apart by their kind alone. As many ended ones are kept.
const MAX_INCIDENTS: usize = 1000;
/// An incident keeps this many of its flows and of its paths, and counts the rest.
const MAX_NAMED: usize = 64;

/// Cases of a cause with the same key are one incident. A cause between two nodes has no node.
type Key = (Option<NodeId>, CauseKind, Subject);

struct Incident {
    finding: Finding,
    node: NodeId,
    /// An incident that has ended has none.
    key: Option<Key>,
    support: Support,
    /// Where it has failed, with the backend.
    paths: Vec<(NodeId, Path, Endpoint)>,
    /// How many of its exchanges are yet to be judged finally.
    provisional: u32,
    /// The first success since its last failure.
    working_since: Option<Time>,
    /// Its totals have grown since it was last announced.
    has_new_tally: bool,
}

/// The incident that an exchange's warning went to.
#[derive(Clone, Copy)]
struct Warned {
    incident: FindingId,
    flow: FlowId,
    /// The warning named no cause that was seen, so the final judgement takes its place.
    is_guess: bool,
}

#[derive(Default)]
pub(crate) struct Incidents {
    /// Every flow that has had a warning or an error, if that is to be kept.
    pub harmed_flows: Option<Vec<FlowId>>,
    all: BTreeMap<FindingId, Incident>,
    by_key: FxHashMap<Key, FindingId>,
    by_path: FxHashMap<(NodeId, Path), Vec<FindingId>>,
    warned: FxHashMap<(NodeId, ExchangeId), Warned>,
    /// How many of each flow's exchanges an incident has counted.
    counted: Recent<(FindingId, FlowId), u32, 32_768>,
    /// The findings that are yet to be announced, for the first time or again.
    news: BTreeSet<FindingId>,
    last_id: u64,
    has_error: bool,
}

impl Incidents {
    /// In the order that they opened.
    pub(crate) fn findings(&self) -> impl Iterator<Item = &Finding> {
        self.all.values().map(|incident| &incident.finding).filter(|it| it.same_as.is_none())
    }

    pub(crate) fn open_findings(&self) -> impl Iterator<Item = &Finding> {
        self.by_key.values().filter_map(|id| self.all.get(id)).map(|incident| &incident.finding)
    }

    pub(crate) fn has_error(&self) -> bool {
        self.has_error
    }

    /// The next finding to announce, with the node that it is on.
    pub(crate) fn next_news(&mut self) -> Option<(NodeId, &mut Finding)> {
        self.news.retain(|id| self.all.contains_key(id));
        let incident = self.all.get_mut(&self.news.pop_first()?)?;
        Some((incident.node, &mut incident.finding))
    }

    /// Running totals change with every case, and are announced again only as the trace ends.
    pub(crate) fn publish_tallies(&mut self) {
        let grown = self.all.values().filter(|it| it.has_new_tally && it.key.is_some());
        self.news.extend(grown.map(|incident| incident.finding.id));
    }

    /// Another node has seen the cause of an exchange's harm, and has this incident for it.
    pub(crate) fn defer(&mut self, node: NodeId, exchange: ExchangeId, to: FindingId) {
        if let Some(warned) = self.take_warning(node, exchange) {
            self.withdraw(warned, to);
        }
    }

    /// The warning about an exchange stands as it is.
    pub(crate) fn abandon(&mut self, node: NodeId, exchange: ExchangeId) {
        self.take_warning(node, exchange);
    }

    pub(crate) fn note_change(
        &mut self,
        node: NodeId,
        label: Option<&str>,
        time: Time,
        news: Announcement,
    ) {
        let Announcement { change, count, severity, mut flows } = news;
        let id = self.open(node, Cause::NodeChanged { change, count }, time);
        if let Some(Incident { finding, .. }) = self.all.get_mut(&id) {
            finding.severity = severity;
            finding.node = label.map(str::to_owned);
            finding.flow_count = flows.len() as u64;
            flows.truncate(MAX_NAMED);
            finding.flows = flows;
        }
    }

    fn open(&mut self, node: NodeId, cause: Cause, time: Time) -> FindingId {
        if self.all.len() - self.by_key.len() >= MAX_INCIDENTS
            && let Some(oldest) =
                self.all.values().find(|it| it.key.is_none()).map(|it| it.finding.id)
        {
            self.all.remove(&oldest);
        }
        self.last_id += 1;
        let id = FindingId(self.last_id);
        let finding = Finding {
            id,
            cause,
            severity: Severity::Info,
            basis: Basis::Observed,
            witness: None,
            outcome: None,
            remarks: Vec::new(),
            node: None,
            flows: Vec::new(),
            flow_count: 0,
            first_seen: time,
            last_seen: time,
            resolved: None,
            same_as: None,
            withdraws: None,
            callee: Callee::Unknown,
            capture: None,
        };
        let (support, paths) = (Support::Observed, Vec::new());
        let incident = Incident {
            finding,
            node,
            key: None,
            support,
            paths,
            provisional: 0,
            working_since: None,
            has_new_tally: false,
        };
        self.all.insert(id, incident);
        self.news.insert(id);
        id
    }

    /// Gives an incident the cause and all the evidence of this judgement, in place of what it had.
    fn restate(
        &mut self,
        id: FindingId,
        key: Key,
        node: NodeId,
        label: Option<&str>,
        judgement: &Judgement,
    ) {
        let Some(incident) = self.all.get_mut(&id) else { return };
        let (diagnosis, finding) = (&judgement.diagnosis, &mut incident.finding);
        finding.cause = diagnosis.candidate.cause.clone();
        finding.basis = diagnosis.candidate.support.basis();
        finding.witness = Some(diagnosis.witness.clone());
        finding.remarks.clone_from(&diagnosis.remarks);
        finding.node = label.map(str::to_owned);
        incident.support = diagnosis.candidate.support;
        incident.node = node;
        if let Some(old) = incident.key.replace(key.clone()) {
            self.by_key.remove(&old);
        }
        self.by_key.insert(key, id);
        self.escalate(id, judgement);
    }

    fn escalate(&mut self, id: FindingId, judgement: &Judgement) {
        let Some(Incident { finding, .. }) = self.all.get_mut(&id) else { return };
        if judgement.severity >= finding.severity {
            finding.severity = judgement.severity;
            finding.outcome = Some(judgement.outcome);
        }
        self.has_error |= finding.severity == Severity::Error;
        self.news.insert(id);
    }

    fn count(&mut self, id: FindingId, node: NodeId, judgement: &Judgement, is_counted: bool) {
        let Some(incident) = self.all.get_mut(&id) else { return };
        let finding = &mut incident.finding;
        finding.first_seen = finding.first_seen.min(judgement.first_seen);
        finding.last_seen = finding.last_seen.max(judgement.last_seen);
        if incident.working_since <= Some(judgement.last_seen) {
            incident.working_since = None;
        }
        if let Some(flows) =
            self.harmed_flows.as_mut().filter(|_| judgement.severity > Severity::Info)
        {
            flows.push(judgement.flow);
        }
        match self.counted.get(&(id, judgement.flow)) {
            _ if is_counted => {}
            Some(exchanges) => *exchanges = exchanges.saturating_add(1),
            None => {
                self.counted.insert((id, judgement.flow), 1);
                finding.flow_count += 1;
                if finding.flows.len() < MAX_NAMED {
                    finding.flows.push(judgement.flow);
                }
            }
        }
        let path = (node, judgement.path, judgement.diagnosis.witness.backend.at);
        if judgement.severity > Severity::Info
            && incident.paths.len() < MAX_NAMED
            && !incident.paths.contains(&path)
        {
            incident.paths.push(path);
            let on_path = self.by_path.entry((node, judgement.path)).or_default();
            if !on_path.contains(&id) {
                on_path.push(id);
            }
        }
        if judgement.is_provisional() {
            incident.provisional += 1;
            let is_guess = !judgement.diagnosis.candidate.support.is_seen();
            self.warned.insert(
                (node, judgement.exchange),
                Warned { incident: id, flow: judgement.flow, is_guess },
            );
        }
    }

    fn take_warning(&mut self, node: NodeId, exchange: ExchangeId) -> Option<Warned> {
        let warned = self.warned.remove(&(node, exchange))?;
        self.all.get_mut(&warned.incident)?.provisional -= 1;
        Some(warned)
    }

    /// Takes an exchange off the incident that its warning guessed, now that it has another. An incident
    /// that has nothing left is announced once more, as the same as that other one.
    fn withdraw(&mut self, warned: Warned, to: FindingId) {
        if !warned.is_guess || warned.incident == to {
            return;
        }
        let Some(exchanges) = self.counted.get(&(warned.incident, warned.flow)) else { return };
        *exchanges -= 1;
        if *exchanges > 0 {
            return;
        }
        self.counted.remove(&(warned.incident, warned.flow));
        let other = self.all.get(&to).map(|incident| incident.finding.clone());
        let Some(Incident { finding, .. }) = self.all.get_mut(&warned.incident) else { return };
        finding.flow_count = finding.flow_count.saturating_sub(1);
        finding.flows.retain(|flow| *flow != warned.flow);
        if let (0, Some(other)) = (finding.flow_count, other) {
            *finding = Finding { id: finding.id, same_as: Some(to), ..other };
            self.news.insert(warned.incident);
            self.end(warned.incident);
        }
    }

    fn end(&mut self, id: FindingId) {
        let Some(incident) = self.all.get_mut(&id) else { return };
        if let Some(key) = incident.key.take() {
            self.by_key.remove(&key);
        }
        for (node, path, _) in std::mem::take(&mut incident.paths) {
            let Some(on_path) = self.by_path.get_mut(&(node, path)) else { continue };
            on_path.retain(|other| *other != id);
            if on_path.is_empty() {
                self.by_path.remove(&(node, path));
            }
        }
    }
}
