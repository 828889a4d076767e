//! What WireGuard and IPsec lack, and the loss of their own packets.

use std::{net::IpAddr, time::Duration};

use tracer_model::{
    decision::Engine,
    finding::{Cause, WireGuardFault},
    net::IfIndex,
    packet::TunnelKind,
    record::{WireGuardPeer, WireGuardRoute},
};

use super::case::Case;
use crate::candidate::{Candidate, PathStage, Support};

/// WireGuard sends nothing in a session that is older, and asks for a new one.
const SESSION_LIFE: Duration = Duration::from_secs(180);
/// It asks for a handshake this often, so the last try can be that much older than a packet that waits.
const HANDSHAKE_RETRY: Duration = Duration::from_secs(6);

pub(super) fn ipsec(case: &Case) -> Option<Candidate> {
    let fault = case.node_drop_by(Engine::Ipsec)?.dropped.ipsec.as_deref()?;
    Some(Candidate::new(Cause::Ipsec(fault.clone()), PathStage::Routing, Support::Deduced))
}

/// The WireGuard device that the packet was sent on, and the peer that it chose.
fn wireguard_route<'a>(case: &Case<'a>) -> Option<(IfIndex, &'a WireGuardRoute)> {
    let link = case.packet().out_link?;
    Some((link, case.facts.wireguard_route(link, case.wire().dst)?))
}

pub(super) fn wireguard(case: &Case) -> Option<Candidate> {
    let (link, route) = wireguard_route(case)?;
    let was_dropped = case.node_drop_by(Engine::Unknown).is_some();
    let is_silent = case.left_by().is_some() && !case.receiver_is_alive();
    let fault = match route.peer {
        None if was_dropped => WireGuardFault::NoPeer,
        Some(WireGuardPeer { endpoint: None, .. }) if was_dropped => WireGuardFault::NoEndpoint,
        Some(WireGuardPeer { last_handshake: None, .. }) if is_silent => {
            WireGuardFault::NoHandshake
        }
        Some(WireGuardPeer { last_handshake: Some(then), .. }) if is_silent => {
            match case.exchange.opened.since(then) {
                age if age > SESSION_LIFE => WireGuardFault::StaleHandshake(age),
                _ => WireGuardFault::Silent,
            }
        }
        _ => return None,
    };
    let (stage, support) = match was_dropped {
        true => (PathStage::Egress, Support::Observed),
        false => (PathStage::Network, Support::Silence),
    };
    let cause = Cause::WireGuard { link: case.facts.named_link(link), route: route.clone(), fault };
    Some(Candidate::new(cause, stage, support))
}

/// The packet went into an encrypted tunnel, and the node drops what that tunnel sends or gets.
pub(super) fn tunnel_packet_dropped(case: &Case) -> Option<Candidate> {
    case.left_by().filter(|_| !case.receiver_is_alive())?;
    let (kind, peer) = encrypted_to(case)?;
    let slack = if lacks_session(case) { HANDSHAKE_RETRY } else { Duration::ZERO };
    let drop = case.facts.tunnel_drop(peer).filter(|it| it.time + slack >= case.exchange.opened)?;
    let cause = Cause::TunnelPacketDropped { kind, drop: drop.clone() };
    Some(Candidate::new(cause, PathStage::Egress, Support::Deduced))
}

fn encrypted_to(case: &Case) -> Option<(TunnelKind, IpAddr)> {
    if let Some((_, route)) = wireguard_route(case) {
        return Some((TunnelKind::WireGuard, route.peer?.endpoint?.ip()));
    }
    let tunnel = case.packet().tunnel.filter(|it| matches!(it.kind, TunnelKind::Ipsec { .. }))?;
    Some((tunnel.kind, tunnel.outer.dst))
}

fn lacks_session(case: &Case) -> bool {
    let Some(peer) = wireguard_route(case).and_then(|(_, route)| route.peer) else { return false };
    !matches!(peer.last_handshake, Some(then) if case.exchange.opened.since(then) <= SESSION_LIFE)
}
