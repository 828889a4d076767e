//! Packets that went no further than Open vSwitch.

use tracer_model::{decision::Engine, finding::Cause, record::OvsDaemon};

use super::case::Case;
use crate::{
    candidate::{Candidate, PathStage, Support},
    exchange::Harm,
};

pub(super) fn dropped(case: &Case) -> Option<Candidate> {
    let dropped = &case.node_drop_by(Engine::Ovs)?.dropped;
    let (cause, support) = match &dropped.ovs {
        // The daemon works the flow out anew, and does not report what it did to this very packet.
        Some(verdict) => (Cause::OvsDrop(verdict.clone()), Support::Deduced),
        None if dropped.by_flows() => {
            (Cause::UnreadFlow(case.facts.ovs().map(|it| it.daemon)), Support::DropOnly)
        }
        None => return None,
    };
    Some(Candidate::new(cause, PathStage::Ingress, support))
}

pub(super) fn upcall_lost(case: &Case) -> Option<Candidate> {
    let state = case.facts.ovs();
    let is_down =
        matches!(state.map(|it| it.daemon), Some(OvsDaemon::NotRunning | OvsDaemon::Hung));
    let has_waited = case.packet().was_upcalled && is_down;
    let support = match case.node_drop() {
        Some(drop) if drop.dropped.is_lost_upcall() => Support::Observed,
        Some(drop) if has_waited && drop.dropped.is_anonymous() => Support::Deduced,
        None if has_waited && case.is_in_ovs() && case.harm == Harm::Unanswered => Support::Deduced,
        _ => return None,
    };
    Some(Candidate::new(Cause::UpcallLost(state), PathStage::Ingress, support))
}
