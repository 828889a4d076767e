//! A capture can hold several traces, and each record belongs to one.

use std::collections::VecDeque;

use tracer_model::record::Record;

/// Tells one run on one node from every other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TraceId(pub u32);

/// A record, and which of a capture's traces it is from.
#[derive(Clone, Debug, PartialEq)]
pub struct TraceRecord {
    pub trace: TraceId,
    pub record: Record,
}

/// Records that are ready to be read.
pub(crate) type RecordQueue = VecDeque<TraceRecord>;
