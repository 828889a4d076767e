//! Has what the calls of `--call` did overrule the prediction.
//!
//! A call's own socket says whether it was answered. The trace says which backend it was given, and why it failed. The
//! trace also has the pod's other calls to the same place, and those decide nothing.

use std::{collections::BTreeMap, io};

use tracer_analysis::{FlowEnds, Output, Summary, TracedPacket};
use tracer_model::{
    facts::Facts,
    finding::{Cause, Finding, FindingId, FlowId, ObjectFault, Severity},
    net::Endpoint,
    record::{CallPurpose, CallResult, OwnCall},
};

use super::answer::{Answer, AnswerBasis, BackendCalls, CallCounts, PathEnd};
use crate::{
    nodes::KnownNodes,
    outcome::{UnknownReason, Verdict},
};

/// A trace's flows, and its findings as they stood at its end.
#[derive(Default)]
pub struct TraceDigest {
    flows: BTreeMap<FlowId, FlowEnds>,
    findings: Vec<Finding>,
}

impl Output for TraceDigest {
    fn packet(&mut self, packet: &TracedPacket, _: &Facts) -> io::Result<()> {
        // The backend's node knows the flow only as it was after DNAT.
        let (ends, known) =
            (packet.flow.ends, self.flows.entry(packet.flow_id).or_insert(packet.flow.ends));
        if ends.has_dnat() || ends.original == known.original {
            *known = ends;
        }
        Ok(())
    }

    fn finding(&mut self, _: &Finding) -> io::Result<()> {
        Ok(())
    }

    fn summary(&mut self, summary: &Summary, _: &Facts) -> io::Result<()> {
        self.findings = summary
            .findings
            .iter()
            .filter(|it| it.same_as.is_none())
            .map(|&it| it.clone())
            .collect();
        Ok(())
    }
}

impl TraceDigest {
    fn flow_of(&self, call: &OwnCall) -> Option<(FlowId, &FlowEnds)> {
        // A call that sent nothing may have had no port yet.
        let is_its = |ends: &FlowEnds| {
            ends.service() == call.tuple.destination()
                && [call.tuple.sport, 0].contains(&ends.original.sport)
        };
        self.flows.iter().find(|(_, ends)| is_its(ends)).map(|(id, ends)| (*id, ends))
    }

    /// The flows of all these calls.
    pub fn flows_of(&self, calls: &[OwnCall]) -> Vec<FlowId> {
        calls.iter().filter_map(|call| Some(self.flow_of(call)?.0)).collect()
    }

    /// One flow for each backend and result, those that failed first. A direct call's comes after the service's.
    pub fn telling_flows(&self, calls: &[OwnCall]) -> Vec<FlowId> {
        let mut calls: Vec<_> = calls
            .iter()
            .filter(|it| it.purpose != CallPurpose::Lookup || is_only_lookups(calls))
            .collect();
        calls.sort_by_key(|call| {
            (call.result == CallResult::Answered, call.purpose == CallPurpose::Backend)
        });
        let (mut seen, mut flows) = (Vec::new(), Vec::new());
        for (call, (flow, ends)) in
            calls.into_iter().filter_map(|call| Some((call, self.flow_of(call)?)))
        {
            let is_answered = call.result == CallResult::Answered;
            let is_told = seen.iter().any(|&(backend, was_answered)| {
                backend == ends.backend()
                    && (was_answered == is_answered || call.purpose == CallPurpose::Backend)
            });
            if !is_told {
                seen.push((ends.backend(), is_answered));
                flows.push(flow);
            }
        }
        flows
    }
}

fn is_only_lookups(calls: &[OwnCall]) -> bool {
    calls.iter().all(|it| it.purpose == CallPurpose::Lookup)
}

impl CallCounts {
    fn add(&mut self, call: &OwnCall) {
        if call.result == CallResult::Answered {
            self.answered += 1;
        } else {
            (self.failed, self.failure) = (self.failed + 1, self.failure.or(Some(call.result)));
        }
    }

    /// `None` if there was no call.
    pub fn verdict(&self) -> Option<Verdict> {
        match (self.answered, self.failed) {
            (0, 0) => None,
            (_, 0) => Some(Verdict::Reachable),
            (0, _) => Some(Verdict::Blocked),
            _ => Some(Verdict::Partial),
        }
    }
}

impl BackendCalls {
    /// What a call through the service did counts before what a direct one did.
    pub fn observed(&self) -> Option<Verdict> {
        self.to_destination.verdict().or(self.direct.verdict())
    }

