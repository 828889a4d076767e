//! Closes one node's exchanges, when a packet answers them or a tick times them out, and diagnoses the harmed ones.

use std::time::Duration;

use tracer_model::{
    facts::Facts,
    finding::{Cause, Outcome, Severity},
    net::Proto,
    record::{FailedRequest, Sockets},
    time::Time,
};

use super::state::NodeState;
use crate::{
    diagnose::full_listener,
    diagnosis::{Diagnosis, ExchangeResult},
    exchange::{
        Assessment, AssessmentTime, CUT_SHORT_WAIT, Exchange, ExchangeEvent, Harm, PacketMatcher,
        RequestKind, WARN_AFTER_DROP,
    },
    flow::{Disposition, Flow, Hop, Packet},
    gaps::Gaps,
    lookups::Lookups,
    output::Counts,
};

/// A shorter queue holds nothing up.
const LONG_QUEUE: Duration = Duration::from_millis(50);

impl NodeState {
    /// Matches an emitted packet to its flow's exchanges.
    pub(crate) fn match_packet(&mut self, packet: &Packet, hop: &Hop) {
        let failure = self.take_failed_request(packet);
        let Some(flow) = self.tracker.flows.get(packet.flow) else { return };
        // Sampling may have stopped while this packet was inside the node, so that its egress was not reported.
        if flow.progress.is_unsampled && matches!(hop.disposition, Disposition::Inside) {
            return;
        }
        let Self { exchanges, backends, servers, exchange_events, facts, .. } = self;
        let mut matcher = PacketMatcher {
            exchanges,
            backends,
            servers,
            exchange_events,
            facts,
            flow,
            packet,
            hop,
        };
        match failure {
            Some(failure) => matcher.run_with_failure(&failure),
            None => matcher.run(),
        }
        if let Some(announcement) = self.diagnoser.changes.note_remote(packet, hop, facts) {
            self.announcements.push((hop.time, announcement));
        }
        self.diagnoser.changes.observe(flow, hop, facts);
        self.diagnoser.routable.learn(flow, hop, facts);

        let mut exchange_events = std::mem::take(&mut self.exchange_events);
        for event in exchange_events.drain(..) {
            match event {
                ExchangeEvent::Worked { class, length } => self.worked(class, length, packet, hop),
                ExchangeEvent::Answered(exchange) => self.answered(exchange, packet, hop),
                ExchangeEvent::Abandoned(id) => self.results.push(ExchangeResult::Abandoned(id)),
                ExchangeEvent::Unjudged => {
                    if let Some(flow) = self.tracker.flows.get(packet.flow) {
                        count_unjudged(flow, &mut self.counts);
                    }
                }
                ExchangeEvent::MulticastDrop(exchange) => self.multicast_drop(&exchange, packet),
            }
        }
        self.exchange_events = exchange_events;
    }

    /// The record that a watch's probes gave just before this packet, if they gave one.
    fn take_failed_request(&mut self, packet: &Packet) -> Option<FailedRequest> {
        if self.failed_requests.is_empty() {
            return None;
        }
        let key = packet.hits.iter().find_map(|hit| {
            let key = hit.headers.tuple.either_direction();
            (self.failed_requests.peek(&key)?.time <= hit.at.time).then_some(key)
        })?;
        self.failed_requests
            .remove(&key)
            .filter(|it| packet.last_seen().since(it.time) < CUT_SHORT_WAIT)
    }

    /// Nobody waits for a multicast or broadcast packet, so the rule that drops it is reported as information only.
    fn multicast_drop(&mut self, exchange: &Exchange, packet: &Packet) {
        if let Some(flow) = self.tracker.flows.peek(packet.flow)
            && let Some(diagnosis) =
                self.diagnoser.diagnose(exchange, flow, Harm::Undelivered, &self.facts)
            && matches!(diagnosis.candidate.cause, Cause::Rule(_))
        {
            let harmless = exchange.conclude(diagnosis, Outcome::Undelivered);
            self.report(Diagnosis { severity: Severity::Info, ..harmless });
        }
    }

