//! The findings of a trace, with the indexes by which a diagnosis or a success finds them.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::Hash,
    net::Ipv4Addr,
};

use rustc_hash::FxHashMap;
use tracer_model::{
    bounded_map::BoundedMap,
    finding::{
        Cause, DestinationRank, Finding, FindingId, FlowId, NoAnswerClaim, Remark, Severity,
    },
    time::Time,
};

use super::{
    failing_clients::FailingClients,
    recurrence::Recurrence,
    round_trips::RoundTrips,
    successes::{BackendKey, Successes},
    tracked::{FindingKey, TrackedFinding},
};
use crate::{
    candidate::Support,
    changes::Announcement,
    diagnosis::{Diagnosis, RequestId},
    ids::{ExchangeClass, ExchangeId, NodeId},
};

/// No more than this are open, and as many ended ones are kept.
pub(super) const MAX_FINDINGS: usize = 1000;
/// A finding lists this many of its flows and of its backend keys, and only counts further flows.
pub(super) const MAX_NAMED: usize = 64;

/// The class without its client, which is the same for all calls to a service.
pub(super) fn of_any_client(class: ExchangeClass) -> ExchangeClass {
    ExchangeClass { client: Ipv4Addr::UNSPECIFIED.into(), ..class }
}

pub(super) fn unlist<K: Eq + Hash>(
    index: &mut FxHashMap<K, Vec<FindingId>>,
    key: K,
    id: FindingId,
) {
    let Some(ids) = index.get_mut(&key) else { return };
    ids.retain(|other| *other != id);
    if ids.is_empty() {
        index.remove(&key);
    }
}

/// The finding that an exchange's warning went to.
#[derive(Clone, Copy)]
pub(super) struct OpenWarning {
    pub(super) tracked: FindingId,
    pub(super) flow: FlowId,
    /// The warning named no cause that was seen, so the final diagnosis takes its place.
    pub(super) is_guess: bool,
}

#[derive(Default)]
pub(crate) struct FindingTable {
    /// Every flow that has had a warning or an error, or rules out a cause of one, if that is to be kept.
    pub harmed_flows: Option<Vec<FlowId>>,
    pub(super) all: BTreeMap<FindingId, TrackedFinding>,
    pub(super) by_key: FxHashMap<FindingKey, FindingId>,
    /// By [`of_any_client`].
    pub(super) by_service: FxHashMap<(NodeId, ExchangeClass), Vec<FindingId>>,
    pub(super) by_claim: FxHashMap<(NodeId, NoAnswerClaim), Vec<FindingId>>,
    /// How the findings that were lately resolved had recurred.
    pub(super) past: BoundedMap<FindingKey, Recurrence, 256>,
    pub(super) successes: Successes,
    pub(super) round_trips: RoundTrips,
    pub(super) clients: FailingClients,
    /// The finding that counts each request as unanswered, and when the request was sent.
    pub(super) unanswered: BoundedMap<(NodeId, RequestId), (FindingId, Time), 1024>,
    pub(super) warned: FxHashMap<(NodeId, ExchangeId), OpenWarning>,
    /// How many of each flow's exchanges a finding has counted.
    pub(super) counted: BoundedMap<(FindingId, FlowId), u32, 32_768>,
    /// The findings that are yet to be announced, for the first time or again.
    pub(super) unannounced: BTreeSet<FindingId>,
    /// The findings whose culprit is to be looked for.
    pub(super) unsearched: BTreeSet<FindingId>,
    pub(super) aliases: BoundedMap<FindingKey, FindingId, 1024>,
    last_id: u64,
    pub(super) now: Time,
    /// An error has been removed to make room.
    has_forgotten_error: bool,
}

impl FindingTable {
    /// In the order that they opened.
    pub(crate) fn findings(&self) -> impl Iterator<Item = &Finding> {
        let shown = self.all.values().filter(|tracked| tracked.held_until.is_none());
        shown.map(|tracked| &tracked.finding).filter(|it| it.same_as.is_none())
    }

    pub(crate) fn open_findings(&self) -> impl Iterator<Item = &Finding> {
        let open = self.by_key.values().filter_map(|id| self.all.get(id));
        open.filter(|tracked| tracked.is_announced).map(|tracked| &tracked.finding)
    }

    pub(crate) fn has_error(&self) -> bool {
        self.has_forgotten_error || self.findings().any(|it| it.severity == Severity::Error)
    }

