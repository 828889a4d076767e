//! A pod that reaches itself through its service.

use tracer_model::{decision::Engine, finding::Cause};

use super::case::Case;
use crate::candidate::{Candidate, PathStage, Support};

fn calls_itself(case: &Case) -> bool {
    let ends = case.ends();
    ends.has_dnat()
        && ends.translated.dst == ends.original.src
        && case.is_request()
        && !case.facts.is_local(ends.original.src)
}

pub(super) fn not_masqueraded(case: &Case) -> Option<Candidate> {
    let packet = case.packet();
    let has_left = case.facts.is_exit(packet.out_link?);
    if !has_left || !calls_itself(case) || packet.tuple.src != packet.tuple.dst {
        return None;
    }
    let cause = Cause::HairpinNotMasqueraded;
    Some(Candidate::new(cause, PathStage::SourceTranslation, Support::Observed))
}

/// The port that the packet came in by does not let it out again. On a promiscuous bridge a copy goes up
/// to the node without its conntrack entry, and whatever drops that copy is a consequence.
pub(super) fn blocked(case: &Case) -> Option<Candidate> {
    let (facts, packet) = (case.facts, case.packet());
    let port = facts.link(packet.in_link?)?;
    let bridge = facts.bridge_of(port.index)?;
    let was_filtered =
        case.node_drop_by(Engine::Netfilter).is_some() && packet.tracking.entry().is_some();
    if port.hairpin != Some(false) || !calls_itself(case) || packet.arrived() || was_filtered {
        return None;
    }
    let cause = Cause::HairpinOff {
        bridge: facts.named_link(bridge.index),
        port: facts.named_link(port.index),
        promiscuous: bridge.promiscuous,
    };
    Some(Candidate::new(cause, PathStage::Ingress, Support::Observed))
}
