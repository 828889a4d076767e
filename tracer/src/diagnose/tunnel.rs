//! Packets that left in a tunnel and were not answered. What happened to them is inferred.

use tracer_model::packet::{IcmpMeaning, TunnelKind};

use super::{Code, Finding, case::Case, finding::list};

pub fn no_reply(case: &Case) -> Option<Finding> {
    let link = case.left_by()?;
    let facts = case.facts;
    let Some(tunnel) = case.trip.tunnel else {
        let device = facts.link(link).filter(|link| link.kind.is_tunnel())?;
        let message =
            format!("packets left through the tunnel {}, and nothing came back", device.name);
        let finding = Finding::new(Code::TunnelNoReply, &device.name, message).inferred();
        return Some(
            finding
                .seen(case.translation())
                .seen(case.outcome())
                .fix("run viptrace on the peer node"),
        );
    };
    let peer = tunnel.outer.dst;
    let traffic = match tunnel.kind {
        TunnelKind::Vxlan { .. } => format!("UDP port {}", tunnel.outer.dport),
        TunnelKind::Ipip => format!("IP protocol {}", tunnel.outer.proto.0),
    };
    let inner = case.trip.tuple.dst;
    let pod_node =
        facts.cluster.pod_at(inner).and_then(|pod| facts.cluster.node(pod.node.as_ref()?));
    let node = pod_node
        .or_else(|| facts.cluster.nodes().find(|n| n.pod_cidrs.iter().any(|c| c.contains(&inner))));
    let mismatch =
        node.filter(|node| !node.internal_ips.is_empty() && !node.internal_ips.contains(&peer));
    let (source, is_foreign) = (tunnel.outer.src, !facts.is_local(tunnel.outer.src));
    let is_closed = case.remote_notice() == Some((peer, IcmpMeaning::PortUnreachable));
    let message = format!(
        "packets left in {} for {}, and nothing came back",
        tunnel.kind.name().to_uppercase(),
        facts.named_node(peer)
    );
    let finding = Finding::new(Code::TunnelNoReply, peer, message)
        .inferred()
        .seen(case.translation())
        .seen(format!("{} left by {} inside {}", case.packet(), case.link(link), tunnel.outer))
        .seen(case.outcome())
        .seen(
            case.notice()
                .map(|notice| format!("{} sent ICMP {}", notice.from, notice.error.meaning)),
        )
        .node(mismatch.map(|node| {
            let ips = list(&node.internal_ips);
            format!(
                "{inner} is on node {}, whose InternalIP is {ips}, not the tunnel's remote {peer}",
                node.name
            )
        }))
        .node(is_foreign.then(|| format!("it was sent from {source}, which the node does not have")))
        .fix(match mismatch {
            _ if is_foreign => {
                "restart the CNI's agent, so that its tunnel takes the node's present address".to_owned()
            }
            Some(_) => {
                "have that node advertise its InternalIP to the CNI (flannel's --iface, Calico's \
                 IP_AUTODETECTION_METHOD)"
                    .to_owned()
            }
            None if is_closed => format!(
                "nothing on {peer} takes {traffic}: check that its CNI agent is running and uses the \
                 same port, and that its firewall does not reject it"
            ),
            None => format!(
                "allow {traffic} between the nodes, both ways, in firewalls and security groups; \
                 viptrace on {peer} shows whether it arrives"
            ),
        });
    Some(finding)
}
