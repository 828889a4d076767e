//! `--events`: which findings become Kubernetes Events, and when.
//!
//! A warning about a request that may still be answered gets no Event, since an Event cannot be taken back. An open
//! finding is published again before the API server expires its Event, by default after an hour (`--event-ttl`).
//!
//! [`EventRecorder`] has one rate limit and one FIFO queue for all Events. So findings that are not about a service first pass
//! a token bucket here, one for each [`DestinationRank`], which leaves most of that rate to the services.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

use tracer_kube::{Event, EventRecorder, InvolvedObject};
use tracer_model::{
    facts::Facts,
    finding::{Cause, Code, DestinationRank, Finding, FindingId, Outcome, Severity},
    net::{Direction, Endpoint},
    text::printable,
    time::{ClockOffset, Time},
};

const REPEAT_AFTER: Duration = Duration::from_secs(1800);
/// A finding's first Event waits this long, so that the API server can say which service the address belongs to.
const NAMED_AFTER: Duration = Duration::from_secs(1);
/// The message, the culprit and the fix share this, and so stay within the kilobyte that an Event's note may have.
const MAX_TEXT: usize = 950;
/// The most `NodeChanged` findings that one round publishes.
const MAX_CHANGES: usize = 32;
/// The token bucket of each callee below `Service`.
const BUCKET_SIZE: u32 = 6;
const TOKEN_INTERVAL: Duration = Duration::from_secs(120);
/// A finding can flap, as when a server always answers late. After this many Events, `CHANGE_INTERVAL` separates them.
const FREE_CHANGES: u32 = 4;
const CHANGE_INTERVAL: Duration = Duration::from_secs(60);

struct PublishedEvent {
    about: InvolvedObject,
    /// The code, the severity, the address that was called, and whether the culprit is known. A change of any is a new
    /// Event. `None` once withdrawn.
    content: Option<(Code, Severity, Option<Endpoint>, bool)>,
    time: Time,
    /// How many Events the finding has had.
    count: u32,
}

pub struct EventPublisher {
    events: EventRecorder,
    published: BTreeMap<FindingId, PublishedEvent>,
    /// `NodeChanged` findings are announced but never open, so they are kept here for the next round.
    changes: Vec<Finding>,
    /// Each token bucket, as the time at which it will be full again.
    spent_until: HashMap<DestinationRank, Time>,
    /// The open findings that wait for a token.
    waiting: BTreeSet<FindingId>,
    /// How many findings ended while they waited.
    never_published: u64,
    now: Time,
}

impl EventPublisher {
    pub fn new(events: EventRecorder) -> Self {
        let (published, changes, spent_until, waiting) = Default::default();
        Self {
            events,
            published,
            changes,
            spent_until,
            waiting,
            never_published: 0,
            now: Time::default(),
        }
    }

    pub(super) fn dropped(&self) -> u64 {
        self.events.dropped() + self.never_published
    }

    pub(super) fn set_clock_offset(&mut self, offset: ClockOffset) {
        self.events.set_clock_offset(offset);
    }

    pub(super) fn finding(&mut self, finding: &Finding) {
        if matches!(finding.cause, Cause::NodeChanged { .. }) && self.changes.len() < MAX_CHANGES {
            self.changes.push(finding.clone());
        }
        if finding.same_as.is_some() {
            self.waiting.remove(&finding.id);
        }
        if finding.withdraws.is_some()
            && let Some(last) = self.published.get_mut(&finding.id)
            && let Some((code, ..)) = last.content.take()
        {
            let known = truncate(&tracer_output::message_and_fix(finding).0, MAX_TEXT / 2);
            let message =
                format!("[{code}] Later packets disprove this. What is still known: {known}");
            self.events.write(closing_event(last.about.clone(), "Withdrawn", message, self.now));
        }
    }

