//! What text and JSON both say of a step.

use tracer_analysis::{Step, TracedPacket};
use tracer_model::{
    decision::Engine,
    facts::Facts,
    record::{EntryState, Point, Tracking, VirtualService},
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
