//! What the daemons have said, and what they are yet to be asked.

use std::{sync::Arc, time::Duration};

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_model::{
    bounded_map::BoundedMap,
    net::Endpoint,
    record::{Fact, LoadBalancer, OvsVerdict},
    time::Time,
};

use super::{
    flow_key::{Pass, Question, Topic},
    worker::{Asker, Job, Reply},
};
use crate::collector::Stream;

/// An answer holds for the packets of this long after it.
const ANSWER_HOLDS: Duration = Duration::from_secs(1);
/// When there are more questions than may be asked, an older answer has to do.
const OLD_ANSWER_HOLDS: Duration = Duration::from_secs(30);
const PING_EVERY: Duration = Duration::from_millis(500);
const LIST_BALANCERS_EVERY: Duration = Duration::from_secs(10);

pub(super) enum Answer {
    Pending,
    /// The flows send the packet on, or there is no asking.
    None,
    Verdict(Arc<OvsVerdict>),
}

pub(super) struct Oracle {
    asker: Asker,
    answers: BoundedMap<Topic, (Time, Option<Arc<OvsVerdict>>), 1024>,
    asked: FxHashSet<Topic>,
    pinged: Time,
    load_balancers: FxHashMap<Endpoint, LoadBalancer>,
    listed: Time,
    /// The translated addresses that no load balancer is known for.
    unnamed: FxHashSet<Endpoint>,
}

impl Oracle {
    pub(super) fn start(time: Time) -> Self {
        let asker = Asker::start();
        asker.submit(Job::LoadBalancers);
        let (answers, asked, pinged, load_balancers, unnamed) = Default::default();
        Self { asker, answers, asked, pinged, load_balancers, listed: time, unnamed }
    }

    pub(super) fn is_waiting(&self) -> bool {
        !self.asked.is_empty()
    }

    /// Takes in the replies that have come, and waits this long for the first.
    pub(super) fn listen(&mut self, time: Time, mut patience: Duration, stream: &mut Stream) {
        while let Some(reply) = self.asker.next(std::mem::take(&mut patience)) {
            match reply {
                Reply::State(state) => stream.fact(time, Fact::Ovs(state)),
                Reply::Traced(topic, verdict) => {
                    self.asked.remove(&topic);
                    self.answers.insert(topic, (time, verdict));
                }
                Reply::LoadBalancers(all) => {
                    self.load_balancers = all.into_iter().map(|it| (it.address, it)).collect();
                    for known in self.unnamed.drain().filter_map(|it| self.load_balancers.get(&it))
                    {
                        stream.fact(time, Fact::LoadBalancer(known.clone()));
                    }
                }
            }
        }
    }

    /// Asks, unless it has or knows the answer.
    pub(super) fn answer(&mut self, pass: &Pass, stream: &Stream) -> Answer {
        let (topic, at) = (pass.topic(), &pass.observation.context);
        let known = self.answers.peek(&topic).map(|(then, verdict)| {
            (at.time.since(*then), verdict.clone().map_or(Answer::None, Answer::Verdict))
        });
        let known = match known {
            Some((age, answer)) if age < ANSWER_HOLDS => return answer,
            _ if self.asked.contains(&topic) => return Answer::Pending,
            other => other,
        };
        let (Some(link), Some(key)) = (at.link, pass.key()) else { return Answer::None };
        let question =
            Question { topic: topic.clone(), port: stream.facts.link_name(link).into_owned(), key };
        if self.asker.submit(Job::Trace(Box::new(question))) {
            self.asked.insert(topic);
            return Answer::Pending;
        }
        known
            .filter(|(age, _)| *age < OLD_ANSWER_HOLDS)
            .map_or(Answer::Pending, |(_, answer)| answer)
    }

    pub(super) fn ping(&mut self, time: Time) {
        if time.since(self.pinged) >= PING_EVERY && self.asker.submit(Job::Ping) {
            self.pinged = time;
        }
    }

    /// Puts the load balancer with this address into the stream, now or once it is known.
    pub(super) fn name(&mut self, address: Endpoint, time: Time, stream: &mut Stream) {
        if let Some(known) = self.load_balancers.get(&address) {
            if stream.facts.load_balancer(address) != Some(known) {
                stream.fact(time, Fact::LoadBalancer(known.clone()));
            }
            return;
        }
        self.unnamed.insert(address);
        if time.since(self.listed) >= LIST_BALANCERS_EVERY && self.asker.submit(Job::LoadBalancers)
        {
            self.listed = time;
        }
    }
}
