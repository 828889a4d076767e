//! Simulates each requirement's calls, and says what that proves.

use strum::IntoEnumIterator;
use tracer_datapath::{Verdict as PathVerdict, World};
use tracer_model::{
    finding::{Failure, ObjectFault, Owner, Place, Severity},
    net::Tuple,
};

use super::requirements::{Alternatives, Ends, Requirement};
use crate::{
    failures::Failures,
    objects,
    outcome::{Outcome, UnknownReason, Verdict},
};

pub struct Proof {
    pub requirement: Requirement,
    pub ipv6: bool,
    pub result: ProofResult,
    /// Each backend of a call counts. Of those, how many fail, and how many a network policy stops.
    pub calls: usize,
    pub failed: usize,
    pub denied: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ProofResult {
    Works,
    /// As far as this node goes.
    Leaves,
    Fails,
    Unknown(Place, UnknownReason),
    Untested(Untested),
}

/// Why a requirement has no call that shows anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Untested {
    TooFewPods,
    NoPeer,
    NoService,
    NoEndpoints,
    NoLocalBackend,
    NoServiceRules,
    /// No route leads to the peers, or it goes into a tunnel that the model does not have.
    OpaquePath,
    /// A network policy, or a pod's own rules, stop each call that was tried.
    Denied,
    /// Without root, neither the rules nor the inside of pods can be read.
    Unprivileged,
}

pub(super) fn prove(ends: &Ends, failures: &mut Failures) -> Vec<Proof> {
    let is_blind = ends.nodes.all[0].snapshot.namespaces[0].netfilter.get().is_none();
    let calls =
        |requirement| if is_blind { Err(Untested::Unprivileged) } else { ends.calls(requirement) };
    let all: Vec<_> = Requirement::iter().map(|it| (it, calls(it))).collect();
    let calls = all.iter().flat_map(|(_, calls)| calls.iter().flatten().flatten());
    let of_pods = ends.pods.iter().map(|pod| pod.at).map(|at| Tuple {
        proto: at.proto,
        src: at.address,
        sport: 0,
        dst: at.address,
        dport: at.port,
    });
    let mut world = ends.nodes.world.clone();
    world.cut_rules_to(&Vec::from_iter(calls.map(|it| it.tuple).chain(of_pods)));
    let prove = |(requirement, calls): (_, Result<Vec<_>, _>)| match calls {
        Ok(calls) => judge(ends, &world, requirement, &calls, failures),
        Err(why) => Proof {
            requirement,
            ipv6: ends.ipv6,
            result: ProofResult::Untested(why),
            calls: 0,
            failed: 0,
            denied: 0,
        },
    };
    all.into_iter().map(prove).collect()
}

fn judge(
    ends: &Ends,
    world: &World,
    requirement: Requirement,
    calls: &[Alternatives],
    failures: &mut Failures,
) -> Proof {
    let (mut outcomes, mut denied) = (Vec::new(), 0);
    for alternatives in calls {
        let mut tried = alternatives.iter().map(|call| ends.nodes.outcomes(world, call));
        let allowed =
            tried.find(|all| !all.iter().all(|it| is_denied(ends, world, it))).unwrap_or_default();
        denied += allowed.iter().filter(|it| is_denied(ends, world, it)).count()
            + usize::from(allowed.is_empty());
        outcomes.extend(allowed.into_iter().filter(|it| !is_denied(ends, world, it)));
    }
    for outcome in &outcomes {
        if let Some((fault @ ObjectFault::PassesDenied(_), _)) = ends.nodes.objection(outcome) {
            failures.add_declared(
                ends.nodes.declared(0, fault, Severity::Warning, Some(ends.nodes.ends_of(outcome))),
                None,
            );
        }
        failures.add(ends.nodes, world, outcome, severity(requirement, outcome), None);
    }
    let failed = outcomes.iter().filter(|it| it.verdict.is_failure()).count();
    let result = match outcomes.iter().find_map(|it| it.doubt.clone()) {
        _ if failed > 0 => ProofResult::Fails,
        _ if outcomes.is_empty() => ProofResult::Untested(Untested::Denied),
        Some((ns, doubt)) => ProofResult::Unknown(ends.nodes.place(ns), doubt),
        None if outcomes.iter().any(|it| it.verdict == Verdict::Leaves) => ProofResult::Leaves,
        None => ProofResult::Works,
    };
    Proof { requirement, ipv6: ends.ipv6, result, calls: outcomes.len() + denied, failed, denied }
}

/// What a NetworkPolicy or a pod's own firewall drops is meant, and says nothing of the node.
fn is_denied(ends: &Ends, world: &World, outcome: &Outcome) -> bool {
    let PathVerdict::Fails(ns, Failure::RuleDrop) = outcome.path.verdict else { return false };
    if let Some(ObjectFault::DropsAllowed(_)) =
        ends.nodes.node_call(outcome).fault(objects::stop(world, outcome))
    {
        return false;
    }
    !ns.is_node()
        || outcome.path.quote_dropping_rule(world).is_some_and(|it| it.owner == Some(Owner::Cni))
}

/// Few pods call themselves, and many clusters are meant to have no way out.
fn severity(requirement: Requirement, outcome: &Outcome) -> Severity {
    match (requirement, outcome.path.verdict.failure()) {
        (_, Some(Failure::Hairpin { .. })) => Severity::Info,
        (
            Requirement::PodToOutside,
            Some(Failure::RuleDrop | Failure::NoRoute { .. } | Failure::XfrmDrop),
        ) => Severity::Info,
        // The network may route such an address to the node, as it does for an egress IP.
        (_, Some(Failure::ForeignSource(_) | Failure::OtherInterface { .. })) => Severity::Info,
        _ => Severity::Warning,
    }
}
