//! Holds a simulated call against Kubernetes' objects.

use std::net::IpAddr;

use tracer_datapath::{NetnsId, Verdict as PathVerdict, World};
use tracer_intent::{NodeCall, Stop, peers, proxy};
use tracer_model::{
    finding::{Cause, Code, Failure, Finding, FindingId, ObjectFault, PolicyVerdict, Severity},
    named::NamedEndpoint,
    net::{Direction, Endpoint},
    rule::Basis,
};

use crate::{
    nodes::KnownNodes,
    outcome::{Outcome, UnknownReason, Verdict, request},
};

impl KnownNodes {
    pub(crate) fn node_call(&self, outcome: &Outcome) -> NodeCall<'_> {
        let Outcome { call, backend, path, .. } = outcome;
        let node = &self.all[call.node];
        let is_on_own_node = |ns: NetnsId| ns.node == call.node;
        let stays = outcome.path.verdict != PathVerdict::Leaves
            && request(path).all(|it| is_on_own_node(it.ns));
        // A tunnel's outer packet has other addresses altogether.
        let inner =
            request(path).filter(|it| is_on_own_node(it.ns) && it.tuple.destination() == *backend);
        let left_as: Option<IpAddr> = inner.last().map(|it| it.tuple.src).filter(|_| !stays);
        NodeCall {
            facts: &node.facts,
            client: call.tuple.src,
            left_as,
            called: call.tuple.destination(),
            backend: *backend,
            time: node.time,
            stale: node.facts.stale_services(),
        }
    }

    /// The client, the service and the backend.
    pub(crate) fn ends_of(&self, outcome: &Outcome) -> [NamedEndpoint; 3] {
        let (facts, tuple) = (self.facts(outcome.call.node), outcome.call.tuple);
        let client = NamedEndpoint {
            at: Endpoint { port: 0, ..tuple.source() },
            name: facts.cluster.pod_name_at(tuple.src).cloned(),
        };
        [client, facts.named(tuple.destination()), facts.named(outcome.backend)]
    }

    /// Where the model cannot follow the DNAT, as in an eBPF dataplane, the service's endpoints stand for it.
    fn calls_to_backends(&self, outcome: &Outcome) -> Vec<NodeCall<'_>> {
        let call = self.node_call(outcome);
        let service = call
            .facts
            .service_at(call.called)
            .filter(|_| outcome.verdict == Verdict::Unknown && call.backend == call.called);
        let backends = service
            .and_then(|it| Some(it.backends(it.port_at(call.called)?, call.client.is_ipv6())));
        backends.filter(|it| !it.is_empty()).map_or(vec![call], |all| {
            all.into_iter().map(|backend| NodeCall { backend, left_as: None, ..call }).collect()
        })
    }

    pub(crate) fn policies(&self, outcome: &Outcome) -> Vec<PolicyVerdict> {
        self.calls_to_backends(outcome).iter().filter_map(NodeCall::policies).collect()
    }

    /// The differences between the client's node and the objects that bear on the call.
    pub(crate) fn stale_state(&self, outcome: &Outcome) -> impl Iterator<Item = ObjectFault> {
        let NodeCall { facts, backend, time, .. } = self.node_call(outcome);
        let mut differences = peers::differences(facts, time);
        differences.retain(|it| it.pod_cidr.contains(&backend.address));
        [
            facts.stale_services().map(|it| proxy::fault(facts, it, time)),
            peers::fault(facts, &differences, time),
        ]
        .into_iter()
        .flatten()
    }

    /// For an outcome that does not fail in the model: what the objects say against it, and whether the call then fails.
    pub(crate) fn objection(&self, outcome: &Outcome) -> Option<(ObjectFault, bool)> {
        let call = self.node_call(outcome);
        match (outcome.verdict, &outcome.doubt) {
            (Verdict::Reachable, _) => Some((call.passed_though_denied()?, false)),
            (Verdict::Leaves, _) => {
                // Silence suggests a wrong nameserver, and a call that nobody has made is not silent.
                let fault =
                    call.fault(Stop::Unseen).filter(|it| !matches!(it, ObjectFault::Nameserver(_)));
                fault.map(|it| (it, true)).or_else(|| Some((call.passed_though_denied()?, false)))
            }
            // A program, a queue or Open vSwitch decides, and those are where the other CNIs enforce policies.
            (
                Verdict::Unknown,
                Some((_, UnknownReason::Model(_) | UnknownReason::SocketProgram)),
            ) => {
                let is_sure = |it: &ObjectFault| {
                    matches!(it, ObjectFault::Service(..))
                        || matches!(it, ObjectFault::PolicyDenies(denial) if !denial.varies_by_cni)
                };
                let faults = self
                    .calls_to_backends(outcome)
                    .into_iter()
                    .map(|it| it.fault(Stop::Unseen).filter(is_sure));
                Some((faults.collect::<Option<Vec<_>>>()?.into_iter().next()?, true))
            }
            _ => None,
        }
    }

    /// A finding that no failure in the model stands behind.
    pub(crate) fn declared(
        &self,
        node: usize,
        fault: ObjectFault,
        severity: Severity,
        ends: Option<[NamedEndpoint; 3]>,
    ) -> Finding {
        let seen_on = self.all[node].name.clone();
        let node_name = Some(seen_on.clone()).filter(|_| self.all.len() > 1);
        Finding { seen_on, node: node_name, ..declared(fault, severity, ends, self.all[node].time) }
    }
}

