//! Gives findings what Kubernetes' objects say of them, and keeps the findings that only the objects show.
//!
//! The API server often answers after the packets have failed, and an endpoint leaves after its pod has stopped. So recent
//! findings are explained again whenever more is known, and those with one explanation are merged.

use std::time::Duration;

use tracer_model::{
    finding::{
        Cause, CauseKind, Code, DestinationRank, Finding, FindingId, ObjectFault, ObjectSubject,
        PolicyVerdict, Remark, Severity, Subject,
    },
    rule::Basis,
    time::Time,
};

use super::{
    table::{FindingTable, MAX_FINDINGS, MAX_NAMED},
    tracked::{FindingKey, TrackedFinding},
};
use crate::{
    ids::NodeId,
    multi_node::TracedNodes,
    objects::{DeclaredFault, FailureView},
};

/// Of the findings that have had a failure in this time, the newest so many are explained again.
const RECENT: Duration = Duration::from_secs(60);
const EXPLAINED_AT_ONCE: usize = 32;
/// A proxy has removed a stopping pod from its service by then.
const ROLLOUT_WAIT: Duration = Duration::from_millis(2500);

/// `None` for a fault that only adds to its finding, and joins it to no other.
pub(super) fn object_key(node: NodeId, fault: &ObjectFault) -> Option<FindingKey> {
    Some(FindingKey::Cause(
        Some(node),
        CauseKind::Declared,
        Subject::Object(Box::new(fault.subject()?)),
    ))
}

/// For how long it has to have no failure to be over, if no success can show that. Other lookups and other backends work
/// all along, and a rollout goes on with its next pod.
pub(super) fn quiet_time(finding: &Finding) -> Option<Duration> {
    match finding.object.as_deref()? {
        ObjectFault::Lifecycle(_) | ObjectFault::PassesDenied(_) => Some(RECENT),
        ObjectFault::NameNotFound(_) => Some(5 * RECENT),
        _ => None,
    }
}

impl FindingTable {
    /// Keeps a new finding back, so that the failures of one rollout are announced as one.
    pub(super) fn hold_for_rollout(&mut self, id: FindingId) {
        let Some(tracked) =
            self.all.get_mut(&id).filter(|it| !it.is_announced && it.finding.flow_count <= 1)
        else {
            return;
        };
        tracked.held_until.get_or_insert(self.now + ROLLOUT_WAIT);
        tracked.awaits_endpoints = true;
    }

    pub(crate) fn explain_by_objects(&mut self, node: NodeId, traced: TracedNodes) {
        let is_recent =
            |it: &&TrackedFinding| it.node == node && self.now.since(it.finding.last_seen) < RECENT;
        let open =
            self.all.values().rev().filter(|it| matches!(it.key, Some(FindingKey::Cause(..))));
        let ids =
            Vec::from_iter(open.filter(is_recent).take(EXPLAINED_AT_ONCE).map(|it| it.finding.id));
        ids.into_iter().rev().for_each(|id| self.explain_again(id, traced));
    }

    pub(super) fn explain_again(&mut self, id: FindingId, traced: TracedNodes) {
        let Some(tracked) = self.all.get_mut(&id).filter(|it| it.key.is_some()) else { return };
        let (node, state) = (tracked.node, traced.node(tracked.node));
        let Some(failure) = FailureView::of_finding(&tracked.finding, traced.skew.lead(node))
        else {
            return;
        };
        let (new, remark) = state.objects.explain(&failure, &state.facts);
        let finding = &mut tracked.finding;
        // The objects may have been put right since, so an explanation is only ever added to.
        let new = match (finding.object.as_deref(), new) {
            (None, new) => new,
            (Some(old), Some(new)) if new.adds_to(old) => Some(new),
            // What only silence suggested gives way to a culprit.
            (Some(old @ (ObjectFault::PolicyDenies(_) | ObjectFault::Nameserver(_))), None)
                if finding.culprit.is_some() && !tracked.support.is_seen() =>
            {
                finding.withdraws =
                    Some(old.code(finding.cause.code())).filter(|_| tracked.is_announced);
                finding.withdraws.take_if(|it| *it == finding.cause.code());
                object_key(node, old).into_iter().for_each(|key| self.aliases.insert(key, id));
                finding.object = None;
                let key =
                    finding.witness.as_ref().map(|it| FindingKey::of(node, &finding.cause, it));
                return key.into_iter().for_each(|key| self.move_to_key(id, key));
            }
            (Some(_), _) => return,
        };
        let is_unsettled = |it: &Remark| matches!(it, Remark::Policies(PolicyVerdict::Unknown(_)));
        let has_remark = finding.remarks.iter().any(|it| {
            matches!(it, Remark::Policies(_) | Remark::ClusterDns(_)) && !is_unsettled(it)
        });
        let Some(new) = new else {
            if let Some(remark) = remark.filter(|it| !has_remark && !finding.remarks.contains(it)) {
                finding.remarks.retain(|it| !is_unsettled(it));
                finding.remarks.push(remark);
                self.unannounced.insert(id);
            }
            return;
        };
        finding.remarks.retain(|it| !matches!(it, Remark::Policies(_)));
        finding.severity =
            finding.severity.max(state.severity_of(&new, &finding.cause).unwrap_or(Severity::Info));
        let key = object_key(node, &new);
        finding.object = Some(Box::new(new));
        self.unannounced.insert(id);
        key.into_iter().for_each(|key| self.move_to_key(id, key));
    }

