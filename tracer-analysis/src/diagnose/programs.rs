//! Packets and calls that went no further than an eBPF program.

use tracer_model::{
    decision::Engine,
    finding::{Cause, EmptyService},
    record::{CallState, Hook, MapEntry, Program},
};

use super::case::Case;
use crate::candidate::{Candidate, Stage, Support};

pub(super) fn dropped(case: &Case) -> Option<Candidate> {
    let drop = case.drop().filter(|drop| drop.decision.engine == Engine::Program)?;
    let by_programs = drop.dropped.program.clone()?;
    let support = match by_programs.programs[..] {
        _ if by_programs.has_other_filters && by_programs.cilium.is_none() => Support::DropOnly,
        [_] => Support::Observed,
        _ => Support::Deduced,
    };
    let is_leaving = Hook::AFTER_EGRESS.contains(&by_programs.programs.first()?.hook);
    let cause = Cause::ProgramDrop { link: case.facts.named_link(drop.link?), drop: by_programs };
    Some(Candidate {
        cause,
        stage: if is_leaving { Stage::Egress } else { Stage::Ingress },
        support,
    })
}

pub(super) fn call_denied(case: &Case) -> Option<Candidate> {
    let CallState::Denied(error) = case.unsent()? else { return None };
    let cause = Cause::CallDenied { programs: case.flow.hook.as_ref()?.programs.clone(), error };
    Some(Candidate { cause, stage: Stage::SendingPod, support: Support::Observed })
}

/// A program that finds no backend refuses the call, drops its packet, or passes that on as it is.
pub(super) fn no_backend(case: &Case) -> Option<Candidate> {
    let (facts, called) = (case.facts, case.ends().service());
    let mapped =
        facts.mapped_service(called).filter(|it| it.entry == MapEntry::Backends(Vec::new()))?;
    if case.ends().has_dnat() || case.flow.progress.answered {
        return None;
    }
    let programs: &[Program] =
        match (case.drop().and_then(|drop| drop.dropped.program.as_ref()), &case.flow.hook) {
            (Some(drop), _) => &drop.programs,
            (None, Some(hook)) => &hook.programs,
            (None, None) => &[],
        };
    let service = facts.service_at(called);
    let cause = Cause::NoEndpoints {
        service: service.map_or(called.to_string(), |service| service.name.to_string()),
        shown_by: EmptyService::Map(mapped.clone(), programs.to_vec()),
        endpoints: service.map(|service| service.endpoints.clone()).unwrap_or_default(),
        shadows: None,
    };
    // The agent writes the map before any call is made, so it comes before whatever a program does for it.
    Some(Candidate { cause, stage: Stage::Agent, support: Support::Deduced })
}