    /// Diagnoses the open exchanges against the node as it is, because it is about to change.
    pub(crate) fn prepare_for_change(&mut self) {
        let Self { diagnoser, facts, .. } = self;
        for (flow, exchange) in self.exchanges.iter_mut() {
            if exchange.before_change.is_none()
                && let (Some(flow), Some(harm)) = (self.tracker.flows.get(flow), exchange.harm())
            {
                exchange.before_change =
                    diagnoser.diagnose(exchange, flow, harm, facts).map(Box::new);
            }
        }
    }

    /// Opens an exchange for each request that these sockets, just read, show to be unread.
    pub(crate) fn note_sockets(&mut self, sockets: &Sockets, now: Time) {
        if sockets.listeners.iter().any(|it| !it.stalled_ports.is_empty()) {
            for flow in self.tracker.flows.iter_mut() {
                self.exchanges.open_if_unread(flow, sockets, (&self.facts, &self.servers), now);
            }
        }
    }

    /// Warns of the exchanges whose harm has become likely, and closes those whose disposition is certain.
    pub(crate) fn judge(&mut self, tick: Time, is_end: bool) {
        self.last_tick = tick;
        self.age(tick);
        let now = self.tracker.next_due().map_or(tick, |due| due.min(tick));
        let moment =
            AssessmentTime { now, is_end, is_cut_short: is_end || self.exchanges.is_crowded() };

        let (diagnoser, facts) = (&self.diagnoser, &self.facts);
        self.exchanges.note_silent_peers();
        self.exchanges.retain(|flow, exchange| {
            let Some(flow) = self.tracker.flows.get(flow) else { return false };
            note_transient_state(exchange, facts, &diagnoser.lookups);
            self.peers.compare(exchange, flow);
            exchange.may_lack_drop = self.missed_probes.touch(exchange.opened, exchange.sent.time);
            let has_resumed = |since| self.servers.history(flow.ends.backend()).last_answer > since;
            let harm = match assess(exchange, flow, facts, moment) {
                _ if exchange.unread_since().is_some_and(has_resumed) => None,
                Assessment::Wait if !is_end => return true,
                Assessment::Likely(harm) if !is_end => {
                    if exchange.warning.is_none()
                        && !is_in_doubt(exchange, flow, &self.gaps)
                        && let Some(diagnosis) = diagnoser.diagnose(exchange, flow, harm, facts)
                    {
                        exchange.warning = Some(Box::new(diagnosis.clone()));
                        let outcome = Outcome::Waiting(now.since(exchange.opened));
                        let warning = exchange.conclude(diagnosis, outcome);
                        self.results.push(ExchangeResult::Diagnosed(Box::new(warning)));
                    }
                    return true;
                }
                Assessment::Certain(_) if is_in_doubt(exchange, flow, &self.gaps) => {
                    count_unjudged(flow, &mut self.counts);
                    None
                }
                Assessment::Certain(harm) => Some(harm),
                _ => None,
            };
            flow.progress.open_exchanges -= 1;
            flow.progress.is_handshake_dropped |= harm.is_some()
                && exchange.request == RequestKind::Handshake
                && exchange.deciding_drop().is_some();
            if harm.is_some_and(|harm| harm != Harm::Duplicated) {
                self.backends.count_harm(flow, exchange, now);
            }
            if let Some(harm) = harm
                && let Some(outcome) = exchange.outcome(harm, &flow.progress, now)
                && let Some(diagnosis) = diagnoser.diagnose(exchange, flow, harm, facts)
            {
                let mut certain = exchange.conclude(diagnosis, outcome);
                certain.is_cut_short = moment.is_cut_short && harm == Harm::Unanswered;
                self.results.push(ExchangeResult::Diagnosed(Box::new(certain)));
            } else if exchange.warning.is_some() {
                self.results.push(ExchangeResult::Abandoned(exchange.id));
            }
            false
        });
        if is_end {
            for flow in self.tracker.flows.iter_mut() {
                let update = flow.progress.turns.tracker.finish(now.0);
                self.backends.count_request(flow, now, update, None, Duration::ZERO);
            }
        }
        while let Some(failure) = self.diagnoser.lookups.next_certain(now, is_end) {
            self.report(failure);
        }
        self.report_failed_lookups(now, is_end);
    }
}

