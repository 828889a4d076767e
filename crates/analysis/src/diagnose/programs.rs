//! Packets and calls that went no further than an eBPF program.

use tracer_model::{
    decision::Engine,
    finding::{Cause, EmptyService},
    record::{BpfProgram, CallState, Hook, MapEntry, Product, TrafficPolicy},
};

use super::{case::Case, services};
use crate::{
    candidate::{Candidate, PathStage, Support},
    exchange::Harm,
    flow::Disposition,
};

pub(super) fn dropped(case: &Case) -> Option<Candidate> {
    let drop = case.drop().filter(|drop| drop.decision.engine == Engine::BpfProgram)?;
    let by_programs = drop.dropped.program.clone()?;
    let support = match by_programs.programs[..] {
        _ if by_programs.has_other_filters && by_programs.cilium.is_none() => Support::DropOnly,
        [_] => Support::Observed,
        _ => Support::Deduced,
    };
    let is_leaving = Hook::AFTER_EGRESS.contains(&by_programs.programs.first()?.hook);
    let cause = Cause::BpfDrop { link: case.facts.named_link(drop.link?), drop: by_programs };
    let stage = if is_leaving { PathStage::Egress } else { PathStage::Ingress };
    Some(Candidate::new(cause, stage, support))
}

pub(super) fn call_denied(case: &Case) -> Option<Candidate> {
    let CallState::Denied(error) = case.unsent()? else { return None };
    let cause = Cause::CallDenied { programs: case.flow.hook.as_ref()?.programs.clone(), error };
    Some(Candidate::new(cause, PathStage::SendingPod, Support::Observed))
}

/// A program that finds no backend refuses the call, drops its packet, or passes that on as it is.
pub(super) fn no_backend(case: &Case) -> Option<Candidate> {
    let (facts, called) = (case.facts, case.ends().service());
    let mapped = facts.mapped_service(called)?;
    let MapEntry::Backends(backends) = &mapped.entry else { return None };
    if case.ends().has_dnat() || case.is_answered() {
        return None;
    }
    let flagged =
        Some(governing(case, mapped.product)).filter(|it| mapped.no_local_backend.contains(it));
    // Calico sends a NodePort's call on to another node untranslated, which shows that it had a backend for it.
    let was_sent_on =
        matches!(case.packet().disposition, Disposition::Left(_)) && case.packet().tunnel.is_some();
    if !backends.is_empty() && (flagged.is_none() || (was_sent_on && case.harm != Harm::Refused)) {
        return None;
    }
    let programs: &[BpfProgram] =
        match (case.drop().and_then(|drop| drop.dropped.program.as_ref()), &case.flow.hook) {
            (Some(drop), _) => &drop.programs,
            (None, Some(hook)) => &hook.programs,
            (None, None) => &[],
        };
    let service = facts.service_at(called);
    let local_policy = match flagged {
        Some(_) if backends.is_empty() && service.is_some_and(services::has_none_ready) => None,
        Some(policy) => Some(policy),
        None => services::local_policy(case),
    };
    let cause = Cause::NoEndpoints {
        service: service.map_or(called.to_string(), |service| service.name.to_string()),
        shown_by: EmptyService::Map(mapped.clone(), programs.to_vec()),
        endpoints: service.map(|service| service.endpoints.clone()).unwrap_or_default(),
        shadows: None,
        local_policy,
    };
    // The agent writes the map before any call is made, so it comes before whatever a program does for it.
    Some(Candidate::new(cause, PathStage::Agent, Support::Deduced))
}

/// Both take a call from a pod of this node, or from the node itself, for internal. Calico also takes one from any
/// other pod or node for that.
fn governing(case: &Case, product: Product) -> TrafficPolicy {
    let (facts, caller) = (case.facts, case.ends().original.src);
    let is_from_here = case.packet().in_link.is_none_or(|link| facts.is_pod_link(link));
    let is_from_cluster =
        || facts.may_be_in_cluster(caller) || facts.cluster.pod_at(caller).is_some();
    if is_from_here || (product == Product::Calico && is_from_cluster()) {
        TrafficPolicy::Internal
    } else {
        TrafficPolicy::External
    }
}
