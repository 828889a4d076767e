//! Kubernetes' names for the ends of each flow.

use std::time::Duration;

use rustc_hash::FxHashSet;
use tracer_kube::Cluster;
use tracer_model::{
    bounded_map::BoundedMap,
    net::Endpoint,
    record::{Call, Fact, Observation},
    time::Time,
};

use crate::collector::{Collector, Stream};

/// New flows share the names of an address for this long. A service's facts can be large.
const NAMED_FOR: Duration = Duration::from_millis(50);

pub(crate) struct NameCollector {
    cluster: Cluster,
    /// The addresses that have been named lately, and since when.
    named: FxHashSet<Endpoint>,
    since: Time,
    fetched: BoundedMap<Endpoint, (), 256>,
}

impl NameCollector {
    pub(crate) fn new(cluster: Cluster) -> Self {
        Self {
            cluster,
            named: FxHashSet::default(),
            since: Time::default(),
            fetched: BoundedMap::default(),
        }
    }
}

impl Collector for NameCollector {
    fn flows_may_have_changed(&mut self) {
        self.named.clear();
    }

    fn new_flow(&mut self, observation: &mut Observation, stream: &mut Stream) {
        self.name(observation.context.time, observation.endpoints(), stream);
    }

    /// A watch asks the API server only about what comes to harm, and a drop's finding comes soon.
    fn explain_drop(&mut self, observation: &mut Observation, _: &mut Stream) {
        let Some(entry) = observation.flow_entry() else { return };
        let destination = entry.original.destination();
        if self.fetched.get(&destination).is_none() {
            self.fetched.insert(destination, ());
            self.cluster.fetch_about(destination.socket(), destination.proto.0);
        }
    }

    fn call(&mut self, call: &Call, stream: &mut Stream) {
        self.name(
            call.time,
            [call.tuple.source(), call.tuple.destination(), call.asked().destination()].into_iter(),
            stream,
        );
    }
}

impl NameCollector {
    fn name(&mut self, time: Time, endpoints: impl Iterator<Item = Endpoint>, stream: &mut Stream) {
        if time.since(self.since) >= NAMED_FOR {
            self.named.clear();
            self.since = time;
        }
        for endpoint in endpoints.filter(|endpoint| self.named.insert(*endpoint)) {
            for fact in self.cluster.facts_about(endpoint.socket(), endpoint.proto.0) {
                stream.fact(time, Fact::Cluster(fact));
            }
        }
    }
}
