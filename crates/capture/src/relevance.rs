//! Which records belong to some flows, and which facts those need.

use std::{net::IpAddr, ops::RangeInclusive};

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_intent::dns::{ServiceQuery, cluster_dns_names};
use tracer_model::{
    cluster::ClusterFact,
    net::{Endpoint, IfIndex, Tuple},
    packet::{Dns, Rcode},
    record::{Call, CallState, Fact, Observation, Record, SkbId, Tracking},
    snapshot::Snapshot,
    time::Time,
};

/// The calls that can wait for their first packet.
const MAX_BEGUN: usize = 512;

/// What an excerpt is to hold.
#[derive(Clone, Debug, Default)]
pub struct ExcerptFilter {
    /// The flows that have had any of these tuples, each the same for both directions.
    pub tuples: FxHashSet<Tuple>,
    /// All flows to these addresses too.
    pub servers: Vec<IpAddr>,
    /// It begins no later than this, for a finding that has no packet.
    pub since: Option<Time>,
    /// Nothing from outside these times is wanted.
    pub within: Option<RangeInclusive<Time>>,
    /// The excerpt goes on after its last packet. That nothing arrived here is evidence when another node's
    /// trace shows that something was sent.
    pub keeps_silence: bool,
}

pub(crate) struct Relevance<'a> {
    wanted: &'a ExcerptFilter,
    /// The tuples that the wanted packets have turned out to have.
    tuples: FxHashSet<Tuple>,
    /// The skbs whose latest packet was chosen.
    skbs: FxHashSet<SkbId>,
    endpoints: FxHashSet<Endpoint>,
    addresses: FxHashSet<IpAddr>,
    links: FxHashSet<IfIndex>,
    /// The addresses that pods of each namespace have had.
    namespaces: FxHashMap<String, FxHashSet<IpAddr>>,
    /// The names that the wanted lookups did not find, by the services that they ask for.
    missed_names: FxHashSet<ServiceQuery>,
    /// Whether each record so far is wanted.
    pub chosen: Vec<bool>,
    /// The calls that wait for their first packet, each with its index among the records.
    begun: Vec<(usize, Call)>,
}

impl<'a> Relevance<'a> {
    pub(crate) fn new(wanted: &'a ExcerptFilter) -> Self {
        let (tuples, skbs, endpoints, addresses, links, namespaces, missed_names, chosen, begun) =
            Default::default();
        Self {
            wanted,
            tuples,
            skbs,
            endpoints,
            addresses,
            links,
            namespaces,
            missed_names,
            chosen,
            begun,
        }
    }

    /// Notes whether the next record is wanted. Give it all of them before calling [`Self::needs`].
    ///
    /// A call that has just begun has no port yet. It goes with the packet that the analysis will take for its
    /// first, since a call with no packet would be a fault of its own.
    pub(crate) fn see(&mut self, record: &Record) {
        let is_in_time = self.is_in_time(record.time());
        let (is_chosen, claimed) = match record {
            Record::Observation(observation) => {
                let first = observation.as_first_packet();
                let claimed =
                    first.and_then(|it| self.begun.iter().rposition(|(_, call)| call.has_sent(it)));
                (is_in_time && self.chooses_packet(observation), claimed)
            }
            Record::NatChoice(choice) => (is_in_time && self.has(choice.original), None),
            Record::FailedRequest(failure) => (is_in_time && self.has(failure.tuple), None),
            Record::SamplingEnd(end) => (is_in_time && self.has(end.tuple), None),
            // A finding that has no flow is wanted by its time, and may be about these.
            Record::Neighbour(packet)
                if is_in_time && self.wanted.since.is_some_and(|since| packet.time >= since) =>
            {
                self.add_endpoints(packet.tuple());
                (true, None)
            }
            Record::Call(call) if call.state == CallState::Begun => {
                if self.begun.len() >= MAX_BEGUN {
                    self.begun.remove(0);
                }
                self.begun.push((self.chosen.len(), call.clone()));
                (is_in_time && self.chooses_call(call), None)
            }
            Record::Call(call) => (
                is_in_time && self.chooses_call(call),
                self.begun.iter().rposition(|(_, it)| it.socket == call.socket),
            ),
            Record::Fact(_, Fact::Cluster(ClusterFact::Pod(pod))) => {
                self.namespaces
                    .entry(pod.name.namespace.clone())
                    .or_default()
                    .extend(&pod.addresses);
                (false, None)
            }
            _ => (false, None),
        };
        if let Some((index, call)) = claimed.map(|it| self.begun.remove(it)) {
            self.chosen[index] =
                is_chosen || (self.chosen[index] && matches!(record, Record::Call(_)));
            if is_chosen {
                self.add_call(&call);
            }
        }
        self.chosen.push(is_chosen);
    }

