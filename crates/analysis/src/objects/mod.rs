//! Holds what one node's packets did against Kubernetes' objects. `stop` says how a call ended, `endpoints` keeps each
//! backend's history, and `tracer_intent` knows what the objects mean.

mod endpoints;
mod stop;

use std::{collections::VecDeque, net::IpAddr, time::Duration};

use endpoints::EndpointHistory;
pub(crate) use stop::FailureView;
use tracer_intent::{NodeCall, POLICY_SYNC_TIME, Stop, dns, peers, proxy};
use tracer_model::{
    bounded_map::BoundedMap,
    cluster::ClusterFact,
    facts::{Facts, RouteQuery},
    finding::{Cause, FlowId, LastSeen, ObjectFault, Remark, ServiceFault, Severity, StalePeer},
    named::NamedEndpoint,
    net::Endpoint,
    record::{Fact, Namespace, StaleServices},
    time::Time,
};

use crate::flow::FlowEnds;

/// The API server has answered about both ends of a new call by then.
const LOOKUP_TIME: Duration = Duration::from_secs(1);
/// One client's answered calls to one backend are held against the policies once in this time.
const EVALUATE_EVERY: Duration = Duration::from_secs(10);
const COMPARE_PEERS_EVERY: Duration = Duration::from_secs(2);
const JUDGING_TIME: Duration = Duration::from_secs(5);
/// A proxy's sync goes on for so long after its services match. In IPVS mode it writes those first, and then the ipsets
/// without which its own filter rejects a call.
const REST_OF_SYNC: Duration = Duration::from_secs(2);
const MAX_UNEVALUATED: usize = 256;

/// A fault that no failing packet shows.
pub(crate) struct DeclaredFault {
    pub fault: ObjectFault,
    pub since: Time,
    pub severity: Severity,
    /// A call that shows it, with its client, service and backend.
    pub call: Option<(FlowId, [NamedEndpoint; 3])>,
}

/// One that no exchange has judged to have failed.
struct UnjudgedCall {
    /// It is a datagram that has left the node, and expects no answer.
    is_one_way: bool,
    flow: FlowId,
    ends: FlowEnds,
    began: Time,
}

#[derive(Default)]
pub(crate) struct ObjectState {
    endpoints: EndpointHistory,
    /// Something has been learnt that may explain an open finding.
    pub has_news: bool,
    /// When each pod's labels last changed.
    relabelled: BoundedMap<IpAddr, Time, 256>,
    evaluated: BoundedMap<(IpAddr, Endpoint), Time, 1024>,
    unevaluated: VecDeque<UnjudgedCall>,
    /// A call that the policies deny has been answered, so they explain no silence here.
    is_unenforced: bool,
    /// The differences before the latest change to those, and until when they held. A call is judged seconds after it was made.
    former_stale: Option<(Time, StaleServices)>,
    peers: Vec<StalePeer>,
    peers_compared: Option<Time>,
}

impl ObjectState {
    /// Call it before the fact is applied.
    pub(crate) fn note_fact(&mut self, time: Time, fact: &Fact, facts: &Facts) {
        self.has_news |= self.endpoints.note_fact(time, fact, facts)
            || matches!(fact, Fact::Cluster(_) | Fact::StaleServices(_) | Fact::CpuThrottling(_));
        if let (Fact::StaleServices(new), Some(old)) = (fact, facts.stale_services()) {
            let until = if new.entries.is_empty() { time + REST_OF_SYNC } else { time };
            self.former_stale = Some((until, old.clone()));
        }
        if let Fact::Cluster(ClusterFact::Pod(new)) = fact
            && facts
                .cluster
                .pod_versions(&new.name)
                .iter()
                .any(|it| it.origin == new.origin && it.labels != new.labels)
        {
            new.addresses.iter().for_each(|it| self.relabelled.insert(*it, time));
        }
    }

