//! Results as text and as JSON.

mod json;
mod text;

pub use json::Json;
pub use text::{Text, duration, label};

use tracer_model::{
    facts::Facts,
    record::{EntryState, Point, Tracking, VirtualService},
};

use crate::{
    analysis::Passage,
    flow::{Step, StepKind},
};

/// Conntrack's state at a `conntrack` step.
fn conntrack_state(step: &Step, passage: &Passage) -> &'static str {
    let at = &passage.packet.hops[step.hop].at;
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
fn virtual_service<'a>(step: &Step, facts: &'a Facts) -> Option<&'a VirtualService> {
    let before = step.before.filter(|_| step.kind == StepKind::Dnat && step.rule.is_none())?;
    facts.virtual_service(before.destination())
}
