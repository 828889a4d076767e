//! Drives the analysis with the merged records.

use std::{io, ops::ControlFlow, thread};

use anyhow::Result;
use tracer_analysis::{Driver, DriverOptions, Output, SelectionError, Status};
use tracer_capture::TraceId;
use tracer_model::{filter::UsageError, finding::FlowId, record::Record};

use crate::{
    merge::{MergeItem, RecordMerge},
    message::ReplayMessage,
    observer::ReplayObserver,
    source::RecordSource,
};

#[derive(Clone, Debug)]
pub struct Replayed {
    pub status: Status,
    /// How many sources failed. The observer has been told why.
    pub failed: usize,
    /// Empty unless the options ask for them.
    pub harmed_flows: Vec<FlowId>,
}

/// Calls the output's `ready` for each node and, if there was any, its `summary` once.
pub fn run(
    sources: Vec<RecordSource>,
    options: DriverOptions,
    out: &mut dyn Output,
    observer: &mut dyn ReplayObserver,
) -> Result<Replayed> {
    let (mut merge, mut driver) = (RecordMerge::new(sources), Driver::new(options));
    let mut failed = 0;
    let mut consume = |next: MergeItem<'_>, merge: &RecordMerge| -> io::Result<ControlFlow<()>> {
        let (id, record) = match next {
            MergeItem::Record(id, record) => (id, record),
            MergeItem::Message(message) => {
                failed += usize::from(message.is_failure());
                observer.message(message);
                return Ok(ControlFlow::Continue(()));
            }
        };
        observer.record(TraceId(id.0 as u32), record)?;
        driver.record(id, record, merge, out)?;
        for notice in driver.take_notices() {
            observer.message(ReplayMessage::Notice(notice));
        }
        if !matches!(record, Record::Tick(_)) {
            return Ok(ControlFlow::Continue(()));
        }
        if observer.wants_summary() {
            driver.summary_so_far(out)?;
        }
        Ok(observer.status(driver.status()))
    };
    while merge.with_next(&mut consume).transpose()? == Some(ControlFlow::Continue(())) {}
    match driver.check_selection() {
        Err(error @ SelectionError::NoInterface { .. }) => {
            return Err(UsageError(error.to_string()).into());
        }
        checked => checked?,
    }
    driver.finish(&merge, out)?;
    let (status, harmed_flows) = (driver.status(), driver.take_harmed_flows());
    // Freeing a busy node's flows can take a tenth of the time, and the program need not wait for it to end.
    thread::spawn(move || drop(driver));
    Ok(Replayed { status, failed, harmed_flows })
}