    fn move_to_key(&mut self, id: FindingId, key: FindingKey) {
        self.set_inference(id, None);
        self.unannounced.insert(id);
        match self.by_key.get(&key).copied().filter(|twin| *twin != id) {
            // The one with a witness has more to show.
            Some(twin) if self.all.get(&twin).is_some_and(|it| it.finding.witness.is_none()) => {
                self.merge(twin, id);
                self.rekey(id, key);
            }
            Some(twin) => self.merge(id, twin),
            None => self.rekey(id, key),
        }
    }

    /// `label` is the node's name, if there are several.
    pub(crate) fn note_declared(
        &mut self,
        node: NodeId,
        label: Option<&str>,
        now: Time,
        declared: DeclaredFault,
    ) {
        let DeclaredFault { fault, since, severity, call } = declared;
        let Some(key) = object_key(node, &fault) else { return };
        let basis = if matches!(fault, ObjectFault::PolicyDenies(_)) {
            Basis::Inferred
        } else {
            Basis::Observed
        };
        let (flow, ends) = call.unzip();
        let id = match self.by_key.get(&key) {
            Some(&id) => id,
            None if self.by_key.len() >= MAX_FINDINGS / 2 => return,
            None => self.open(
                node,
                Cause::Declared(fault.code(Code::NoReply), ends.map(Box::new)),
                since,
            ),
        };
        self.rekey(id, key);
        let Some(finding) = self.all.get_mut(&id).map(|it| &mut it.finding) else { return };
        if finding.object.as_deref().is_some_and(|old| fault.adds_to(old)) {
            self.unannounced.insert(id);
        }
        if finding.witness.is_none() {
            (finding.severity, finding.callee, finding.last_seen) =
                (severity, DestinationRank::Service, now);
            (finding.basis, finding.node) = (basis, label.map(str::to_owned));
        }
        finding.object = Some(Box::new(fault));
        finding.flow_count += u64::from(flow.is_some());
        finding.flows.extend(flow.filter(|_| finding.flows.len() < MAX_NAMED));
        self.harmed_flows.iter_mut().for_each(|all| all.extend(flow));
    }

    /// Resolves the node's findings about stale state, but for those with these codes. Returns them.
    pub(crate) fn resolve_stale(
        &mut self,
        node: NodeId,
        now: Time,
        lasting: &[Code],
    ) -> Vec<Finding> {
        let subjects = [
            (Code::StaleProxyRules, ObjectSubject::Services),
            (Code::StaleNodeRoutes, ObjectSubject::Peers),
        ];
        let over = subjects.into_iter().filter(|(code, _)| !lasting.contains(code));
        let key = |subject| {
            FindingKey::Cause(Some(node), CauseKind::Declared, Subject::Object(Box::new(subject)))
        };
        let ids =
            Vec::from_iter(over.filter_map(|(_, subject)| self.by_key.get(&key(subject)).copied()));
        let mut resolved = Vec::new();
        for id in ids {
            let Some(tracked) =
                self.all.get_mut(&id).filter(|it| it.provisional == 0 && it.is_announced)
            else {
                continue;
            };
            tracked.finding.resolved = Some(now);
            resolved.push(tracked.finding.clone());
            self.end(id);
        }
        resolved
    }
}