    /// The next finding to announce, with the node that it is on.
    pub(crate) fn next_unannounced(&mut self) -> Option<(NodeId, &mut Finding)> {
        self.unannounced.retain(|id| self.all.get(id).is_some_and(|it| it.held_until.is_none()));
        let tracked = self.all.get_mut(&self.unannounced.pop_first()?)?;
        tracked.is_announced = true;
        Some((tracked.node, &mut tracked.finding))
    }

    /// Running totals change with every case, and are announced again only as the trace ends.
    pub(crate) fn publish_totals(&mut self) {
        let grown = self.all.values().filter(|it| it.has_new_totals && it.key.is_some());
        self.unannounced.extend(grown.map(|tracked| tracked.finding.id));
    }

    /// Another node has seen the cause of an exchange's harm, and has this finding for it.
    pub(crate) fn defer(&mut self, node: NodeId, exchange: ExchangeId, to: FindingId) {
        if let Some(warned) = self.take_warning(node, exchange) {
            self.move_warning(warned, to);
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
        announcement: Announcement,
    ) {
        let Announcement { change, count, severity, mut flows } = announcement;
        let id = self.open(node, Cause::NodeChanged { change, count }, time);
        if let Some(TrackedFinding { finding, .. }) = self.all.get_mut(&id) {
            (finding.severity, finding.callee) = (severity, DestinationRank::Service);
            finding.node = label.map(str::to_owned);
            finding.flow_count = flows.len() as u64;
            flows.truncate(MAX_NAMED);
            finding.flows = flows;
        }
    }

    pub(super) fn open(&mut self, node: NodeId, cause: Cause, time: Time) -> FindingId {
        if self.all.len() - self.by_key.len() >= MAX_FINDINGS {
            self.forget_one();
        }
        self.last_id += 1;
        let id = FindingId(self.last_id);
        let tracked = TrackedFinding {
            finding: Finding::new(id, cause, time),
            node,
            key: None,
            support: Support::Observed,
            call: None,
            earlier_culprit: None,
            backend_keys: Vec::new(),
            callers: Vec::new(),
            errors: 0,
            provisional: 0,
            working_since: None,
            serves_others_since: None,
            recurrence: Recurrence::default(),
            inference: None,
            is_announced: false,
            held_until: None,
            awaits_endpoints: false,
            has_new_totals: false,
        };
        self.all.insert(id, tracked);
        self.unannounced.insert(id);
        id
    }

    /// Gives a finding the cause and all the evidence of this diagnosis, in place of what it had.
    pub(super) fn restate(&mut self, id: FindingId, key: FindingKey, diagnosis: &Diagnosis) {
        let Diagnosis { node, candidate, .. } = diagnosis;
        let has_other_cause = self.all.get(&id).is_some_and(|it| {
            it.key.as_ref() != Some(&key) || it.node != *node || candidate.support.is_seen()
        });
        if has_other_cause {
            self.set_inference(id, None);
        }
        let Some(tracked) = self.all.get_mut(&id) else { return };
        let finding = &mut tracked.finding;
        finding.cause = candidate.cause.clone();
        finding.basis = candidate.support.basis();
        finding.witness = Some(diagnosis.witness.clone());
        finding.remarks.clone_from(&diagnosis.remarks);
        if diagnosis.object.is_some() || tracked.key.as_ref() != Some(&key) {
            finding.object.clone_from(&diagnosis.object);
        }
        finding.remarks.extend(matches!(key, FindingKey::Overflow(..)).then_some(Remark::Overflow));
        finding.node.clone_from(&diagnosis.label);
        let is_same_call = tracked.key.as_ref() == Some(&key)
            && tracked.call.as_ref().map(|(it, _)| &it.start)
                == diagnosis.call.as_ref().map(|it| &it.start);
        tracked.earlier_culprit = finding.culprit.take().filter(|_| is_same_call);
        tracked.call =
            diagnosis.call.clone().map(|call| (call, [diagnosis.first_seen, diagnosis.last_seen]));
        self.unsearched.insert(id);
        tracked.support = candidate.support;
        tracked.node = *node;
        self.rekey(id, key);
        self.escalate(id, diagnosis);
    }

    pub(super) fn rekey(&mut self, id: FindingId, key: FindingKey) {
        let Some(tracked) = self.all.get_mut(&id) else { return };
        if let Some(old) = tracked.key.replace(key.clone()) {
            self.by_key.remove(&old);
        }
        self.by_key.insert(key, id);
    }

    pub(super) fn escalate(&mut self, id: FindingId, diagnosis: &Diagnosis) {
        let Some(TrackedFinding { finding, .. }) = self.all.get_mut(&id) else { return };
        if diagnosis.severity >= finding.severity {
            finding.severity = diagnosis.severity;
            finding.outcome = Some(diagnosis.outcome);
        }
        self.unannounced.insert(id);
    }

    pub(super) fn count(&mut self, id: FindingId, diagnosis: &Diagnosis, is_counted: bool) {
        let Some(tracked) = self.all.get_mut(&id) else { return };
        let finding = &mut tracked.finding;
        finding.first_seen = finding.first_seen.min(diagnosis.first_seen);
        finding.last_seen = finding.last_seen.max(diagnosis.last_seen);
        for since in [&mut tracked.working_since, &mut tracked.serves_others_since] {
            since.take_if(|since| *since <= diagnosis.last_seen);
        }
        tracked.errors += u64::from(diagnosis.severity == Severity::Error);
        if !is_counted {
            let backend_key = diagnosis.backend_key();
            tracked.recurrence.note_failure(backend_key, diagnosis.first_seen, &self.successes);
        }
        if let Some(flows) =
            self.harmed_flows.as_mut().filter(|_| diagnosis.severity > Severity::Info)
        {
            flows.push(diagnosis.flow);
        }
        match self.counted.get(&(id, diagnosis.flow)) {
            _ if is_counted => {}
            Some(exchanges) => *exchanges = exchanges.saturating_add(1),
            None => {
                self.counted.insert((id, diagnosis.flow), 1);
                finding.flow_count += 1;
                if finding.flows.len() < MAX_NAMED {
                    finding.flows.push(diagnosis.flow);
                }
            }
        }
        if diagnosis.is_provisional() {
            tracked.provisional += 1;
            let is_guess = !diagnosis.candidate.support.is_seen();
            let warning = OpenWarning { tracked: id, flow: diagnosis.flow, is_guess };
            self.warned.insert((diagnosis.node, diagnosis.exchange), warning);
        }
        if diagnosis.severity > Severity::Info {
            self.add_backend_key(id, diagnosis.backend_key());
        }
    }

    pub(super) fn add_backend_key(&mut self, id: FindingId, backend_key: BackendKey) {
        let Some(TrackedFinding { backend_keys, .. }) = self.all.get_mut(&id) else { return };
        if backend_keys.len() >= MAX_NAMED || backend_keys.contains(&backend_key) {
            return;
        }
        backend_keys.push(backend_key);
        let of_service =
            self.by_service.entry((backend_key.0, of_any_client(backend_key.1))).or_default();
        if !of_service.contains(&id) {
            of_service.push(id);
        }
    }

    /// The findings that have hit the diagnosis's class of exchange on its node.
    pub(super) fn of_class(&self, diagnosis: &Diagnosis) -> impl Iterator<Item = &TrackedFinding> {
        let (node, class) = (diagnosis.node, diagnosis.class);
        let ids = self.by_service.get(&(node, of_any_client(class))).into_iter().flatten();
        ids.filter_map(|id| self.all.get(id)).filter(move |it| {
            it.backend_keys.iter().any(|(on, own, _)| (*on, *own) == (node, class))
        })
    }

    pub(super) fn take_warning(
        &mut self,
        node: NodeId,
        exchange: ExchangeId,
    ) -> Option<OpenWarning> {
        let warned = self.warned.remove(&(node, exchange))?;
        self.all.get_mut(&warned.tracked)?.provisional -= 1;
        Some(warned)
    }

    pub(super) fn end(&mut self, id: FindingId) {
        self.set_inference(id, None);
        let Some(tracked) = self.all.get_mut(&id) else { return };
        if let Some(key) = tracked.key.take() {
            self.by_key.remove(&key);
        }
        for (node, class, _) in std::mem::take(&mut tracked.backend_keys) {
            unlist(&mut self.by_service, (node, of_any_client(class)), id);
        }
    }

    /// Removes the ended finding that the summary needs least.
    fn forget_one(&mut self) {
        let ended = self.all.values().filter(|it| it.key.is_none()).map(|it| &it.finding);
        let least = ended.min_by_key(|it| (it.same_as.is_none(), it.callee, it.id)).map(|it| it.id);
        if let Some(TrackedFinding { finding, .. }) = least.and_then(|id| self.all.remove(&id)) {
            self.has_forgotten_error |=
                finding.severity == Severity::Error && finding.same_as.is_none();
        }
    }
}
