//! Frames that no port of a bridge took.
//!
//! A bridge floods a frame for a MAC address that its FDB lacks, and every pod drops its clone as `OTHERHOST`. Which of
//! them did so says nothing. What matters is whether any of them has the packet's IP address.

use std::net::IpAddr;

use tracer_model::{
    facts::Facts,
    net::IfIndex,
    record::{Link, Namespace},
};

use super::case::Case;

pub(super) struct UnclaimedFrame<'a> {
    pub bridge: &'a Link,
    pub owner: AddressOwner,
}

/// Who on a bridge has a packet's destination address.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum AddressOwner {
    /// The pod behind this port. So the frame had the wrong MAC address.
    Pod(IfIndex),
    Nobody,
    /// Some pod's addresses are not known, or the frame was for a gateway.
    Unknown,
}

impl AddressOwner {
    pub(super) fn pod(self) -> Option<IfIndex> {
        if let Self::Pod(port) = self { Some(port) } else { None }
    }
}

impl<'a> Case<'a> {
    pub(super) fn unclaimed_frame(&self) -> Option<UnclaimedFrame<'a>> {
        let (facts, packet, drop) = (self.facts, self.packet(), self.drop()?);
        let is_refused_by_pods = drop.dropped.in_pod && drop.dropped.is_misaddressed();
        // With no other port to flood it to, `br_flood` frees the frame itself, as a tail call on some kernels.
        let has_no_port = drop.dropped.freed_in(&["br_flood"])
            || (drop.dropped.reason_is(&["NO_TX_TARGET"]) && packet.out_link.is_none());
        if !is_refused_by_pods && !has_no_port {
            return None;
        }
        let bridge = facts.link(facts.routed_link(drop.link?)).filter(|it| it.kind.is_bridge())?;
        let to = self.wire().dst;
        let is_on_link =
            facts.addresses().any(|own| own.link == bridge.index && own.net.contains(&to));
        let mut ports = facts.links();
        ports.retain(|port| port.master == Some(bridge.index) && port.up);
        let has_it = |port: &Link| pod_has(facts, port, to);
        // The sender's own port gets no clone, so its pod need not have been read.
        let lacks_it =
            |port: &&Link| has_it(port) == Some(false) || Some(port.index) == packet.in_link;
        let owner = match ports.iter().find(|port| has_it(port) == Some(true)) {
            Some(port) => AddressOwner::Pod(port.index),
            None if is_on_link && !facts.is_local(to) && ports.iter().all(lacks_it) => {
                AddressOwner::Nobody
            }
            None => AddressOwner::Unknown,
        };
        Some(UnclaimedFrame { bridge, owner })
    }
}

/// `None` if the addresses of the pod behind the port are not known.
fn pod_has(facts: &Facts, port: &Link, address: IpAddr) -> Option<bool> {
    match facts.within(Namespace::Pod(port.index)) {
        Some(inside) => Some(inside.is_local(address)),
        None => Some(facts.cluster.pod_behind(&port.name)?.addresses.contains(&address)),
    }
}
