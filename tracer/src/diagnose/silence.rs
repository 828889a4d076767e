//! Packets that left in good order and were not answered. What happened to them is inferred.

use std::net::IpAddr;

use tracer_model::{
    facts::{Facts, RouteQuery},
    net::{Endpoint, IfIndex, Tuple},
    record::LinkKind,
};

use super::{Code, Finding, case::Case, finding::list, rules::rule_line};
use crate::flow::{Direction, Fate, Harm};

pub(super) fn is_uplink(link: IfIndex, facts: &Facts) -> bool {
    !facts.is_pod_link(link) && !facts.link_is(Some(link), LinkKind::is_tunnel)
}

/// Whether an address is no pod's, as far as this node can tell, and nothing shows it to be a node's.
pub(super) fn is_outside(backend: Endpoint, facts: &Facts) -> bool {
    let networks = facts.pod_networks(backend.address);
    networks.cluster_wide
        && !networks.contains(backend.address)
        && !facts.is_node_address(backend.address)
        && !facts.is_routed_by_uplink(backend.address)
}

pub fn outside_pod_network(case: &Case) -> Option<Finding> {
    let (flow, facts) = (case.flow, case.facts);
    let backend = flow.backend();
    let reached = case.loss().is_some_and(|loss| loss.dropped.at_socket())
        || (case.harm == Harm::Refused && case.notice().is_none());
    let went_astray = flow.has_dnat() && !flow.progress.answered && !reached;
    if !went_astray || case.trip.direction == Direction::Reply || !is_outside(backend, facts) {
        return None;
    }
    let service = facts.service_at(flow.service());
    let endpoint = service.and_then(|s| s.endpoints.iter().find(|e| e.address == backend.address));
    let pod = facts.cluster.pod_at(backend.address);
    let name = pod.map(|pod| &pod.name).or(endpoint.and_then(|endpoint| endpoint.pod.as_ref()));
    let node = pod.and_then(|pod| pod.node.as_ref()).or(endpoint.and_then(|e| e.node.as_ref()));
    let identity = name.map(|name| {
        let cidrs =
            node.and_then(|node| facts.cluster.node(node)).map(|node| list(&node.pod_cidrs));
        let node = node.map_or(String::new(), |node| format!(" on node {node}"));
        let cidrs = cidrs.filter(|cidrs| !cidrs.is_empty());
        format!(
            "it is pod {name}{node}{}",
            cidrs.map_or(String::new(), |c| format!(", whose podCIDR is {c}"))
        )
    });
    let message = format!(
        "{} was sent to {backend}, which is outside every pod network and does not answer",
        facts.named(flow.service())
    );
    let alternative = "a hostNetwork pod or an external endpoint may rightly have such an address; then it is down or filtered";
    let finding = Finding::new(Code::EndpointOutsidePodNetwork, flow.service(), message)
        .inferred()
        .seen(case.left_by().map(|link| format!("{} left by {}", case.packet(), case.link(link))))
        .seen(case.outcome())
        .node(format!("pod networks: {}", list(facts.pod_networks(backend.address).nets)))
        .node(format!("route: {}", facts.decision_text(case.route())))
        .node(identity)
        .also(name.is_none().then(|| alternative.to_owned()))
        .fix(
            "the pod got its address from something other than the CNI, such as Docker's docker0: check \
             the CNI configuration on its node, then delete the pod so that it is made again",
        );
    Some(finding)
}

/// Whether an address is a pod's or a node's, or is routed as other nodes' pods are without a tunnel.
pub(super) fn may_be_in_cluster(address: IpAddr, facts: &Facts) -> bool {
    let route = facts.route(RouteQuery::to(address)).route;
    facts.pod_networks(address).contains(address)
        || facts.cluster.node_at(address).is_some()
        || route.is_some_and(|route| route.to.prefix_len() > 0 && route.gateway.is_some())
}

