//! The end of the way: closed ports, duplicates, and drops that only the kernel's word explains.

use tracer_model::{
    finding::{Cause, DropNote, PortNote},
    net::{Direction, Proto},
    packet::IcmpMeaning,
    record::{Dropped, LinkKind},
};

use super::case::Case;
use crate::candidate::{Candidate, Stage, Support};
use crate::{
    exchange::Harm,
    flow::{Fate, PacketDrop},
};

pub(super) fn duplicated(case: &Case) -> Option<Candidate> {
    let packet = case.packet();
    let (Harm::Duplicated, Fate::Left(link)) = (case.harm, &packet.fate) else { return None };
    let promiscuous = case.facts.bridge_of(*link).filter(|bridge| bridge.promiscuous);
    let cause = Cause::Duplicated {
        receiver: case.facts.named(packet.tuple.destination()),
        copies: packet.copies,
        promiscuous_bridge: promiscuous.map(|bridge| bridge.name.clone()),
    };
    Some(Candidate { cause, stage: Stage::Egress, support: Support::Observed })
}

pub(super) fn port_closed(case: &Case) -> Option<Candidate> {
    let proto = case.ends().backend().proto;
    let at_receiver = case.drop().filter(|drop| drop.at_receiver);
    let (says_no_socket, says_nothing) = match at_receiver {
        Some(drop) if case.packet().direction == Direction::Original => {
            (drop.dropped.reason_is(&["NO_SOCKET"]), drop.dropped.reason.is_none())
        }
        _ => (false, false),
    };
    // A closed TCP port answers with a reset, and any other with an ICMP error.
    let is_refused_as_closed = match case.icmp() {
        _ if case.harm != Harm::Refused || case.node_drop().is_some() => false,
        Some(icmp) => icmp.error.meaning == IcmpMeaning::PortUnreachable && proto != Proto::TCP,
        None => true,
    };
    let is_lost_as_closed = says_no_socket && case.harm == Harm::Undelivered;
    if !proto.has_ports() || !(is_refused_as_closed || is_lost_as_closed) {
        return None;
    }
    let found_no_socket = says_no_socket || says_nothing;
    let cause = Cause::PortClosed { found_no_socket, note: port_note(case) };
    Some(Candidate {
        cause,
        stage: Stage::Receiver,
        support: Support::observed_if(found_no_socket),
    })
}

fn port_note(case: &Case) -> Option<PortNote> {
    let (facts, called) = (case.facts, case.ends().service());
    if let Some(service) = facts.service_at(called) {
        let port = service.ports.iter().find(|port| {
            port.proto == called.proto.0
                && (port.port == called.port || port.node_port == Some(called.port))
        })?;
        let target = port.target_port.clone()?;
        return Some(PortNote::TargetPort {
            service: service.name.clone(),
            port: port.port,
            target,
        });
    }
    if case.ends().has_dnat() || facts.virtual_service(called).is_some() {
        return None;
    }
    let mut links =
        facts.addresses_like(called.address).iter().filter_map(|own| facts.link(own.link));
    let dummy = links.find(|link| link.kind == LinkKind::Dummy)?;
    Some(PortNote::OnDummyLink(dummy.name.clone()))
}

pub(super) fn dropped(case: &Case) -> Option<Candidate> {
    let drop = case.drop()?;
    let (note, support) = match link_layer_note(case, drop) {
        Some(note) => (note, Support::Observed),
        None => {
            let names = if drop.dropped.in_pod { &[] } else { settings_for(&drop.dropped) };
            let settings = names.iter().map(|name| case.facts.named_setting(name));
            (DropNote::Settings(settings.collect()), Support::DropOnly)
        }
    };
    Some(Candidate { cause: Cause::KernelDrop(note), stage: Stage::Receiver, support })
}

/// A frame with the wrong MAC address, or with one that its tunnel does not know.
fn link_layer_note(case: &Case, drop: &PacketDrop) -> Option<DropNote> {
    let (facts, packet) = (case.facts, case.packet());
    if drop.dropped.is_misaddressed() && !drop.dropped.in_pod {
        let (link, sent_to) = packet.addressed?;
        let link = facts.link(link)?;
        let is_tunnel = link.kind.is_tunnel();
        return Some(DropNote::WrongMacForNode {
            sent_to,
            link: link.name.clone(),
            own: link.mac,
            is_tunnel,
        });
    }
    let (out_link, mac) = (packet.out_link?, packet.out_mac?);
    let link = facts.link_name(facts.routed_link(out_link)).into_owned();
    if drop.dropped.is_misaddressed() {
        return Some(DropNote::WrongMacForPod { sent_to: mac, link });
    }
    let needs_entry = matches!(facts.link(out_link)?.kind, LinkKind::Vxlan { remote: None, .. });
    if needs_entry && packet.tunnel.is_none() && facts.tunnel_peer(out_link, mac).is_none() {
        return Some(DropNote::NoForwardingEntry { mac, link });
    }
    None
}

/// The node's sysctls that bear on a drop.
fn settings_for(dropped: &Dropped) -> &'static [&'static str] {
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
