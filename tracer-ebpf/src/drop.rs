//! The `kfree_skb` tracepoint, which sees every packet that the kernel frees as dropped, in any namespace.
//!
//! It is attached as a raw tracepoint, whose arguments are the skb, the address that freed it and, on kernels that have
//! them, the `skb_drop_reason`.

use aya_ebpf::{
    EbpfContext, helpers::generated::bpf_get_stack, macros::raw_tracepoint,
    programs::RawTracePointContext,
};
use tracer_common::{ABSENT, DropSection, EventHeader, EventSource, ProbeConfig, StackSection};

use crate::{
    emit::{emit, emit_packet},
    follow::may_be_followed,
    kernel::{Pointer, now},
    last_packet::{report_arrival, restore_netkit_ingress},
    maps::{config, constant, counters, is_watching},
    meta::PacketMeta,
    ring::EventPriority,
    sampler,
    skb::ProbedSkb,
};

/// A drop is put down to a full conntrack table if `early_drop` ran on the same CPU within this time.
const TABLE_FULL_NS: u64 = 20_000_000;

/// The kernel refuses to attach a program that can read past a tracepoint's arguments, even in code that never runs. So
/// a kernel with no drop reasons gets [`viptrace_free`] instead.
#[raw_tracepoint(tracepoint = "kfree_skb")]
pub(crate) fn viptrace_drop(context: RawTracePointContext) -> i32 {
    record(&context, context.arg(2));
    0
}

#[raw_tracepoint(tracepoint = "kfree_skb")]
pub(crate) fn viptrace_free(context: RawTracePointContext) -> i32 {
    record(&context, ABSENT);
    0
}

#[inline(always)]
fn record(context: &RawTracePointContext, reason: u32) {
    let Some(counters) = counters() else { return };
    let table_full_at = counters.table_full_at.get();
    counters.table_full_at.set(0);
    let mut packet = ProbedSkb::new(Pointer(context.arg(0)), true);
    if !packet.read() {
        return;
    }
    let is_symptom = is_watching() && !sampler::is_routine_drop(&packet.skb, &packet.parsed);
    if is_watching() && !is_symptom && !may_be_followed(&packet.parsed.tuple, packet.meta.skb) {
        return;
    }
    if !packet.locate() {
        return;
    }
    if is_symptom && !packet.is_encrypted() {
        packet.meta.trigger = sampler::on_drop(&packet.parsed.tuple);
    }
    restore_netkit_ingress(&packet.parsed, &mut packet.meta);
    let priority = match packet.follow() {
        // An encrypted tunnel's own packets belong to no followed flow, but their loss harms every flow inside.
        EventPriority::Unwanted if !packet.skb.in_pod && packet.is_encrypted() => {
            (packet.meta.time, packet.meta.flags) = (now(), EventHeader::UNFOLLOWED);
            EventPriority::Routine
        }
        EventPriority::Unwanted => return,
        _ if packet.skb.in_pod => EventPriority::NewFlow,
        _ => EventPriority::NodeDrop,
    };
    report_arrival(&packet.parsed, &packet.meta);
    if config().has(ProbeConfig::STACK) {
        report_stack(context, priority, &packet.meta);
    }
    emit_packet(
        EventSource::Drop,
        priority,
        &packet.meta,
        (&packet.skb, &packet.parsed),
        |event, section| {
            packet.describe(event);
            let table_full = u32::from(packet.meta.time < table_full_at + TABLE_FULL_NS);
            let control = packet.skb.address.read(constant!(LAYOUT.skb_control));
            *section = DropSection { location: context.arg(1), reason, table_full, control };
        },
    );
}

#[inline(always)]
fn report_stack(context: &RawTracePointContext, priority: EventPriority, meta: &PacketMeta) {
    emit::<StackSection, 0>(EventSource::Stack, priority, meta, |record| {
        let frames = (&raw mut record.section).cast();
        // SAFETY: the size is that of the section. The helper fills what it does not need with zeros.
        unsafe { bpf_get_stack(context.as_ptr(), frames, size_of::<StackSection>() as u32, 0) };
    });
}
