//! `--events`: which findings become Kubernetes Events, and when.
//!
//! A warning that is still a guess gets none, since an Event cannot be taken back. An open finding is written again
//! before the API server forgets it, which by default is after an hour.

use std::{collections::BTreeMap, time::Duration};

use tracer_kube::{About, Event, Events};
use tracer_model::{
    facts::Facts,
    finding::{Cause, Code, Finding, FindingId, Outcome, Severity},
    net::Direction,
    text::printable,
    time::{ClockOffset, Time},
};

const REPEAT_AFTER: Duration = Duration::from_secs(1800);
/// The API server has had time to name the finding's service by then.
const NAMED_AFTER: Duration = Duration::from_secs(1);
/// The message and the fix together stay within the kilobyte that an Event's note may have.
const MAX_SENTENCE: usize = 480;
const MAX_CHANGES: usize = 32;

struct Written {
    about: About,
    said: (Code, Severity),
    time: Time,
}

pub(crate) struct Herald {
    events: Events,
    written: BTreeMap<FindingId, Written>,
    /// A change to the node is a finding that is never open.
    changes: Vec<Finding>,
}

impl Herald {
    pub(crate) fn new(events: Events) -> Self {
        Self { events, written: BTreeMap::new(), changes: Vec::new() }
    }

    pub(super) fn dropped(&self) -> u64 {
        self.events.dropped()
    }

    pub(super) fn set_clock_offset(&mut self, offset: ClockOffset) {
        self.events.set_clock_offset(offset);
    }

    pub(super) fn finding(&mut self, finding: &Finding) {
        if matches!(finding.cause, Cause::NodeChanged { .. }) && self.changes.len() < MAX_CHANGES {
            self.changes.push(finding.clone());
        }
    }

    /// `open` is in the order of its ids.
    pub(super) fn round(&mut self, now: Time, open: &[&Finding], facts: &Facts) {
        let changes = std::mem::take(&mut self.changes);
        for finding in open.iter().copied().chain(&changes) {
            let is_guess = finding.severity < Severity::Error
                && matches!(finding.outcome, Some(Outcome::Waiting(_)));
            if finding.severity == Severity::Info || is_guess {
                continue;
            }
            let said = (finding.cause.code(), finding.severity);
            let is_due = match self.written.get(&finding.id) {
                Some(last) if last.said == said => {
                    now.since(last.time) >= REPEAT_AFTER && finding.last_seen > last.time
                }
                _ => finding.witness.is_none() || now.since(finding.first_seen) >= NAMED_AFTER,
            };
            if is_due {
                let about = about(finding, facts);
                self.events.write(opening(finding, about.clone()));
                self.written.insert(finding.id, Written { about, said, time: now });
            }
        }
        self.written.retain(|id, _| open.binary_search_by_key(id, |it| it.id).is_ok());
    }

    pub(super) fn resolved(&mut self, finding: &Finding, time: Time) {
        let Some(Written { about, .. }) = self.written.remove(&finding.id) else { return };
        let message = clip(&tracer_output::message_and_fix(finding).0);
        self.events.write(Event {
            about,
            is_warning: false,
            reason: "Resolved".to_owned(),
            message: format!("[{}] This is over: {message}", finding.cause.code()),
            count: 1,
            first_seen: time,
            last_seen: time,
        });
    }
}

/// The service that was called, or else the pod that was, or else the pod that called.
fn about(finding: &Finding, facts: &Facts) -> About {
    let Some(witness) = &finding.witness else { return About::Node };
    if let Some(service) = facts.service_at(witness.service.at) {
        return About::Service(service.name.clone());
    }
    let caller = match witness.direction {
        Direction::Original => witness.in_link.as_ref(),
        Direction::Reply => witness.out_link.as_ref(),
    };
    let called = facts.cluster.pod_name_at(witness.backend.at.address);
    called.or(caller.and_then(|link| link.pod.as_ref())).cloned().map_or(About::Node, About::Pod)
}

fn opening(finding: &Finding, about: About) -> Event {
    let (message, fix) = tracer_output::message_and_fix(finding);
    let code = finding.cause.code().to_string();
    Event {
        about,
        is_warning: true,
        reason: heck::AsUpperCamelCase(&code).to_string(),
        message: format!("[{code}] {}. Fix: {}", clip(&message), clip(&fix)),
        count: finding.flow_count,
        first_seen: finding.first_seen,
        last_seen: finding.last_seen,
    }
}

fn clip(sentence: &str) -> String {
    let sentence = printable(sentence);
    let end = sentence.floor_char_boundary(MAX_SENTENCE);
    if end < sentence.len() { format!("{}…", &sentence[..end]) } else { sentence.into_owned() }
}
