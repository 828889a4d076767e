//! Which finding a diagnosis belongs to.

use super::{
    objects::object_key,
    table::{FindingTable, MAX_FINDINGS, MAX_NAMED},
    tracked::{FindingKey, Inference, TrackedFinding},
};
use crate::{candidate::Support, diagnosis::Diagnosis, ids::NodeId};
use std::time::Duration;
use tracer_model::finding::{
    Cause, CauseKind, DestinationRank, Finding, FindingId, ObjectFault, Outcome, Severity,
};

/// A drop this soon after one of the same kind in the same class of exchange has the same cause.
const SAME_MOMENT: Duration = Duration::from_secs(1);
/// So many names that are like no service's have a finding each.
const MAX_STRAY_NAMES: usize = 8;

impl FindingTable {
    /// Counts a diagnosis towards its finding, and returns that. `label` is the node's name, if there
    /// are several.
    pub(crate) fn report(
        &mut self,
        node: NodeId,
        label: Option<&str>,
        mut diagnosis: Diagnosis,
    ) -> Option<FindingId> {
        (diagnosis.node, diagnosis.label) = (node, label.map(str::to_owned));
        if let Outcome::Delayed(_) = diagnosis.outcome {
            let warned = self.take_warning(node, diagnosis.exchange)?;
            let tracked = self.all.get_mut(&warned.tracked)?;
            if let Some(Outcome::Waiting(_)) = tracked.finding.outcome {
                tracked.finding.outcome = Some(diagnosis.outcome);
                self.unannounced.insert(tracked.finding.id);
            }
            return Some(tracked.finding.id);
        }
        // The trace of the server's node shows that the call never came as far as that node's policies.
        if matches!(diagnosis.candidate.cause, Cause::NeverArrived { .. }) {
            diagnosis.object.take_if(|it| matches!(**it, ObjectFault::PolicyDenies(_)));
        }
        let is_explained = diagnosis.object.as_ref().is_some_and(|it| it.subject().is_some());
        let inference = if is_explained { None } else { self.check_claim(&mut diagnosis) };
        self.assign(&diagnosis, inference)
    }

    pub(super) fn assign(
        &mut self,
        diagnosis: &Diagnosis,
        inference: Option<Inference>,
    ) -> Option<FindingId> {
        let node = diagnosis.node;
        let is_new = !self.warned.contains_key(&(node, diagnosis.exchange));
        let is_inferred = matches!(inference, Some(Inference::Assumed(_)));
        let (callee, scan_key) = self.classify(diagnosis, is_new, is_inferred);
        let key = self.key(diagnosis, callee, scan_key);
        let warned = self.take_warning(node, diagnosis.exchange);
        let support = diagnosis.candidate.support;
        let same_drop = self.with_same_drop(diagnosis);
        let refinable = warned.map(|it| it.tracked).filter(|id| self.is_guess(*id));
        let refinable = refinable
            .or(same_drop.filter(|id| support.is_seen() && !self.all[id].support.is_seen()));
        let id = if let Some(&id) = self.by_key.get(&key) {
            if diagnosis.severity > self.all[&id].finding.severity {
                self.restate(id, key, diagnosis);
            } else if let Some(tracked) =
                self.all.get_mut(&id).filter(|it| it.finding.cause.has_running_totals())
            {
                tracked.finding.cause = diagnosis.candidate.cause.clone();
                tracked.has_new_totals = true;
            }
            id
        } else if let Some(id) = self.alias(&key) {
            if diagnosis.severity > self.all[&id].finding.severity {
                self.escalate(id, diagnosis);
            }
            id
        } else if let Some(id) = refinable {
            self.restate(id, key, diagnosis);
            id
        } else if let Some(id) = same_drop.filter(|_| support == Support::DropOnly) {
            // The node was repaired between the drop and the look at it.
            if diagnosis.severity > self.all[&id].finding.severity {
                self.escalate(id, diagnosis);
            }
            id
        } else if self.adds_nothing(diagnosis) {
            return None;
        } else {
            let id = self.open(node, diagnosis.candidate.cause.clone(), diagnosis.first_seen);
            let past = self.past.peek(&key).filter(|it| it.goes_on_at(diagnosis.first_seen));
            if let (Some(tracked), Some(past)) = (self.all.get_mut(&id), past) {
                tracked.recurrence = past.clone();
            }
            self.restate(id, key, diagnosis);
            id
        };
        self.count(id, diagnosis, matches!(warned, Some(it) if it.tracked == id));
        if let Some(warned) = warned {
            self.move_warning(warned, id);
        }
        if diagnosis.may_be_rollout {
            self.hold_for_rollout(id);
        }
        self.raise_callee(id, diagnosis, callee);
        self.note_caller(id, diagnosis, callee);
        self.remember(id, inference, diagnosis);
        Some(id)
    }