    /// A handshake, a query or a ping has been answered. `began` is when its flow did.
    pub(crate) fn note_answer(
        &mut self,
        flow: FlowId,
        ends: &FlowEnds,
        began: Time,
        time: Time,
        facts: &Facts,
    ) {
        if ends.has_dnat() {
            self.has_news |= self.endpoints.note_answer(ends.backend().address, time);
        }
        self.queue(UnjudgedCall { is_one_way: false, flow, ends: *ends, began }, time, facts);
    }

    /// The first datagram of a flow has left for another machine.
    pub(crate) fn note_datagram(
        &mut self,
        flow: FlowId,
        ends: &FlowEnds,
        time: Time,
        facts: &Facts,
    ) {
        self.queue(UnjudgedCall { is_one_way: true, flow, ends: *ends, began: time }, time, facts);
    }

    fn queue(&mut self, call: UnjudgedCall, time: Time, facts: &Facts) {
        let key = (call.ends.original.src, call.ends.backend());
        if facts.cluster.cluster_policies().is_some()
            && self.unevaluated.len() < MAX_UNEVALUATED
            && self.evaluated.peek(&key).is_none_or(|it| time.since(*it) >= EVALUATE_EVERY)
        {
            self.evaluated.insert(key, time);
            self.unevaluated.push_back(call);
        }
    }

    fn is_newly_labelled(&self, call: &NodeCall, time: Time) -> bool {
        let changes = [call.client, call.backend.address].map(|it| self.relabelled.peek(&it));
        changes.into_iter().flatten().any(|it| *it + POLICY_SYNC_TIME > time)
    }

    /// The fault behind a failure, or else what the objects add to it.
    pub(crate) fn explain(
        &self,
        failure: &FailureView,
        facts: &Facts,
    ) -> (Option<ObjectFault>, Option<Remark>) {
        let FailureView { cause, witness, last_seen, .. } = *failure;
        let (client, called) = (witness.client.at.address, witness.service.at);
        if let Cause::NameNotFound(lookup) = cause {
            return (
                Some(ObjectFault::NameNotFound(dns::missing_name(
                    facts,
                    lookup,
                    client,
                    called.address,
                ))),
                None,
            );
        }
        if let Cause::DnsFailure(_) = cause {
            return (
                None,
                dns::bypassed(facts, called.address)
                    .filter(|_| !facts.is_local(client))
                    .map(Remark::ClusterDns),
            );
        }
        let call = NodeCall {
            facts,
            client,
            left_as: (witness.last_seen == LastSeen::Left).then_some(witness.tuple.src),
            called,
            backend: witness.backend.at,
            time: facts.clock_offset().to_wall(last_seen),
            stale: match &self.former_stale {
                Some((until, old)) if failure.first_seen <= *until => Some(old),
                _ => facts.stale_services(),
            },
        };
        let stop = failure.stop();
        let is_sound = |fault: &ObjectFault| match fault {
            ObjectFault::DropsAllowed(_) => !self.is_newly_labelled(&call, last_seen),
            ObjectFault::PolicyDenies(_) => stop == Some(Stop::PolicyEngine) || !self.is_unenforced,
            _ => true,
        };
        let of_pod = || {
            failure
                .is_servers()
                .then(|| {
                    self.endpoints.explain(failure, facts).or_else(|| throttling(failure, facts))
                })
                .flatten()
        };
        match stop.and_then(|it| call.fault(it)).filter(is_sound).or_else(of_pod) {
            None => (None, stop.and_then(|it| call.policy_remark(it)).map(Remark::Policies)),
            fault => (fault, None),
        }
    }

    /// Whether its backend may be about to leave the service, or to answer for the first time.
    pub(crate) fn may_be_rollout(&self, failure: &FailureView) -> bool {
        failure.is_servers() && self.endpoints.is_in_flux(failure)
    }

