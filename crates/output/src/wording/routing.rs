//! Forwarding, routes and the reverse path filter.

use std::{fmt::Display, net::IpAddr};

use tracer_model::{
    finding::{ExpectedRoute, LastSeen},
    named::{NamedLink, NamedRoute, Sysctl},
    record::RouteKind,
};

use super::draft::{Draft, EvidenceLabel::*};

impl Draft<'_> {
    pub(super) fn forwarding_off(self, sysctl: &Sysctl) -> Self {
        let source = self.source();
        self.node_message("does not forward packets")
            .packet(format!("came from {source} and was dropped at routing"))
            .sysctl(sysctl)
            .fix(format!("sysctl -w {}=1", sysctl.name))
    }

    pub(super) fn unroutable(
        self,
        to: IpAddr,
        kind: Option<RouteKind>,
        route: &NamedRoute,
    ) -> Self {
        let is_unsent = self.witness.last_seen == LastSeen::Unsent;
        let draft = self.translation().packet(if is_unsent {
            "failed before any packet was sent"
        } else {
            "was dropped at routing"
        });
        let covers_more =
            matches!(&route.route, Some(it) if it.to.prefix_len() < it.to.max_prefix_len());
        let is_pod_block =
            kind == Some(RouteKind::Blackhole) && covers_more && draft.witness.has_dnat();
        let draft = match kind {
            None => draft.node_message(format!("has no route to {to}")),
            Some(RouteKind::Blackhole) => {
                draft.message(format!("a blackhole route swallows packets to {to}")).route(route)
            }
            Some(_) => draft.message(format!("a route declares {to} unreachable")).route(route),
        };
        if kind.is_some() && !covers_more {
            return draft.fix(format!(
                "find what put that route or rule there, and remove it if {to} should be reachable"
            ));
        }
        draft
            .add_if(is_pod_block, Also, "a CNI puts such a route over the node's own pod block, so a pod's own route is missing")
            .fix(format!("add a route to {to}; if that is a pod, check that it exists and restart the CNI's agent"))
    }

    pub(super) fn remote_unroutable(self, from: IpAddr, to: IpAddr) -> Self {
        self.message(format!("{from} has no route to {to}"))
            .fix(format!("add a route for {to} on {from}"))
    }

    pub(super) fn ttl_expired(self, at: Option<IpAddr>, to: IpAddr) -> Self {
        let at = at.map_or("this node".to_owned(), |at| at.to_string());
        let (source, ttl) = (self.source(), self.witness.ttl);
        self.message(format!(
            "the packet's time to live ran out at {at}: the route to {to} may be a loop"
        ))
        .packet(format!("came from {source} with TTL {ttl}"))
        .fix(format!("check that the next hop does not route {to} back here, and the sender's TTL"))
    }

    pub(super) fn localhost_source(self, sysctl: &Sysctl) -> Self {
        let source = self.witness.wire().src;
        self.message(format!("a packet from {source} cannot be routed out of the node"))
            .translation()
            .packet("was dropped when it was routed again")
            .sysctl(sysctl)
            .fix(
                "call the node's own address in place of localhost; kube-proxy serves NodePorts there only \
                 in iptables mode, with --iptables-localhost-nodeports",
            )
    }

    pub(super) fn tunnel_source_gone(self, tunnel: &NamedLink, source: IpAddr) -> Self {
        self.message(format!(
            "{tunnel} sends from {source}, which is not one of the node's addresses"
        ))
        .packet(format!("was dropped by {tunnel} before it was encapsulated"))
        .fix(
            "restart the CNI's agent, so that it makes the tunnel again with the node's present \
                 address, and keep that address from changing",
        )
    }

    pub(super) fn tunnel_unroutable(self, tunnel: &NamedLink, remote: IpAddr) -> Self {
        self.node_message(format!("has no route to {remote}, the remote end of {tunnel}"))
            .packet(format!("was dropped by {tunnel} before it was encapsulated"))
            .fix(format!("add a route to {remote}, or have that node advertise an address that this one can reach"))
    }

    pub(super) fn pod_route_diverted(
        self,
        priority: u32,
        taken: &NamedRoute,
        bypassed: &NamedRoute,
        pods: impl Display,
    ) -> Self {
        let (to, ahead) = (self.witness.tuple.dst, priority.saturating_sub(1));
        self.message(format!("an ip rule sends packets for the pod at {to} past the route to it"))
            .left("")
            .route(taken)
            .node(format!("the main table has {bypassed}"))
            .fix(format!("narrow that rule, or put one ahead of it: ip rule add pref {ahead} to {pods} lookup main"))
    }

    pub(super) fn rule_shadowed(self, taken: &NamedRoute, shadowed: &NamedRoute) -> Self {
        let (Some(first), Some(second)) = (&taken.rule, &shadowed.rule) else { return self };
        self.message(format!("the ip rule \"{first}\" shadows \"{second}\", and nothing came back on its path"))
            .left("")
            .route(taken)
            .node(format!("never reached: {shadowed}"))
            .fix("see which of the two is meant; a deleted pod can leave its rule behind for the next pod at its address, and `ip rule del` removes that")
    }

    pub(super) fn pod_route_missing(self, taken: &NamedRoute, expected: &ExpectedRoute) -> Self {
        let to = self.witness.tuple.dst;
        let draft = if self.witness.backend.at.address == to { self.translation() } else { self };
        draft
            .node_message(format!("has no route to the pod at {to}, but for its default route"))
            .left(", in no tunnel")
            .route(taken)
            .node(match expected {
                ExpectedRoute::TunnelDown(tunnel) => format!("the tunnel {tunnel} is down"),
                ExpectedRoute::Like(route) => format!("other pods have routes, such as {route}"),
                ExpectedRoute::Tunnel(tunnel) => format!("other nodes' pods are reached through {tunnel}"),
            })
            .fix(
                "restart the CNI's agent on this node, so that it writes its routes again; if the route \
                 stays away, check that the pod and its node still exist",
            )
    }

    pub(super) fn reverse_path(
        self,
        link: &NamedLink,
        back: &NamedRoute,
        own: &Sysctl,
        all: &Sysctl,
    ) -> Self {
        let (source, link) = (self.witness.wire().src, &link.name);
        self.message(match &back.link {
                Some(other) => format!("the reverse path filter dropped a packet that came in on {link}, because {source} is reached by {other}"),
                None => format!("the reverse path filter dropped a packet on {link}: no route leads back to {source}"),
            })
            .packet("was dropped at routing")
            .sysctl(own)
            .sysctl(all)
            .node(format!("route back: {back}"))
            .fix(format!("route {source} back through {link}, or sysctl -w {}=2", own.name))
    }
}
