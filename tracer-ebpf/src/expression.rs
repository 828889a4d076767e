//! Runs the user's pcap expression.
//!
//! The object holds a run of filler instructions, the [`ExpressionSlot`]. Before it loads the probes, user space
//! translates libpcap's classic BPF to eBPF and writes that over the filler.

use core::arch::asm;

use tracer_common::{EventHeader, ExpressionSlot, ProbeConfig};

use crate::{
    maps::config,
    meta::PacketMeta,
    parse::{PacketBytes, Parsed},
};

/// The function has to hold nothing else, since the code that takes its place uses its stack.
#[inline(never)]
pub(crate) fn run<const MARK: u32>(source: u64, start: u32, available: u32, length: u32) -> bool {
    let result: u64;
    // SAFETY: the code that is put here only reads the packet, and every register is given up to it.
    unsafe {
        asm!(
            ".rept {count}",
            "r0 = {mark}",
            ".endr",
            count = const ExpressionSlot::INSTRUCTIONS,
            mark = const MARK,
            out("r0") result,
            inout("r1") source => _,
            inout("r2") u64::from(start) => _,
            inout("r3") u64::from(available) => _,
            inout("r4") u64::from(length) => _,
            out("r5") _, out("r6") _, out("r7") _, out("r8") _, out("r9") _,
        );
    }
    result != 0
}

/// Sets [`EventHeader::MATCHES_EXPRESSION`] if the packet matches, or the one inside its tunnel does.
#[inline(always)]
pub(crate) fn test<B: PacketBytes>(bytes: &B, parsed: &Parsed, meta: &mut PacketMeta) {
    if config().has(ProbeConfig::EXPRESSION)
        && (bytes.matches_expression(0)
            || (parsed.inner_at != 0 && bytes.matches_expression(parsed.inner_at)))
    {
        meta.flags |= EventHeader::MATCHES_EXPRESSION;
    }
}
