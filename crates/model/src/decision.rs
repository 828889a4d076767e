//! What a part of the kernel did to a packet.
//!
//! The kernel describes a drop by a reason and by the function that freed the packet, and either can be
//! missing. This module reads those names once, so that the analysis can ask which engine decided.

use std::sync::Arc;

use crate::{
    record::Dropped,
    rule::{Action, Explanation},
};

/// A part of the datapath that decides what happens to packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Engine {
    /// iptables, nftables and conntrack.
    Netfilter,
    Ipvs,
    /// Open vSwitch.
    Ovs,
    Ipsec,
    Routing,
    /// ARP and neighbour discovery.
    Neighbour,
    /// A third-party BPF program, on an interface or at a socket hook.
    BpfProgram,
    /// Traffic control: a qdisc, a filter or its action.
    TrafficControl,
    /// The receiver's transport layer, which also frees packets that it has acted on.
    Socket,
    /// The kernel named a reason that belongs to none of the above.
    Other,
    /// The kernel named no reason, and the function does not tell.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Drop,
    /// Dropped, with a reset or an ICMP error for the sender.
    Reject,
    Translate,
    Redirect,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Decision {
    pub engine: Engine,
    pub verdict: Verdict,
    /// The rule that decided, if the engine has rules and this one is known.
    pub rule: Option<Arc<Explanation>>,
}

impl Decision {
    pub fn of_drop(dropped: &Dropped, rule: Option<Arc<Explanation>>) -> Self {
        let (engine, verdict) = match &rule {
            Some(rule) if rule.rule_path.action == Action::Reject => {
                (Engine::Netfilter, Verdict::Reject)
            }
            Some(_) => (Engine::Netfilter, Verdict::Drop),
            None if matches!(&dropped.ovs, Some(it) if it.rejects()) => {
                (Engine::Ovs, Verdict::Reject)
            }
            None => (dropped.engine(), Verdict::Drop),
        };
        Self { engine, verdict, rule }
    }
}

const ROUTING_REASONS: &[&str] =
    &["IP_INADDRERRORS", "IP_INNOROUTES", "IP_OUTNOROUTES", "IP_RPFILTER", "IP_INHDR"];
const SOCKET_REASONS: &[&str] = &["TCP_", "UDP_", "SOCKET_", "NO_SOCKET", "QUEUE_PURGE"];
const SOCKET_FUNCTIONS: &[&str] =
    &["tcp_", "udp", "icmp", "ping_", "sctp_", "raw", "sk_stream", "inet_sock", "skb_queue"];
const TC_REASONS: &[&str] = &["QDISC_", "TC_", "FQ_", "CAKE_"];
const OVS_FUNCTIONS: &[&str] = &["ovs_", "do_execute_actions", "do_output", "clone_execute"];
const NEIGHBOUR_FUNCTIONS: &[&str] = &["arp_error_report", "ndisc_error_report", "neigh_"];

impl Dropped {
    pub fn engine(&self) -> Engine {
        match self.reason.as_deref() {
            _ if self.program.is_some() => Engine::BpfProgram,
            _ if self.ovs.is_some() => Engine::Ovs,
            _ if self.ipsec.is_some() => Engine::Ipsec,
            Some(reason) if reason.starts_with("OVS_") => Engine::Ovs,
            None if self.freed_in(OVS_FUNCTIONS) => Engine::Ovs,
            Some("NETFILTER_DROP") => Engine::Netfilter,
            Some(reason) if reason.starts_with("NEIGH_") => Engine::Neighbour,
            Some(reason) if SOCKET_REASONS.iter().any(|start| reason.starts_with(start)) => {
                Engine::Socket
            }
            _ if self.freed_in(SOCKET_FUNCTIONS) && !self.freed_in(&["udp_tunnel"]) => {
                Engine::Socket
            }
            Some(reason) if ROUTING_REASONS.contains(&reason) => Engine::Routing,
            Some(reason) if TC_REASONS.iter().any(|start| reason.starts_with(start)) => {
                Engine::TrafficControl
            }
            _ if self.freed_in(&["tbf_"]) => Engine::TrafficControl,
            Some(_) => Engine::Other,
            None if self.freed_in(&["nf_hook_slow", "nft_do_chain"]) => Engine::Netfilter,
            None if self.by_queue() => Engine::Netfilter,
            None if self.freed_in(NEIGHBOUR_FUNCTIONS) => Engine::Neighbour,
            None if self.freed_in(&["ip_vs_"]) => Engine::Ipvs,
            None => Engine::Unknown,
        }
    }

    pub fn reason_is(&self, names: &[&str]) -> bool {
        matches!(self.reason.as_deref(), Some(reason) if names.contains(&reason))
    }

    /// Whether the freeing function's name starts with one of these.
    pub fn freed_in(&self, prefixes: &[&str]) -> bool {
        let function = self.function.as_deref().unwrap_or_default().trim_start_matches('_');
        prefixes.iter().any(|prefix| function.starts_with(prefix))
    }

    /// Whether the kernel gave no reason and hid the function too.
    pub fn is_anonymous(&self) -> bool {
        self.reason.is_none()
            && self.function.is_none()
            && self.ovs.is_none()
            && self.ipsec.is_none()
            && self.program.is_none()
    }

    /// Whether Open vSwitch's flows had no output for it.
    pub fn by_flows(&self) -> bool {
        self.ovs.is_some()
            || self.reason_is(&[
                "OVS_DROP_LAST_ACTION",
                "OVS_DROP_EXPLICIT",
                "OVS_DROP_EXPLICIT_WITH_ERROR",
            ])
    }

    /// Whether Open vSwitch's datapath had no flow for it, and could not hand it to the daemon.
    pub fn is_lost_upcall(&self) -> bool {
        self.ovs.is_none() && self.reason.is_none() && self.freed_in(&["ovs_dp_process_packet"])
    }

    /// Whether a rule sent the packet to an NFQUEUE, and it got no further.
    pub fn by_queue(&self) -> bool {
        self.freed_in(&["nf_queue", "nf_reinject", "nfqnl_reinject"])
    }

    /// Whether the frame was addressed to another machine. The copies that floods and promiscuous
    /// bridges make are.
    pub fn is_misaddressed(&self) -> bool {
        self.reason_is(&["OTHERHOST"])
            || (self.reason.is_none() && self.freed_in(&["ip_rcv_core", "ip6_rcv_core"]))
    }

    /// Whether a TCP receiver had no room for it. Before Linux 6.5, one that is short of memory does
    /// that in silence, in place of closing its window.
    pub fn is_for_lack_of_window(&self) -> bool {
        self.reason_is(&["PROTO_MEM", "TCP_ZEROWINDOW", "TCP_OFO_DROP"])
    }

    pub fn is_too_big(&self) -> bool {
        self.reason_is(&["PKT_TOO_BIG"])
            || self.freed_in(&["ip_fragment", "ip6_fragment", "ovs_vport_send"])
    }
}
