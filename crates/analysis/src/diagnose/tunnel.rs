//! Packets that left in a tunnel and were not answered. What happened to them is inferred.

use tracer_model::{
    cluster::Node,
    finding::{Cause, TunnelFault},
    packet::{IcmpMeaning, Tunnel},
    record::LinkKind,
};

use super::case::Case;
use crate::candidate::{Candidate, PathStage, Support};

pub(super) fn no_reply(case: &Case) -> Option<Candidate> {
    let link = case.left_by()?;
    let cause = match case.packet().tunnel {
        _ if case.receiver_is_alive() => return None,
        // What is known of a WireGuard peer says more, also of a tunnel that is inside WireGuard.
        _ if case.facts.wireguard_route(link, case.wire().dst).is_some() => return None,
        Some(tunnel) => {
            let peer = Some(case.facts.named_node(tunnel.outer.dst));
            Cause::TunnelSilent { peer, fault: fault(case, tunnel) }
        }
        None if case.facts.link_is(Some(link), LinkKind::is_tunnel) => {
            Cause::TunnelSilent { peer: None, fault: None }
        }
        None => return None,
    };
    Some(Candidate::new(cause, PathStage::Network, Support::Silence))
}

fn fault(case: &Case, tunnel: Tunnel) -> Option<TunnelFault> {
    let remote = tunnel.outer.dst;
    if !case.facts.is_local(tunnel.outer.src) && !case.facts.is_packets_only() {
        return Some(TunnelFault::ForeignSource);
    }
    if let Some(node) = node_of_receiver(case)
        && !node.internal_ips.is_empty()
        && !node.internal_ips.contains(&remote)
    {
        let internal_ips = node.internal_ips.clone();
        return Some(TunnelFault::WrongRemote { node: node.name.clone(), internal_ips });
    }
    let is_refused = case.remote_icmp() == Some((remote, IcmpMeaning::PortUnreachable));
    is_refused.then_some(TunnelFault::PortClosed)
}

fn node_of_receiver<'a>(case: &Case<'a>) -> Option<&'a Node> {
    let (cluster, receiver) = (&case.facts.cluster, case.packet().tuple.dst);
    let by_pod = cluster.pod_at(receiver).and_then(|pod| cluster.node(pod.node.as_ref()?));
    by_pod.or_else(|| {
        cluster.nodes().find(|node| node.pod_cidrs.iter().any(|net| net.contains(&receiver)))
    })
}
