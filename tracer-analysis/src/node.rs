//! One node's records, from its packets to the judgements of its exchanges.

use std::{net::IpAddr, time::Duration};

use tracer_model::{
    facts::{Facts, RouteQuery},
    finding::{Cause, FlowId, Outcome, Severity},
    net::{Direction, Endpoint, Proto},
    record::{End, LinkKind, LossCause, LostEvents, Observation, Start},
    time::Time,
};

use crate::{
    backends::Backends,
    candidate::Diagnosis,
    changes::Changes,
    diagnose::{Case, diagnose},
    exchange::{Assessment, CUT_SHORT_WAIT, Ending, Exchange, Exchanges, Harm, Intake, Moment},
    flow::{Fate, Flow, Packet, Tracker, Transit},
    gaps::Gaps,
    judgement::{Judgement, Report, Success},
    output::Counts,
};

/// A packet that left for a node this shortly before its trace ended may have arrived after it.
const ON_THE_WAY: Duration = Duration::from_millis(50);

/// Its times are by its own clock.
#[derive(Default)]
pub struct Node {
    /// Its name, made unique.
    pub label: String,
    pub start: Option<Start>,
    pub end: Option<End>,
    /// The time of its first record, and of its latest. A later file of a rotation begins long after the
    /// trace's start.
    pub since: Time,
    pub now: Time,
    pub facts: Facts,
    pub tracker: Tracker,
    pub exchanges: Exchanges,
    pub backends: Backends,
    pub changes: Changes,
    pub gaps: Gaps,
    /// Only its losses are counted here.
    pub counts: Counts,
    /// What has been concluded since the driver last took it.
    pub reports: Vec<Report>,
    /// Flows that were forgotten since the driver last announced some.
    pub evicted: u64,
    last_tick: Time,
    endings: Vec<Ending>,
    routable: Routable,
}

/// Whether the network outside the cluster routes pods' own addresses.
#[derive(Default)]
struct Routable {
    is_proven: bool,
    /// The last peer whose answer was looked at for that. The next is often the same.
    last_peer: Option<IpAddr>,
}

impl Routable {
    fn learn(&mut self, flow: &Flow, transit: &Transit, facts: &Facts) {
        let peer = flow.ends.original.dst;
        let has_nat = flow.ends.translated != flow.ends.original;
        if self.is_proven || transit.direction != Direction::Reply || has_nat {
            return;
        }
        if let (Some(in_link), Fate::Left(out_link)) = (transit.in_link, &transit.fate)
            && self.last_peer != Some(peer)
            && facts.is_uplink(in_link)
            && facts.is_pod_link(*out_link)
        {
            self.last_peer = Some(peer);
            self.is_proven = !facts.may_be_in_cluster(peer) && !facts.is_node_address(peer);
        }
    }
}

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
    pub fn observe(&mut self, observation: Observation) {
        let now = observation.context.time;
        self.tracker.observation(observation, &self.facts);
        while let Some((_, was_active)) = self.tracker.evict(now) {
            self.evicted += u64::from(was_active);
        }
    }

    pub fn note_loss(&mut self, lost: &LostEvents) {
        let count = match lost.cause {
            LossCause::RingBuffer | LossCause::Capture => {
                // The counters are read with each tick, so a loss is no older than the last one.
                self.gaps.add(
                    lost.within.map_or(self.last_tick, |within| lost.time - within),
                    lost.time,
                );
                &mut self.counts.lost
            }
            LossCause::FlowTable => &mut self.counts.evicted_flows,
            LossCause::ProbeTable => &mut self.counts.evicted_tuples,
            LossCause::MissedProbe => &mut self.counts.missed_probes,
        };
        *count = count.saturating_add(lost.count);
    }

    /// Takes a packet that has been handed on into its flow's exchanges.
    pub fn take_in(&mut self, packet: &Packet, transit: &Transit) {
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
    pub fn prepare_for_change(&mut self) {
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
    pub fn judge(&mut self, tick: Time, is_end: bool) {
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

    /// Whether a flow's service would no longer send new flows to this backend.
    pub fn has_lost_backend(&self, flow: FlowId, backend: Endpoint) -> bool {
        let Some(flow) = self.tracker.peek(flow) else { return false };
        if let Some((_, offered)) = flow.offered_backends(&self.facts) {
            return !offered.contains(&backend);
        }
        let Some(service) = self.facts.service_at(flow.ends.service()) else { return false };
        !service.endpoints.iter().any(|it| it.ready && it.address == backend.address)
    }

    /// The last time at which a packet could leave for this node and be in its records so far.
    pub fn horizon(&self) -> Time {
        self.now - ON_THE_WAY
    }

    /// An address that tells it from a node of the same name: one on an uplink, if it has any.
    pub fn address(&self) -> Option<IpAddr> {
        let own = self.facts.addresses().filter(|own| !own.net.addr().is_loopback());
        let is_inner = |link| !self.facts.is_exit(link) || self.facts.is_pod_link(link);
        Some(own.min_by_key(|own| (is_inner(own.link), own.link, own.net.addr()))?.net.addr())
    }

    /// Whether the address is the node's, or one that it routes to its own pods.
    pub fn owns(&self, address: IpAddr) -> bool {
        let facts = &self.facts;
        // IPVS keeps every service's address on a dummy link of every node.
        let mut links = facts.addresses_like(address).iter().map(|own| Some(own.link));
        let link = facts.route(RouteQuery::to(address)).link();
        links.any(|link| !facts.link_is(link, |kind| *kind == LinkKind::Dummy))
            || facts.pod_links().iter().any(|&pod| Some(facts.routed_link(pod)) == link)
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
