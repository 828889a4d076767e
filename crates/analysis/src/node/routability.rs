//! Learns whether pods are reachable from outside the cluster without masquerading.

use std::net::IpAddr;

use tracer_model::{facts::Facts, net::Direction};

use crate::flow::{Disposition, Flow, Hop};

/// Whether the network outside the cluster routes pods' own addresses. A reply from outside to a pod, on a flow
/// with no NAT, proves it.
#[derive(Default)]
pub(super) struct ProvenRoutability {
    pub is_proven: bool,
    /// The last peer whose answer was looked at for that. The next is often the same.
    last_peer: Option<IpAddr>,
}

impl ProvenRoutability {
    pub(super) fn learn(&mut self, flow: &Flow, hop: &Hop, facts: &Facts) {
        let peer = flow.ends.original.dst;
        let has_nat = flow.ends.translated != flow.ends.original;
        if self.is_proven || hop.direction != Direction::Reply || has_nat {
            return;
        }
        if let (Some(in_link), Disposition::Left(out_link)) = (hop.in_link, &hop.disposition)
            && self.last_peer != Some(peer)
            && facts.is_uplink(in_link)
            && facts.is_pod_link(*out_link)
        {
            self.last_peer = Some(peer);
            self.is_proven = !facts.may_be_in_cluster(peer) && !facts.is_node_or_gateway(peer);
        }
    }
}
