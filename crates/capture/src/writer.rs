//! Writes a capture.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    sync::Arc,
};

use tracer_model::{record::Record, rule::NatExplanation};

use super::{
    TraceId, block,
    encode::{Encoder, SectionBuffer},
};

/// This much is gathered for one write, unless a tick comes first.
const BUFFER: usize = 64 << 10;

/// It has its own buffer, which it flushes at each start, tick and end.
pub struct Writer<W: Write> {
    out: W,
    section: SectionBuffer,
    encoders: BTreeMap<TraceId, Encoder>,
    /// What has come of each trace before its start, which names the node.
    waiting: BTreeMap<TraceId, Vec<Record>>,
    /// The number of each trace's first frame in this file, unless it is 0.
    first: BTreeMap<TraceId, u64>,
    /// It goes into the ids of the traces that start from now on.
    pub(super) salt: Vec<u8>,
    flushed: u64,
}

impl<W: Write> Writer<W> {
    pub fn new(out: W) -> Self {
        Self::from_frames(out, BTreeMap::new())
    }

    pub(super) fn from_frames(out: W, first: BTreeMap<TraceId, u64>) -> Self {
        let mut section = SectionBuffer::default();
        block::section(&mut section.bytes);
        let (encoders, waiting, salt) = Default::default();
        Self { out, section, encoders, waiting, first, salt, flushed: 0 }
    }

    /// Writes a record of the capture's only trace.
    pub fn write(&mut self, record: &Record) -> io::Result<()> {
        self.write_from(TraceId::default(), record)
    }

    /// Writes a record of one of several traces. `trace` only tells them apart, and is not stored.
    pub fn write_from(&mut self, trace: TraceId, record: &Record) -> io::Result<()> {
        self.write_with(trace, record, None)
    }

    pub(super) fn write_with(
        &mut self,
        trace: TraceId,
        record: &Record,
        earlier_nat: Option<&Arc<NatExplanation>>,
    ) -> io::Result<()> {
        // One trace's ticks must not fall behind another's packets.
        if self.encoders.len() + self.waiting.len() > 1 && !matches!(record, Record::Tick(_)) {
            self.encoders.values_mut().try_for_each(|it| it.end_ticks(&mut self.section))?;
        }
        if let Some(encoder) = self.encoders.get_mut(&trace) {
            encoder.record(record, earlier_nat, &mut self.section)?;
        } else if let Record::Start(start) = record {
            let first = self.first.get(&trace).copied().unwrap_or(0);
            let facts = self.waiting.entry(trace).or_default();
            let encoder = Encoder::begin(start, facts, first, &self.salt, &mut self.section)?;
            self.waiting.remove(&trace);
            self.encoders.insert(trace, encoder);
        } else {
            self.waiting.entry(trace).or_default().push(record.clone());
        }
        let is_due = matches!(record, Record::Start(_) | Record::Tick(_) | Record::End(_));
        if is_due || self.section.bytes.len() >= BUFFER { self.flush() } else { Ok(()) }
    }

    pub fn flush(&mut self) -> io::Result<()> {
        let written = self.out.write_all(&self.section.bytes);
        self.flushed = self.size();
        self.section.bytes.clear();
        written.and_then(|()| self.out.flush())
    }

    /// The capture's length so far, in bytes.
    pub fn size(&self) -> u64 {
        self.flushed + self.section.bytes.len() as u64
    }

    /// The number of each trace's next frame.
    pub(super) fn next_frames(&self) -> BTreeMap<TraceId, u64> {
        self.encoders.iter().map(|(&trace, encoder)| (trace, encoder.number)).collect()
    }
}

impl<W: Write> Drop for Writer<W> {
    fn drop(&mut self) {
        // Whoever wants to hear of an error ends the trace, or flushes.
        let _ = self.flush();
    }
}
