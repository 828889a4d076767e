//! `why -r`: the snapshots in captures.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, Result, bail};
use tracer_capture::{Reader, TraceRecord};
use tracer_model::{filter::UsageError, record::Record};
use tracer_terminal::console;

use super::show::Evidence;
use crate::cli::files::check_inputs;

pub(super) fn read(paths: &[PathBuf]) -> Result<Evidence> {
    check_inputs(paths)?;
    let mut traces = Vec::new();
    for path in paths {
        let cannot_read = || format!("cannot read {}", path.display());
        let (mut reader, mut own) =
            (Reader::open(path).with_context(cannot_read)?, BTreeMap::<_, Vec<_>>::new());
        while let Some(next) = reader.next_traced() {
            match next {
                // The packets of a trace are of no use here, and may be many.
                Ok(TraceRecord { trace, record }) if is_needed(&record) => {
                    own.entry(trace).or_default().push(record)
                }
                Ok(_) => {}
                Err(error) if error.is_final() => return Err(error).with_context(cannot_read),
                Err(error) => console::tell(&format!("{}: {error}", path.display())),
            }
        }
        own.retain(|_, records| records.iter().any(|it| matches!(it, Record::Snapshot(..))));
        if own.is_empty() {
            bail!(UsageError(format!(
                "{0} has no whole snapshot. Take one on the node with `viptrace check -w FILE`; to replay a trace, run \
                 `viptrace read {0}`",
                path.display()
            )));
        }
        traces.extend(own.into_values());
    }
    Ok(Evidence { traces, ..Evidence::default() })
}

fn is_needed(record: &Record) -> bool {
    match record {
        Record::Snapshot(_, snapshot) => snapshot.is_whole,
        other => matches!(other, Record::Start(_) | Record::Fact(..) | Record::End(_)),
    }
}