    /// Publishes the Events that are due. `open` is sorted by id.
    pub(super) fn round(&mut self, now: Time, open: &[&Finding], facts: &Facts) {
        self.now = now;
        let changes = std::mem::take(&mut self.changes);
        for finding in open.iter().copied().chain(&changes) {
            let is_tentative = finding.severity < Severity::Error
                && matches!(finding.outcome, Some(Outcome::Waiting(_)));
            if finding.severity == Severity::Info || is_tentative {
                continue;
            }
            let called = finding.witness.as_ref().map(|witness| witness.service.at);
            let content =
                Some((finding.code(), finding.severity, called, finding.culprit.is_some()));
            let last = self.published.get(&finding.id);
            let count = last.map_or(0, |last| last.count);
            let is_due = match last {
                Some(last) if last.content == content => {
                    now.since(last.time) >= REPEAT_AFTER && finding.last_seen > last.time
                }
                Some(last) if count >= FREE_CHANGES => now.since(last.time) >= CHANGE_INTERVAL,
                _ => finding.witness.is_none() || now.since(finding.first_seen) >= NAMED_AFTER,
            };
            if is_due && self.take_token(finding.callee) {
                let about = about(finding, facts);
                self.events.write(warning_event(finding, about.clone()));
                let count = count.saturating_add(1);
                self.published
                    .insert(finding.id, PublishedEvent { about, content, time: now, count });
                self.waiting.remove(&finding.id);
            } else if is_due {
                self.waiting.insert(finding.id);
            }
        }
        let is_open = |id: &FindingId| open.binary_search_by_key(id, |it| it.id).is_ok();
        self.published.retain(|id, _| is_open(id));
        self.never_published += self.waiting.extract_if(.., |id| !is_open(id)).count() as u64;
    }

    fn take_token(&mut self, callee: DestinationRank) -> bool {
        if callee == DestinationRank::Service {
            return true;
        }
        let spent_until = self.spent_until.entry(callee).or_default();
        let next = self.now.max(*spent_until) + TOKEN_INTERVAL;
        let is_allowed = next <= self.now + TOKEN_INTERVAL * BUCKET_SIZE;
        if is_allowed {
            *spent_until = next;
        }
        is_allowed
    }

    pub(super) fn resolved(&mut self, finding: &Finding, time: Time) {
        let Some(PublishedEvent { about, .. }) = self.published.remove(&finding.id) else { return };
        let message = truncate(&tracer_output::message_and_fix(finding).0, MAX_TEXT / 2);
        let message = format!("[{}] This is over: {message}", finding.code());
        self.events.write(closing_event(about, "Resolved", message, time));
    }
}

fn closing_event(about: InvolvedObject, reason: &str, message: String, time: Time) -> Event {
    let reason = reason.to_owned();
    Event { about, is_warning: false, reason, message, count: 1, first_seen: time, last_seen: time }
}

/// The service that was called, or else the pod that was, or else the pod that called.
fn about(finding: &Finding, facts: &Facts) -> InvolvedObject {
    let Some(witness) = &finding.witness else { return InvolvedObject::Node };
    if let Some(service) = facts.service_at(witness.service.at) {
        return InvolvedObject::Service(service.name.clone());
    }
    let caller = match witness.direction {
        Direction::Original => witness.in_link.as_ref(),
        Direction::Reply => witness.out_link.as_ref(),
    };
    let called = facts.cluster.pod_name_at(witness.backend.at.address);
    called
        .or(caller.and_then(|link| link.pod.as_ref()))
        .cloned()
        .map_or(InvolvedObject::Node, InvolvedObject::Pod)
}

fn warning_event(finding: &Finding, about: InvolvedObject) -> Event {
    let (message, fix) = tracer_output::message_and_fix(finding);
    // A culprit that took no search is in the message already. An Event has no remedy, since a command cannot be cut short.
    let culprit =
        tracer_output::culprit_and_remedy(finding).0.filter(|_| finding.culprit.is_some());
    let share = MAX_TEXT / if culprit.is_some() { 3 } else { 2 };
    let cause =
        culprit.map(|it| format!(" Cause: {}.", truncate(&it.text, share))).unwrap_or_default();
    let code = finding.code().to_string();
    Event {
        about,
        is_warning: true,
        reason: heck::AsUpperCamelCase(&code).to_string(),
        message: format!(
            "[{code}] {}.{cause} Fix: {}",
            truncate(&message, share),
            truncate(&fix, share)
        ),
        count: finding.flow_count,
        first_seen: finding.first_seen,
        last_seen: finding.last_seen,
    }
}

fn truncate(sentence: &str, bytes: usize) -> String {
    let sentence = printable(sentence);
    let end = sentence.floor_char_boundary(bytes);
    if end < sentence.len() { format!("{}…", &sentence[..end]) } else { sentence.into_owned() }
}