    /// Whether the model said otherwise. It claims nothing of what happens beyond the known nodes.
    pub fn differs(&self) -> bool {
        match (self.predicted, self.to_destination.verdict()) {
            (Some(Verdict::Reachable), Some(seen)) => seen.is_failure(),
            (Some(Verdict::Blocked), Some(seen)) => seen != Verdict::Blocked,
            _ => false,
        }
    }
}

impl KnownNodes {
    /// Those of the node that made any.
    pub fn own_calls(&self) -> &[OwnCall] {
        self.all.iter().map(|it| &it.own_calls[..]).find(|it| !it.is_empty()).unwrap_or_default()
    }

    /// What those were for: the destinations or, if the name was not resolved, the nameservers.
    pub fn called_destinations(&self) -> Vec<Endpoint> {
        let calls = self.own_calls();
        let wanted = if is_only_lookups(calls) { CallPurpose::Lookup } else { CallPurpose::Target };
        let mut all: Vec<_> = calls
            .iter()
            .filter(|it| it.purpose == wanted)
            .map(|it| it.tuple.destination())
            .collect();
        all.sort();
        all.dedup();
        all
    }

    /// `predicted` is for [`Self::called_destinations`]. `host` is the name that was looked up, if one was.
    pub fn observe(&self, predicted: Answer, trace: &TraceDigest, host: Option<&str>) -> Answer {
        let made = self.own_calls();
        let calls = self.tally(&predicted, trace);
        let mut findings = own_findings(trace, made, &calls);
        let mut verdict = verdict_of(&calls);
        let unresolved = host.filter(|_| is_only_lookups(made)).map(str::to_owned);
        let has_sidecar = predicted
            .paths
            .iter()
            .any(|it| matches!(it.end, PathEnd::Unknown(_, UnknownReason::Sidecar(_))));
        if unresolved.is_some() {
            verdict = Verdict::Blocked;
        } else if verdict.is_good() && has_sidecar {
            // The proxy has answered the handshake, so only its own call onward can tell.
            let is_onward = |it: &&Finding| {
                it.severity == Severity::Error && is_about(it, &self.called_destinations())
            };
            findings = trace.findings.iter().filter(is_onward).cloned().collect();
            verdict = if findings.is_empty() { Verdict::Unknown } else { Verdict::Blocked };
        }

        for finding in findings.iter_mut().filter(|it| it.culprit.is_none()) {
            let foreseen = predicted.findings.iter().find(|it| is_same_failure(it, finding));
            finding.culprit = foreseen.and_then(|it| it.culprit.clone());
        }

        // The trace may have been too short for the API server to answer.
        for finding in findings.iter_mut().filter(|it| it.object.is_none()) {
            let backend = |it: &Finding| it.ends().map(|[.., backend]| backend.at);
            let is_same = |it: &&Finding| {
                it.severity == Severity::Error
                    && backend(it) == backend(finding)
                    && (finding.culprit.is_none() || finding.culprit == it.culprit)
            };
            finding.object =
                predicted.findings.iter().find(is_same).and_then(|it| it.object.clone());
        }
        for finding in predicted
            .findings
            .iter()
            .filter(|it| verdict.is_good() || it.severity < Severity::Error)
        {
            let fault = match finding.object.as_deref() {
                Some(ObjectFault::PolicyDenies(denial)) if !denial.varies_by_cni => {
                    ObjectFault::PassesDenied(denial.clone())
                }
                Some(ObjectFault::PassesDenied(_)) if !verdict.is_good() => continue,
                Some(fault) if finding.severity < Severity::Error => fault.clone(),
                _ => continue,
            };
            if findings
                .iter()
                .all(|it| it.object.as_ref().and_then(|own| own.subject()) != fault.subject())
            {
                let id = FindingId(
                    trace.findings.iter().chain(&findings).map(|it| it.id.0).max().unwrap_or(0) + 1,
                );
                findings.push(Finding {
                    id,
                    ..self.declared(
                        0,
                        fault,
                        Severity::Warning,
                        finding.ends().map(|all| all.map(Clone::clone)),
                    )
                });
            }
        }

        // A handshake does not show what happens to a full segment, so there the prediction stands.
        let is_of_length = |it: &Finding| matches!(&it.cause, Cause::Simulated(failure) if failure.length.is_some());
        let is_untested = verdict.is_good() && predicted.findings.iter().any(is_of_length);
        let is_unexplained = verdict.is_failure()
            && findings.iter().all(|it| it.severity == Severity::Info || it.witness.is_none());
        let mut next_id =
            trace.findings.iter().chain(&findings).map(|it| it.id.0).max().unwrap_or(0)..;
        for finding in predicted.findings.iter().filter(|it| {
            (is_unexplained && it.severity == Severity::Error) || (is_untested && is_of_length(it))
        }) {
            let id = FindingId(next_id.nth(1).unwrap_or_default());
            findings.push(Finding { id, flows: Vec::new(), ..finding.clone() });
        }
        let (verdict, basis) = if is_untested {
            (predicted.verdict, AnswerBasis::Predicted)
        } else {
            (verdict, AnswerBasis::Observed)
        };
        Answer { verdict, basis, calls, unresolved, findings, ..predicted }
    }

