//! Makes findings of failing outcomes: one for each cause, however many calls it stops.

use tracer_datapath::{NetnsId, StepKind, Verdict as PathVerdict, World, find_culprit_of_path};
use tracer_model::{
    cluster::Origin,
    finding::{
        Cause, Code, Culprit, DestinationRank, Failure, FailureDetail, Finding, FindingId, Flaw,
        FlowId, Owner, QuotedRule, Severity, SimulatedFailure,
    },
    named::NamedEndpoint,
    net::{Direction, Endpoint},
    rule::Basis,
};

use crate::{
    nodes::KnownNodes,
    outcome::{Outcome, request},
    services::{backends, cluster_ip, port_at},
};

/// A search takes milliseconds. Further calls that fail in a new way join a finding of their code, if there is one.
const MAX_SEARCHES: usize = 24;

/// The node and namespace in which a path ends, how, and by which rule.
type Ending = (String, usize, Failure, Option<QuotedRule>);

#[derive(Default)]
pub(crate) struct Failures {
    pub findings: Vec<Finding>,
    /// Each with the position of its finding.
    searched: Vec<(Ending, usize)>,
}

impl Failures {
    /// An outcome that does not fail is passed over.
    pub(crate) fn add(
        &mut self,
        nodes: &KnownNodes,
        world: &World,
        outcome: &Outcome,
        severity: Severity,
        flow: Option<FlowId>,
    ) {
        let (PathVerdict::Fails(ns, failure), true) =
            (&outcome.path.verdict, outcome.verdict.is_failure())
        else {
            return;
        };
        let rule = outcome.path.quote_dropping_rule(world);
        let ending = (nodes.all[ns.node].name.clone(), ns.netns, failure.clone(), rule);
        let searched = self.searched.iter().find(|(known, _)| *known == ending).map(|(_, at)| *at);
        let of_code = || self.findings.iter().position(|it| it.cause.code() == failure.code());
        let position =
            match searched.or_else(|| of_code().filter(|_| self.searched.len() >= MAX_SEARCHES)) {
                Some(position) => position,
                None => {
                    let Some(new) = finding(nodes, world, outcome, *ns, ending.3.as_ref()) else {
                        return;
                    };
                    let twin = self.findings.iter().position(|it| has_same_cause(it, &new));
                    self.searched.push((ending, twin.unwrap_or(self.findings.len())));
                    let Some(twin) = twin else {
                        let (id, flows) =
                            (FindingId(self.findings.len() as u64 + 1), Vec::from_iter(flow));
                        return self.findings.push(Finding { id, severity, flows, ..new });
                    };
                    twin
                }
            };
        let known = &mut self.findings[position];
        known.severity = known.severity.max(severity);
        known.flow_count += 1;
        known.flows.extend(flow);
        if let Cause::Simulated(first) = &mut known.cause {
            let other = nodes.facts(outcome.call.node).named(outcome.backend);
            if other != first.backend && !first.others.contains(&other) {
                first.others.push(other);
            }
        }
    }
}

fn has_same_cause(one: &Finding, other: &Finding) -> bool {
    let (Some(one), Some(other)) = (&one.culprit, &other.culprit) else { return false };
    one.place == other.place
        && match (&one.flaw, &other.flaw) {
            // One route is missed by every address in it.
            (Flaw::RouteMissing { route, .. }, Flaw::RouteMissing { route: same, .. }) => {
                route == same
            }
            (one, other) => one == other,
        }
}

