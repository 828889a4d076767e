//! Judges one node's exchanges: those that a packet ends, and those that time does.

use super::Node;
use crate::{
    candidate::Diagnosis,
    changes::Changes,
    diagnose::{Case, diagnose},
    exchange::{Assessment, CUT_SHORT_WAIT, Ending, Exchange, Harm, Intake, Moment},
    flow::{Flow, Packet, Transit},
    gaps::Gaps,
    judgement::{Judgement, Report, Success},
    output::Counts,
};
use tracer_model::{
    facts::Facts,
    finding::{Cause, FlowId, Outcome, Severity},
    net::Proto,
    time::Time,
};

/// What a diagnosis needs of the node besides the exchange and its flow.
#[derive(Clone, Copy)]
struct Judge<'a> {
    facts: &'a Facts,
    changes: &'a Changes,
    pods_are_routable: bool,
}

impl Judge<'_> {
    fn diagnose(self, exchange: &Exchange, flow: &Flow, harm: Harm) -> Option<Diagnosis> {
        let earlier = exchange.before_change.as_deref();
        // A drop is explained by the node as it was then, and not as it has been repaired since.
        if let Some(earlier) = earlier
            && exchange.signs.is_some()
        {
            return Some(earlier.clone());
        }
        let Self { facts, changes, pods_are_routable } = self;
        let mut diagnosis = diagnose(&Case { exchange, harm, flow, facts, pods_are_routable })?;
        diagnosis.remarks.extend(changes.blame(exchange));
        match earlier {
            Some(earlier) if earlier.candidate.rank() <= diagnosis.candidate.rank() => {
                Some(earlier.clone())
            }
            _ => Some(diagnosis),
        }
    }
}

fn judgement(
    exchange: &Exchange,
    flow: FlowId,
    diagnosis: Diagnosis,
    outcome: Outcome,
) -> Judgement {
    let severity = match outcome {
        Outcome::Waiting(_) | Outcome::Delayed(_) | Outcome::Duplicated => Severity::Warning,
        _ => Severity::Error,
    };
    Judgement {
        exchange: exchange.id,
        flow,
        path: exchange.path(),
        diagnosis,
        severity,
        outcome,
        is_cut_short: false,
        first_seen: exchange.opened,
        last_seen: exchange.witness().time.max(exchange.opened),
    }
}

impl Node {
    /// Takes a packet that has been handed on into its flow's exchanges.
    pub(crate) fn take_in(&mut self, packet: &Packet, transit: &Transit) {
        let Some(flow) = self.tracker.flow(packet.flow) else { return };
        let Self { exchanges, backends, endings, facts, .. } = self;
        Intake { exchanges, backends, endings, facts, flow, packet, transit }.run();
        self.changes.observe(flow, transit, facts);
        self.routable.learn(flow, transit, facts);

        for ending in self.endings.drain(..) {
            match ending {
                Ending::Worked { path, ends, time, length } => {
                    self.changes.forget(&ends, time);
                    let success =
                        Success { flow: flow.id, path, backend: ends.backend(), time, length };
                    self.reports.push(Report::Worked(success));
                }
                Ending::Delayed { mut exchange, took } => {
                    let Some(warning) = exchange.warning.take() else { continue };
                    let delayed = judgement(&exchange, flow.id, *warning, Outcome::Delayed(took));
                    self.reports.push(Report::Harm(Box::new(delayed)));
                }
                Ending::Abandoned(id) => self.reports.push(Report::Abandoned(id)),
                Ending::Unjudged => count_unjudged(flow, &mut self.counts),
                Ending::GroupDrop(exchange) => {
                    let judge = Judge { facts, changes: &self.changes, pods_are_routable: false };
                    if let Some(diagnosis) = judge.diagnose(&exchange, flow, Harm::Undelivered)
                        && matches!(diagnosis.candidate.cause, Cause::Rule(_))
                    {
                        let mut harmless =
                            judgement(&exchange, flow.id, diagnosis, Outcome::Undelivered);
                        harmless.severity = Severity::Info;
                        self.reports.push(Report::Harm(Box::new(harmless)));
                    }
                }
            }
        }
    }

