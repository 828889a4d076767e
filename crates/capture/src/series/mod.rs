//! Tells which of the files that a user gives are one node's, and reads those as one.

mod extent;
mod interleave;
mod name;
mod sketch;
mod tcpdump;

use std::{
    collections::BTreeMap,
    iter,
    path::{Path, PathBuf},
};

use interleave::Interleave;
use tcpdump::FileIndex;
use tracer_model::{record::Record, time::Time};

use crate::{
    Error, Reader, TraceId, TraceRecord,
    reader::FirstFrame,
    splice::{Records, Splice, WatchId, splice},
};

/// One file, the files of one rotation, or the captures of one watch.
pub struct Series(SeriesFiles);

/// In the order of their times.
enum SeriesFiles {
    Rotation(Vec<PathBuf>),
    /// Each with the time at which it begins.
    Watch(Vec<(Time, PathBuf)>),
}

impl Series {
    /// Sorts regular files into series, in the order in which each is first named. Also gives the files that are no
    /// captures, with the reason.
    pub fn group(paths: &[PathBuf]) -> (Vec<Self>, Vec<(PathBuf, Error)>) {
        let mut traces = BTreeMap::<TraceId, Vec<(u64, FileIndex)>>::new();
        let mut watches = BTreeMap::<WatchId, Vec<(Time, FileIndex)>>::new();
        let (mut ordinary, mut unreadable) = (Vec::new(), Vec::new());
        for (index, path) in paths.iter().enumerate() {
            match Reader::open(path).and_then(Reader::first_frame) {
                Ok(FirstFrame::Ordinary(trace)) => ordinary.push((trace, index)),
                Ok(FirstFrame::Stamped(trace, number)) => {
                    match (paths.len() > 1).then(|| watch_of(path)).flatten() {
                        Some((watch, time)) => {
                            watches.entry(watch).or_default().push((time, index))
                        }
                        None => traces.entry(trace).or_default().push((number, index)),
                    }
                }
                Err(error) => unreadable.push((index, error)),
            }
        }
        let mut rotations = tcpdump::rotations(paths, &ordinary);
        unreadable.retain(|(index, error)| {
            !(matches!(error, Error::NoPackets) && tcpdump::adopt(paths, &mut rotations, *index))
        });
        rotations.extend(traces.into_values().map(|mut files| {
            files.sort_unstable();
            files.into_iter().map(|(_, index)| index).collect()
        }));

        let mut all = BTreeMap::new();
        for indexes in rotations {
            let files = indexes.iter().map(|&index| paths[index].clone()).collect();
            all.insert(indexes.into_iter().min(), Self(SeriesFiles::Rotation(files)));
        }
        for mut captures in watches.into_values() {
            captures.sort_unstable();
            let files = captures.iter().map(|&(time, index)| (time, paths[index].clone()));
            let first = captures.iter().map(|(_, index)| *index).min();
            all.insert(first, Self(SeriesFiles::Watch(files.collect())));
        }
        let unreadable = unreadable.into_iter().map(|(index, error)| (paths[index].clone(), error));
        (all.into_values().collect(), unreadable.collect())
    }

    /// For messages.
    pub fn name(&self) -> String {
        let paths: Vec<_> = match &self.0 {
            SeriesFiles::Rotation(paths) => paths.iter().collect(),
            SeriesFiles::Watch(captures) => captures.iter().map(|(_, path)| path).collect(),
        };
        match &paths[..] {
            [first, .., last] => format!("{} to {}", first.display(), last.display()),
            _ => paths.iter().map(|path| path.display().to_string()).collect(),
        }
    }

    pub fn read(self) -> Records {
        match self.0 {
            SeriesFiles::Watch(captures) => Box::new(Splice::new(Interleave::new(captures))),
            SeriesFiles::Rotation(paths) => match paths.as_slice() {
                [path] => match Reader::open(path) {
                    Ok(reader) => splice(reader),
                    Err(error) => Box::new(iter::once(Err(error))),
                },
                _ => splice(Reader::rotation(paths)),
            },
        }
    }
}

/// The watch that wrote a capture, if one did, and when the capture begins.
fn watch_of(path: &Path) -> Option<(WatchId, Time)> {
    let (mut reader, mut openings) = (Reader::open(path).ok()?, BTreeMap::<_, Vec<_>>::new());
    loop {
        let TraceRecord { trace, record } = reader.next_traced()?.ok()?;
        let opening = openings.entry(trace).or_default();
        match record {
            Record::Start(start) => return Some((WatchId::of(&start, opening)?, start.time)),
            fact => opening.push(fact),
        }
    }
}