fn finding(
    nodes: &KnownNodes,
    world: &World,
    outcome: &Outcome,
    ns: NetnsId,
    rule: Option<&QuotedRule>,
) -> Option<Finding> {
    let Outcome { call, backend, path, .. } = outcome;
    let (node, mut prediction) = (&nodes.all[call.node], path.prediction(world)?);
    nodes.name_pod(&nodes.all[ns.node].name, &mut prediction.pod);
    let detail = detail(nodes, outcome, ns, &prediction.failure, rule);
    let is_an_objects = matches!(
        detail,
        Some(FailureDetail::NoEndpoints { .. } | FailureDetail::NoSuchPort { .. })
    );
    let search = || find_culprit_of_path(world, call, path.clone()).map(|it| with_names(nodes, it));
    let culprit = (!is_an_objects && !outcome.has_rivals).then(search).flatten();
    let code = match &detail {
        Some(FailureDetail::NoEndpoints { .. }) => Code::NoEndpoints,
        _ => culprit.as_ref().and_then(Culprit::own_code).unwrap_or(prediction.failure.code()),
    };
    let named = |at| node.facts.named(at);
    let source = Endpoint { port: 0, ..call.tuple.source() };
    let failure = SimulatedFailure {
        code,
        client: NamedEndpoint {
            at: source,
            name: node.facts.cluster.pod_name_at(source.address).cloned(),
        },
        service: named(call.tuple.destination()),
        backend: named(*backend),
        prediction,
        detail: detail.filter(|_| culprit.is_none()),
        length: call.data.map(|(_, length)| length),
        others: Vec::new(),
    };
    let seen_on = nodes.all[ns.node].name.clone();
    Some(Finding {
        id: FindingId(0),
        cause: Cause::Simulated(Box::new(failure)),
        severity: Severity::Error,
        basis: Basis::Inferred,
        witness: None,
        outcome: None,
        remarks: Vec::new(),
        culprit: culprit.map(Box::new),
        node: Some(seen_on.clone()).filter(|_| nodes.all.len() > 1),
        seen_on,
        flows: Vec::new(),
        flow_count: 1,
        first_seen: node.time,
        last_seen: node.time,
        resolved: None,
        same_as: None,
        withdraws: None,
        callee: DestinationRank::Service,
        capture: None,
    })
}

fn with_names(nodes: &KnownNodes, mut culprit: Culprit) -> Culprit {
    let places = culprit.also.iter_mut().map(|(place, _)| place).chain([&mut culprit.place]);
    places.for_each(|place| nodes.name_pod(&place.node, &mut place.pod));
    culprit
}

fn detail(
    nodes: &KnownNodes,
    outcome: &Outcome,
    ns: NetnsId,
    failure: &Failure,
    rule: Option<&QuotedRule>,
) -> Option<FailureDetail> {
    let (called, path) = (outcome.call.tuple.destination(), &outcome.path);
    let is_translated = request(path).any(|step| step.kind == StepKind::Dnat);
    let service = nodes.facts(outcome.call.node).service_at(called).filter(|_| !is_translated);
    let is_cluster_ip =
        service.is_some_and(|it| cluster_ip(it, called.address.is_ipv6()) == Some(called.address));
    let is_local =
        service.is_some_and(|it| if is_cluster_ip { it.internal_local } else { it.external_local });
    let is_refused_by_proxy = rule.is_some_and(|it| it.owner == Some(Owner::KubeProxy));
    let no_endpoints = || FailureDetail::NoEndpoints {
        service: service.map(|it| it.name.clone()),
        endpoints: service.map(|it| it.endpoints.clone()).unwrap_or_default(),
        is_local,
    };
    match (failure, service, service.and_then(|it| port_at(it, called))) {
        (Failure::NoRealServer, ..) => Some(no_endpoints()),
        (_, Some(service), Some(port))
            if is_refused_by_proxy
                && (is_local || backends(service, port, called.address.is_ipv6()).is_empty()) =>
        {
            Some(no_endpoints())
        }
        // The rules lack a port also when one of them is lost, so only the API server can tell.
        (_, Some(service), None) if is_cluster_ip && service.origin == Origin::Api => {
            Some(FailureDetail::NoSuchPort {
                service: service.name.clone(),
                ports: service.ports.clone(),
            })
        }
        (Failure::NoListener(at), ..)
            if *at == outcome.backend && path.direction == Direction::Original =>
        {
            Some(FailureDetail::Listeners(nodes.world[ns].listeners.known().to_vec()))
        }
        _ => None,
    }
}
