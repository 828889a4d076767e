//! Judges the exchanges that have been answered. An answer can still be late, or a failure.

use std::{net::IpAddr, sync::Arc, time::Duration};

use tracer_model::{
    facts::Facts,
    finding::{Cause, Outcome, Severity},
    net::Direction,
    packet::{Dns, Rcode},
    record::Limiter,
    time::Time,
};

use super::state::NodeState;
use crate::{
    candidate::{Candidate, PathStage, Support},
    diagnose::{Case, rate_limited},
    diagnosis::{Diagnosis, ExchangeResult, Success},
    exchange::{Exchange, Harm, RequestKind},
    flow::{Disposition, Hop, Packet},
    ids::{ExchangeClass, ExchangeKind},
    losses::LossCount,
};

/// TCP's minimum retransmission time-out. A loss that is repaired sooner is ordinary congestion control.
const STALL: Duration = Duration::from_millis(200);

impl NodeState {
    /// `packet` is the answer.
    pub(super) fn answered(&mut self, mut exchange: Box<Exchange>, packet: &Packet, hop: &Hop) {
        self.note_answer(&exchange, packet.flow, hop.time);
        self.peers.note_answer(&exchange, hop.time);
        let took = hop.time.since(exchange.opened);
        let answer = packet.dns.as_ref().filter(|_| exchange.request == RequestKind::Query);
        let has_failed =
            matches!(answer.and_then(|answer| answer.rcode), Some(rcode) if rcode.is_failure());
        let slowness = self.slowness(&exchange, packet, hop);
        match (slowness, exchange.warning.take()) {
            (Some(slowed), _) => self.report(slowed),
            (None, Some(warning)) => {
                self.report(exchange.conclude(*warning, Outcome::Delayed(took)))
            }
            (None, None) if exchange.repeats == 0 && !has_failed => {
                self.worked(exchange.class(), exchange.sent.length, packet, hop)
            }
            (None, None) => {}
        }
        if let Some(answer) = answer {
            self.dns_answer(&exchange, answer, packet, hop);
        }
    }

    pub(super) fn worked(&mut self, class: ExchangeClass, length: u32, packet: &Packet, hop: &Hop) {
        let Some(flow) = self.tracker.flows.peek(packet.flow) else { return };
        let (ends, time) = (flow.ends_of(hop), hop.time);
        self.diagnoser.changes.forget(&ends, time);
        if class.kind == ExchangeKind::Call && flow.has_known_client() {
            self.objects.note_answer(flow.id, &ends, flow.first_seen, time, &self.facts);
        }
        let success = Success { flow: flow.id, class, backend: ends.backend(), time, length };
        self.results.push(ExchangeResult::Worked(success));
    }

    pub(super) fn report(&mut self, diagnosis: Diagnosis) {
        self.results.push(ExchangeResult::Diagnosed(Box::new(diagnosis)));
    }

    fn case<'a>(&'a self, exchange: &'a Exchange, packet: &Packet) -> Option<Case<'a>> {
        let (flow, facts) = (self.tracker.flows.peek(packet.flow)?, &self.facts);
        Some(Case { exchange, harm: Harm::Degraded, flow, facts, pods_are_routable: false })
    }

    /// Diagnoses a late answer, if a qdisc or a policer on this node, or loss beyond it, made it late.
    fn slowness(&mut self, exchange: &Exchange, packet: &Packet, hop: &Hop) -> Option<Diagnosis> {
        let took = hop.time.since(exchange.first_sent);
        if was_held_up(exchange, took)
            && let case = self.case(exchange, packet)?
            && let Some(limited) = rate_limited(&case)
        {
            return Some(case.conclude(limited, Outcome::Slowed(took)));
        }
        let peer = remote_peer(exchange, &self.facts)?;
        if hop.time.since(exchange.opened) < STALL {
            self.losses.got_through(peer);
            return None;
        }
        let loss = self.loss(exchange, peer, hop)?;
        Some(self.case(exchange, packet)?.conclude(loss, Outcome::Slowed(took)))
    }

    fn loss(&mut self, exchange: &Exchange, peer: IpAddr, answer: &Hop) -> Option<Candidate> {
        // A server that is only slow answers as late after a repeat as it would have without.
        let is_prompt =
            answer.time.since(exchange.sent.time) < exchange.sent.time.since(exchange.opened) / 2;
        let is_explained = exchange.symptoms.is_some()
            || exchange.before_change.is_some()
            || self.gaps.touch(exchange.opened, answer.time);
        if exchange.repeats == 0 || !is_prompt || is_explained {
            return None;
        }
        let LossCount { lost, sent, .. } = self.losses.lost(peer, answer.time)?;
        let cause = Cause::PacketLoss { peer: self.facts.named_node(peer), lost, sent };
        Some(Candidate::new(cause, PathStage::Network, Support::Deduced))
    }

    pub(super) fn report_failed_lookups(&mut self, now: Time, is_end: bool) {
        let sees_all = !self.is_watch() && !self.gaps.touch(now - Duration::from_secs(2), now);
        let open = || {
            Vec::from_iter(
                self.exchanges
                    .iter()
                    .filter_map(|it| Some((it.ends.original.src, it.question.clone()?))),
            )
        };
        for failed in self.failed_lookups.take_failed(now, is_end, sees_all, open) {
            self.report(failed);
        }
    }

    fn dns_answer(&mut self, query: &Exchange, answer: &Arc<Dns>, packet: &Packet, hop: &Hop) {
        let Some(rcode) = answer.rcode else { return };
        let observed = |cause| Candidate::new(cause, PathStage::Receiver, Support::Observed);
        let outcome = Outcome::Failed { has_recovered: false };
        if let Some(totals) = self.diagnoser.lookups.note(&query.ends, hop.time, answer)
            && let Some(case) = self.case(query, packet)
        {
            let search = case.conclude(observed(totals), outcome);
            self.report(Diagnosis { severity: Severity::Info, ..search });
        }
        let mut failed_lookups = std::mem::take(&mut self.failed_lookups);
        failed_lookups.note(query.ends.original.src, hop.time, answer, || {
            Some(self.case(query, packet)?.conclude(observed(Cause::DnsFailure(rcode)), outcome))
        });
        self.failed_lookups = failed_lookups;
        if rcode == Rcode::NOERROR {
            for recovered in self.diagnoser.lookups.recover(query.ends.original.src, answer) {
                self.report(recovered);
            }
        } else if rcode.is_failure()
            && let Some(case) = self.case(query, packet)
            && let failure = case.conclude(observed(Cause::DnsFailure(rcode)), outcome)
            && let Some(oldest) = self.diagnoser.lookups.hold(hop.time, failure)
        {
            self.report(oldest);
        }
    }
}

/// Whether a drop, or the queue on its path, accounts for a stall.
fn was_held_up(exchange: &Exchange, took: Duration) -> bool {
    let queued = exchange.queue.as_deref().map_or(Duration::ZERO, Limiter::delay);
    if took >= STALL {
        return exchange.symptoms.is_some() || queued >= took / 4;
    }
    // Only a stream's oldest data is timed, and what was sent after it waits for the whole queue.
    queued >= STALL && took >= STALL / 4
}

/// The machine that a client's request left this node for.
fn remote_peer(exchange: &Exchange, facts: &Facts) -> Option<IpAddr> {
    let sent = &exchange.sent;
    let Disposition::Left(link) = sent.disposition else { return None };
    (sent.direction == Direction::Original && !facts.is_pod_link(link)).then(|| sent.wire().dst)
}
