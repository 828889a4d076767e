//! Packets that IPsec encrypts as they leave.
//!
//! xfrm encrypts a packet after NAT and before any egress hook, so the next hit in its skb shows the ESP packet.
//! That hit is given the headers that the inner packet must have had, with ESP as their tunnel.

use tracer_model::{
    facts::Facts,
    net::Direction,
    packet::Headers,
    record::{Context, Point, Tracking},
};

use super::{
    packet::{Packet, ProbeHit},
    state::{EspExit, Flow},
};

/// The ESP `hit` with the inner headers of `packet`, if that can be the packet that it holds.
pub(super) fn as_hit_of(packet: &Packet, hit: &ProbeHit, facts: &Facts) -> Option<ProbeHit> {
    let (last, esp) = (packet.hits.last()?, hit.at.esp?);
    if last.at.skb != hit.at.skb || last.exits(facts) || last.dropped().is_some() {
        return None;
    }
    Some(ProbeHit::new(hit.at.clone(), Headers { tunnel: Some(esp.tunnel()), ..last.headers }))
}

/// Fills in the ESP hits of a packet that is about to be emitted, from what its flow has shown by now.
pub(super) fn complete(packet: &mut Packet, direction: Direction, flow: &mut Flow, facts: &Facts) {
    if let Some(exit) = flow.esp_exits.as_ref().and_then(|exits| exits[direction as usize]) {
        add_exit_of_segments(packet, exit, facts);
    }
    let has_flows_tuple = packet.first().headers.error().is_none();
    // An egress on a tunnel device, before encryption, has shown the tuple after NAT already.
    let was_seen_translated = packet.hits.iter().any(|hit| hit.is_egress() && !hit.is_encrypted());
    for hit in packet.hits.iter_mut().filter(|hit| hit.is_encrypted()) {
        if has_flows_tuple && !was_seen_translated {
            hit.headers.tuple = flow.ends.outgoing(direction);
        }
        if let (true, Some(esp)) = (hit.is_egress(), hit.at.esp) {
            flow.esp_exits.get_or_insert_default()[direction as usize] =
                Some(EspExit { link: hit.at.link, esp });
        }
    }
}

/// xfrm segments a GSO skb into new skbs before it encrypts them, and no probe can tell which packet those came
/// from. Unless it was dropped, it is taken to have left as the flow's last unsegmented packet did.
fn add_exit_of_segments(packet: &mut Packet, exit: EspExit, facts: &Facts) {
    let has_ended = packet.hits.iter().any(|hit| hit.exits(facts) || hit.dropped().is_some());
    let Some(last) = packet.hits.last().filter(|last| last.at.gso_size > 0 && !has_ended) else {
        return;
    };
    let at = Context {
        point: Point::Egress,
        link: exit.link,
        esp: Some(exit.esp),
        tracking: Tracking::None,
        ..last.at.clone()
    };
    let headers = Headers { tunnel: Some(exit.esp.tunnel()), ..last.headers };
    packet.hits.push(ProbeHit::new(at, headers));
}
