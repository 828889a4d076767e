//! Silence from a server that was there: after an idle connection's pause, or for one DNS query among others.

use tracer_model::finding::Cause;

use super::case::Case;
use crate::{
    candidate::{Candidate, PathStage, Support},
    exchange::Harm,
};

/// Nothing between two nodes keeps track of a connection that is inside their tunnel.
pub(super) fn lost_after_pause(case: &Case) -> Option<Candidate> {
    let pause = case.exchange.pause?;
    let is_bare = case.facts.is_uplink(case.left_by()?) && case.packet().tunnel.is_none();
    if !is_bare || case.receiver_is_alive() || case.exchange.is_peer_silent || case.icmp().is_some()
    {
        return None;
    }
    let cause = Cause::IdleTimeout { pause, resetter: None };
    Some(Candidate::new(cause, PathStage::Network, Support::Silence))
}

pub(super) fn query_ignored(case: &Case) -> Option<Candidate> {
    let answered = case.exchange.other_answer.clone()?;
    if case.harm != Harm::Unanswered || case.drop().is_some() || !case.packet().arrived() {
        return None;
    }
    Some(Candidate::new(Cause::DnsIgnored { answered }, PathStage::Receiver, Support::Silence))
}
