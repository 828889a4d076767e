//! Requests that reached a server which was there, and still had no answer.

use tracer_model::{
    finding::{Cause, ResetSender},
    record::Namespace,
};

use super::case::Case;
use crate::{
    candidate::{Candidate, PathStage, Support},
    exchange::{Abort, Harm},
};

pub(super) fn aborted(case: &Case) -> Option<Candidate> {
    let Harm::Aborted(abort) = case.harm else { return None };
    let cause = match (abort, case.exchange.pause) {
        (Abort::GivenUp { bytes, window_closed, .. }, _) => {
            Cause::RequestUnanswered { bytes, window_closed }
        }
        (Abort::Reset { usual_ttl }, None) => Cause::ConnectionReset(resetter(case, usual_ttl)),
        (Abort::Reset { usual_ttl }, Some(pause)) => {
            Cause::IdleTimeout { pause, resetter: Some(resetter(case, usual_ttl)) }
        }
    };
    Some(Candidate::new(cause, PathStage::Receiver, Support::Observed))
}

/// A machine on the way sends its reset in the server's name, but from another distance.
fn resetter(case: &Case, usual_ttl: u8) -> ResetSender {
    let reset = case.packet();
    match reset.sender(case.facts).filter(|_| !case.facts.is_packets_only()) {
        Some(Namespace::Pod(link)) => ResetSender::Pod(case.facts.named_link(link)),
        Some(Namespace::Node) => ResetSender::Node,
        None if reset.ttl == usual_ttl => ResetSender::Server,
        None => ResetSender::Between { ttl: reset.ttl, usual_ttl },
    }
}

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
