//! One exchange, while it is open.

use std::{sync::Arc, time::Duration};

use tracer_model::{
    finding::{Outcome, Severity},
    packet::Dns,
    record::Limiter,
    time::Time,
};

use super::symptoms::{PacketSymptoms, Symptoms};
use crate::{
    backends::Attempt,
    diagnosis::Diagnosis,
    flow::{Disposition, FlowEnds, Hop},
    ids::{ExchangeClass, ExchangeId, ExchangeKind},
};

/// A shorter packet neither suggests an MTU problem nor shows that one is over.
pub(crate) const FULL_SIZE: u32 = 1200;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RequestKind {
    /// A SYN or an SCTP INIT.
    Handshake,
    /// A DNS query.
    Query,
    Ping,
    /// These TCP sequence numbers wait for their acknowledgement.
    Data {
        start: u32,
        end: u32,
    },
    /// These TCP sequence numbers never reached the node, though later ones did.
    Gap {
        start: u32,
        end: u32,
    },
    /// Bytes from a TCP client, and the first byte back. It is an exchange only once it has failed.
    Response,
    /// A packet that expects no answer. It is an exchange only because it showed a symptom.
    Single,
}

impl RequestKind {
    pub(crate) fn expects_answer(self) -> bool {
        matches!(self, Self::Handshake | Self::Query | Self::Ping)
    }
}

#[derive(Debug)]
pub(crate) struct Exchange {
    pub id: ExchangeId,
    pub request: RequestKind,
    /// The flow's ends as its last sending had them. A retry can be given another backend.
    pub ends: FlowEnds,
    pub opened: Time,
    /// When its request was first sent. That is before it opened, for the rest of data that has been
    /// acknowledged in part.
    pub first_sent: Time,
    /// How often the request was sent again, and the last time that it was sent.
    pub repeats: u32,
    pub sent: Hop,
    /// How often it was sent again since one of its packets was last dropped.
    pub(super) sendings_since_drop: u32,
    /// A routing loop has brought its request back to the node.
    pub(super) has_looped: bool,
    pub symptoms: Option<Box<Symptoms>>,
    pub question: Option<Arc<Dns>>,
    /// An answer that the same server gave the same client, to another question, at about the same time.
    pub other_answer: Option<Arc<Dns>>,
    /// A new connection to the same server has gone unanswered too.
    pub is_peer_silent: bool,
    /// The kernel skipped a probe while its request was in the node, so a drop may have gone unreported.
    pub may_lack_drop: bool,
    /// How long its connection had been idle, if that was long enough to count.
    pub pause: Option<Duration>,
    /// The qdisc with the longest delay on its path while it waited.
    pub queue: Option<Box<Limiter>>,
    /// The place of a query or a ping in the backend table.
    pub attempt: Option<Attempt>,
    /// The diagnosis that a warning about it gave.
    pub warning: Option<Box<Diagnosis>>,
    /// Its diagnosis against the node as it was before a change.
    pub before_change: Option<Box<Diagnosis>>,
}

impl Exchange {
    pub(crate) fn class(&self) -> ExchangeClass {
        let kind = match self.request {
            _ if self.pause.is_some() => ExchangeKind::AfterPause,
            RequestKind::Handshake | RequestKind::Query | RequestKind::Ping => ExchangeKind::Call,
            RequestKind::Response => ExchangeKind::Response,
            RequestKind::Data { .. } | RequestKind::Gap { .. } | RequestKind::Single => {
                ExchangeKind::Transfer(self.sent.direction)
            }
        };
        ExchangeClass::new(&self.ends, kind)
    }

    /// A new symptom is about the node as it is now, so this discards the diagnosis from before a change.
    pub(crate) fn symptoms_mut(&mut self, time: Time) -> &mut Symptoms {
        self.before_change = None;
        self.symptoms
            .get_or_insert_with(|| Box::new(Symptoms { since: time, ..Symptoms::default() }))
    }

    pub(super) fn add_symptoms(&mut self, seen: PacketSymptoms, hop: &Hop) {
        self.symptoms_mut(hop.time).add(seen, hop);
        if seen.drop {
            self.sendings_since_drop = 0;
        }
    }

    /// The dropped packet that accounts for the exchange's state. A drop does not account for a request
    /// that was sent again, got through and still had no answer.
    pub(crate) fn deciding_drop(&self) -> Option<&Hop> {
        let drop = self.symptoms.as_ref()?.drop.as_ref()?;
        // The kernel can skip the probe on `kfree_skb`, so one drop that is not reported proves nothing. Either the
        // request is seen further on than the dropped one was, or it goes without a drop a second time.
        let got_through = match self.sent.disposition {
            Disposition::Left(link) if drop.out_link != Some(link) => true,
            Disposition::Left(_) | Disposition::Local => self.sendings_since_drop > 1,
            Disposition::Dropped(_) | Disposition::Inside | Disposition::Unsent(_) => false,
        };
        let is_overtaken = got_through && drop.direction == self.sent.direction;
        if is_overtaken && self.request != RequestKind::Single { None } else { Some(drop) }
    }

    /// Gives a diagnosis its outcome. The diagnosis may have been made earlier, so it also gets the exchange's present
    /// class and times.
    pub(crate) fn conclude(&self, diagnosis: Diagnosis, outcome: Outcome) -> Diagnosis {
        let severity = match outcome {
            Outcome::Waiting(_)
            | Outcome::Delayed(_)
            | Outcome::Slowed(_)
            | Outcome::Duplicated => Severity::Warning,
            _ => Severity::Error,
        };
        let severity = severity.min(diagnosis.candidate.cause.severity_limit());
        let (class, first_seen, last_seen) = (self.class(), self.opened, self.last_seen());
        Diagnosis { class, severity, outcome, first_seen, last_seen, ..diagnosis }
    }

    pub(crate) fn last_seen(&self) -> Time {
        self.witness().time.max(self.opened)
    }

    /// The packet that a finding shows: the one that was dropped, or else the request.
    pub(crate) fn witness(&self) -> &Hop {
        self.deciding_drop().unwrap_or(&self.sent)
    }
}