    /// Findings about destinations that nobody is known to rely on may fill only a part of the table, so that there
    /// is always room for a service's.
    fn key(
        &mut self,
        diagnosis: &Diagnosis,
        callee: DestinationRank,
        scan_key: Option<FindingKey>,
    ) -> FindingKey {
        let (node, cause) = (diagnosis.node, &diagnosis.candidate.cause);
        let of_object = || object_key(node, diagnosis.object.as_deref()?);
        let key = scan_key
            .or_else(of_object)
            .unwrap_or_else(|| FindingKey::of(node, cause, &diagnosis.witness));
        let room = match callee {
            DestinationRank::Unknown => MAX_FINDINGS / 4,
            DestinationRank::Retried => MAX_FINDINGS / 2,
            DestinationRank::Service => MAX_FINDINGS,
        };
        let is_stray_name =
            cause.kind() == CauseKind::NameNotFound && callee < DestinationRank::Service;
        let names = || {
            self.by_key
                .keys()
                .filter(|it| matches!(it, FindingKey::Cause(_, CauseKind::NameNotFound, _)))
                .count()
        };
        if self.by_key.contains_key(&key)
            || (self.by_key.len() < room && !(is_stray_name && names() >= MAX_STRAY_NAMES))
        {
            return key;
        }
        if callee < DestinationRank::Service {
            return FindingKey::Overflow(node, cause.kind());
        }
        let open = self.by_key.values().filter_map(|id| self.all.get(id)).map(|it| &it.finding);
        if let Some(stalest) = open.min_by_key(|it| (it.callee, it.last_seen, it.id)) {
            self.end(stalest.id);
        }
        key
    }

    /// A rule that has so far dropped only a scan may then drop a service's calls. The finding is about those from
    /// then on, and is announced again.
    fn raise_callee(&mut self, id: FindingId, diagnosis: &Diagnosis, callee: DestinationRank) {
        let Some(tracked) = self.all.get_mut(&id) else { return };
        let TrackedFinding { finding, key, support, .. } = tracked;
        let Some(key @ FindingKey::Cause(..)) = key else { return };
        if callee <= finding.callee || diagnosis.severity < finding.severity {
            return;
        }
        finding.callee = callee;
        let called = finding.witness.as_ref().map(|witness| witness.service.at);
        let is_as_sure = diagnosis.candidate.support.is_seen() || !support.is_seen();
        if called != Some(diagnosis.class.service) && is_as_sure {
            // Watch mode saves a capture of a finding's first flows, so this one goes to the front.
            finding.flows.retain(|flow| *flow != diagnosis.flow);
            finding.flows.insert(0, diagnosis.flow);
            finding.flows.truncate(MAX_NAMED);
            let key = key.clone();
            self.restate(id, key, diagnosis);
        }
    }

    /// The finding whose packet was dropped by the same mechanism, in the same class of exchange, at about the same
    /// time.
    fn with_same_drop(&self, diagnosis: &Diagnosis) -> Option<FindingId> {
        let drop = diagnosis.witness.drop_subject()?;
        let is_same = |tracked: &&TrackedFinding| {
            let Finding { witness: Some(witness), last_seen, .. } = &tracked.finding else {
                return false;
            };
            matches!(tracked.key, Some(FindingKey::Cause(..)))
                && diagnosis.first_seen.since(*last_seen) <= SAME_MOMENT
                && witness.drop_subject().as_ref() == Some(&drop)
        };
        self.of_class(diagnosis).find(is_same).map(|tracked| tracked.finding.id)
    }

    /// Whether a diagnosis is a guess, made before all the evidence could be in, about a backend that an
    /// open finding accounts for already.
    fn adds_nothing(&self, diagnosis: &Diagnosis) -> bool {
        let backend = diagnosis.witness.backend.at;
        let is_early = diagnosis.is_provisional() || diagnosis.is_cut_short;
        let accounts_for_it = |tracked: &TrackedFinding| {
            let mut backends = tracked.backend_keys.iter().map(|(.., it)| *it);
            tracked.working_since.is_none()
                && !tracked.is_scan()
                && tracked.finding.severity >= diagnosis.severity
                && (backend == diagnosis.class.service || backends.any(|it| it == backend))
        };
        is_early
            && !diagnosis.candidate.support.is_seen()
            && self.of_class(diagnosis).any(accounts_for_it)
    }

    fn is_guess(&self, id: FindingId) -> bool {
        let Some(tracked) = self.all.get(&id) else { return false };
        matches!(tracked.key, Some(FindingKey::Cause(..)))
            && tracked.finding.severity < Severity::Error
            && !tracked.support.is_seen()
    }
}