    /// Diagnoses the open exchanges against the node as it is, because it is about to change.
    pub(crate) fn prepare_for_change(&mut self) {
        let pods_are_routable = self.routable.is_proven;
        let judge = Judge { facts: &self.facts, changes: &self.changes, pods_are_routable };
        for (flow, exchange) in self.exchanges.iter_mut() {
            if exchange.before_change.is_none()
                && let (Some(flow), Some(harm)) = (self.tracker.flow(flow), exchange.harm())
            {
                exchange.before_change = judge.diagnose(exchange, flow, harm).map(Box::new);
            }
        }
    }

    /// Warns of the exchanges whose harm has become likely, and closes those whose fate is certain.
    pub(crate) fn judge(&mut self, tick: Time, is_end: bool) {
        self.last_tick = tick;
        let now = self.tracker.next_due().map_or(tick, |due| due.min(tick));
        let moment = Moment { now, is_end, is_cut_short: is_end || self.exchanges.is_crowded() };
        let pods_are_routable = self.routable.is_proven;
        let judge = Judge { facts: &self.facts, changes: &self.changes, pods_are_routable };
        self.exchanges.retain(|flow, exchange| {
            let Some(flow) = self.tracker.flow(flow) else { return false };
            let harm = match exchange.assess(&flow.progress, moment) {
                Assessment::Wait if !is_end => return true,
                Assessment::Likely(harm) if !is_end => {
                    if exchange.warning.is_none()
                        && !is_in_doubt(exchange, flow, &self.gaps)
                        && let Some(diagnosis) = judge.diagnose(exchange, flow, harm)
                    {
                        exchange.warning = Some(Box::new(diagnosis.clone()));
                        let outcome = Outcome::Waiting(now.since(exchange.opened));
                        let warning = judgement(exchange, flow.id, diagnosis, outcome);
                        self.reports.push(Report::Harm(Box::new(warning)));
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
            let attempt = exchange.attempt.as_mut().or(flow.progress.attempt.as_mut());
            if let (Some(attempt), Some(harm)) = (attempt, harm)
                && harm != Harm::Duplicated
            {
                self.backends.fail(attempt);
            }
            if let Some(harm) = harm
                && let Some(outcome) = exchange.outcome(harm, &flow.progress, now)
                && let Some(diagnosis) = judge.diagnose(exchange, flow, harm)
            {
                let mut certain = judgement(exchange, flow.id, diagnosis, outcome);
                certain.is_cut_short = moment.is_cut_short && harm == Harm::Unanswered;
                self.reports.push(Report::Harm(Box::new(certain)));
            } else if exchange.warning.is_some() {
                self.reports.push(Report::Abandoned(exchange.id));
            }
            false
        });
    }
}

fn count_unjudged(flow: &mut Flow, counts: &mut Counts) {
    if !flow.progress.unjudged {
        flow.progress.unjudged = true;
        counts.unjudged_flows += 1;
    }
}

/// Whether lost events may have hidden the packet that would clear an exchange. A refusal stands whatever
/// was lost, and so does a drop by the node of what is not sent again or was never answered.
fn is_in_doubt(exchange: &Exchange, flow: &Flow, gaps: &Gaps) -> bool {
    let witness = exchange.witness();
    let is_stopped = match witness.packet_drop() {
        Some(drop) => !drop.at_receiver && !drop.dropped.in_pod && !drop.dropped.is_misaddressed(),
        None => false,
    };
    let is_proven = exchange.harm() == Some(Harm::Refused)
        || (is_stopped && (!flow.progress.answered || flow.ends.original.proto != Proto::TCP));
    !is_proven && gaps.touch(exchange.sent.time, exchange.sent.time + CUT_SHORT_WAIT)
}
