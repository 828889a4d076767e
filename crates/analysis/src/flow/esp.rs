//! Packets that IPsec encrypts on their way out.
//!
//! IPsec takes a packet after NAT and before any probe on a link, so the next that is seen of it is the ESP
//! packet. That hop is given the headers that the packet must have had, with ESP as their tunnel.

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

/// `hit` as the next of `packet`, if that can be what it holds.
pub(super) fn as_hit_of(packet: &Packet, hit: &ProbeHit, facts: &Facts) -> Option<ProbeHit> {
    let (last, esp) = (packet.hits.last()?, hit.at.esp?);
    if last.at.skb != hit.at.skb || last.exits(facts) || last.dropped().is_some() {
        return None;
    }
    Some(ProbeHit {
        work: None,
        at: hit.at.clone(),
        headers: Headers { tunnel: Some(esp.tunnel()), ..last.headers },
    })
}

/// Completes a packet that is about to be handed on, with what its flow has shown by now.
pub(super) fn complete(packet: &mut Packet, direction: Direction, flow: &mut Flow, facts: &Facts) {
    if let Some(exit) = flow.esp_exits.as_ref().and_then(|exits| exits[direction as usize]) {
        add_exit_of_segments(packet, exit, facts);
    }
    let has_flows_tuple = packet.first().headers.error().is_none();
    // A tunnel's device shows the packet after NAT.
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

/// IPsec cuts a large packet into new buffers before it encrypts them, and no probe can tell whose they are.
/// Unless it was dropped, it left as the flow's last small packet did.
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