    fn tally(&self, predicted: &Answer, trace: &TraceDigest) -> Vec<BackendCalls> {
        let (made, destinations) = (self.own_calls(), self.called_destinations());
        let facts =
            &self.all.iter().find(|it| !it.own_calls.is_empty()).unwrap_or(&self.all[0]).facts;
        let mut rows = BTreeMap::new();
        for call in
            made.iter().filter(|it| it.purpose != CallPurpose::Lookup || is_only_lookups(made))
        {
            let to = call.tuple.destination();
            let is_direct = call.purpose == CallPurpose::Backend;
            let (called, backend) = match is_direct {
                true => (destinations.first().copied().unwrap_or(to), to),
                false => (to, trace.flow_of(call).map_or(to, |(_, ends)| ends.backend())),
            };
            let row = rows.entry((called, backend)).or_insert_with(|| {
                let of_call = predicted
                    .paths
                    .iter()
                    .filter(|it| it.called.at == called && it.length.is_none());
                let own = of_call.clone().find(|it| it.backend.at == backend).map(|it| it.verdict);
                let overall = || Verdict::of_all(of_call.map(|it| it.verdict));
                let predicted = own.or_else(|| {
                    Some(overall()).filter(|it| backend == called || *it == Verdict::Unknown)
                });
                let (to_destination, direct) = Default::default();
                BackendCalls {
                    called: facts.named(called),
                    backend: facts.named(backend),
                    predicted,
                    to_destination,
                    direct,
                }
            });
            if is_direct { &mut row.direct } else { &mut row.to_destination }.add(call);
        }
        rows.into_values().collect()
    }
}

/// A backend that no call through the service happened to get counts by its direct call.
fn verdict_of(rows: &[BackendCalls]) -> Verdict {
    let called = Verdict::of_all(rows.iter().filter_map(|it| it.to_destination.verdict()));
    let are_backends_told = rows.iter().all(|it| it.backend != it.called);
    let has_dead_backend =
        are_backends_told && rows.iter().any(|it| it.observed() == Some(Verdict::Blocked));
    if called.is_good() && has_dead_backend { Verdict::Partial } else { called }
}

/// Whether the model has a backend's handshake fail on the node and in the way that it was seen to.
fn is_same_failure(predicted: &Finding, seen: &Finding) -> bool {
    let (Cause::Simulated(failure), Some([_, _, backend])) = (&predicted.cause, seen.ends()) else {
        return false;
    };
    (failure.code, &predicted.seen_on, failure.length) == (seen.cause.code(), &seen.seen_on, None)
        && [&failure.backend].into_iter().chain(&failure.others).any(|it| it.at == backend.at)
}

fn is_about(finding: &Finding, destinations: &[Endpoint]) -> bool {
    finding.ends().is_some_and(|[_, service, _]| destinations.contains(&service.at))
}

/// Those about these calls. A direct call's is left out if a call through the service has tried the same backend.
fn own_findings(trace: &TraceDigest, made: &[OwnCall], rows: &[BackendCalls]) -> Vec<Finding> {
    let is_repeat = |call: &&OwnCall| {
        let is_tried = |row: &BackendCalls| {
            row.backend.at == call.tuple.destination() && row.to_destination.verdict().is_some()
        };
        call.purpose == CallPurpose::Backend && rows.iter().any(is_tried)
    };
    let telling: Vec<_> = made.iter().filter(|call| !is_repeat(call)).copied().collect();
    let flows = trace.flows_of(&telling);
    let failed: Vec<_> = telling
        .iter()
        .filter(|it| it.result != CallResult::Answered)
        .map(|it| it.tuple.destination())
        .collect();
    let is_own =
        |it: &&Finding| it.flows.iter().any(|flow| flows.contains(flow)) || is_about(it, &failed);
    trace.findings.iter().filter(is_own).cloned().collect()
}
