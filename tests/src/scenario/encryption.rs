//! Faults of WireGuard and IPsec.

use super::Expected::Alarm;
use super::{SILENT, Scenario};
use crate::environment::{Environment, Need};
use crate::lab::{Action, IPSEC_KEYS, Role, WIREGUARD_KEYS};
use crate::traffic::Symptom;

const WIREGUARD: Scenario = Scenario {
    repair: Some(|lab| lab.set_wireguard_peer(Role::Node, WIREGUARD_KEYS[1], "{peer_pods}")),
    expected: Alarm("tunnel-no-reply"),
    needs: &[Need::Modules],
    ..SILENT
};

const RENEW_STATES: Option<Action> =
    Some(|lab| lab.set_ipsec_states(Role::Node, 0x2002, IPSEC_KEYS[1]));
const IPSEC: Scenario =
    Scenario { expected: Alarm("kernel-drop"), needs: &[Need::Modules], ..SILENT };

const NO_STATE: Scenario = Scenario {
    name: "ipsec_has_no_state",
    build: |lab| {
        lab.ipsec()?;
        lab.node().ip("xfrm state flush")
    },
    repair: RENEW_STATES,
    evidence: &["asks for ESP to {peer}", "no state", "dst {peer_pods}"],
    also: Environment::EVERY_GUEST,
    ..IPSEC
};

pub(super) const ALL: &[Scenario] = &[
    Scenario {
        name: "wireguard_peer_lacks_the_allowed_ips",
        build: |lab| {
            lab.wireguard()?;
            lab.set_wireguard_peer(Role::Node, WIREGUARD_KEYS[1], "{visitor}")
        },
        symptom: Symptom::Unreachable,
        expected: Alarm("no-route"),
        evidence: &["has {far} among its allowed IPs", "{visitor}"],
        also: Environment::RECENT_GUESTS,
        ..WIREGUARD
    },
    Scenario {
        name: "wireguard_peer_has_a_new_key",
        build: |lab| {
            lab.wireguard()?;
            lab.set_wireguard_peer(Role::Node, WIREGUARD_KEYS[2], "{peer_pods}")
        },
        evidence: &["no handshake with the peer at {peer}:51871"],
        advice: "public key",
        ..WIREGUARD
    },
    Scenario {
        name: "wireguard_peer_does_not_allow_this_node",
        build: |lab| {
            lab.wireguard()?;
            lab.set_wireguard_peer(Role::Peer, WIREGUARD_KEYS[0], "{visitor}")
        },
        repair: None,
        evidence: &["left in WireGuard for the peer at {peer}:51871"],
        advice: "allowed IPs for this node have {client}",
        ..WIREGUARD
    },
    Scenario {
        name: "wireguard_port_is_closed_by_the_node",
        build: |lab| {
            lab.wireguard()?;
            lab.iptables("filter", "-A INPUT -p udp -m comment --comment hardening -j DROP")
        },
        repair: None,
        expected: Alarm("rule-drop"),
        evidence: &["WireGuard's own packets from {peer}", "hardening"],
        advice: "UDP port 51871",
        ..WIREGUARD
    },
    NO_STATE,
    NO_STATE.in_ipv6("ipsec_has_no_state_ipv6"),
    Scenario {
        name: "ipsec_state_is_stale",
        build: |lab| {
            lab.ipsec()?;
            lab.set_ipsec_states(Role::Node, 0x1999, IPSEC_KEYS[1])
        },
        evidence: &["SPI 0x00002002", "0x00001999"],
        ..IPSEC
    },
    Scenario {
        name: "ipsec_keys_differ",
        build: |lab| {
            lab.ipsec()?;
            lab.set_ipsec_states(Role::Node, 0x2002, IPSEC_KEYS[2])
        },
        evidence: &["integrity check of the state 0x00002002"],
        ..IPSEC
    },
    Scenario {
        name: "ipsec_peer_sends_in_the_clear",
        build: |lab| {
            lab.ipsec()?;
            lab.host(Role::Peer).ip("xfrm policy flush")
        },
        poke: |lab| lab.from(Role::Far).fetch("{api}:8443"),
        target: "{api}",
        evidence: &["came in the clear", "src {peer_pods}"],
        ..IPSEC
    },
    Scenario {
        name: "ipsec_is_blocked_between_nodes",
        build: |lab| {
            lab.ipsec()?;
            lab.block_in_backbone("ip protocol esp")
        },
        expected: Alarm("tunnel-no-reply"),
        evidence: &["left in IPsec for {peer}"],
        advice: "IP protocol 50",
        ..IPSEC
    },
];
