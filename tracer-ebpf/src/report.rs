//! The one program that the kprobes hand their packets to, by a tail call.
//!
//! Parsing and following a packet is most of a probe's code, and the verifier would check each copy of it anew. So a
//! kprobe only stores its arguments in a per-CPU [`KprobeHit`], and jumps here. The kernel runs one kprobe program at a
//! time on a CPU, so nothing can overwrite that in between.

use aya_ebpf::{
    macros::{kprobe, map},
    maps::{PerCpuArray, ProgramArray},
    programs::ProbeContext,
};
use tracer_common::{CtInvalidSection, EventSource, FunctionSection, RuleSection, VerdictSection};

use crate::{
    emit::{capture, emit, emit_packet},
    jumps,
    kernel::{Pointer, hide_from_verifier},
    last_packet::report_arrival,
    ring::EventPriority,
    skb::ProbedSkb,
    skb_tracking::track_skb,
};

/// The most of a packet that goes with a section that holds text.
const DATA_WITH_TEXT: usize = 512;

/// What a kprobe has found out. It fills the fields that its source's section needs.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct KprobeHit {
    pub skb: Pointer,
    /// A rule's handle, or a function's address.
    pub handle: u64,
    pub chain: Pointer,
    /// C strings.
    pub texts: [Pointer; 2],
    pub family: u32,
    /// The interface that the packet is sent to, or 0.
    pub link: u32,
    pub source: EventSource,
    pub dropping: bool,
}

#[map]
static REPORT: PerCpuArray<KprobeHit> = PerCpuArray::with_max_entries(1, 0);

/// Holds [`viptrace_report`].
#[map]
static REPORTER: ProgramArray = ProgramArray::with_max_entries(1, 0);

impl KprobeHit {
    #[inline(always)]
    pub(crate) fn new(source: EventSource, skb: Pointer) -> Self {
        let (chain, texts) = (Pointer::NULL, [Pointer::NULL; 2]);
        Self { skb, handle: 0, chain, texts, family: 0, link: 0, source, dropping: false }
    }

    /// Ends the calling program.
    #[inline(always)]
    pub(crate) fn submit(self, context: &ProbeContext) {
        let Some(slot) = REPORT.get_ptr_mut(0) else { return };
        // SAFETY: the value is this CPU's own. The callers hold nothing that needs dropping.
        unsafe {
            *slot = self;
            REPORTER.tail_call(context, 0);
        }
    }
}

#[kprobe]
pub(crate) fn viptrace_report(context: ProbeContext) -> u32 {
    if let Some(report) = REPORT.get(0) {
        record(&context, report);
    }
    0
}

#[inline(always)]
fn record(context: &ProbeContext, report: &KprobeHit) {
    let mut packet = ProbedSkb::new(report.skb, report.dropping);
    let mut priority = packet.priority();
    if priority == EventPriority::Unwanted || packet.skb.in_pod {
        return;
    }
    if report.link != 0 {
        packet.meta.ifindex = report.link;
    }
    // Linux 6.1 would otherwise verify each source's record once for every path that leads here.
    hide_from_verifier(&mut packet);
    hide_from_verifier(&mut priority);
    let (source, meta) = (report.source, &packet.meta);
    let rule = RuleSection { handle: report.handle, chain: report.chain.0 };
    match source {
        EventSource::Jump => {
            emit::<_, 0>(source, EventPriority::NewFlow, meta, |record| record.section = rule)
        }
        EventSource::Verdict => {
            let priority =
                if report.dropping { EventPriority::NodeDrop } else { EventPriority::NewFlow };
            emit::<VerdictSection, DATA_WITH_TEXT>(source, priority, meta, |record| {
                packet.describe(&mut record.event);
                capture(record, &packet.skb, &packet.parsed, DATA_WITH_TEXT);
                record.section.rule = rule;
                record.section.jumps.taken = 0;
                if meta.conntrack.is_first_packet() {
                    jumps::take(context, report.skb, report.chain, &mut record.section.jumps);
                }
                record.section.family = report.family.into();
                report.texts[0].copy_text(&mut record.section.table);
                report.texts[1].copy_text(&mut record.section.base_chain);
            });
        }
        EventSource::InvalidPacket | EventSource::InvalidState => {
            emit::<CtInvalidSection, DATA_WITH_TEXT>(
                source,
                EventPriority::NewFlow,
                meta,
                |record| {
                    packet.describe(&mut record.event);
                    capture(record, &packet.skb, &packet.parsed, DATA_WITH_TEXT);
                    report.texts[0].copy_text(&mut record.section.format);
                    report.texts[1].copy_text(&mut record.section.argument);
                },
            );
        }
        EventSource::Function => {
            emit::<FunctionSection, DATA_WITH_TEXT>(
                source,
                EventPriority::Routine,
                meta,
                |record| {
                    packet.describe(&mut record.event);
                    capture(record, &packet.skb, &packet.parsed, DATA_WITH_TEXT);
                    record.section.address = report.handle;
                },
            );
        }
        EventSource::VethPeer | EventSource::NetkitPeer => {
            report_arrival(&packet.parsed, meta);
            track_skb(&packet.parsed, meta, meta.ifindex);
            let bytes = (&packet.skb, &packet.parsed);
            emit_packet(source, priority, meta, bytes, |event, (): &mut ()| {
                packet.describe(event);
                (event.gso_size, event.route_ifindex) = (packet.segment_size(), 0);
            });
        }
        _ => {
            track_skb(&packet.parsed, meta, 0);
            let bytes = (&packet.skb, &packet.parsed);
            emit_packet(source, priority, meta, bytes, |event, (): &mut ()| packet.describe(event));
        }
    }
}
