//! Holds each node's way to each other node against that one's own end.
//!
//! There are as many pairs as the square of the nodes, so each is first compared by a few lookups. Only where those
//! disagree is a call simulated in both outlines, and only that makes a finding.

use std::net::IpAddr;

use tracer_datapath::NetnsId;
use tracer_model::{
    facts::RouteQuery,
    finding::{Failure, Finding, Severity},
    net::Endpoint,
    record::{LinkKind, NeighbourState},
};

use super::{echoes::NodePair, outline::NodeOutline};
use crate::{
    concern::{Concern, Property},
    failures::Failures,
    nodes::KnownNodes,
    outcome::Verdict,
};

/// Further pairs that disagree count as unknown.
const MAX_SIMULATED: usize = 2048;

#[derive(Default)]
pub(super) struct Compared {
    pub findings: Vec<Finding>,
    pub failing: Vec<NodePair>,
    pub pairs: usize,
    pub unknown: usize,
}

pub(super) fn compare(outlines: &[NodeOutline]) -> Compared {
    let (mut compared, mut failures, mut simulated) = (Compared::default(), Failures::default(), 0);
    let pairs = outlines.iter().flat_map(|from| outlines.iter().map(move |to| (from, to)));
    for (from, to) in pairs.filter(|(from, to)| !std::ptr::eq(*from, *to)) {
        for family in [0, 1] {
            let Some(address) = to.pod[family].map(|it| it.at.address).or(to.gateway[family])
            else {
                continue;
            };
            compared.pairs += 1;
            if agrees(from, to, address) {
                continue;
            }
            simulated += 1;
            let verdict = (simulated <= MAX_SIMULATED)
                .then(|| simulate(from, to, family, &mut failures))
                .flatten();
            match verdict {
                Some(verdict) if verdict.is_good() => {}
                Some(verdict) if verdict.is_failure() => {
                    compared.failing.push(NodePair::of(from.name(), to.name()))
                }
                _ => compared.unknown += 1,
            }
        }
    }
    Compared { findings: failures.findings, ..compared }
}

/// Whether the route, neighbour and FDB entry for an address lead to the other node's own, with the same MTUs.
fn agrees(from: &NodeOutline, to: &NodeOutline, address: IpAddr) -> bool {
    let (own, other) = (&from.node.facts, &to.node.facts);
    let route = own.route(RouteQuery::to(address));
    let (Some(link), next_hop) =
        (route.link().and_then(|it| own.link(it)), route.next_hop(address))
    else {
        return false;
    };
    let has_same_mtus = [Property::UplinkMtu, Property::PodMtu].iter().all(|it| {
        match (from.properties.get(it), to.properties.get(it)) {
            (Some(one), Some(other)) => one == other,
            _ => true,
        }
    });
    let leads_there = match link.kind {
        LinkKind::Vxlan { vni, port, .. } => {
            let is_far_end = |it: &&tracer_model::record::Link| matches!(it.kind, LinkKind::Vxlan { vni: own, port: on, .. } if (own, on) == (vni, port));
            let far_end = other
                .pod_networks(address)
                .tunnels
                .iter()
                .filter_map(|it| other.link(*it))
                .find(is_far_end);
            let mac = far_end.filter(|it| it.up && it.mac != link.mac).and_then(|it| it.mac);
            mac.is_some_and(|mac| {
                own.neighbour(link.index, next_hop) == Some(NeighbourState::Resolved(mac))
            }) && own.remote_for(link.index, next_hop).is_some_and(|it| other.is_local(it))
        }
        // A cloud's routes lead to the pods.
        _ if route.is_default() => {
            own.pod_networks(address).tunnels.is_empty() && !has_routes_to_peers(from)
        }
        LinkKind::Ipip | LinkKind::Other | LinkKind::Pair | LinkKind::Bridge { .. } => {
            other.is_local(next_hop)
        }
        _ => false,
    };
    leads_there && has_same_mtus
}

fn has_routes_to_peers(node: &NodeOutline) -> bool {
    let facts = &node.node.facts;
    facts.routes().any(|it| {
        it.gateway.is_some()
            && it.to.prefix_len() > 0
            && facts.pod_networks(it.to.addr()).contains(it.to.addr())
    })
}

/// From pod to pod, or with a node's own address where it has no pod.
fn simulate(
    from: &NodeOutline,
    to: &NodeOutline,
    family: usize,
    failures: &mut Failures,
) -> Option<Verdict> {
    let nodes = KnownNodes::new(vec![from.node.clone(), to.node.clone()], None)?;
    let destination = to.pod[family].map(|it| it.at).or(to.gateway[family].map(Endpoint::echo))?;
    let mut call =
        nodes.call_in(from.pod[family].map_or(NetnsId::of_node(0), |it| it.ns), destination);
    call.intent.assumes_listener = true;
    let mut outcomes = nodes.outcomes(&nodes.world, &call);
    // A node may well ignore echo requests.
    outcomes.retain(|it| {
        !(destination.proto.is_icmp()
            && it.path.verdict.failure() == Some(&Failure::NoListener(destination)))
    });
    outcomes.iter().for_each(|it| failures.add(&nodes, &nodes.world, it, Severity::Warning, None));
    Some(Verdict::of_all(outcomes.iter().map(|it| it.verdict)))
}

/// Two nodes that give their pods the same addresses. A range that takes in another's is the whole cluster's, on a bridge
/// that spans the nodes, or it lends single addresses as Calico's blocks do.
pub(super) fn overlaps(outlines: &[NodeOutline]) -> Vec<Concern> {
    let mut ranges: Vec<_> =
        outlines.iter().flat_map(|node| node.ranges.iter().map(move |net| (*net, node))).collect();
    ranges.sort_by_key(|(net, _)| *net);
    let is_spanning = |node: &NodeOutline, net: &ipnet::IpNet| {
        let facts = &node.node.facts;
        let bridge = facts.main_route(net.addr()).and_then(|it| it.link);
        facts
            .links()
            .iter()
            .any(|it| bridge.is_some() && it.master == bridge && !facts.is_pod_link(it.index))
    };
    let shared = ranges.chunk_by(|one, next| one.0 == next.0).filter_map(|same| match same {
        [(net, one), (_, other), ..] if !is_spanning(one, net) => {
            Some(Concern::PodRangesOverlap([one, other].map(|it| (it.name().to_owned(), *net))))
        }
        _ => None,
    });
    shared.collect()
}
