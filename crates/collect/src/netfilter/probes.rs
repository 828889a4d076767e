//! The kprobes on nftables, conntrack and NAT.

use tracer_common::{ABSENT, EventSource};

use crate::probe::Probe;

/// Conntrack calls this to evict an entry when its table is full.
pub(crate) const TABLE_FULL: &str = "early_drop";
const INVALID: &str = "conntrack's reason for calling a packet invalid";

pub(crate) const KPROBES: &[Probe] = &[
    Probe::rule_kprobe("__nft_trace_packet", "viptrace_rule")
        .in_module("nf_tables")
        .needs(|kernel| kernel.describes_rules)
        .shows(&[EventSource::Jump, EventSource::Verdict], "the exact rule that a packet hit"),
    Probe::kprobe("nf_l4proto_log_invalid", "viptrace_packet")
        .in_module("nf_conntrack")
        .needs(|kernel| kernel.of_modules.invalid_packet_arg != ABSENT)
        .shows(&[EventSource::InvalidPacket], INVALID),
    Probe::kprobe("nf_ct_l4proto_log_invalid", "viptrace_state")
        .in_module("nf_conntrack")
        .needs(|kernel| kernel.of_modules.invalid_state_arg != ABSENT)
        .shows(&[EventSource::InvalidState], INVALID),
    Probe::kprobe("nf_ct_resolve_clash", "viptrace_clash")
        .in_module("nf_conntrack")
        .shows(&[EventSource::Clash], "conntrack clashes"),
    Probe::kprobe(TABLE_FULL, "viptrace_full")
        .in_module("nf_conntrack")
        .shows(&[], "conntrack running out of room"),
    Probe::kprobe("nf_nat_setup_info", "viptrace_nat")
        .in_module("nf_nat")
        .needs(|kernel| kernel.layout.skb_nfct != ABSENT)
        .shows(&[EventSource::NatSetup], "the backend of a packet that is stuck in the node"),
];
