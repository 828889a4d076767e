//! The kprobe on `__nft_trace_packet`, which names the nftables rule that a packet hit.
//!
//! It fires for every rule that any packet on the machine matches, so it leaves at once unless the
//! rule drops or the packet is a flow's first, the only one that NAT rules see.

use aya_ebpf::{macros::kprobe, programs::ProbeContext};
use tracer_common::{ABSENT, Source};

use crate::{
    conntrack::Conntrack, kernel::Pointer, kprobes::argument, maps::constant, report::Report,
};

// From the kernel's user API, so the same in every kernel.
const NFT_TRACETYPE_POLICY: u32 = 1;
const NFT_TRACETYPE_RULE: u32 = 3;
const NFT_JUMP: i32 = -3;
const NFT_GOTO: i32 = -4;
const NF_DROP: u8 = 0;
const NF_ACCEPT: u8 = 1;

macro_rules! place {
    ($context:expr, $name:ident) => {{
        let argument = argument($context, constant!(RULE_LAYOUT.$name.arg));
        let field = constant!(RULE_LAYOUT.$name.field);
        if field == ABSENT { argument } else { argument.read::<Pointer>(field) }
    }};
}

#[kprobe]
pub(crate) fn viptrace_rule(context: ProbeContext) -> u32 {
    trace(&context);
    0
}

#[inline(always)]
fn trace(context: &ProbeContext) {
    let kind = argument(context, constant!(RULE_LAYOUT.type_arg)).0 as u32;
    let code: i32 = match kind {
        NFT_TRACETYPE_RULE => place!(context, verdict).read(constant!(RULE_LAYOUT.verdict_code)),
        NFT_TRACETYPE_POLICY => {
            place!(context, base_chain).read::<u8>(constant!(RULE_LAYOUT.chain_policy)).into()
        }
        _ => return,
    };
    let jumps = code == NFT_JUMP || code == NFT_GOTO;
    let drops = code >= 0 && code as u8 == NF_DROP;
    let accepts = code >= 0 && code as u8 == NF_ACCEPT && kind == NFT_TRACETYPE_RULE;
    if !(jumps || drops || accepts) {
        return;
    }
    let skb: Pointer = place!(context, packet).read(constant!(RULE_LAYOUT.packet_skb));
    if !drops && !Conntrack::of(skb).is_first_packet() {
        return;
    }
    let chain = place!(context, base_chain);
    let mut report = Report::new(Source::Jump, skb);
    report.chain = chain;
    if kind == NFT_TRACETYPE_RULE {
        report.handle = handle(place!(context, rule));
    }
    if !jumps {
        let table: Pointer = chain.read(constant!(RULE_LAYOUT.chain_table));
        report.source = Source::Verdict;
        report.dropping = drops;
        report.family = u32::from(table.read::<u8>(constant!(RULE_LAYOUT.table_family)))
            & constant!(RULE_LAYOUT.table_family_mask);
        report.texts = [
            table.read(constant!(RULE_LAYOUT.table_name)),
            chain.read(constant!(RULE_LAYOUT.chain_name)),
        ];
    }
    report.submit(context);
}

#[inline(always)]
fn handle(rule: Pointer) -> u64 {
    let word: u64 = rule.read(constant!(RULE_LAYOUT.handle_word));
    word >> constant!(RULE_LAYOUT.handle_shift) & ((1 << constant!(RULE_LAYOUT.handle_bits)) - 1)
}
