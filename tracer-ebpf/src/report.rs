//! The one program that the kprobes hand their packets to.
//!
//! Reading and following a packet is most of a probe's code, and the verifier checks each copy of it
//! anew. So a kprobe only notes its arguments, and makes a tail call here. The kernel runs one kprobe
//! program at a time on a CPU, so nothing can overwrite the note in between.

use aya_ebpf::{
    macros::{kprobe, map},
    maps::{PerCpuArray, ProgramArray},
    programs::ProbeContext,
};
use tracer_common::{MEDIUM_DATA, SMALL_DATA, Source, TEXT_AT, TEXT_BYTES};

use crate::{
    emit::{capture, emit, emit_packet},
    follow::{Interest, carry},
    kernel::Pointer,
    skb::Wanted,
};

/// What a kprobe has found out. [`Source`] says which fields each one fills.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Report {
    pub skb: Pointer,
    pub handle: u64,
    pub chain: Pointer,
    /// C strings.
    pub texts: [Pointer; 2],
    pub family: u32,
    pub source: Source,
    pub dropping: bool,
}

#[map]
static REPORT: PerCpuArray<Report> = PerCpuArray::with_max_entries(1, 0);

/// Holds [`viptrace_report`].
#[map]
static REPORTER: ProgramArray = ProgramArray::with_max_entries(1, 0);

impl Report {
    #[inline(always)]
    pub fn new(source: Source, skb: Pointer) -> Self {
        let (chain, texts) = (Pointer::NULL, [Pointer::NULL; 2]);
        Self { skb, handle: 0, chain, texts, family: 0, source, dropping: false }
    }

    /// Ends the calling program.
    #[inline(always)]
    pub fn submit(self, context: &ProbeContext) {
        let Some(note) = REPORT.get_ptr_mut(0) else { return };
        // SAFETY: the value is this CPU's own. The callers hold nothing that needs dropping.
        unsafe {
            *note = self;
            REPORTER.tail_call(context, 0);
        }
    }
}

#[kprobe]
pub fn viptrace_report(_: ProbeContext) -> u32 {
    if let Some(report) = REPORT.get(0) {
        record(report);
    }
    0
}

#[inline(always)]
fn record(report: &Report) {
    let mut packet = Wanted::new(report.skb, report.dropping);
    let interest = packet.interest();
    if interest == Interest::None || packet.skb.in_pod {
        return;
    }
    let (source, spot) = (report.source, &packet.spot);
    if source == Source::Jump {
        emit::<SMALL_DATA>(Source::Jump, Interest::Fresh, spot, |record| {
            (record.event.detail, record.event.chain) = (report.handle, report.chain.0);
        });
    } else if report.texts[0].is_null() {
        carry(&packet.parsed, spot, 0);
        let bytes = (&packet.skb, &packet.parsed);
        emit_packet(source, interest, spot, bytes, |event| packet.describe(event));
    } else {
        let interest = if report.dropping { Interest::Urgent } else { Interest::Fresh };
        emit::<MEDIUM_DATA>(source, interest, spot, |record| {
            packet.describe(&mut record.event);
            capture(record, &packet.skb, &packet.parsed, TEXT_AT);
            (record.event.detail, record.event.chain) = (report.handle, report.chain.0);
            record.event.code = report.family;
            // SAFETY: the data ends in two strings of this size.
            unsafe {
                let texts = record.data.as_mut_ptr().add(TEXT_AT);
                report.texts[0].copy_text(texts, TEXT_BYTES as u32);
                report.texts[1].copy_text(texts.add(TEXT_BYTES), TEXT_BYTES as u32);
            }
        });
    }
}
