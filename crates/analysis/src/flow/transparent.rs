//! Flows that end in the local stack, though neither of their addresses is the node's.
//!
//! A transparent proxy gets packets by a mark and a local route, and answers from the server's address on an
//! `IP_TRANSPARENT` socket. No probe fires on local delivery, but the answer gives it away: it has no `skb_iif`,
//! and a source address that the node lacks.
//!
//! The proxy may also connect to the server from the client's own address and port. Two connections then share one
//! tuple, and a packet's connection is told only by whether the node sent it.

use tracer_model::{facts::Facts, finding::FlowId, net::Direction};

use super::{
    packet::{ProbeHit, tuple_before_nat},
    state::Flow,
    table::FlowTable,
};

/// Whether a packet's first hit shows that a socket of the node sent it, from an address that is not the node's.
pub(super) fn is_sent_transparently(hit: &ProbeHit, facts: &Facts) -> bool {
    // A REJECT rule sends these from the server's address too, but from no socket.
    let is_refusal = || hit.headers.error().is_some() || hit.headers.transport.tcp_flags().rst();

    // An skb that is first seen as it is freed may have come in, and not got as far as being given an `skb_iif`.
    hit.is_from_stack(facts)
        && hit.dropped().is_none()
        && !is_refusal()
        && !facts.is_local(hit.ct_entry().map_or(hit.headers.tuple, tuple_before_nat).src)
}

impl Flow {
    /// Whether the packets seen so far rule out that the node sends this flow's packets in this direction.
    fn comes_from_elsewhere(&self, direction: Direction) -> bool {
        match self.sent_by_node {
            Some(own) => own != direction,
            None => self.two_way || self.is_forward(direction),
        }
    }
}

impl FlowTable {
    /// Of the flows that share the tuple by which `found` was found, the one that a packet's first hit belongs to.
    pub(super) fn side_of_proxy(
        &mut self,
        found: (FlowId, bool),
        hit: &ProbeHit,
        facts: &Facts,
    ) -> (FlowId, bool) {
        let Some(flow) = self.peek(found.0) else { return found };
        let direction = flow.direction(found.1);
        let other = flow.other_side.and_then(|id| self.peek(id));
        let (own, other) = match other {
            Some(other) if hit.is_from_stack(facts) != flow.comes_from_elsewhere(direction) => {
                (Some(flow), other)
            }
            Some(other) => (Some(other), flow),
            None if is_sent_transparently(hit, facts) && flow.comes_from_elsewhere(direction) => {
                (None, flow)
            }
            None => return found,
        };
        // When a client uses the tuple again, it is yet to be seen whether the proxy takes that call too.
        let is_kept = |own: &&Flow| !own.is_superseded_by(hit) || !hit.is_from_stack(facts);
        if let Some(own) = own.filter(is_kept) {
            return (own.id, own.is_forward(direction));
        }
        let other = other.id;
        let new = self.create_in_direction(hit, direction);
        self.pair(new, direction, other);
        (new, true)
    }

    /// Makes two flows the two sides of one proxy, which sends in this direction of the first.
    pub(super) fn pair(&mut self, one: FlowId, sent: Direction, other: FlowId) {
        for (id, sent, other) in [(one, sent, other), (other, sent.opposite(), one)] {
            if let Some(flow) = self.get(id) {
                (flow.sent_by_node, flow.other_side) = (Some(sent), Some(other));
            }
        }
    }
}
