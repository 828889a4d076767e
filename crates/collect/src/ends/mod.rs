//! The two ends of a connection: programs' calls, the sockets that listen, and the inside of pods.
//!
//! Only calls have probes. The rest is read from a namespace when its packets give a reason to: `agenda`
//! decides when, `namespace` finds and enters it, and `sockets`, `process` and `pod_netns` do the reading.

mod call;
mod namespace;
mod pod_netns;
mod process;
mod scheduler;
mod sockets;

use std::{sync::Arc, time::Duration};

use anyhow::Result;
pub(crate) use call::{CALL_RESULT, HOOK_RESULT, ROUTE_LOOKUPS, TRACEPOINTS};
pub(crate) use namespace::{Namespaces, is_gone};
use process::Owners;
use rustc_hash::FxHashMap;
use scheduler::{Agenda, Look};
use tracer_kube::Cluster;
use tracer_model::{
    decision::Engine,
    facts::Facts,
    net::{IfIndex, Tuple},
    record::{Call, CallState, Fact, Namespace, Observation, Point, Record},
    rule::Explanation,
    time::Time,
};

use crate::{
    collector::{Collector, Decoded, Notify, Stream},
    event::RawEvent,
    probe::{Abilities, ProgramNames},
    throttle::Budget,
};

/// Drops of like packets in one pod share their explanation for this long.
const EXPLAINED_FOR: Duration = Duration::from_secs(1);
const MAX_EXPLAINED: usize = 1024;

pub(crate) struct Ends {
    cluster: Cluster,
    agenda: Agenda,
    namespaces: Namespaces,
    owners: Owners,
    programs: ProgramNames,
    has_sock_diag: bool,
    explained: FxHashMap<(IfIndex, Tuple), (Time, Option<Explanation>)>,
    budget: Budget,
    /// Taken when the user has been told that a pod could not be read.
    notify: Option<Notify>,
}

impl Ends {
    pub(crate) fn new(cluster: Cluster, abilities: &Abilities, notify: Notify) -> Self {
        Self {
            cluster,
            agenda: Agenda::default(),
            namespaces: Namespaces::default(),
            owners: Owners::default(),
            programs: ProgramNames::default(),
            has_sock_diag: abilities.has_sock_diag,
            explained: FxHashMap::default(),
            budget: Budget::default(),
            notify: Some(notify),
        }
    }

    /// Takes the looks that are due, as far as the budget allows.
    fn take_looks(&mut self, time: Time, stream: &mut Stream) {
        while let Some(start) = self.budget.begin()
            && let Some(look) = self.agenda.next_due(time)
        {
            match self.look(&look, &stream.facts) {
                Ok(facts) => facts.into_iter().for_each(|fact| stream.fact(time, fact)),
                Err(error) => self.complain(look.namespace, &error, &stream.facts),
            }
            self.budget.end(start);
        }
    }

    fn look(&mut self, look: &Look, facts: &Facts) -> Result<Vec<Fact>> {
        let entered = self.namespaces.open(look.namespace, facts)?;
        let has_diag = self.has_sock_diag || sockets::are_modules_loaded();
        let (mut table, pod_netns) = entered.run(|| {
            let pod_netns = match (look.namespace, &look.questions) {
                (Namespace::Pod(pod), Some(asked)) => {
                    Some(pod_netns::read(pod, entered.own_link, asked)?)
                }
                _ => None,
            };
            Ok((sockets::read(look.namespace, has_diag, look.is_thorough)?, pod_netns))
        })?;
        self.owners.name(&mut table, &entered, &self.cluster);
        Ok([Fact::Sockets(table.sockets)]
            .into_iter()
            .chain(pod_netns.map(Fact::PodNetns))
            .collect())
    }

    fn rule_in_pod(
        &mut self,
        pod: IfIndex,
        observation: &Observation,
        facts: &Facts,
    ) -> Option<Explanation> {
        let (time, tuple) = (observation.context.time, observation.headers.tuple);
        // The client's port is the higher one, and another for each connection.
        let key = match tuple.sport > tuple.dport {
            true => (pod, Tuple { sport: 0, ..tuple }),
            false => (pod, Tuple { dport: 0, ..tuple }),
        };
        let known = self.explained.get(&key);
        let is_fresh = matches!(known, Some((then, _)) if time.since(*then) < EXPLAINED_FOR);
        let Some(start) = self.budget.begin().filter(|_| !is_fresh) else {
            return known?.1.clone();
        };
        let read = self.namespaces.open(Namespace::Pod(pod), facts);
        let rule =
            read.and_then(|it| it.run(|| pod_netns::dropping_rule(it.own_link, observation)));
        let rule = rule.unwrap_or_else(|error| {
            self.complain(Namespace::Pod(pod), &error, facts);
            None
        });
        self.budget.end(start);
        if self.explained.len() >= MAX_EXPLAINED {
            self.explained.clear();
        }
        self.explained.insert(key, (time, rule.clone()));
        rule
    }

    fn complain(&mut self, namespace: Namespace, error: &anyhow::Error, facts: &Facts) {
        let place = match namespace.pod().map(|link| (facts.link(link), link)) {
            Some((Some(link), index)) if !is_gone(index) => {
                format!("the pod behind {}", link.name)
            }
            Some(_) => return,
            None => "the node".to_owned(),
        };
        if let Some(notify) = self.notify.take() {
            notify(format!(
                "Cannot read the sockets and rules of {place}, so findings there say less: {error:#}."
            ));
        }
    }
}

impl Collector for Ends {
    fn decode(&mut self, event: &RawEvent, _: &Facts) -> Option<Decoded> {
        if !call::is_call(event.source) {
            return None;
        }
        Some(match call::decode(event, &self.cluster, &mut self.programs) {
            Some(call) => Decoded::Record(Box::new(Record::Call(call))),
            None => Decoded::Nothing,
        })
    }

    fn packet(&mut self, observation: &mut Observation, stream: &mut Stream) {
        self.agenda.packet(observation, &stream.facts);
        let (Point::Drop(dropped), Some(pod)) =
            (&observation.context.point, observation.context.link)
        else {
            return;
        };
        if dropped.in_pod && dropped.engine() == Engine::Netfilter {
            let rule = self.rule_in_pod(pod, observation, &stream.facts);
            if let Point::Drop(dropped) = &mut observation.context.point {
                Arc::make_mut(dropped).rule = rule;
            }
        }
    }

    fn call(&mut self, call: &Call, stream: &mut Stream) {
        self.agenda.call(call);
        // The analysis acts on the end of a call at once, so it cannot wait for the next tick.
        if call.state != CallState::Begun {
            self.take_looks(call.time, stream);
        }
    }

    fn tick(&mut self, time: Time, stream: &mut Stream) {
        self.agenda.tick(time, &stream.facts);
        self.take_looks(time, stream);
    }
}
