//! Qdiscs and policers that hold packets up or drop them.

use tracer_model::{
    decision::Engine,
    finding::Cause,
    record::{Limiter, LimiterKind},
};

use super::case::Case;
use crate::{
    candidate::{Candidate, PathStage, Support},
    exchange::{CUT_SHORT_WAIT, Harm},
    flow::Hop,
};

pub(crate) fn rate_limited(case: &Case) -> Option<Candidate> {
    // A retransmission that got into the queue does not undo the drop that made it necessary.
    let dropped = case.symptoms().and_then(|symptoms| symptoms.drop.as_ref());
    let queue = case.exchange.queue.as_deref();
    let (is_degraded, has_drop) = (case.harm == Harm::Degraded, case.drop().is_some());
    let is_silent = case.harm == Harm::Unanswered && !has_drop;
    let (limiter, support) = match (dropped.and_then(|packet| dropper(case, packet)), queue) {
        (Some(limiter), _) if is_degraded || has_drop => (limiter, Support::Observed),
        (_, Some(queue)) if is_degraded && dropped.is_none() => (queue, Support::Deduced),
        (_, Some(it)) if is_silent && it.delay() >= CUT_SHORT_WAIT / 4 => (it, Support::Silence),
        _ => return None,
    };
    let cause = Cause::RateLimited {
        limiter: queue.filter(|it| it.queue_link == limiter.queue_link).unwrap_or(limiter).clone(),
        link: case.facts.named_link(limiter.link),
        queue_link: case.facts.link_name(limiter.queue_link).into_owned(),
    };
    Some(Candidate::new(cause, PathStage::Egress, support))
}

/// The limiter that dropped a packet.
fn dropper<'a>(case: &Case<'a>, packet: &Hop) -> Option<&'a Limiter> {
    let drop = packet.packet_drop().filter(|drop| !drop.dropped.in_pod)?;
    let is_by_filter = drop.dropped.reason_is(&["TC_INGRESS", "TC_EGRESS"]);
    // Before Linux 5.18 the kernel names only the function that frees what a qdisc has turned away.
    let is_unnamed = drop.dropped.reason.is_none()
        && drop.dropped.freed_in(&["kfree_skb_list", "dev_queue_xmit", "dev_xmit_skb"]);
    if drop.decision.engine != Engine::TrafficControl && !is_unnamed {
        return None;
    }
    let mut on_path = packet.limiters(case.facts).chain(case.facts.limiters(drop.link?));
    on_path.find(|it| {
        Some(it.queue_link) == drop.link && is_by_filter == (it.kind == LimiterKind::Police)
    })
}
