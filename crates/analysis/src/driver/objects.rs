//! Passes what each node's comparison with Kubernetes' objects shows to the table of findings.

use std::io;

use tracer_model::{
    finding::{Cause, Code},
    time::Time,
};

use super::Driver;
use crate::{
    diagnosis::Diagnosis,
    ids::NodeId,
    multi_node::{Skew, TracedNodes},
    node::NodeState,
    objects::{DeclaredFault, FailureView},
    output::Output,
};

/// Call it while the diagnosis has its times by the node's own clock.
pub(super) fn explain(diagnosis: &mut Diagnosis, node: &NodeState) {
    let failure = FailureView::of_diagnosis(diagnosis);
    if matches!(failure.cause, Cause::SearchPath { .. }) {
        return;
    }
    let (fault, remark) = node.objects.explain(&failure, &node.facts);
    diagnosis.may_be_rollout = node.objects.may_be_rollout(&failure);
    diagnosis.remarks.extend(remark);
    let severity = fault.as_ref().and_then(|it| node.severity_of(it, &diagnosis.candidate.cause));
    (diagnosis.severity, diagnosis.object) =
        (severity.unwrap_or(diagnosis.severity), fault.map(Box::new));
}

impl Driver {
    pub(super) fn judge_objects(
        &mut self,
        id: NodeId,
        tick: Time,
        is_end: bool,
        skew: &Skew,
        out: &mut dyn Output,
    ) -> io::Result<()> {
        let (node, now) = (&mut self.nodes[id.0], skew.common(id, tick));
        if node.start.is_none() {
            return Ok(());
        }
        let mut declared = node.objects.stale_state(tick, &node.facts);
        let mut lasting = Vec::from_iter(declared.iter().map(|it| it.fault.code(Code::NoReply)));
        lasting.extend(node.objects.was_just_stale(tick).then_some(Code::StaleProxyRules));
        let has_reply = |flow| node.tracker.flows.peek(flow).is_some_and(|it| it.progress.answered);
        declared.extend(node.objects.judge_calls(tick, is_end, &node.facts, has_reply));
        for DeclaredFault { fault, since, severity, call } in declared {
            let shown = |flow| {
                if self.is_multi_node {
                    self.correlator.flow(id, flow).unwrap_or(flow)
                } else {
                    node.tracker.shown_as(flow)
                }
            };
            let declared = DeclaredFault {
                fault,
                since: skew.common(id, since),
                severity,
                call: call.map(|(flow, ends)| (shown(flow), ends)),
            };
            self.findings.note_declared(
                id,
                self.is_multi_node.then_some(&*node.label),
                now,
                declared,
            );
        }
        if std::mem::take(&mut node.objects.has_news) {
            self.findings.explain_by_objects(
                id,
                TracedNodes { nodes: &self.nodes, correlator: &self.correlator, skew },
            );
        }
        self.findings
            .resolve_stale(id, now, &lasting)
            .iter()
            .try_for_each(|it| out.resolved(it, now))
    }
}