    /// The answered calls that the policies deny, and the datagrams that the objects say cannot arrive. `has_reply` is about
    /// a datagram's flow.
    pub(crate) fn judge_calls(
        &mut self,
        now: Time,
        is_end: bool,
        facts: &Facts,
        has_reply: impl Fn(FlowId) -> bool,
    ) -> Vec<DeclaredFault> {
        let mut found = Vec::new();
        while let Some(UnjudgedCall { is_one_way, flow, ends, began }) =
            self.unevaluated.pop_front_if(|it| is_end || now.since(it.began) >= LOOKUP_TIME)
        {
            let (client, called, backend) =
                (ends.original.source(), ends.service(), ends.backend());
            let link = facts.route(RouteQuery::to(backend.address)).link();
            let has_left = link.is_some_and(|it| facts.is_exit(it) && !facts.is_pod_link(it));
            // Conntrack lets a flow go on that began before a policy did.
            let (left_as, time) =
                (has_left.then_some(ends.translated.src), facts.clock_offset().to_wall(began));
            let call = NodeCall {
                facts,
                client: client.address,
                left_as,
                called,
                backend,
                time,
                stale: None,
            };
            let fault = if is_one_way && !has_reply(flow) {
                call.fault(Stop::Unseen)
            } else {
                call.passed_though_denied()
            };
            let Some(fault) = fault.filter(|_| !self.is_newly_labelled(&call, began)) else {
                continue;
            };
            let severity = match &fault {
                ObjectFault::Service(_, ServiceFault::Protocol { .. }) => Severity::Error,
                // Nothing shows whether the datagram arrived.
                ObjectFault::PolicyDenies(denial)
                    if !self.is_unenforced && !denial.varies_by_cni =>
                {
                    Severity::Warning
                }
                ObjectFault::PassesDenied(_) => Severity::Warning,
                _ => continue,
            };
            self.is_unenforced |= matches!(fault, ObjectFault::PassesDenied(_));
            let call = Some((flow, [client, called, backend].map(|it| facts.named(it))));
            found.push(DeclaredFault { fault, since: began, severity, call });
        }
        found
    }

    /// Whether the node's services have been stale so lately that calls from then are yet to be judged.
    pub(crate) fn was_just_stale(&self, now: Time) -> bool {
        self.former_stale.as_ref().is_some_and(|(until, _)| now.since(*until) < JUDGING_TIME)
    }

    /// The differences between the node and the objects that have lasted.
    pub(crate) fn stale_state(&mut self, now: Time, facts: &Facts) -> Vec<DeclaredFault> {
        let (clock, wall) = (facts.clock_offset(), facts.clock_offset().to_wall(now));
        if self.peers_compared.is_none_or(|it| now.since(it) >= COMPARE_PEERS_EVERY)
            && tracer_intent::own_node(facts).is_some()
        {
            let earlier = std::mem::replace(&mut self.peers, peers::differences(facts, wall));
            // Only at the first look is a Node's last change the best guess of when a difference began.
            for peer in self.peers.iter_mut().filter(|_| self.peers_compared.is_some()) {
                peer.since = earlier
                    .iter()
                    .find(|it| it.pod_cidr == peer.pod_cidr)
                    .map_or(wall, |it| it.since);
            }
            self.peers_compared = Some(now);
        }
        let faults = [
            facts.stale_services().map(|it| proxy::fault(facts, it, wall)),
            peers::fault(facts, &self.peers, wall),
        ]
        .into_iter()
        .flatten();
        faults
            .map(|fault| DeclaredFault {
                since: clock.to_trace(fault.since().unwrap_or(wall)),
                fault,
                severity: Severity::Warning,
                call: None,
            })
            .collect()
    }
}

/// The server's cgroup was being throttled while the call waited for it.
fn throttling(failure: &FailureView, facts: &Facts) -> Option<ObjectFault> {
    const NEAR: Duration = Duration::from_secs(2);
    let is_slow = matches!(
        failure.cause,
        Cause::AcceptQueueFull { .. }
            | Cause::RequestUnanswered(_)
            | Cause::NoReply { .. }
            | Cause::DnsIgnored { .. }
    );
    let pod = failure.witness.out_link.as_ref().filter(|_| is_slow)?;
    let found = facts.throttling(Namespace::Pod(pod.index))?;
    let overlaps = found.until + NEAR >= failure.first_seen
        && found.until - found.span <= failure.last_seen + NEAR;
    overlaps.then(|| ObjectFault::Throttled(found.clone()))
}
