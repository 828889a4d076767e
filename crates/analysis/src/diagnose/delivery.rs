//! The end of the path: duplicates, and drops that only the kernel's drop reason explains.

use tracer_model::{
    finding::{Cause, DropNote},
    net::Mac,
    record::{Dropped, LinkKind, Namespace, NeighbourState},
};

use super::case::Case;
use crate::candidate::{Candidate, PathStage, Support};
use crate::{
    exchange::Harm,
    flow::{Disposition, PacketDrop},
};

pub(super) fn duplicated(case: &Case) -> Option<Candidate> {
    let packet = case.packet();
    let (Harm::Duplicated, Disposition::Left(link)) = (case.harm, &packet.disposition) else {
        return None;
    };
    let promiscuous = case.facts.bridge_of(*link).filter(|bridge| bridge.promiscuous);
    let cause = Cause::Duplicated {
        receiver: case.facts.named(packet.tuple.destination()),
        copies: packet.copies,
        promiscuous_bridge: promiscuous.map(|bridge| bridge.name.clone()),
    };
    Some(Candidate::new(cause, PathStage::Egress, Support::Observed))
}

pub(super) fn dropped(case: &Case) -> Option<Candidate> {
    let drop = case.drop()?;
    let (note, support) = match link_layer_note(case, drop) {
        Some(note) => (note, Support::Observed),
        None => {
            let names = if drop.dropped.in_pod { &[] } else { sysctls_for(&drop.dropped) };
            let sysctls = names.iter().map(|name| case.facts.named_sysctl(name));
            (DropNote::Sysctls(sysctls.collect()), Support::DropOnly)
        }
    };
    Some(Candidate::new(Cause::KernelDrop(note), PathStage::Receiver, support))
}

/// A frame with the wrong MAC address, or with one that its tunnel does not know.
fn link_layer_note(case: &Case, drop: &PacketDrop) -> Option<DropNote> {
    let (facts, packet) = (case.facts, case.packet());
    if drop.dropped.is_misaddressed() && !drop.dropped.in_pod {
        let (link, sent_to) = packet.addressed?;
        let link = facts.link(link)?;
        if let Some(note) = stale_entry_in_pod(case, sent_to, link.mac) {
            return Some(note);
        }
        let is_tunnel = link.kind.is_tunnel();
        return Some(DropNote::WrongMacForNode {
            sent_to,
            link: link.name.clone(),
            own: link.mac,
            is_tunnel,
            sender: packet.came_in.map(|tunnel| facts.named_node(tunnel.outer.src)),
        });
    }
    let (out_link, mac) = (packet.out_link?, packet.out_mac?);
    // A bridge floods a frame for an address that it does not know, and each pod drops its copy.
    if drop.dropped.is_misaddressed()
        && packet.is_bridged
        && let Some(note) = stale_entry_in_pod(case, mac, None)
    {
        return Some(note);
    }
    let link = facts.link_name(facts.routed_link(out_link)).into_owned();
    if matches!(case.unclaimed_frame(), Some(frame) if frame.owner.pod().is_none()) {
        return Some(DropNote::Flooded { sent_to: mac, bridge: link });
    }
    if drop.dropped.is_misaddressed() {
        let entry = facts.neighbour_entry(facts.routed_link(out_link), packet.tuple.dst);
        let is_permanent = matches!(entry, Some(entry) if entry.is_permanent);
        return Some(DropNote::WrongMacForPod { sent_to: mac, link, is_permanent });
    }
    let kind = &facts.link(out_link)?.kind;
    let needs_entry = matches!(kind, LinkKind::Vxlan { remote: None, is_external: false, .. });
    let lacks_entry = packet.tunnel.is_none() && facts.fdb_entry(out_link, mac).is_none();
    (needs_entry && lacks_entry).then_some(DropNote::NoForwardingEntry { mac, link })
}

/// The sending pod's own neighbour entry, if that is where a wrong MAC address came from.
fn stale_entry_in_pod(case: &Case, sent_to: Mac, own: Option<Mac>) -> Option<DropNote> {
    let pod = case.packet().in_link?;
    let inside = case.facts.within(Namespace::Pod(pod))?;
    let entry =
        inside.neighbours().find(|entry| entry.state == NeighbourState::Resolved(sent_to))?;
    Some(DropNote::WrongMacInPod {
        pod: case.facts.named_link(pod),
        neighbour: inside.named_neighbour(&entry)?,
        own,
    })
}

/// The node's sysctls that bear on a drop.
fn sysctls_for(dropped: &Dropped) -> &'static [&'static str] {
    const BUFFERS: &[&str] = &["net.core.rmem_default", "net.core.rmem_max"];
    const BACKLOG: &[&str] = &["net.core.netdev_max_backlog"];
    match dropped.reason.as_deref() {
        Some("SOCKET_RCVBUFF" | "SOCKET_BACKLOG") => BUFFERS,
        Some("IP_INVALID_SOURCE" | "IP_INVALID_DEST" | "IP_LOCALNET") => {
            &["net.ipv4.conf.all.route_localnet"]
        }
        Some("IP_INADDRERRORS") => &["net.ipv4.ip_forward"],
        Some("CPU_BACKLOG") => BACKLOG,
        Some("TCP_LISTEN_OVERFLOW") => &["net.core.somaxconn"],
        None if dropped.freed_in(&["udp_queue_rcv", "udpv6_queue_rcv"]) => BUFFERS,
        None if dropped.freed_in(&["enqueue_to_backlog"]) => BACKLOG,
        _ => &[],
    }
}
