//! What a plain packet capture supports.
//!
//! It has no drops, routes, rules or sockets. Most detectors would take their absence for a fault, so only those that
//! go by packets alone see such a case.

use tracer_model::{
    finding::{Bypass, Cause, SilenceHint},
    packet::IcmpMeaning,
};

use super::{
    case::{Case, Detector},
    connection, mtu, requests, rules, sockets, tunnel,
};
use crate::{
    candidate::{Candidate, PathStage, Support},
    exchange::Harm,
};

pub(super) const DETECTORS: &[Detector] = &[
    connection::query_ignored,
    mtu::exceeded,
    no_reply,
    port_closed,
    prohibited,
    requests::aborted,
    stray_reply,
    tunnel::no_reply,
];

fn stray_reply(case: &Case) -> Option<Candidate> {
    let reply = case.symptoms()?.stray.as_ref()?.tuple;
    let cause = Cause::ReplyNotTranslated {
        reply,
        bypass: Bypass::Unknown { has_worked: case.is_answered() },
        client_reset: case.flow.progress.closed,
    };
    Some(Candidate::new(cause, PathStage::Translation, Support::Observed))
}

/// A service with no endpoints refuses just as a closed port does, but then the request goes no further than the node.
fn port_closed(case: &Case) -> Option<Candidate> {
    sockets::port_closed(case).filter(|_| case.packet().out_link.is_some())
}

/// Any other refusal may be kube-proxy's.
fn prohibited(case: &Case) -> Option<Candidate> {
    rules::rejected_elsewhere(case)
        .filter(|_| matches!(case.icmp(), Some(it) if it.error.meaning == IcmpMeaning::Prohibited))
}

fn no_reply(case: &Case) -> Option<Candidate> {
    if !matches!(case.harm, Harm::Unanswered | Harm::Refused) {
        return None;
    }
    let receiver = case.facts.named(case.ends().outgoing(case.packet().direction).destination());
    let cause = Cause::NoReply {
        receiver,
        hint: Some(SilenceHint::PacketsOnly),
        answers_others: case.receiver_is_alive(),
    };
    Some(Candidate::new(cause, PathStage::Receiver, Support::LastSeen))
}
