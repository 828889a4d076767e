//! Every kprobe: where it sits, what it needs, and what is hidden without it.

use tracer_common::{ABSENT, Source};

use super::layout::Kernel;

pub const TC: &str = "tc";
pub const DROPS: &str = "kfree_skb";
pub const RULES: &str = "__nft_trace_packet";
pub const TABLE_FULL: &str = "early_drop";

pub struct Kprobe {
    /// The kernel function, which is also the probe's name.
    pub function: &'static str,
    pub program: &'static str,
    pub module: &'static str,
    /// Whether BTF describes what it reads.
    pub is_described: fn(&Kernel) -> bool,
    pub hides: &'static str,
    pub sources: &'static [Source],
}

const INVALID: &str = "conntrack's reason for calling a packet invalid";
const IPVS: &str = "IPVS translating the node's own connections without conntrack";

pub const KPROBES: &[Kprobe] = &[
    Kprobe {
        function: RULES,
        program: "viptrace_rule",
        module: "nf_tables",
        is_described: |kernel| kernel.rules.is_some(),
        hides: "the exact rule that a packet hit (rules are inferred instead)",
        sources: &[Source::Jump, Source::Verdict],
    },
    Kprobe {
        function: "nf_l4proto_log_invalid",
        program: "viptrace_packet",
        module: "nf_conntrack",
        is_described: |kernel| kernel.layout.invalid_packet_arg != ABSENT,
        hides: INVALID,
        sources: &[Source::InvalidPacket],
    },
    Kprobe {
        function: "nf_ct_l4proto_log_invalid",
        program: "viptrace_state",
        module: "nf_conntrack",
        is_described: |kernel| kernel.layout.invalid_state_arg != ABSENT,
        hides: INVALID,
        sources: &[Source::InvalidState],
    },
    Kprobe {
        function: "nf_ct_resolve_clash",
        program: "viptrace_clash",
        module: "nf_conntrack",
        is_described: |_| true,
        hides: "conntrack clashes (a failed insert is inferred instead)",
        sources: &[Source::Clash],
    },
    Kprobe {
        function: TABLE_FULL,
        program: "viptrace_full",
        module: "nf_conntrack",
        is_described: |_| true,
        hides: "conntrack running out of room (a full table is inferred instead)",
        sources: &[],
    },
    Kprobe {
        function: "nf_nat_setup_info",
        program: "viptrace_nat",
        module: "nf_nat",
        is_described: |kernel| kernel.layout.skb_nfct != ABSENT,
        hides: "the backend of a packet that is stuck in the node",
        sources: &[Source::NatSetup],
    },
    Kprobe {
        function: "br_flood",
        program: "viptrace_flood",
        module: "bridge",
        is_described: |_| true,
        hides: "a bridge flooding a packet",
        sources: &[Source::Flood],
    },
    Kprobe {
        function: "ip_vs_nat_xmit",
        program: "viptrace_ipvs4",
        module: "ip_vs",
        is_described: |_| true,
        hides: IPVS,
        sources: &[Source::Ipvs4],
    },
    Kprobe {
        function: "ip_vs_nat_xmit_v6",
        program: "viptrace_ipvs6",
        module: "ip_vs",
        is_described: |_| true,
        hides: IPVS,
        sources: &[Source::Ipvs6],
    },
];

/// The name of the probe that events of this source come from.
pub fn probe_of(source: Source) -> &'static str {
    let kprobe = KPROBES.iter().find(|kprobe| kprobe.sources.contains(&source));
    kprobe.map_or(if source == Source::Drop { DROPS } else { TC }, |kprobe| kprobe.function)
}
