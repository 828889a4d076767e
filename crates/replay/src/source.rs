//! Where a replay's records come from.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use tracer_capture::{Error, Reader, Records, Series, TraceId};
use tracer_model::record::Record;

use crate::ahead::ahead;

/// How far the merge reads ahead, in records of all sources together.
pub(crate) const MAX_QUEUED: usize = 32_768;

/// A record, with its trace if the source can hold several.
pub(crate) type Item = Result<(Option<TraceId>, Record), Error>;

pub struct RecordSource {
    /// What messages call it.
    pub name: String,
    pub records: Box<dyn Iterator<Item = Item> + Send>,
    /// Reading it may block, as with a pipe, so the merge gives it a thread.
    pub(crate) is_live: bool,
    /// It is the only source and begins with a single trace, so the merge has no clocks to compare by reading ahead.
    pub(crate) is_only_trace: bool,
}

impl RecordSource {
    /// A complete capture, of any number of nodes.
    pub fn file(name: impl Into<String>, reader: Reader) -> Self {
        Self::of_records(name, tracer_capture::splice(reader))
    }

    /// One node's records that are all at hand.
    pub fn in_memory(name: impl Into<String>, records: Vec<Record>) -> Self {
        let records = Box::new(records.into_iter().map(|record| Ok((None, record))));
        Self { name: name.into(), records, is_live: false, is_only_trace: false }
    }

    fn of_records(name: impl Into<String>, records: Records) -> Self {
        let records = Box::new(records.map(|item| item.map(|it| (Some(it.trace), it.record))));
        Self { name: name.into(), records, is_live: false, is_only_trace: false }
    }

    /// One node's records as they come. It is read by a thread of its own, and others wait for it for a
    /// second at most.
    pub fn live(
        name: impl Into<String>,
        records: impl Iterator<Item = Result<Record, Error>> + Send + 'static,
    ) -> Self {
        let records = Box::new(records.map(|item| item.map(|record| (None, record))));
        Self { name: name.into(), records, is_live: true, is_only_trace: false }
    }
}

/// Opens captures; `-` is standard input. The files of one trace, be they its parts or copies, become one source, as
/// do the captures of one watch. A file that is no capture is passed over with a warning, if another is one.
pub fn open(paths: &[PathBuf]) -> Result<Vec<RecordSource>> {
    let (mut files, mut pipes, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
    for path in paths.iter().filter(|&path| seen.insert(path)) {
        let is_stdin = path == Path::new("-");
        let name = if is_stdin { "standard input".to_owned() } else { path.display().to_string() };
        let reader = Reader::open(path).with_context(|| format!("cannot read {name}"))?;
        if is_stdin || !(path.is_file() || path.is_dir()) {
            pipes.push(RecordSource { is_live: true, ..RecordSource::file(name, reader) });
        } else {
            files.push(path.clone());
        }
    }
    let (series, mut unreadable) = Series::group(&files);
    if series.is_empty() && pipes.is_empty() && !unreadable.is_empty() {
        let (path, error) = unreadable.remove(0);
        return Err(error).context(format!("cannot read {}", path.display()));
    }
    let warnings = unreadable.into_iter().map(|(path, error)| RecordSource {
        name: path.display().to_string(),
        records: Box::new(std::iter::once(Err(Error::PassedOver(Box::new(error))))),
        is_live: false,
        is_only_trace: false,
    });
    // This scan is far quicker than the merge's read-ahead, which has to keep the records.
    let is_only_trace = match (paths, &series[..]) {
        ([path], [_]) => Reader::open(path).is_ok_and(|it| it.begins_with_one_trace(MAX_QUEUED)),
        _ => false,
    };
    let traces = series.into_iter().map(|series| {
        let source = RecordSource::of_records(series.name(), series.read());
        RecordSource { records: Box::new(ahead(source.records)), is_only_trace, ..source }
    });
    Ok(traces.chain(pipes).chain(warnings).collect())
}
