//! What is known of the node's encrypted tunnels.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::{Facts, RouteQuery};
use crate::{
    net::{IfIndex, Proto, Tuple},
    packet::{Tunnel, TunnelKind},
    record::{TunnelDrop, WireGuardRoute},
};

impl Facts {
    pub fn wireguard_route(&self, link: IfIndex, address: IpAddr) -> Option<&WireGuardRoute> {
        self.wireguard_routes.peek(&(link, address))
    }

    pub fn tunnel_drop(&self, peer: IpAddr) -> Option<&TunnelDrop> {
        self.tunnel_drops.peek(&peer)
    }

    /// The outer packet in which a WireGuard device sends to this address, if it has ever had a session with a
    /// peer for it. WireGuard takes packets from that address only out of the reverse of this.
    pub fn wireguard_tunnel(&self, link: IfIndex, address: IpAddr) -> Option<Tunnel> {
        let wireguard = self.wireguard_route(link, address)?;
        let endpoint = wireguard.peer.filter(|peer| peer.last_handshake.is_some())?.endpoint?;
        let (src, dst) = (self.source_for(endpoint.ip()), endpoint.ip());
        let outer =
            Tuple { proto: Proto::UDP, src, sport: wireguard.port, dst, dport: endpoint.port() };
        Some(Tunnel { outer, kind: TunnelKind::WireGuard, overhead: 0 })
    }

    /// The address that the node sends from. It is unspecified if the routes do not say.
    fn source_for(&self, to: IpAddr) -> IpAddr {
        let lookup = self.route(RouteQuery::to(to));
        let on_link = self.addresses().filter(|own| Some(own.link) == lookup.link());
        let on_subnet =
            on_link.filter(|own| own.net.contains(&lookup.next_hop(to))).map(|own| own.net.addr());
        let unspecified =
            if to.is_ipv6() { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        lookup.route.and_then(|route| route.source).or(on_subnet.min()).unwrap_or(unspecified)
    }
}