pub fn not_masqueraded(case: &Case) -> Option<Finding> {
    let (flow, facts, tuple) = (case.flow, case.facts, case.trip.tuple);
    let link = case.left_by().filter(|&link| is_uplink(link, facts))?;
    let from_pod = case.trip.entry.is_some_and(|entry| facts.is_pod_link(entry));
    let maybe_in_cluster = may_be_in_cluster(tuple.dst, facts)
        || flow.has_dnat()
        || facts.service_at(flow.service()).is_some();
    // Some CNIs give pods addresses from the node's own subnet, which needs no masquerading.
    let on_uplink_subnet =
        facts.addresses().any(|own| own.link == link && own.net.contains(&tuple.src));
    let first_request = case.trip.direction == Direction::Original && !flow.progress.answered;
    if !from_pod || !first_request || tuple.src != flow.original.src {
        return None;
    }
    if maybe_in_cluster || on_uplink_subnet || case.pods_routable {
        return None;
    }
    let message = format!(
        "the pod's own address {} left the cluster as source, and nothing came back",
        tuple.src
    );
    let skipped = flow.nat.as_ref().and_then(|nat| nat.snat_skipped.as_ref());
    let finding = Finding::new(Code::NotMasqueraded, link.get(), message)
        .inferred()
        .seen(format!("{} left by {} with no SNAT", case.packet(), case.link(link)))
        .seen(case.outcome())
        .rule(skipped.map(rule_line))
        .also(format!("if the network does route pod addresses back, {} is down or filtered instead", tuple.dst))
        .also(perhaps_a_service(case))
        .fix("masquerade pod traffic that leaves the cluster (the CNI's ipMasq or natOutgoing, or ip-masq-agent)");
    Some(finding)
}

pub fn no_reply(case: &Case) -> Option<Finding> {
    let (flow, facts, trip) = (case.flow, case.facts, case.trip);
    if !matches!(case.harm, Harm::Stalled(_) | Harm::Refused) {
        return None;
    }
    let receiver = facts.named(flow.outgoing(trip.direction).destination());
    let (way, fix) = match trip.fate {
        Fate::Left(link) if facts.is_pod_link(link) => (
            format!("was delivered to {}", case.link(link)),
            "check that the program in the pod is running and keeps up, and the pod's route back",
        ),
        Fate::Left(link) => (
            format!("left by {} in good order", case.link(link)),
            "look further on: run viptrace where it is going, and check firewalls and routes both ways",
        ),
        Fate::Local => {
            ("reached the node itself".to_owned(), "check that the program on the node keeps up")
        }
        _ => (
            format!("came from {}, and was neither sent on nor dropped", case.link(trip.entry)),
            "look for a queue that holds it (NFQUEUE, a qdisc), an eBPF program that redirects it, or a \
             program on the node that does not answer",
        ),
    };
    let finding =
        Finding::new(Code::NoReply, &receiver, format!("nothing came back from {receiver}"))
            .inferred()
            .seen(case.translation())
            .seen(format!("{} {way}", case.packet()))
            .seen(case.outcome())
            .fix(fix);
    Some(match case.left_by().filter(|&link| is_uplink(link, facts)) {
        Some(_) if trip.direction == Direction::Original && !flow.progress.answered => {
            suspect_addresses(finding, case)
        }
        _ => finding,
    })
}

/// Adds what a request's addresses suggest, when it left for another machine and was never answered.
fn suspect_addresses(finding: Finding, case: &Case) -> Finding {
    let (flow, facts, Tuple { src, dst, .. }) = (case.flow, case.facts, case.trip.tuple);
    let pods = facts.pod_networks(dst);
    if src != flow.original.src && !facts.is_local(src) {
        let snat = flow.nat.as_ref().and_then(|nat| nat.snat.as_ref());
        return finding
            .node(format!(
                "SNAT gave it the source {src}, which is not one of the node's addresses"
            ))
            .rule(snat.map(|rule| rule_line(&rule.trail)))
            .fix(format!("give the node {src} or route that to it, or correct the SNAT rule"));
    }
    let from_outside = case.trip.entry.is_some_and(|link| is_uplink(link, facts));
    if from_outside && flow.has_dnat() && src == flow.original.src {
        return finding
            .also(format!("with no SNAT, the backend answers {src} directly, from the wrong address"))
            .fix(
                "masquerade what is sent on to another node: restore kube-proxy's KUBE-MARK-MASQ and \
                 KUBE-POSTROUTING rules",
            );
    }
    if pods.contains(dst) && case.route().is_default() {
        return finding.node(format!("route: {}", facts.decision_text(case.route()))).also(format!(
            "{dst} is a pod's address, so the network has to route it, as a cloud's route table does"
        ));
    }
    finding.also(perhaps_a_service(case))
}

/// Without its rules or the API server, a service's address looks like any other.
fn perhaps_a_service(case: &Case) -> Option<String> {
    let (called, facts) = (case.flow.service(), case.facts);
    let is_private = match called.address {
        IpAddr::V4(it) => it.is_private() || matches!(it.octets(), [100, 64..128, ..]),
        IpAddr::V6(it) => it.is_unique_local(),
    };
    let is_unknown = is_private && !case.flow.has_dnat() && facts.name(called).is_none();
    (is_unknown && case.route().is_default() && !facts.is_node_address(called.address)).then(|| {
        format!(
            "if {called} is a service, no rule here translates it: check kube-proxy on this node"
        )
    })
}
