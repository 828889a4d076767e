//! The echo requests of `check --call`, which test the network between the nodes.
//!
//! A node calls a few that were read before it, since only their snapshots say what they answer on. An answer shows both
//! directions. Each partner gets three: a small one and a full-size one in the pod network, and a small one at its own address.

use std::net::IpAddr;

use tracer_datapath::{NetnsId, Origin};
use tracer_model::{
    facts::RouteQuery,
    net::{Endpoint, Proto},
    record::{CallResult, LinkKind, OwnCall},
};

use super::outline::NodeOutline;
use crate::{
    audit::{LocalPod, ProofResult, Requirement, incoming},
    concern::Concern,
    nodes::KnownNodes,
};

/// Neighbours in the order of names often share a rack or a zone, so one partner is far off.
pub fn partners(position: usize) -> Vec<usize> {
    let mut all = Vec::from_iter([1, 2].into_iter().filter_map(|back| position.checked_sub(back)));
    all.extend(Some(position / 2).filter(|it| position > 0 && !all.contains(it)));
    all
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodePair {
    pub from: String,
    pub to: String,
}

impl NodePair {
    pub fn of(from: &str, to: &str) -> Self {
        Self { from: from.to_owned(), to: to.to_owned() }
    }

    /// The one node that all of several pairs have in common.
    pub fn common(pairs: &[Self]) -> Option<&str> {
        let [first, _, ..] = pairs else { return None };
        [&first.from, &first.to]
            .into_iter()
            .find(|node| pairs.iter().all(|it| it.from == **node || it.to == **node))
            .map(|it| &**it)
    }
}

/// The addresses at which a node's own rules and sysctls let an echo request be answered.
#[derive(Clone, Copy, Debug, Default)]
pub struct EchoTargets {
    pub in_pod_network: Option<IpAddr>,
    pub own: Option<IpAddr>,
}

impl EchoTargets {
    pub(super) fn of(
        nodes: &KnownNodes,
        pods: &[Vec<LocalPod>; 2],
        gateway: [Option<IpAddr>; 2],
    ) -> Self {
        const TRIED_PODS: usize = 3;
        let facts = nodes.facts(0);
        let is_answered = |to: &IpAddr, origin: Option<(Origin, IpAddr)>| {
            let Some((origin, source)) = origin else { return true };
            let call = nodes.call(0, origin, Some(source), Endpoint::echo(*to));
            let mut world = nodes.world.clone();
            world.cut_rules_to(&[call.tuple]);
            nodes.outcomes(&world, &call).iter().all(|it| !it.verdict.is_failure())
        };
        // Any peer stands for the one that will call: by the gateway of a route to its pods, or by that route's own address.
        let by_peer = |like: &IpAddr| {
            let is_to_pods = |it: &&tracer_model::record::Route| {
                it.gateway.is_some()
                    && it.to.prefix_len() > 0
                    && facts.pod_networks(*like).contains(it.to.addr())
            };
            let gateway = facts.routes().filter(is_to_pods).min_by_key(|it| it.to)?;
            let source =
                gateway.gateway.filter(|it| gateway.to.contains(it)).unwrap_or(gateway.to.addr());
            Some((incoming(nodes, source)?, source))
        };
        let of_pods =
            pods.iter().flat_map(|all| all.iter().take(TRIED_PODS)).map(|it| it.at.address);
        let in_pod_network =
            gateway.into_iter().flatten().chain(of_pods).find(|it| is_answered(it, by_peer(it)));
        Self { in_pod_network, own: nodes.addresses_in(NetnsId::of_node(0)).first().copied() }
    }
}

/// What one node's calls to another did.
pub struct PairEchoes {
    pub pair: NodePair,
    pub small: OwnCall,
    pub full_size: OwnCall,
    pub underlay: Option<OwnCall>,
}

impl PairEchoes {
    pub(super) fn is_answered(&self) -> bool {
        [self.small, self.full_size].iter().all(|it| it.result == CallResult::Answered)
    }
}

/// A loss that either node's own state accounts for has its concern already.
pub(super) fn judge(
    echoes: &[PairEchoes],
    outlines: &[NodeOutline],
    failing: &[NodePair],
) -> Vec<Concern> {
    let outline = |name: &str| outlines.iter().find(|it| it.name() == name);
    let fails_itself = |name: &str| {
        let mut proofs = outline(name).into_iter().flat_map(|it| &it.audit.proofs);
        proofs.any(|it| {
            matches!(it.requirement, Requirement::PodToPeers | Requirement::PeersToPod)
                && it.result == ProofResult::Fails
        })
    };
    let is_explained = |NodePair { from, to }: &NodePair| {
        fails_itself(from)
            || fails_itself(to)
            || [NodePair::of(from, to), NodePair::of(to, from)]
                .iter()
                .any(|it| failing.contains(it))
    };
    let mut concerns = Vec::new();
    for echo in echoes.iter().filter(|it| !is_explained(&it.pair)) {
        let new = match (echo.small.result, echo.full_size.result) {
            // Where path MTU discovery works, the request was sent again at the size that fits.
            (CallResult::Answered, CallResult::Unanswered) => Concern::FullSizeLost {
                pairs: Vec::new(),
                length: echo.full_size.full_size.unwrap_or_default(),
            },
            (CallResult::Answered, _) => continue,
            _ => Concern::Unanswered {
                pairs: Vec::new(),
                tunnel: outline(&echo.pair.from).and_then(|it| tunnel_to(it, echo.small.tuple.dst)),
                underlay_answers: echo.underlay.is_some_and(|it| it.result == CallResult::Answered),
            },
        };
        let known = concerns.iter().position(|(known, _)| *known == new).unwrap_or(concerns.len());
        concerns.extend((known == concerns.len()).then_some((new, Vec::new())));
        concerns[known].1.push(echo.pair.clone());
    }
    let with_pairs = |(mut concern, all): (Concern, Vec<NodePair>)| {
        if let Concern::Unanswered { pairs, .. } | Concern::FullSizeLost { pairs, .. } =
            &mut concern
        {
            *pairs = all;
        }
        concern
    };
    concerns.into_iter().map(with_pairs).collect()
}

/// The protocol and port of the tunnel by which a node reaches an address. An eBPF dataplane's or Open vSwitch's has no
/// route of its own.
fn tunnel_to(from: &NodeOutline, address: IpAddr) -> Option<(Proto, Option<u16>)> {
    let facts = &from.node.facts;
    let routed = facts
        .route(RouteQuery::to(address))
        .link()
        .and_then(|it| facts.link(it))
        .filter(|it| it.kind.is_tunnel());
    let link =
        routed.or_else(|| facts.links().into_iter().find(|it| it.up && it.kind.is_external()))?;
    Some(match link.kind {
        LinkKind::Vxlan { port, .. } | LinkKind::Geneve { port, .. } => (Proto::UDP, Some(port)),
        LinkKind::Ipip => (Proto::IPIP, None),
        LinkKind::Gre { .. } => (Proto::GRE, None),
        LinkKind::Ipsec => (Proto::ESP, None),
        _ => (Proto::UDP, None),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_node_is_in_a_few_pairs_however_many_there_are() {
        for count in [2, 3, 10, 5000] {
            let mut pairs = vec![0; count];
            for position in 0..count {
                for partner in partners(position) {
                    assert!(
                        partner < position,
                        "{position} calls {partner}, which is not read yet"
                    );
                    pairs[position] += 1;
                    pairs[partner] += 1;
                }
            }
            assert!(
                pairs.iter().all(|it| ((count - 1).min(2)..=7).contains(it)),
                "{count}: {pairs:?}"
            );
        }
    }
}
