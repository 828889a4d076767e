//! The socket layer: `connect()` calls, listening sockets, and the inside of pods' network
//! namespaces.
//!
//! Only calls have probes, in `call`. The rest is read on demand, by a thread that enters the
//! namespace with `setns`, so a healthy pod costs next to nothing. `scheduler` decides when a
//! namespace is inspected, and `namespace` finds and opens it. `table` reads its sockets,
//! `process` their owners, `cpu` whether those are throttled, and `pod_netns` its routes and netfilter rules. `refusals` looks through all
//! namespaces for what can fail a call unseen.

mod call;
mod connections;
mod cpu;
mod namespace;
mod pod_netns;
mod process;
mod refusals;
mod scheduler;
mod table;

use std::{sync::Arc, time::Duration};

use anyhow::Result;
pub(crate) use call::{CALL_RESULT, HOOK_RESULT, ROUTE_LOOKUPS, TRACEPOINTS};
pub(crate) use connections::ConnectionLister;
use cpu::ThrottlingSampler;
pub(crate) use namespace::{NetnsResolver, OpenNetns, is_gone};
use process::SocketOwners;
pub(crate) use refusals::RefusalScanner;
use scheduler::{Inspection, InspectionScheduler};
pub(crate) use table::listeners;
use tracer_kube::Cluster;
use tracer_model::{
    bounded_map::BoundedMap,
    decision::Engine,
    facts::Facts,
    net::{IfIndex, Tuple},
    record::{Call, CallState, Fact, Namespace, Observation, Point, Record},
    rule::Explanation,
    time::Time,
};

use crate::{
    collector::{Collector, Decoded, Notify, RecordSink},
    event::{RawEvent, without_client_port},
    probe::{KernelSupport, ProgramNames},
    throttle::TimeBudget,
};

/// How long the rule that dropped a packet in a pod is reused for later packets between the same
/// addresses and to the same server port.
const DROP_RULE_TTL: Duration = Duration::from_secs(1);
const MAX_DROP_RULES: usize = 1024;

pub(crate) struct SocketCollector {
    cluster: Cluster,
    scheduler: InspectionScheduler,
    namespaces: NetnsResolver,
    owners: SocketOwners,
    throttling: ThrottlingSampler,
    programs: ProgramNames,
    has_sock_diag: bool,
    drop_rules: BoundedMap<(IfIndex, Tuple), (Time, Option<Explanation>), MAX_DROP_RULES>,
    budget: TimeBudget,
    /// `None` once the user has been told that a namespace could not be read. That is said only
    /// once.
    notify: Option<Notify>,
}

impl SocketCollector {
    pub(crate) fn new(cluster: Cluster, support: &KernelSupport, notify: Notify) -> Self {
        Self {
            cluster,
            scheduler: InspectionScheduler::default(),
            namespaces: NetnsResolver::default(),
            owners: SocketOwners::default(),
            throttling: ThrottlingSampler::default(),
            programs: ProgramNames::default(),
            has_sock_diag: support.has_sock_diag,
            drop_rules: BoundedMap::default(),
            budget: TimeBudget::default(),
            notify: Some(notify),
        }
    }

    /// Runs the inspections that are due, as far as the time budget allows.
    fn run_due_inspections(&mut self, time: Time, sink: &mut RecordSink) {
        while let Some(start) = self.budget.begin()
            && let Some(inspection) = self.scheduler.next_due(time)
        {
            match self.inspect(&inspection, time, &sink.facts) {
                Ok(facts) => sink.extend(time, facts),
                Err(error) => self.report_failure(inspection.namespace, &error, &sink.facts),
            }
            self.budget.end(start);
        }
    }

    fn inspect(&mut self, inspection: &Inspection, time: Time, facts: &Facts) -> Result<Vec<Fact>> {
        let netns = self.namespaces.open(inspection.namespace, facts)?;
        let has_diag = self.has_sock_diag || table::are_modules_loaded();
        let (mut table, pod_netns) = netns.run(|| {
            let pod_netns = match (inspection.namespace, &inspection.redirect_queries) {
                (Namespace::Pod(pod), Some(asked)) => {
                    Some(pod_netns::read(pod, netns.own_link, asked)?)
                }
                _ => None,
            };
            let Inspection { namespace, with_connections, ref overdue, .. } = *inspection;
            let table = table::read(namespace, has_diag, with_connections, overdue)?;
            Ok((table, pod_netns))
        })?;
        self.owners.name(&mut table, &netns, &self.cluster);
        self.throttling.begin(&table.sockets, time);
        let sockets = Fact::Sockets(table.sockets);
        Ok([sockets].into_iter().chain(pod_netns.map(Fact::PodNetns)).collect())
    }

    /// The netfilter rule in a pod's namespace that dropped this packet. Once the time budget is
    /// spent, an expired result is used if there is one.
    fn rule_in_pod(
        &mut self,
        pod: IfIndex,
        observation: &Observation,
        facts: &Facts,
    ) -> Option<Explanation> {
        let time = observation.context.time;
        let key = (pod, without_client_port(observation.headers.tuple));
        let known = self.drop_rules.peek(&key);
        let is_fresh = matches!(known, Some((then, _)) if time.since(*then) < DROP_RULE_TTL);
        let Some(start) = self.budget.begin().filter(|_| !is_fresh) else {
            return known?.1.clone();
        };
        let read = self.namespaces.open(Namespace::Pod(pod), facts);
        let rule =
            read.and_then(|it| it.run(|| pod_netns::dropping_rule(it.own_link, observation)));
        let rule = rule.unwrap_or_else(|error| {
            self.report_failure(Namespace::Pod(pod), &error, facts);
            None
        });
        self.budget.end(start);
        self.drop_rules.insert(key, (time, rule.clone()));
        rule
    }

    fn report_failure(&mut self, namespace: Namespace, error: &anyhow::Error, facts: &Facts) {
        let place = match namespace.pod().map(|link| (facts.link(link), link)) {
            Some((Some(link), index)) if !is_gone(index) => {
                format!("the pod behind {}", link.name)
            }
            // The pod has been deleted, which is no failure.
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

impl Collector for SocketCollector {
    fn decode(&mut self, event: &RawEvent, _: &Facts) -> Option<Decoded> {
        let call = call::decode(event, &self.cluster, &mut self.programs)?;
        Some(Decoded::Record(Box::new(Record::Call(call))))
    }

    fn packet(&mut self, observation: &mut Observation, sink: &mut RecordSink) {
        self.scheduler.packet(observation, &sink.facts);
        let (Point::Drop(dropped), Some(pod)) =
            (&observation.context.point, observation.context.link)
        else {
            return;
        };
        if dropped.in_pod && dropped.engine() == Engine::Netfilter {
            let rule = self.rule_in_pod(pod, observation, &sink.facts);
            if let Point::Drop(dropped) = &mut observation.context.point {
                Arc::make_mut(dropped).rule = rule;
            }
        }
    }

    fn call(&mut self, call: &Call, sink: &mut RecordSink) {
        self.scheduler.call(call);
        // The analysis diagnoses a call as soon as it ends, so the facts cannot wait for the next
        // tick.
        if call.state != CallState::Begun {
            self.run_due_inspections(call.time, sink);
        }
    }

    fn tick(&mut self, time: Time, sink: &mut RecordSink) {
        sink.extend(time, self.throttling.tick(time).into_iter().map(Fact::CpuThrottling));
        self.scheduler.tick(time, &sink.facts);
        self.run_due_inspections(time, sink);
    }
}
