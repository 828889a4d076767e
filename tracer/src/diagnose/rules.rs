//! Packets that a rule dropped or rejected, and services with nothing behind them.

use tracer_model::{
    net::Proto,
    rule::{Action, Backend, Explanation, Trail},
};

use super::{Basis, Code, Finding, case::Case, finding::list};
use crate::flow::Direction;

/// Where a rule is, such as `nat/KUBE-SERVICES`.
pub fn rule_place(trail: &Trail) -> String {
    format!("{}/{}", trail.table, trail.rule.chain)
}

/// The chains from the base chain to the rule's.
pub fn rule_path(trail: &Trail) -> impl Iterator<Item = &str> {
    trail.jumps.iter().chain([&trail.rule]).map(|rule| rule.chain.as_str())
}

pub(super) fn rule_line(trail: &Trail) -> String {
    format!("{}, table {}: {}", trail.backend, trail.table, trail.rule.text)
}

/// Adds the rule, the way to it, and the others that it could have been.
pub(super) fn cite(finding: Finding, rule: &Explanation) -> Finding {
    let trail = &rule.trail;
    let path = rule_path(trail).collect::<Vec<_>>().join(" → ");
    let finding = finding
        .inferred_if(rule.basis == Basis::Inferred)
        .rule(rule_line(trail))
        .rule((!trail.jumps.is_empty()).then(|| format!("reached by {path}")));
    let candidates = rule.candidates.iter().take(3);
    candidates.fold(finding, |finding, other| finding.also(format!("or else {}", rule_line(other))))
}

pub fn no_endpoints(case: &Case) -> Option<Finding> {
    let called = case.flow.service();
    let service = case.facts.service_at(called);
    let rule = case.loss().and_then(|loss| loss.rule.as_deref());
    let marked = rule.and_then(|rule| rule.trail.no_endpoints.as_ref());
    let empty = case.facts.virtual_service(called).filter(|virtual_service| {
        !case.flow.has_dnat() && virtual_service.servers.iter().all(|server| server.weight == 0)
    });
    let name = match (marked, empty) {
        (Some(marked), _) => marked.service.clone(),
        (None, Some(_)) => case.facts.named(called),
        (None, None) => return None,
    };
    let local_only = marked.is_some_and(|marked| marked.local_only);
    let message = match local_only {
        true => format!("{name} has no local endpoints, and its traffic policy allows no others"),
        false => format!("{name} has no ready endpoint"),
    };
    let mut finding = Finding::new(Code::NoEndpoints, &name, message)
        .seen(format!("{} was dropped before any DNAT", case.packet()))
        .seen(case.outcome())
        .node(empty.map(|empty| match empty.servers.len() {
            0 => format!("the IPVS service {called} ({}) has no real server", empty.scheduler),
            count => format!("all {count} real servers of the IPVS service {called} have weight 0"),
        }));
    if let Some(rule) = rule.filter(|_| marked.is_some()) {
        finding = cite(finding, rule);
    }
    let endpoints = || service.into_iter().flat_map(|service| &service.endpoints);
    let describe = |endpoint: &tracer_model::cluster::Endpoint| match &endpoint.pod {
        Some(pod) => format!("{pod} ({})", endpoint.address),
        None => endpoint.address.to_string(),
    };
    if local_only {
        let nodes = list(endpoints().filter(|e| e.ready).filter_map(|e| e.node.as_ref()));
        return Some(
            finding
                .node((!nodes.is_empty()).then(|| format!("its ready pods run on {nodes}")))
                .fix(
                    "send this traffic to a node that runs one of its pods, or set the service's \
             externalTrafficPolicy or internalTrafficPolicy to Cluster",
                ),
        );
    }
    let not_ready = list(endpoints().filter(|endpoint| !endpoint.ready).map(describe));
    let finding = finding
        .node((!not_ready.is_empty()).then(|| format!("not ready: {not_ready}")))
        .also("a pod that is not ready is left out of its service, but its own address and DNS name still answer".to_owned())
        .fix(
            "see why its pods are not ready (kubectl describe pod), and that the service's selector \
             matches them (kubectl get endpointslices)",
        );
    Some(finding)
}

pub fn dropped(case: &Case) -> Option<Finding> {
    let loss = case.loss().filter(|loss| loss.rule.is_some() || loss.dropped.by_netfilter())?;
    let what = if case.trip.direction == Direction::Reply { "reply" } else { "packet" };
    let tunnel = case
        .trip
        .tunnel
        .map(|tunnel| format!("it was inside the {} packet {}", tunnel.kind.name(), tunnel.outer));
    let seen = |finding: Finding| {
        let place = match loss.dropped.in_pod {
            true if case.trip.sent.is_none() => "never left the pod".to_owned(),
            true => format!("reached {}", case.link(loss.link)),
            false => format!("came from {}", case.link(case.trip.entry)),
        };
        finding.seen(format!("{} {place}", case.packet())).seen(tunnel.clone()).seen(case.outcome())
    };
    let Some(rule) = &loss.rule else {
        let (message, fix) = match loss.dropped.in_pod {
            true => (
                format!("a rule inside the pod behind {} dropped the {what}", case.link(loss.link)),
                "list the rules in that pod's network namespace; a service mesh or the pod itself put them there",
            ),
            false => (
                format!(
                    "netfilter dropped the {what}, and no rule that viptrace can read explains it"
                ),
                "look for ebtables rules, a program on an NFQUEUE, or an eBPF netfilter hook",
            ),
        };
        return Some(seen(Finding::new(Code::RuleDrop, &message, &message)).fix(fix));
    };
    let trail = &rule.trail;
    let verb = if trail.action == Action::Reject { "rejected" } else { "dropped" };
    let comment =
        trail.rule.comment.as_ref().map_or(String::new(), |text| format!(" (\"{text}\")"));
    let subject = if trail.policy { "the policy of" } else { "a rule in" };
    let message =
        format!("{subject} {} {}{comment} {verb} the {what}", trail.backend, rule_place(trail));
    let wire = case.wire();
    let port = if wire.proto == Proto::TCP || wire.proto == Proto::UDP {
        format!(" port {}", wire.dport)
    } else {
        String::new()
    };
    let allow = match (case.trip.direction, case.trip.tunnel) {
        // A reply's port is another for each connection.
        (Direction::Reply, None) => {
            format!("replies (state ESTABLISHED) from {} to {}", wire.src, wire.dst)
        }
        _ => format!("{} from {} to {}{port}", wire.proto, wire.src, wire.dst),
    };
    let fix = match trail.policy {
        true => format!(
            "add a rule to {} that accepts {allow}, or set its policy to accept",
            trail.rule.chain
        ),
        false => format!("allow {allow} in the NetworkPolicy or firewall that wrote this rule"),
    };
    let hidden = "iptables-legacy and nftables both filter: either can drop what the other accepts, \
                  and each tool lists only its own rules";
    let finding = cite(seen(Finding::new(Code::RuleDrop, rule_line(trail), message)), rule);
    Some(
        finding
            .also((trail.backend == Backend::IptablesLegacy).then(|| hidden.to_owned()))
            .fix(fix),
    )
}
