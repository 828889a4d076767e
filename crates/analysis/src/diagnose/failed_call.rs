//! An exchange that came to harm, as a call that can be simulated, with what is expected of it.

use std::net::IpAddr;

use ipnet::IpNet;
use tracer_datapath::{Intent, Observed, ObservedEnd};
use tracer_model::{facts::RouteQuery, finding::Cause, net::Proto};

use super::case::Case;
use crate::{
    candidate::Candidate,
    culprit::{CallStart, FailedCall},
    flow::Disposition,
};

impl Case<'_> {
    pub(super) fn failed_call(&self, candidate: &Candidate) -> Option<FailedCall> {
        // The fault is in a balancer that no snapshot holds.
        if matches!(candidate.cause, Cause::ReturnedWithOwnSource { .. }) {
            return None;
        }
        let (packet, observed) = (self.packet(), self.observed());
        let is_data =
            self.ends().original.proto != Proto::TCP || !packet.transport.tcp_flags().syn();
        Some(FailedCall {
            start: CallStart::of(self.flow, self.ends())?,
            start_node: None,
            data: Some((packet.direction, packet.length))
                .filter(|_| is_data && observed.end != ObservedEnd::Unsent),
            observed,
            needs_masquerade: self.needs_masquerade(),
        })
    }

    pub(super) fn observed(&self) -> Observed {
        let packet = self.packet();
        let end = match (&packet.disposition, self.drop()) {
            (Disposition::Unsent(_), _) => ObservedEnd::Unsent,
            (_, Some(drop)) => {
                ObservedEnd::Dropped { in_pod: drop.dropped.in_pod, engine: drop.decision.engine }
            }
            (Disposition::Inside, _) => ObservedEnd::Inside,
            _ => ObservedEnd::Passed,
        };
        let egress = packet.out_link.map(|link| (link, packet.tuple));
        let rule = self.drop().and_then(|drop| drop.decision.rule.clone());
        Observed { node: 0, direction: packet.direction, egress, end, rule }
    }

    pub(super) fn intent(&self) -> Intent {
        Intent {
            needs_masquerade: self.needs_masquerade(),
            ..Intent::of(self.facts, self.ends().original)
        }
    }

    /// Whether a pod's call left the cluster with the pod's own address, and nothing shows that such a call is answered.
    fn needs_masquerade(&self) -> bool {
        let (facts, ends, packet) = (self.facts, self.ends(), self.packet());
        let Some(link) = self.left_by().filter(|&link| facts.is_uplink(link)) else { return false };
        let (src, dst) = (packet.tuple.src, packet.tuple.dst);
        let is_from_pod =
            packet.in_link.is_some_and(|it| facts.is_pod_link(it) && !facts.is_stacked(it));
        let is_unchanged = src == ends.original.src && !ends.has_dnat() && packet.tunnel.is_none();
        let is_on_subnet =
            |address| facts.addresses().any(|own| own.link == link && own.net.contains(&address));
        // Some CNIs give pods addresses that the network knows: from the node's own subnet, or with an ip rule for each.
        let is_routable = self.pods_are_routable
            || facts.are_pods_routable_from(dst)
            || is_on_subnet(src)
            || self.route().rule.is_some();
        // The pods' range may wrongly cover the node's own subnet.
        let is_neighbour = is_on_subnet(dst)
            && !facts.is_node_address(dst)
            && facts.route(RouteQuery::to(dst)).next_hop(dst) == dst;
        let is_outside = !facts.may_be_in_cluster(dst) && !self.may_be_other_nodes_pod(src, dst);
        let is_first_request = self.is_request() && !self.is_answered() && self.service().is_none();
        is_first_request
            && is_from_pod
            && is_unchanged
            && !is_routable
            && (is_outside || is_neighbour)
    }

    /// A node that knows only its own pods' range takes addresses near it for other nodes' pods.
    fn may_be_other_nodes_pod(&self, own: IpAddr, other: IpAddr) -> bool {
        let nearby = IpNet::new(own, if own.is_ipv6() { 48 } else { 16 });
        !self.facts.pod_networks(other).cluster_wide && nearby.is_ok_and(|net| net.contains(&other))
    }
}
