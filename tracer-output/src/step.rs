//! What text and JSON both say of a step.

use tracer_analysis::{Fate, Step, StepKind, TracedPacket};
use tracer_model::{
    decision::Engine,
    facts::Facts,
    record::{CallState, EntryState, Namespace, Point, Process, Tracking, VirtualService},
};

/// Conntrack's state at a `conntrack` step.
pub(crate) fn conntrack_state(step: &Step, traced: &TracedPacket) -> &'static str {
    let at = &traced.packet.hops[step.hop].at;
    match (&at.point, at.tracking) {
        (Point::Objection(_), _) | (_, Tracking::None) => "invalid",
        (_, Tracking::Untracked) => "untracked",
        (_, Tracking::Entry(entry)) => match entry.state {
            EntryState::New => "new",
            EntryState::Established => "established",
            EntryState::Related => "related",
        },
    }
}

/// The IPVS service that made a `dnat` step.
pub(crate) fn virtual_service<'a>(step: &Step, facts: &'a Facts) -> Option<&'a VirtualService> {
    match step.decision.as_ref()?.engine {
        Engine::Ipvs => facts.virtual_service(step.before?.destination()),
        _ => None,
    }
}

/// The caller at a `connect` step, and the listener at the `deliver` step of a flow's first packet.
pub(crate) fn process<'a>(
    step: &Step,
    traced: &TracedPacket<'a>,
    facts: &'a Facts,
) -> Option<&'a Process> {
    match step.kind {
        StepKind::Connect => traced.packet.call.as_ref()?.process.as_ref(),
        StepKind::Deliver if traced.packet.first().at.time == traced.flow.first_seen => {
            let namespace = step.link.map_or(Namespace::Node, Namespace::Pod);
            facts.sockets(namespace)?.listener(step.tuple.destination())?.process.as_ref()
        }
        _ => None,
    }
}

/// How the call at a `connect` step failed, if it did so with no packet seen.
pub(crate) fn call_error(step: &Step, traced: &TracedPacket) -> Option<CallState> {
    match traced.transit.fate {
        Fate::Unsent(state) if step.kind == StepKind::Connect && state.has_failed() => Some(state),
        _ => None,
    }
}

pub(crate) fn explain_call(state: CallState) -> &'static str {
    match state {
        CallState::NoRoute => "no route",
        CallState::NoFreePort => "no free source port",
        CallState::Refused => "refused inside the pod",
        CallState::Unanswered => "no packet left the pod",
        CallState::Begun | CallState::Established => "taken inside the pod",
    }
}
