//! Makes findings of failing outcomes: one for each cause, however many calls it stops.

use tracer_datapath::{NetnsId, StepKind, Verdict as PathVerdict, World, find_culprit_of_path};
use tracer_model::{
    cluster::Origin,
    finding::{
        Cause, Code, Culprit, DestinationRank, Failure, FailureDetail, Finding, FindingId, Flaw,
        FlowId, ObjectFault, ObjectSubject, Owner, QuotedRule, Remark, Severity, SimulatedFailure,
    },
    net::Direction,
    record::TrafficPolicy,
    rule::Basis,
};

use crate::{
    nodes::KnownNodes,
    objects,
    outcome::{Outcome, request},
};

/// A search takes milliseconds. Further calls that fail in a new way join a finding of their code, if there is one.
const MAX_SEARCHES: usize = 24;

/// The node and namespace in which a path ends, how, by which rule, and for which objects.
type Ending = (String, usize, Failure, Option<QuotedRule>, Option<ObjectSubject>);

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
        let (call, stop) = (nodes.node_call(outcome), objects::stop(world, outcome));
        let object =
            call.fault(stop).filter(|it| !matches!(it, ObjectFault::Nameserver(_))).map(Box::new);
        let ending = (
            nodes.all[ns.node].name.clone(),
            ns.netns,
            failure.clone(),
            rule,
            object.as_ref().and_then(|it| it.subject()),
        );
        let searched = self.searched.iter().find(|(known, _)| *known == ending).map(|(_, at)| *at);
        let of_code = || self.findings.iter().position(|it| it.code() == failure.code());
        let position =
            match searched.or_else(|| of_code().filter(|_| self.searched.len() >= MAX_SEARCHES)) {
                Some(position) => position,
                None => {
                    let Some(new) = finding(nodes, world, outcome, *ns, ending.3.as_ref()) else {
                        return;
                    };
                    let remarks = Vec::from_iter(
                        call.policy_remark(stop).filter(|_| object.is_none()).map(Remark::Policies),
                    );
                    let new = Finding { object, remarks, ..new };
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

    /// Adds a finding that only the objects show.
    pub(crate) fn add_declared(&mut self, new: Finding, flow: Option<FlowId>) {
        let twin =
            self.findings.iter().position(|it| it.object == new.object || has_same_cause(it, &new));
        let id = FindingId(self.findings.len() as u64 + 1);
        let known = match twin {
            Some(twin) => &mut self.findings[twin],
            None => self.findings.push_mut(Finding { id, ..new }),
        };
        known.flow_count += u64::from(flow.is_some());
        known.flows.extend(flow);
    }
}

fn has_same_cause(one: &Finding, other: &Finding) -> bool {
    let subjects = [one, other].map(|it| it.object.as_ref().and_then(|fault| fault.subject()));
    if subjects.iter().any(Option::is_some) {
        return subjects[0] == subjects[1];
    }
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
    let Outcome { call, path, .. } = outcome;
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
    let [client, service, backend] = nodes.ends_of(outcome);
    let failure = SimulatedFailure {
        code,
        client,
        service,
        backend,
        prediction,
        detail: detail.filter(|_| culprit.is_none()),
        length: call.data.map(|(_, length)| length),
        others: Vec::new(),
    };
    let seen_on = nodes.all[ns.node].name.clone();
    Some(Finding {
        severity: Severity::Error,
        basis: Basis::Inferred,
        culprit: culprit.map(Box::new),
        node: Some(seen_on.clone()).filter(|_| nodes.all.len() > 1),
        seen_on,
        flow_count: 1,
        callee: DestinationRank::Service,
        ..Finding::new(FindingId(0), Cause::Simulated(Box::new(failure)), node.time)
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
        service.is_some_and(|it| it.cluster_ip(called.address.is_ipv6()) == Some(called.address));
    let local_policy = service.and_then(|it| match is_cluster_ip {
        true => it.internal_local.then_some(TrafficPolicy::Internal),
        false => it.external_local.then_some(TrafficPolicy::External),
    });
    let is_refused_by_proxy = rule.is_some_and(|it| it.owner == Some(Owner::KubeProxy));
    let no_endpoints = || FailureDetail::NoEndpoints {
        service: service.map(|it| it.name.clone()),
        endpoints: service.map(|it| it.endpoints.clone()).unwrap_or_default(),
        local_policy,
    };
    match (failure, service, service.and_then(|it| it.port_at(called))) {
        (Failure::NoRealServer, ..) => Some(no_endpoints()),
        (_, Some(service), Some(port))
            if is_refused_by_proxy
                && (local_policy.is_some()
                    || service.backends(port, called.address.is_ipv6()).is_empty()) =>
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
