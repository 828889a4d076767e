//! Decides from an exchange's symptoms and from time-outs whether its caller was harmed.
//!
//! A warning comes as soon as harm is likely, and an error when it is certain. `docs/findings.md` gives these waits
//! to the user.

use std::time::Duration;

use tracer_model::{
    decision::Engine,
    facts::Facts,
    finding::Outcome,
    net::{Direction, Proto},
    packet::IcmpMeaning,
    record::{DEFAULT_TTL, Namespace, TRACEROUTE_TTL},
    request::RequestEnd,
    time::Time,
};

use super::{
    abort::Abort,
    state::{Exchange, RequestKind},
};
use crate::flow::{Disposition, FlowProgress};

/// The time for what follows a symptom, such as an ICMP error or a reset, to be seen too.
const GRACE: Duration = Duration::from_millis(200);
/// After a drop, TCP's quickest retransmission has had its chance by then.
pub(crate) const WARN_AFTER_DROP: Duration = Duration::from_millis(250);
/// After silence, the first retransmission of a SYN has had its chance by then.
const WARN_AFTER_SILENCE: Duration = Duration::from_millis(1100);
/// A dropped request has been sent a second time by then.
const WAIT_AFTER_DROP: Duration = Duration::from_millis(1500);
const WAIT_FOR_ACK: Duration = Duration::from_secs(2);
/// ARP or NDP, here or at a later router, has given up and sent its ICMP error by then.
const WAIT_FOR_ANSWER: Duration = Duration::from_secs(4);
/// The wait that is enough when the trace ends, or the table of exchanges is nearly full.
pub(crate) const CUT_SHORT_WAIT: Duration = Duration::from_secs(1);
/// A server that has read nothing and answered nobody for this long is not merely busy.
const WAIT_FOR_READ: Duration = Duration::from_secs(10);
/// An exchange that can no longer show harm is forgotten after this long.
const FORGET_AFTER: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Harm {
    Refused,
    Reset,
    /// A packet that nothing sends again did not arrive as it should.
    Undelivered,
    Duplicated,
    Unanswered,
    Aborted(Abort),
    /// It was answered, but late or with a failure.
    Degraded,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Assessment {
    /// It is too soon to say.
    Wait,
    Likely(Harm),
    Certain(Harm),
    /// It will never show harm.
    Harmless,
}

/// When exchanges are assessed.
#[derive(Clone, Copy)]
pub(crate) struct AssessmentTime {
    /// Every packet up to this time has been taken in.
    pub now: Time,
    /// The trace ends, so no further packet will come.
    pub is_end: bool,
    /// The trace ends, or the table of exchanges is nearly full.
    pub is_cut_short: bool,
}

impl Exchange {
    /// The harm that it comes to if nothing more happens.
    pub(crate) fn harm(&self) -> Option<Harm> {
        let is_single = self.request == RequestKind::Single;
        let proto = self.ends.original.proto;
        let Some(symptoms) = &self.symptoms else {
            return Some(if is_single { Harm::Duplicated } else { Harm::Unanswered });
        };
        let is_sent_again = proto == Proto::TCP || self.request == RequestKind::Handshake;
        let went_astray =
            symptoms.stray.is_some() && (self.request.expects_answer() || !is_sent_again);
        let is_gone = self.deciding_drop().is_some() && !is_sent_again;
        if let Some(abort) = symptoms.abort {
            Some(Harm::Aborted(abort))
        } else if symptoms.refused {
            Some(Harm::Refused)
        } else if symptoms.reset {
            Some(Harm::Reset)
        } else if went_astray || is_gone {
            Some(Harm::Undelivered)
        } else if is_single {
            None
        } else {
            Some(Harm::Unanswered)
        }
    }

    pub(crate) fn assess(
        &self,
        progress: &FlowProgress,
        facts: &Facts,
        moment: AssessmentTime,
    ) -> Assessment {
        let since = self.symptoms.as_ref().map_or(self.opened, |symptoms| symptoms.since);
        let has_waited = |limit| moment.is_end || moment.now.since(since) >= limit;
        let assessment = match self.harm() {
            None if has_waited(WAIT_FOR_ACK) => Assessment::Harmless,
            None => Assessment::Wait,
            Some(Harm::Unanswered) => self.assess_silence(progress, moment),
            Some(harm) if self.unread_since().is_some() => {
                match moment.is_end || moment.now.since(self.opened) >= WAIT_FOR_READ {
                    true => Assessment::Certain(harm),
                    false => Assessment::Likely(harm),
                }
            }
            Some(_) if self.sender_may_recover() && !has_waited(WAIT_AFTER_DROP) => {
                Assessment::Wait
            }
            // Open vSwitch's controller may have refused it, and the daemon has yet to say so.
            Some(_) if self.sent.is_in_ovs && !has_waited(WAIT_FOR_ACK) => Assessment::Wait,
            Some(harm) if has_waited(GRACE) => Assessment::Certain(harm),
            Some(_) => Assessment::Wait,
        };
        let is_traceroute = || self.is_traceroute(progress) && !self.has_default_ttl(facts);
        match assessment {
            Assessment::Certain(_) if is_traceroute() => Assessment::Harmless,
            Assessment::Likely(_) if is_traceroute() => Assessment::Wait,
            other => other,
        }
    }

    /// What certain harm meant for the caller. One lost ping in a series that is answered means nothing.
    pub(crate) fn outcome(
        &self,
        harm: Harm,
        progress: &FlowProgress,
        now: Time,
    ) -> Option<Outcome> {
        let is_one_of_many = self.request == RequestKind::Ping
            && self.symptoms.is_none()
            && progress.has_heard_since(Direction::Reply, self.opened);
        Some(match harm {
            Harm::Unanswered if is_one_of_many => return None,
            Harm::Unanswered => {
                Outcome::Unanswered { waited: now.since(self.opened), sendings: self.repeats + 1 }
            }
            Harm::Aborted(abort) if abort.is_waiting() => {
                Outcome::Unanswered { waited: now.since(self.opened), sendings: 1 }
            }
            Harm::Refused => Outcome::Refused,
            Harm::Reset | Harm::Aborted(Abort { end: RequestEnd::Reset, .. }) => Outcome::Reset,
            Harm::Aborted(Abort { end: RequestEnd::GivenUp, waited, .. }) => {
                Outcome::GivenUp(waited)
            }
            Harm::Aborted(_) => Outcome::Failed { has_recovered: false },
            Harm::Degraded => Outcome::Slowed(now.since(self.opened)),
            Harm::Undelivered => Outcome::Undelivered,
            Harm::Duplicated => Outcome::Duplicated,
        })
    }

    fn assess_silence(&self, progress: &FlowProgress, moment: AssessmentTime) -> Assessment {
        let waited = moment.now.since(self.opened);
        // With asymmetric routing the ACK may bypass this node. Only a retransmission shows that it did not come.
        if matches!(self.request, RequestKind::Data { .. }) && self.repeats == 0 {
            let limit = if moment.is_cut_short { CUT_SHORT_WAIT } else { FORGET_AFTER };
            return if waited >= limit { Assessment::Harmless } else { Assessment::Wait };
        }
        let drop = self.deciding_drop();
        let was_stopped = matches!(drop, Some(drop) if !drop.arrived());
        let limit = match self.sent.disposition {
            Disposition::Dropped(_) if moment.is_end && was_stopped && !progress.answered => {
                Duration::ZERO
            }
            _ if moment.is_cut_short => CUT_SHORT_WAIT,
            Disposition::Dropped(_) if drop.is_some() || !self.sent.arrived() => WAIT_AFTER_DROP,
            Disposition::Inside | Disposition::Unsent(_) => WAIT_FOR_ANSWER,
            // A drop that is left is the receiver's, of a duplicate.
            Disposition::Left(_) | Disposition::Dropped(_) if self.request.expects_answer() => {
                WAIT_FOR_ANSWER
            }
            Disposition::Left(_) | Disposition::Dropped(_) | Disposition::Local => WAIT_FOR_ACK,
        };
        // A server that answers a flow's later requests is there, and may only be slow with this one.
        let answers_others = matches!(self.request, RequestKind::Query | RequestKind::Ping)
            && progress.has_heard_since(Direction::Reply, self.opened);
        let warns_of_drop =
            was_stopped || (drop.is_some() && self.request == RequestKind::Handshake);
        let warn_after = if warns_of_drop { WARN_AFTER_DROP } else { WARN_AFTER_SILENCE };
        if waited >= limit {
            Assessment::Certain(Harm::Unanswered)
        } else if waited >= warn_after && !answers_others {
            Assessment::Likely(Harm::Unanswered)
        } else {
            Assessment::Wait
        }
    }

    /// Whether the sender can make up for the trouble, in which case no harm was done. It can send
    /// smaller packets once it has been told the path's MTU, and SCTP sends again what was dropped.
    pub(crate) fn sender_may_recover(&self) -> bool {
        let Some(symptoms) = &self.symptoms else { return false };
        match symptoms.icmp {
            Some(icmp) => {
                !icmp.was_dropped && matches!(icmp.error.meaning, IcmpMeaning::TooBig { .. })
            }
            None => self.request == RequestKind::Single && self.ends.original.proto == Proto::SCTP,
        }
    }

    /// Whether the sender's namespace gives every packet the TTL that this one has.
    fn has_default_ttl(&self, facts: &Facts) -> bool {
        let sender = facts.within(self.sent.in_link.map_or(Namespace::Node, Namespace::Pod));
        self.sent.tuple.dst.is_ipv4()
            && sender.and_then(|it| it.number(DEFAULT_TTL)) == Some(self.sent.ttl.into())
    }

    /// Traceroute sends each probe once with a low TTL, and expects it to run out, to meet a
    /// closed port, or to get no answer at all. A packet that loops starts high, or is seen again.
    fn is_traceroute(&self, progress: &FlowProgress) -> bool {
        let has_low_ttl = (1..=TRACEROUTE_TTL).contains(&progress.highest_ttl);
        let was_seen_once = self.repeats == 0 && !self.has_looped;
        let is_from_client =
            self.request != RequestKind::Response && self.sent.direction == Direction::Original;
        if !(has_low_ttl && was_seen_once && is_from_client) {
            return false;
        }
        let witness = self.witness();
        let is_reset =
            matches!(&self.symptoms, Some(symptoms) if symptoms.refused && symptoms.icmp.is_none());
        match witness.packet_drop() {
            _ if is_reset => false,
            Some(drop) if drop.at_receiver => true,
            Some(drop) => {
                witness.ttl <= 1
                    && matches!(drop.decision.engine, Engine::Routing | Engine::Unknown)
            }
            None => true,
        }
    }
}
