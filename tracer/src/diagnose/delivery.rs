//! The end of the way: closed ports, refusals, duplicates, and drops that nothing else explains.

use tracer_model::{net::Proto, packet::IcmpMeaning, record::LinkKind};

use super::{Code, Finding, case::Case, explain_drop};
use crate::flow::{Direction, Fate, Harm};

pub fn duplicate(case: &Case) -> Option<Finding> {
    let trip =
        case.trouble(|trouble| &trouble.duplicate).filter(|_| case.harm == Harm::Duplicated)?;
    let Fate::Left(link) = trip.fate else { return None };
    let bridge = case.facts.bridge_of(link).filter(|bridge| bridge.promiscuous);
    let message =
        format!("one packet reached {} more than once", case.facts.named(trip.tuple.destination()));
    let finding = Finding::new(Code::DuplicateDelivery, link.get(), message)
        .seen(format!(
            "the {} {} left by {} {} times",
            trip.noun(),
            trip.tuple,
            case.link(link),
            trip.copies
        ))
        .node(bridge.map(|bridge| format!("{} is promiscuous", bridge.name)))
        .fix(match bridge {
            Some(_) => "use either a promiscuous bridge or hairpin mode, not both",
            None => "look for what copies packets: a TEE or dup rule, or a tc mirred action",
        });
    Some(finding)
}

pub fn port_closed(case: &Case) -> Option<Finding> {
    let flow = case.flow;
    let backend = flow.backend();
    let no_socket = case.loss().filter(|loss| {
        case.trip.direction == Direction::Original
            && (loss.dropped.reason_is(&["NO_SOCKET"]) || loss.dropped.reason.is_none())
            && loss.dropped.at_socket()
    });
    let refused = case.harm == Harm::Refused
        && case.node_loss().is_none()
        && case.notice().is_none_or(|notice| {
            notice.error.meaning == IcmpMeaning::PortUnreachable && backend.proto != Proto::TCP
        });
    let named = no_socket.is_some_and(|loss| loss.dropped.reason.is_some());
    if !backend.proto.has_ports() || !(refused || (named && case.harm == Harm::Lost)) {
        return None;
    }
    let port = case.facts.service_at(flow.service()).and_then(|service| {
        let called = flow.original.dport;
        let port = service.ports.iter().find(|port| {
            port.proto == backend.proto.0 && (port.port == called || port.node_port == Some(called))
        })?;
        Some(format!(
            "{} maps port {} to targetPort {}",
            service.name,
            port.port,
            port.target_port.as_ref()?
        ))
    });
    let message = format!("nothing listens on {} {}", backend.proto, case.backend());
    let finding = Finding::new(Code::PortClosed, backend, message)
        .inferred_if(no_socket.is_none())
        .seen(case.translation())
        .seen(no_socket.map(|_| format!("{} arrived, and found no socket", case.packet())))
        .seen(case.outcome())
        .node(port)
        .also(
            no_socket
                .is_none()
                .then(|| "a firewall there that rejects would look the same".to_owned()),
        )
        .fix(match flow.has_dnat() {
            true => {
                "make the service's targetPort the port that the container listens on, and have it \
                     listen on the pod's address and not only on localhost"
            }
            false => "check that the server is running, and listens on this address and port",
        });
    Some(finding)
}

/// An ICMP error that only a firewall sends.
pub fn refused_elsewhere(case: &Case) -> Option<Finding> {
    let (from, meaning) = case.remote_notice().filter(|_| case.harm == Harm::Refused)?;
    if !matches!(meaning, IcmpMeaning::Prohibited | IcmpMeaning::PortUnreachable) {
        return None;
    }
    let message = format!("a firewall at {} rejected the packet", case.facts.named_node(from));
    let finding = Finding::new(Code::RuleDrop, from, message).inferred().seen(case.translation());
    Some(finding.seen(case.outcome()).fix("run viptrace there to name the rule"))
}

pub fn dropped(case: &Case) -> Option<Finding> {
    let (loss, trip) = (case.loss()?, case.trip);
    let dropped = &loss.dropped;
    let place = match dropped.in_pod {
        true => format!("the pod behind {}", case.link(loss.link)),
        false => "the node".to_owned(),
    };
    let message = format!("{place} dropped the packet: {}", explain_drop(dropped));
    let finding = Finding::new(Code::KernelDrop, &message, &message)
        .seen(format!("{} came from {}", case.packet(), case.link(trip.entry)))
        .seen(dropped.reason.as_ref().map(|reason| format!("the kernel's reason: {reason}")))
        .seen(case.outcome());
    let addressed = trip.addressed.filter(|_| dropped.misaddressed() && !dropped.in_pod);
    if let Some((link, mac)) = addressed
        && let Some(link) = case.facts.link(link)
    {
        let own = link.mac.map_or("another".to_owned(), |mac| mac.to_string());
        let finding = finding
            .node(format!("it was sent to {mac}, but the address of {} is {own}", link.name));
        return Some(finding.fix(match link.kind.is_tunnel() {
            true => "the sending node has an old MAC address for this tunnel end: restart the CNI's agent \
                     on this node so that it announces the new one",
            false => "the sender has a stale neighbour entry: flush it (ip neigh flush)",
        }));
    }
    if let Some((link, Some(mac))) = trip.sent {
        let name = case.facts.link_name(case.facts.routed_link(link));
        let to = trip.tuple.dst;
        if dropped.misaddressed() && dropped.in_pod {
            return Some(finding.node(format!("it was sent to {mac}, which is not the pod's")).fix(
                format!("delete the stale neighbour entry where it was sent from: on the node, ip neigh del {to} dev {name}"),
            ));
        }
        let by_entries = |kind: &LinkKind| matches!(kind, LinkKind::Vxlan { remote: None, .. });
        if case.facts.link_is(Some(link), by_entries) && case.facts.tunnel_peer(link, mac).is_none()
        {
            return Some(
                finding
                    .node(format!("{name} has no forwarding entry for {mac}, the tunnel end for {to}"))
                    .fix("restart the CNI's agent on this node, which writes those entries (bridge fdb)"),
            );
        }
    }
    let settings = super::reasons::settings(dropped).iter().filter(|_| !dropped.in_pod);
    let finding = settings.fold(finding, |finding, name| finding.node(case.setting(name)));
    Some(finding.fix(super::reasons::advice(dropped)))
}
