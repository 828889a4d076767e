//! Whether a flow has come to harm, as time passes.

use std::time::Duration;

use tracer_model::{net::Proto, time::Time};

use super::{Awaited, Direction, Fate, Progress, Trip, Wait};

/// Time for what follows a drop, such as an ICMP error or a reset, to be seen too.
const GRACE: Duration = Duration::from_millis(250);
/// How long a flow waits before its silence is judged: as the trace ends; when a packet was dropped,
/// which leaves time for one retransmission; when nothing was; and when a packet may be waiting for a
/// neighbour, here or further on, which leaves time for discovery to give up and say so.
const WAIT_AT_END: Duration = Duration::from_secs(1);
const WAIT_AFTER_DROP: Duration = Duration::from_millis(1500);
const WAIT: Duration = Duration::from_secs(2);
const WAIT_FOR_NEIGHBOUR: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Harm {
    Refused,
    /// What was sent in this direction went unanswered.
    Stalled(Direction),
    /// A packet that nothing sends again did not arrive as it should.
    Lost,
    /// An open connection was reset.
    Broken,
    Delayed,
    Duplicated,
}

impl Progress {
    /// The harm that the flow has come to by now, if that is settled. Trouble that has passed without
    /// harm is forgotten.
    pub fn harm(&mut self, now: Time, ending: bool) -> Option<Harm> {
        let aged = |since: Time, limit| ending || now.since(since) >= limit;
        if let Some(trouble) = self.trouble.as_ref().filter(|trouble| aged(trouble.since, GRACE)) {
            let unrepeated = |trip: &Trip| trip.tuple.proto != Proto::TCP;
            let strayed = trouble.stray.as_ref().is_some_and(|stray| {
                self.awaits_answer()
                    || (unrepeated(stray) && self.heard(Direction::Reply) < Some(stray.time))
            });
            let harm = match trouble {
                _ if trouble.refusal.is_some() => Some(Harm::Refused),
                _ if trouble.reset => Some(Harm::Broken),
                _ if strayed || trouble.loss.as_ref().is_some_and(unrepeated) => Some(Harm::Lost),
                _ if trouble.delay.is_some() && trouble.loss.is_some() => Some(Harm::Delayed),
                _ if trouble.duplicate.is_some() => Some(Harm::Duplicated),
                _ => None,
            };
            if harm.is_some() {
                return harm;
            }
        }
        let stalled = [Direction::Original, Direction::Reply]
            .into_iter()
            .find(|&direction| self.wait(direction).is_some_and(|w| self.is_over(w, now, ending)));
        if self.waits.iter().all(Option::is_none) {
            self.trouble.take_if(|trouble| now.since(trouble.since) > WAIT);
        }
        stalled.map(Harm::Stalled)
    }

    fn is_over(&self, wait: &Wait, now: Time, ending: bool) -> bool {
        let dropped = wait.trip.loss().is_some() && !wait.trip.arrived();
        let limit = match wait.trip.fate {
            _ if ending && dropped && !self.answered => return true,
            _ if ending => WAIT_AT_END,
            Fate::Dropped(_) => WAIT_AFTER_DROP,
            Fate::Inside => WAIT_FOR_NEIGHBOUR,
            Fate::Left(_) if wait.awaited == Awaited::Answer => WAIT_FOR_NEIGHBOUR,
            Fate::Left(_) | Fate::Local => WAIT,
        };
        // An acknowledgement may have taken another way. A retransmission shows that it did not come.
        let proven = wait.repeats > 0 || !matches!(wait.awaited, Awaited::Ack { .. });
        proven && now.since(wait.since) >= limit
    }
}
