//! Emits the Kubernetes objects, such as pods and Services, that own the addresses of each new
//! flow.

use std::time::Duration;

use rustc_hash::FxHashSet;
use tracer_intent::dns::ServiceQuery;
use tracer_kube::Cluster;
use tracer_model::{
    bounded_map::BoundedMap,
    net::Endpoint,
    packet::{Dns, Rcode},
    record::{Call, Fact, Observation, Point},
    time::Time,
};

use crate::{
    collector::{Collector, RecordSink},
    throttle::TimeBudget,
};

/// An address is looked up once in this time, however many flows use it. A Service's facts can be
/// large.
const NAMED_FOR: Duration = Duration::from_millis(50);

pub(crate) struct NameCollector {
    cluster: Cluster,
    /// The addresses that have been looked up since `since`.
    named: FxHashSet<Endpoint>,
    since: Time,
    /// The addresses that the API server has been queried about after a drop.
    fetched: BoundedMap<Endpoint, (), 256>,
    name_searches: TimeBudget,
}

impl NameCollector {
    pub(crate) fn new(cluster: Cluster) -> Self {
        Self {
            cluster,
            named: FxHashSet::default(),
            since: Time::default(),
            fetched: BoundedMap::default(),
            name_searches: TimeBudget::default(),
        }
    }

    /// Called after any `refresh` has returned true.
    pub(crate) fn forget(&mut self) {
        self.named.clear();
    }

    fn name(
        &mut self,
        time: Time,
        endpoints: impl Iterator<Item = Endpoint>,
        sink: &mut RecordSink,
    ) {
        if time.since(self.since) >= NAMED_FOR {
            self.named.clear();
            self.since = time;
        }
        for endpoint in endpoints.filter(|endpoint| self.named.insert(*endpoint)) {
            let facts = self.cluster.facts_about(endpoint.socket(), endpoint.proto.0);
            sink.extend(time, facts.into_iter().map(Fact::Cluster));
            if endpoint.port == Dns::PORT && sink.facts.name(endpoint).is_none() {
                self.cluster.follow_cluster_dns();
            }
        }
    }
}

impl Collector for NameCollector {
    fn new_flow(&mut self, observation: &mut Observation, sink: &mut RecordSink) {
        self.name(observation.context.time, observation.endpoints(), sink);
    }

    /// A name that is not found may be a slip for that of a service, which no packet is then sent to.
    fn packet(
        &mut self,
        Observation { context, headers, bytes, .. }: &mut Observation,
        _: &mut RecordSink,
    ) {
        if headers.tuple.sport == Dns::PORT
            && matches!(context.point, Point::Ingress | Point::Egress)
            && let Some(answer) = headers.dns(bytes).filter(|it| it.rcode == Some(Rcode::NXDOMAIN))
            && let Some(query) =
                ServiceQuery::of(&answer.name, None).filter(|_| answer.kind.is_address())
            && let Some(start) = self.name_searches.begin()
        {
            self.cluster.follow_service_like(query);
            self.name_searches.end(start);
        }
    }

    /// In watch mode the API server is queried only about addresses whose traffic fails. The
    /// finding for a drop follows quickly, so the query starts now.
    fn explain_drop(&mut self, observation: &mut Observation, _: &mut RecordSink) {
        let Some(entry) = observation.flow_entry() else { return };
        let destination = entry.original.destination();
        if self.fetched.get(&destination).is_none() {
            self.fetched.insert(destination, ());
            self.cluster.fetch_about(destination.socket(), destination.proto.0);
        }
    }

    fn call(&mut self, call: &Call, sink: &mut RecordSink) {
        let ends = [call.tuple.source(), call.tuple.destination(), call.asked().destination()];
        self.name(call.time, ends.into_iter(), sink);
    }
}
