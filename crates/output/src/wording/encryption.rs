//! WireGuard and IPsec.

use tracer_model::{
    decision::Engine,
    finding::WireGuardFault,
    named::NamedLink,
    packet::TunnelKind,
    record::{IpsecFault, TunnelDrop, WireGuardRoute},
};

use super::{
    draft::{Draft, list, tunnel_traffic},
    reasons::{advice, explain_drop},
};

fn spis(numbers: &[u32]) -> String {
    list(numbers.iter().map(|spi| format!("{spi:#010x}")))
}

impl Draft<'_> {
    pub(super) fn wireguard(
        self,
        link: &NamedLink,
        route: &WireGuardRoute,
        fault: WireGuardFault,
    ) -> Self {
        let (to, source) = (route.address, self.witness.wire().src);
        let endpoint = route.peer.and_then(|peer| peer.endpoint);
        let peer = endpoint.map_or(format!("the peer for {to}"), |it| format!("the peer at {it}"));
        let reach = format!(
            "check that UDP gets through between {peer} and port {} here, in both directions, and that each end has the \
             other's present public key",
            route.port
        );
        let draft = self.translation();
        match fault {
            WireGuardFault::NoPeer => draft
                .message(format!("no WireGuard peer on {link} has {to} among its allowed IPs"))
                .packet(format!("was routed to {link}, which dropped it"))
                .node(match &route.others_allow[..] {
                    [] => format!("{link} has no peer with allowed IPs"),
                    nets => format!("its peers' allowed IPs: {}", list(nets)),
                })
                .fix("add that network to the allowed IPs of the right peer; a CNI's agent does so from the peer's Node object"),
            WireGuardFault::NoEndpoint => draft
                .message(format!("the WireGuard peer for {to} on {link} has no endpoint"))
                .packet(format!("was routed to {link}, which had nowhere to send it"))
                .fix("give that peer an endpoint, or have it call first and keep the session alive"),
            WireGuardFault::NoHandshake => draft
                .message(format!("WireGuard on {link} has had no handshake with {peer}"))
                .packet(format!("waits in {link} for one"))
                .fix(reach),
            WireGuardFault::StaleHandshake(age) => draft
                .message(format!("WireGuard's last handshake on {link} with {peer} was {} s ago", age.as_secs()))
                .packet(format!("waits in {link} for a new one"))
                .fix(reach),
            WireGuardFault::Silent => draft
                .message(format!("packets left in WireGuard for {peer}, and nothing came back"))
                .left("")
                .node("the last handshake with that peer was less than three minutes ago".to_owned())
                .fix(format!(
                    "run viptrace at that peer; it drops packets in silence unless its allowed IPs for this node have {source}"
                )),
        }
    }

    pub(super) fn ipsec(self, fault: &IpsecFault) -> Self {
        let source = self.source();
        self.translation().packet(format!("came from {source}, and was dropped")).ipsec_fault(fault)
    }

    fn ipsec_fault(self, fault: &IpsecFault) -> Self {
        const RENEW: &str = "have the key daemon make that tunnel's states again, and find in its log why the ends disagree";
        match fault {
            IpsecFault::NoState { policy, is_negotiating } => {
                let peer = policy.template.map_or(String::new(), |it| format!(" to {}", it.dst));
                self.message(format!("an IPsec policy asks for ESP{peer}, and there is no state (SA) for that"))
                    .node(format!("the policy: {policy}"))
                    .node(is_negotiating.then(|| "the kernel has asked a key daemon for one, and waits".to_owned()))
                    .fix("check that the key daemon (strongSwan, Libreswan, the CNI's agent) runs here and reaches the peer")
            }
            IpsecFault::Blocked(policy) => self
                .message("an IPsec policy blocks the packet")
                .node(format!("the policy: {policy} action block"))
                .fix("find what wrote that policy; a key daemon keeps one while its tunnel is down"),
            IpsecFault::Unencrypted(policy) => self
                .message("the packet came in the clear, and an IPsec policy here asks for ESP")
                .node(format!("the policy: {policy}"))
                .fix("give the sending node the matching outbound policy and state, or remove this one if it is left over"),
            IpsecFault::NoPolicy { peer } => self
                .message(format!("IPsec decrypted the packet from {peer}, and no policy here takes it from that state"))
                .fix("compare the two nodes' policies (ip xfrm policy): a packet for a pod needs one with dir fwd"),
            IpsecFault::UnknownSpi { spi, known } => self
                .message(format!("the IPsec peer sends with SPI {spi:#010x}, for which this node has no state (SA)"))
                .node(match known[..] {
                    [] => "this node has no state from that peer".to_owned(),
                    _ => format!("this node's states from that peer: {}", spis(known)),
                })
                .fix(RENEW),
            IpsecFault::WrongKey { spi } => self
                .message(format!("the IPsec peer's packets fail the integrity check of the state {spi:#010x}"))
                .node("that happens when the two ends have different keys for it".to_owned())
                .fix(RENEW),
        }
    }

    pub(super) fn tunnel_packet_dropped(self, kind: TunnelKind, drop: &TunnelDrop) -> Self {
        let TunnelDrop { outer, dropped, is_inbound, .. } = drop;
        let toward = if *is_inbound { "from" } else { "to" };
        let packets = format!("{}'s own packets {toward} {}", kind.title(), drop.peer());
        let draft = self
            .certain()
            .translation()
            .left(format!(" for {}", kind.title()))
            .seen(format!("the node dropped the tunnel's packet {outer}"));
        if let Some(fault) = &dropped.ipsec {
            return draft.ipsec_fault(fault);
        }
        let traffic = tunnel_traffic(*outer);
        let allow = format!("allow {traffic} between the nodes in this node's firewall");
        match &dropped.rule {
            Some(rule) => {
                let (backend, place) = (rule.rule_path.backend, rule.rule_path.place());
                draft
                    .message(format!("a rule in {backend} {place} drops {packets}"))
                    .cite(rule)
                    .fix(allow)
            }
            None if dropped.engine() == Engine::Netfilter => {
                draft.message(format!("netfilter drops {packets}")).fix(allow)
            }
            None => draft
                .node_message(format!("drops {packets}: {}", explain_drop(dropped)))
                .fix(advice(dropped)),
        }
    }
}
