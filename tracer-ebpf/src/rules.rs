//! The kprobe on `__nft_trace_packet`, which names the nftables rule that a packet hit.
//!
//! `nft_do_chain` calls that function once any namespace has a rule that sets `nftrace`, and viptrace keeps one in a
//! private namespace. It then fires for every rule that any packet on the machine matches. So the probe leaves at once
//! unless the rule drops, or the packet is a flow's first, which is the only one that NAT rules see.

use aya_ebpf::{macros::kprobe, programs::ProbeContext};
use tracer_common::{ABSENT, ArgumentSource, EventSource};

use crate::{
    conntrack::Nfct, jumps, kernel::Pointer, kprobes::argument, maps::volatile, report::KprobeHit,
};

// From the kernel's user API, so the same in every kernel.
const NFT_TRACETYPE_POLICY: u32 = 1;
const NFT_TRACETYPE_RULE: u32 = 3;
const NFT_JUMP: i32 = -3;
const NFT_GOTO: i32 = -4;
const NF_DROP: u8 = 0;
const NF_ACCEPT: u8 = 1;

/// One of the pointers that `__nft_trace_packet` gets, directly or inside its `nft_traceinfo`.
#[inline(always)]
fn pointer_at(context: &ProbeContext, source: ArgumentSource) -> Pointer {
    let argument = argument(context, source.arg);
    if source.field == ABSENT { argument } else { argument.load(source.field) }
}

#[kprobe]
pub(crate) fn viptrace_rule(context: ProbeContext) -> u32 {
    trace(&context);
    0
}

#[inline(always)]
fn trace(context: &ProbeContext) {
    let kind = argument(context, volatile!(MODULES.rules.type_arg)).0 as u32;
    let code: i32 = match kind {
        NFT_TRACETYPE_RULE => pointer_at(context, volatile!(MODULES.rules.verdict))
            .load(volatile!(MODULES.rules.verdict_code)),
        NFT_TRACETYPE_POLICY => pointer_at(context, volatile!(MODULES.rules.base_chain))
            .load::<u8>(volatile!(MODULES.rules.chain_policy))
            .into(),
        _ => return,
    };
    let is_jump = code == NFT_JUMP || code == NFT_GOTO;
    let drops = code >= 0 && code as u8 == NF_DROP;
    let accepts = code >= 0 && code as u8 == NF_ACCEPT && kind == NFT_TRACETYPE_RULE;
    if !(is_jump || drops || accepts) {
        return;
    }
    let skb: Pointer = pointer_at(context, volatile!(MODULES.rules.packet))
        .load(volatile!(MODULES.rules.packet_skb));
    if !drops && !Nfct::of(skb).is_first_packet() {
        return;
    }
    let chain = pointer_at(context, volatile!(MODULES.rules.base_chain));
    let mut report = KprobeHit::new(EventSource::Jump, skb);
    report.chain = chain;
    if kind == NFT_TRACETYPE_RULE {
        report.handle = handle(pointer_at(context, volatile!(MODULES.rules.rule)));
    }
    if is_jump && jumps::push(context, skb, chain, report.handle) {
        return;
    }
    if !is_jump {
        let table: Pointer = chain.load(volatile!(MODULES.rules.chain_table));
        report.source = EventSource::Verdict;
        report.dropping = drops;
        report.family = u32::from(table.load::<u8>(volatile!(MODULES.rules.table_family)))
            & volatile!(MODULES.rules.table_family_mask);
        report.texts = [
            table.load(volatile!(MODULES.rules.table_name)),
            chain.load(volatile!(MODULES.rules.chain_name)),
        ];
    }
    report.submit(context);
}

#[inline(always)]
fn handle(rule: Pointer) -> u64 {
    let word: u64 = rule.load(volatile!(MODULES.rules.handle_word));
    word >> volatile!(MODULES.rules.handle_shift)
        & ((1 << volatile!(MODULES.rules.handle_bits)) - 1)
}