/// Saves what will be gone by the time that the exchange is diagnosed: other DNS answers, and a qdisc's backlog.
fn note_transient_state(exchange: &mut Exchange, facts: &Facts, lookups: &Lookups) {
    if exchange.request == RequestKind::Query && exchange.other_answer.is_none() {
        exchange.other_answer = lookups.other_answer(exchange);
    }
    if facts.has_limiters()
        && let Some(longest) = exchange.sent.limiters(facts).max_by_key(|it| it.delay())
        && longest.delay() > exchange.queue.as_ref().map_or(LONG_QUEUE, |queue| queue.delay())
    {
        exchange.queue = Some(Box::new(longest.clone()));
    }
}

/// [`Exchange::assess`], corrected for what the probes cannot see: a flow that is no longer sampled, a skipped
/// probe, and a full accept queue, which drops a SYN with no `kfree_skb`.
fn assess(exchange: &Exchange, flow: &Flow, facts: &Facts, moment: AssessmentTime) -> Assessment {
    if flow.progress.is_unsampled && !stands_without_sampling(exchange, flow) {
        // Its answer may be among the packets that are yet to be emitted.
        return if moment.now > flow.last_seen { Assessment::Harmless } else { Assessment::Wait };
    }
    let assessment = exchange.assess(&flow.progress, facts, moment);
    if repeats_unreported_drop(exchange, flow) {
        let is_over = matches!(assessment, Assessment::Certain(_) | Assessment::Harmless);
        return if is_over { Assessment::Harmless } else { Assessment::Wait };
    }
    let is_kept_waiting = assessment == Assessment::Wait
        && exchange.request == RequestKind::Handshake
        && moment.now.since(exchange.opened) >= WARN_AFTER_DROP
        && exchange.harm() == Some(Harm::Unanswered);
    if is_kept_waiting && full_listener(&exchange.sent, facts).is_some() {
        Assessment::Likely(Harm::Unanswered)
    } else {
        assessment
    }
}

/// Whether it is a SYN that was dropped before, and has got no further this time, though no drop was reported. The
/// kernel can skip the probe on `kfree_skb`, and the earlier drop has its finding.
fn repeats_unreported_drop(exchange: &Exchange, flow: &Flow) -> bool {
    flow.progress.is_handshake_dropped
        && exchange.request == RequestKind::Handshake
        && matches!(exchange.sent.disposition, Disposition::Inside)
        && exchange.deciding_drop().is_none()
}

/// Whether the harm to an exchange is certain, though watch mode has stopped sampling its flow.
fn stands_without_sampling(exchange: &Exchange, flow: &Flow) -> bool {
    let drop = exchange.deciding_drop();
    match exchange.harm() {
        Some(Harm::Unanswered) => {
            matches!(drop, Some(it) if !it.arrived()) && !flow.progress.answered
        }
        Some(Harm::Undelivered) => drop.is_some() && !exchange.sender_may_recover(),
        _ => true,
    }
}

fn count_unjudged(flow: &mut Flow, counts: &mut Counts) {
    counts.unjudged_flows += u64::from(!flow.progress.unjudged);
    flow.progress.unjudged = true;
}

/// Whether lost events may have hidden the packet that would clear an exchange. A refusal stands whatever
/// was lost, and so does a drop by the node of what is not sent again or was never answered.
fn is_in_doubt(exchange: &Exchange, flow: &Flow, gaps: &Gaps) -> bool {
    let is_stopped = exchange
        .witness()
        .packet_drop()
        .is_some_and(|it| it.is_by_node() && !it.dropped.is_misaddressed());
    let is_proven = exchange.harm() == Some(Harm::Refused)
        || (is_stopped && (!flow.progress.answered || flow.ends.original.proto != Proto::TCP));
    let is_response = exchange.request == RequestKind::Response;
    let from = if is_response { exchange.opened } else { exchange.sent.time };
    !is_proven && gaps.touch(from, exchange.sent.time + CUT_SHORT_WAIT)
}
