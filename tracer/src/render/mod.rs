//! Results as text and as JSON.

mod json;
mod text;

use std::borrow::Cow;

pub use json::Json;
pub use text::{Text, duration, label};

use crate::{
    analysis::Passage,
    facts::Facts,
    flow::{Step, StepKind},
    record::{EntryState, Point, Tracking, VirtualService},
};

/// Text from packets, rules and captures, with whatever a terminal would act on spelt out instead.
pub fn printable(text: &str) -> Cow<'_, str> {
    let acts = |letter: char| {
        letter.is_control()
            || matches!(letter, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    // Most text has none of the bytes that such a letter can start or go on with, which is quick to see.
    let suspect = |found, byte| found | matches!(byte, ..0x20 | 0x7f..=0x81 | 0xc2);
    if !text.bytes().fold(false, suspect) || !text.contains(acts) {
        return text.into();
    }
    text.chars()
        .map(
            |letter| if acts(letter) { letter.escape_unicode().to_string() } else { letter.into() },
        )
        .collect()
}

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
