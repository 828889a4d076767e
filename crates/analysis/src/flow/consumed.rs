//! Packets that a receiver acts on and then frees with `kfree_skb`, as if it had dropped them.

use tracer_model::{decision::Engine, packet::Transport};

use super::packet::ProbeHit;

/// Whether the hit is a `kfree_skb` that is no drop.
pub(super) fn is_consumed(hit: &ProbeHit) -> bool {
    let Some(dropped) = hit.dropped() else { return false };
    // Reassembly and GRO hang the later skbs on the first one's `frag_list`, which `skb_release_data` frees however
    // the packet ends. If that is a drop, the first skb reports it.
    if dropped.reason.is_none() && dropped.freed_in(&["skb_release_data"]) {
        return true;
    }
    if dropped.engine() != Engine::Socket {
        return false;
    }
    // The stack gives each raw socket a clone, which its filter may refuse and its program need not read.
    let is_clone = dropped.reason_is(&["SOCKET_FILTER", "QUEUE_PURGE"]);
    // `ping_rcv` looks only for a ping socket, after a raw socket has had its clone, and `icmpv6_rcv` frees an error
    // that it has passed on.
    let is_done_with = dropped.reason.is_none() || dropped.reason_is(&["NO_SOCKET"]);
    match hit.headers.transport {
        Transport::Echo { request: true, .. } => is_clone,
        Transport::Echo { request: false, .. } => is_clone || is_done_with,
        // The clone in a socket's error queue is kept as a hit, and shown as a discarded clone.
        Transport::Error(_) if dropped.freed_in(&["skb_queue_purge"]) => false,
        Transport::Error(_) => is_clone || is_done_with,
        _ => false,
    }
}