    pub(crate) fn is_in_time(&self, time: Time) -> bool {
        self.wanted.within.as_ref().is_none_or(|times| times.contains(&time))
    }

    fn chooses_call(&mut self, call: &Call) -> bool {
        let is_chosen = self.has(call.tuple);
        if is_chosen {
            self.add_call(call);
        }
        is_chosen
    }

    /// Keeps only the facts that name the call's endpoints. A call with no source port yet stands for no flow.
    fn add_call(&mut self, call: &Call) {
        self.links.extend(call.namespace.pod());
        self.add_endpoints(call.tuple);
        self.add_endpoints(call.asked());
    }

    /// The node's own interfaces, routes and sysctls are always needed. What it knows of other pods is not.
    pub(crate) fn needs(&self, fact: &Fact) -> bool {
        let has_address = |address: &IpAddr| self.addresses.contains(address);
        match fact {
            Fact::Sockets(sockets) => {
                !matches!(sockets.namespace.pod(), Some(pod) if !self.links.contains(&pod))
            }
            Fact::Connections(_) => false,
            Fact::PodNetns(pod_netns) => self.links.contains(&pod_netns.pod),
            Fact::VirtualService(service) => self.endpoints.contains(&service.address),
            Fact::PodsRoutableFrom(address) | Fact::Cluster(ClusterFact::NoPodAt(address)) => {
                has_address(address)
            }
            Fact::CpuThrottling(it) => {
                it.namespace.pod().is_some_and(|pod| self.links.contains(&pod))
            }
            Fact::Cluster(ClusterFact::NamespacePolicies(it)) => {
                self.namespaces.get(&it.namespace).is_some_and(|all| all.iter().any(has_address))
            }
            Fact::Cluster(ClusterFact::Pod(pod)) => {
                pod.addresses.iter().any(has_address) || tracer_intent::is_agent(pod)
            }
            Fact::Cluster(ClusterFact::Service(service)) => {
                let has_port = |port| self.endpoints.iter().any(|end| end.port == port);
                service.addresses.iter().any(has_address)
                    || service.endpoints.iter().any(|it| has_address(&it.address))
                    || service.ports.iter().filter_map(|it| it.node_port).any(has_port)
                    || (has_port(Dns::PORT) && cluster_dns_names().contains(&service.name))
                    || self
                        .missed_names
                        .iter()
                        .any(|it| it.nearest([service].into_iter()).is_some())
            }
            _ => true,
        }
    }

    /// Whether it was taken for one of the wanted flows, or for no flow in particular.
    pub(crate) fn needs_snapshot(&self, snapshot: &Snapshot) -> bool {
        let is_wanted = |call: &Tuple| {
            self.endpoints.contains(&call.destination()) || self.endpoints.contains(&call.source())
        };
        snapshot.calls.is_empty() || snapshot.calls.iter().any(is_wanted)
    }

    fn chooses_packet(&mut self, observation: &Observation) -> bool {
        let Observation { context, headers, .. } = observation;
        let entry = match &context.tracking {
            Tracking::Ovs { entry, .. } if headers.tunnel.is_none() => Some(entry),
            _ => observation.flow_entry(),
        };
        let tuples = [Some(headers.flow()), entry.map(|it| it.original), entry.map(|it| it.reply)];
        // The bytes of a packet that IPsec has encrypted say nothing of its flow.
        let is_encrypted = context.esp.is_some() && self.skbs.contains(&context.skb);
        let is_fragment = headers.fragment.is_later()
            && [headers.tuple.src, headers.tuple.dst].iter().all(|it| self.addresses.contains(it));
        let is_own = tuples.into_iter().flatten().any(|tuple| self.has(tuple));
        if is_own {
            tuples.into_iter().flatten().for_each(|tuple| self.add(tuple));
        } else if !is_encrypted && !is_fragment {
            self.skbs.remove(&context.skb);
            return false;
        }
        let missed = headers.dns(&observation.bytes).filter(|it| it.rcode == Some(Rcode::NXDOMAIN));
        self.missed_names.extend(missed.and_then(|it| ServiceQuery::of(&it.name, None)));
        self.skbs.insert(context.skb);
        self.links.extend([context.link, context.in_link].into_iter().flatten());
        true
    }

    fn has(&self, tuple: Tuple) -> bool {
        [&self.wanted.tuples, &self.tuples]
            .iter()
            .any(|known| known.contains(&tuple.either_direction()))
            || [tuple.src, tuple.dst].iter().any(|end| self.wanted.servers.contains(end))
    }

    fn add(&mut self, tuple: Tuple) {
        if self.tuples.insert(tuple.either_direction()) {
            self.add_endpoints(tuple);
        }
    }

    fn add_endpoints(&mut self, tuple: Tuple) {
        self.endpoints.extend([tuple.source(), tuple.destination()]);
        self.addresses.extend([tuple.src, tuple.dst]);
    }
}
