//! How a caller follows a replay, and stops it.

use std::{io, ops::ControlFlow};

use tracer_analysis::Status;
use tracer_capture::TraceId;
use tracer_model::record::Record;

use crate::message::ReplayMessage;

/// Receives what a replay produces besides its results. A closure that takes the messages implements it.
pub trait ReplayObserver {
    fn message(&mut self, message: ReplayMessage);

    /// Called with each record, before the analysis sees it.
    fn record(&mut self, _node: TraceId, _record: &Record) -> io::Result<()> {
        Ok(())
    }

    /// Called after each tick. If true, the output is given the summary so far.
    fn wants_summary(&mut self) -> bool {
        false
    }

    /// Called after each tick. A break ends the trace without reading on.
    fn status(&mut self, status: Status) -> ControlFlow<()> {
        if status.is_satisfied { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

impl<F: FnMut(ReplayMessage)> ReplayObserver for F {
    fn message(&mut self, message: ReplayMessage) {
        self(message);
    }
}
