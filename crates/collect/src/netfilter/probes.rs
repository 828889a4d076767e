//! The kprobes on nftables, conntrack and NAT.

use tracer_common::{ABSENT, EventSource};

use crate::probe::Kprobe;

/// Conntrack calls this to evict an entry when its table is full.
pub(crate) const TABLE_FULL: &str = "early_drop";
const INVALID: &str = "conntrack's reason for calling a packet invalid";

pub(crate) const KPROBES: &[Kprobe] = &[
    Kprobe {
        function: "__nft_trace_packet",
        program: "viptrace_rule",
        module: Some("nf_tables"),
        is_described: |kernel| kernel.describes_rules,
        names_rules: true,
        hides: "the exact rule that a packet hit",
        sources: &[EventSource::Jump, EventSource::Verdict],
    },
    Kprobe {
        function: "nf_l4proto_log_invalid",
        program: "viptrace_packet",
        module: Some("nf_conntrack"),
        is_described: |kernel| kernel.of_modules.invalid_packet_arg != ABSENT,
        names_rules: false,
        hides: INVALID,
        sources: &[EventSource::InvalidPacket],
    },
    Kprobe {
        function: "nf_ct_l4proto_log_invalid",
        program: "viptrace_state",
        module: Some("nf_conntrack"),
        is_described: |kernel| kernel.of_modules.invalid_state_arg != ABSENT,
        names_rules: false,
        hides: INVALID,
        sources: &[EventSource::InvalidState],
    },
    Kprobe {
        function: "nf_ct_resolve_clash",
        program: "viptrace_clash",
        module: Some("nf_conntrack"),
        is_described: |_| true,
        names_rules: false,
        hides: "conntrack clashes",
        sources: &[EventSource::Clash],
    },
    Kprobe {
        function: TABLE_FULL,
        program: "viptrace_full",
        module: Some("nf_conntrack"),
        is_described: |_| true,
        names_rules: false,
        hides: "conntrack running out of room",
        sources: &[],
    },
    Kprobe {
        function: "nf_nat_setup_info",
        program: "viptrace_nat",
        module: Some("nf_nat"),
        is_described: |kernel| kernel.layout.skb_nfct != ABSENT,
        names_rules: false,
        hides: "the backend of a packet that is stuck in the node",
        sources: &[EventSource::NatSetup],
    },
];