pub(crate) fn declared(
    fault: ObjectFault,
    severity: Severity,
    ends: Option<[NamedEndpoint; 3]>,
    time: tracer_model::time::Time,
) -> Finding {
    use tracer_model::finding::ServiceFault::*;
    let code = fault.code(match &fault {
        ObjectFault::Service(_, SourceRanges { .. }) => Code::RuleDrop,
        ObjectFault::Service(_, NotExposed) => Code::NoRoute,
        ObjectFault::Service(_, TargetPortNumber { .. } | Headless(_)) => Code::PortClosed,
        ObjectFault::Service(_, Protocol { .. }) => Code::NoReply,
        ObjectFault::Service(..) => Code::NoEndpoints,
        _ => Code::NoReply,
    });
    let cause = Cause::Declared(code, ends.map(Box::new));
    Finding {
        severity,
        basis: Basis::Inferred,
        object: Some(Box::new(fault)),
        ..Finding::new(FindingId(0), cause, time)
    }
}

/// How a failing outcome's first packet ends.
pub(crate) fn stop(world: &World, outcome: &Outcome) -> Stop {
    let path = &outcome.path;
    match (&path.verdict, path.quote_dropping_rule(world)) {
        _ if path.direction != Direction::Original || outcome.call.data.is_some() => Stop::Other,
        (PathVerdict::Fails(ns, Failure::RuleDrop), Some(rule)) if ns.is_node() => {
            Stop::by_rule(&rule.table, &rule.chain)
        }
        (PathVerdict::Fails(_, Failure::NoListener(_)), _) => Stop::NoListener,
        (PathVerdict::Fails(_, Failure::Unresolved { .. } | Failure::NoRoute { .. }), _) => {
            Stop::NoHost
        }
        (PathVerdict::Fails(_, Failure::NotMasqueraded(_)), _) => Stop::Unseen,
        _ => Stop::Other,
    }
}

/// Of a call that may take any of these. One that has no backend has no verdict.
pub(crate) fn overall(all: impl IntoIterator<Item = PolicyVerdict>) -> Option<PolicyVerdict> {
    all.into_iter().min_by_key(|verdict| match verdict {
        PolicyVerdict::Denied(_) => 0,
        PolicyVerdict::Unknown(_) => 1,
        PolicyVerdict::Allowed => 2,
    })
}
