//! Where a replay's records come from.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tracer_capture::{Error, Reader, TraceId};
use tracer_model::record::Record;

use super::{ahead::ahead, merge::MAX_QUEUED};

/// A record, with its trace if the source can hold several.
pub(crate) type Item = Result<(Option<TraceId>, Record), Error>;

pub struct Source {
    /// For messages.
    pub(crate) name: String,
    pub(crate) records: Box<dyn Iterator<Item = Item> + Send>,
    /// It may keep its reader waiting.
    pub(super) is_live: bool,
    /// Reading ahead would find no second trace in it, nor is there another source.
    pub(super) is_lone: bool,
}

impl Source {
    /// A capture that is all there, of any number of nodes.
    pub fn file(name: impl Into<String>, mut reader: Reader) -> Self {
        let records = std::iter::from_fn(move || reader.next_traced());
        let records = Box::new(records.map(|item| item.map(|it| (Some(it.trace), it.record))));
        Self { name: name.into(), records, is_live: false, is_lone: false }
    }

    /// One node's records as they come. It is read by a thread of its own, and others wait for it for a
    /// second at most.
    pub fn live(
        name: impl Into<String>,
        records: impl Iterator<Item = Result<Record, Error>> + Send + 'static,
    ) -> Self {
        let records = Box::new(records.map(|item| item.map(|record| (None, record))));
        Self { name: name.into(), records, is_live: true, is_lone: false }
    }
}

/// A file: the number of its first frame, and its name.
type Part = (u64, String, Reader);

/// Opens captures; `-` is standard input. The files of one trace, be they its parts or copies, become
/// one source. A file that is no capture is passed over with a warning, if another is one.
pub fn open(paths: &[PathBuf]) -> Result<Vec<Source>> {
    let mut files: Vec<(TraceId, Vec<Part>)> = Vec::new();
    let (mut pipes, mut unreadable) = (Vec::new(), Vec::new());
    for (index, path) in paths.iter().enumerate() {
        if paths[..index].contains(path) {
            continue;
        }
        let is_stdin = path == Path::new("-");
        let name = if is_stdin { "standard input".to_owned() } else { path.display().to_string() };
        let context = || format!("cannot read {name}");
        let mut reader = Reader::open(path).with_context(context)?;
        if is_stdin || !(path.is_file() || path.is_dir()) {
            pipes.push(Source { is_live: true, ..Source::file(name, reader) });
            continue;
        }
        let (trace, number) = match reader.first_frame() {
            Ok(first) => first,
            Err(error) => {
                unreadable.push((name, error));
                continue;
            }
        };
        match files.iter_mut().find(|(known, _)| *known == trace) {
            Some((_, parts)) => parts.push((number, name, reader)),
            None => files.push((trace, vec![(number, name, reader)])),
        }
    }
    if files.is_empty() && pipes.is_empty() && !unreadable.is_empty() {
        let (name, error) = unreadable.remove(0);
        return Err(error).context(format!("cannot read {name}"));
    }
    let warnings = unreadable.into_iter().map(|(name, error)| Source {
        name,
        records: Box::new(std::iter::once(Err(Error::PassedOver(Box::new(error))))),
        is_live: false,
        is_lone: false,
    });
    // This look is far quicker than the merge's, which has to keep the records.
    let is_lone = match (paths, &files[..]) {
        ([path], [_]) => Reader::open(path).is_ok_and(|it| it.begins_with_one_trace(MAX_QUEUED)),
        _ => false,
    };
    let traces = files.into_iter().filter_map(|(_, mut parts)| {
        parts.sort_by_key(|(number, ..)| *number);
        let (_, name, reader) =
            parts.into_iter().reduce(|(number, names, mut all), (_, name, next)| {
                all.append(next);
                (number, format!("{names} or {name}"), all)
            })?;
        let source = Source::file(name, reader);
        Some(Source { records: Box::new(ahead(source.records)), is_lone, ..source })
    });
    Ok(traces.chain(pipes).chain(warnings).collect())
}
