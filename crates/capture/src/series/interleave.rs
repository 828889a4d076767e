//! Gives the records of files that may overlap in the order of their times.

use std::{
    collections::{BTreeMap, VecDeque},
    fs::File,
    io::{self, Cursor, Read},
    path::{Path, PathBuf},
};

use tracer_model::{record::Record, time::Time};

use crate::{Error, Reader, TraceRecord, splice::FileId};

/// A file up to this size is read at once. All of a watch's captures may overlap, and outnumber the descriptors.
const SMALL: u64 = 256 << 10;

pub(super) struct Interleave {
    /// Each is opened when its time comes.
    waiting: VecDeque<(Time, PathBuf)>,
    opened: usize,
    /// By the time that each file has reached with its next record.
    open: BTreeMap<(Time, FileId), (Box<OpenFile>, TraceRecord)>,
    errors: VecDeque<Error>,
}

struct OpenFile {
    path: PathBuf,
    reader: Reader,
}

impl Interleave {
    /// The files are in the order of the times at which they begin.
    pub(super) fn new(files: Vec<(Time, PathBuf)>) -> Self {
        Self { waiting: files.into(), opened: 0, open: BTreeMap::new(), errors: VecDeque::new() }
    }

    fn open_due(&mut self) {
        while let Some((time, path)) = self.waiting.pop_front_if(|(time, _)| {
            self.open.first_key_value().is_none_or(|((now, _), _)| *time <= *now)
        }) {
            self.opened += 1;
            match open(&path) {
                Ok(reader) => {
                    self.advance((time, FileId(self.opened)), Box::new(OpenFile { path, reader }))
                }
                Err(error) => self.errors.push_back(Error::Io(error).in_file(path)),
            }
        }
    }

    fn advance(&mut self, (now, id): (Time, FileId), mut file: Box<OpenFile>) {
        while let Some(item) = file.reader.next_traced() {
            match item {
                Ok(next) => {
                    // A loss has the time that it was noticed at, which the observations may be far behind.
                    let is_loss = matches!(next.record, Record::Lost(_));
                    let now = if is_loss { now } else { now.max(next.record.time()) };
                    self.open.insert((now, id), (file, next));
                    return;
                }
                Err(error) => self.errors.push_back(error.in_file(file.path.clone())),
            }
        }
    }
}

impl Iterator for Interleave {
    type Item = Result<(FileId, TraceRecord), Error>;

    fn next(&mut self) -> Option<Self::Item> {
        self.open_due();
        if let Some(error) = self.errors.pop_front() {
            return Some(Err(error));
        }
        let (key, (file, traced)) = self.open.pop_first()?;
        self.advance(key, file);
        Some(Ok((key.1, traced)))
    }
}

fn open(path: &Path) -> io::Result<Reader> {
    let (mut file, mut start) = (File::open(path)?, Vec::new());
    let is_whole = (file.by_ref().take(SMALL).read_to_end(&mut start)? as u64) < SMALL;
    let start = Cursor::new(start);
    Ok(if is_whole { Reader::new(start) } else { Reader::new(start.chain(file)) })
}
