//! The folder in which a watch keeps a capture of each finding, and an index of them.
//!
//! It never holds more than its limit, not even while a file is being replaced. Only files with the names that a
//! watch gives are counted, and only those are ever deleted.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

const PREFIX: &str = "finding-";
const SUFFIX: &str = ".pcapng";
/// A line of JSON for each capture.
const INDEX: &str = ".findings";
/// A file is written under this name, and then renamed.
const DRAFT: &str = ".draft";
/// The oldest captures make room for the index's sake too.
const MAX_FILES: usize = 1000;

/// A finding, as `viptrace findings` lists it. `docs/json.md` has the fields.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub node: String,
    pub id: u64,
    pub code: String,
    pub severity: String,
    pub state: State,
    pub message: String,
    /// The addresses that its flows called and were sent to.
    pub addresses: Vec<String>,
    pub flows: u64,
    pub first_seen: jiff::Timestamp,
    pub last_seen: jiff::Timestamp,
    /// The file's name.
    pub capture: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum State {
    Open,
    Resolved,
    /// It is no longer followed, and was not seen to be resolved.
    Ended,
}

/// Names sort in the order that their findings were first saved.
pub fn capture_name(time: jiff::Timestamp, id: u64) -> String {
    format!("{PREFIX}{}-{id:04}{SUFFIX}", time.strftime("%Y%m%dT%H%M%SZ"))
}

pub fn is_capture_name(name: &str) -> bool {
    let middle = name.strip_prefix(PREFIX).and_then(|rest| rest.strip_suffix(SUFFIX));
    matches!(middle, Some(it) if it.len() > 16 && it.bytes().all(|it| it.is_ascii_digit() || b"TZ-".contains(&it)))
}

/// The entries whose captures are still there, oldest first.
pub fn read_index(folder: &Path) -> io::Result<Vec<Entry>> {
    let text = match fs::read_to_string(folder.join(INDEX)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound && folder.is_dir() => String::new(),
        text => text?,
    };
    let entries = text.lines().filter_map(|line| serde_json::from_str::<Entry>(line).ok());
    Ok(entries
        .filter(|it| is_capture_name(&it.capture) && folder.join(&it.capture).is_file())
        .collect())
}

pub struct Folder {
    path: PathBuf,
    max_size: u64,
    /// The size of each capture, and the entries, by the capture's name.
    sizes: BTreeMap<String, u64>,
    entries: BTreeMap<String, Entry>,
    index_size: u64,
    is_index_stale: bool,
    _lock: File,
}

impl Folder {
    pub fn open(path: &Path, max_size: u64) -> Result<Self> {
        let shown = path.display();
        let mut builder = fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        let opened = builder.recursive(true).create(path).and_then(|()| File::open(path));
        let lock =
            opened.with_context(|| format!("cannot use the folder {shown}; give --dir another"))?;
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            bail!("another watch is using {shown}; stop that one, or give --dir another folder");
        }
        let mut sizes = BTreeMap::new();
        for file in fs::read_dir(path).with_context(|| format!("cannot read {shown}"))?.flatten() {
            if let (Some(name), Ok(found)) = (file.file_name().to_str(), file.metadata())
                && is_capture_name(name)
                && found.is_file()
            {
                sizes.insert(name.to_owned(), found.len());
            }
        }
        let entries =
            read_index(path).unwrap_or_default().into_iter().map(|it| (it.capture.clone(), it));
        let mut folder = Self {
            path: std::path::absolute(path)?,
            max_size,
            sizes,
            entries: entries.collect(),
            index_size: fs::metadata(path.join(INDEX)).map_or(0, |index| index.len()),
            is_index_stale: true,
            _lock: lock,
        };
        folder.end_all();
        match folder.write_index() {
            // There may be room again by the time of the first finding.
            Err(error) if error.kind() != io::ErrorKind::StorageFull => Err(error)
                .with_context(|| format!("cannot write in {shown}; give --dir another folder")),
            _ => Ok(folder),
        }
    }

    pub fn size(&self) -> u64 {
        self.sizes.values().sum::<u64>() + self.index_size
    }

    /// `None` if the capture has had to make room, or was never saved.
    pub fn path_of(&self, name: &str) -> Option<PathBuf> {
        Some(self.path.join(name)).filter(|_| self.sizes.contains_key(name))
    }

    /// Adds a capture, or replaces the one of the same name.
    pub fn save(&mut self, name: &str, capture: &[u8]) -> io::Result<()> {
        let size = capture.len() as u64;
        if size > self.max_size / 2 {
            let advice =
                format!("a capture of {size} bytes is more than half of --max-size; raise that");
            return Err(io::Error::other(advice));
        }
        self.make_room(size)?;
        self.replace(name, capture)?;
        self.sizes.insert(name.to_owned(), size);
        Ok(())
    }

    pub fn remove(&mut self, name: &str) -> io::Result<()> {
        match fs::remove_file(self.path.join(name)) {
            // The user may have taken it away.
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => self.sizes.remove(name),
        };
        self.is_index_stale |= self.entries.remove(name).is_some();
        Ok(())
    }

    pub fn note(&mut self, entry: Entry) {
        if self.sizes.contains_key(&entry.capture)
            && self.entries.get(&entry.capture) != Some(&entry)
        {
            self.entries.insert(entry.capture.clone(), entry);
            self.is_index_stale = true;
        }
    }

    /// Marks an open finding as ended.
    pub fn end(&mut self, name: &str) {
        if let Some(entry) = self.entries.get_mut(name).filter(|it| it.state == State::Open) {
            entry.state = State::Ended;
            self.is_index_stale = true;
        }
    }

    pub fn end_all(&mut self) {
        Vec::from_iter(self.entries.keys().cloned()).iter().for_each(|name| self.end(name));
    }

    /// Does nothing unless it has changed.
    pub fn write_index(&mut self) -> io::Result<()> {
        if !self.is_index_stale {
            return Ok(());
        }
        self.make_room(self.index()?.len() as u64)?;
        let index = self.index()?;
        self.replace(INDEX, &index)?;
        (self.index_size, self.is_index_stale) = (index.len() as u64, false);
        Ok(())
    }

    fn index(&self) -> io::Result<Vec<u8>> {
        let mut index = Vec::new();
        for entry in self.entries.values() {
            serde_json::to_writer(&mut index, entry)?;
            index.push(b'\n');
        }
        Ok(index)
    }

    fn make_room(&mut self, size: u64) -> io::Result<()> {
        while (self.size() + size > self.max_size || self.sizes.len() > MAX_FILES)
            && let Some(oldest) = self.sizes.keys().next().cloned()
        {
            self.remove(&oldest)?;
        }
        Ok(())
    }

    /// A reader finds the old file or the new one, and never a part of either.
    fn replace(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let draft = self.path.join(DRAFT);
        // One that is left over may be a link to somewhere else.
        let _ = fs::remove_file(&draft);
        let written =
            tracer_capture::create(&draft, false).and_then(|mut file| file.write_all(bytes));
        let replaced = written.and_then(|()| fs::rename(&draft, self.path.join(name)));
        if replaced.is_err() {
            let _ = fs::remove_file(&draft);
        }
        replaced
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(id: u64) -> String {
        capture_name(jiff::Timestamp::from_second(id as i64).unwrap(), id)
    }

    fn names(path: &Path) -> Vec<String> {
        let files =
            fs::read_dir(path).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap());
        let mut names: Vec<_> = files.collect();
        names.sort();
        names
    }

    #[test]
    fn the_oldest_captures_make_room_across_runs_and_other_files_stay() {
        let scratch = tempfile::tempdir().unwrap();
        fs::write(scratch.path().join("finding-of-mine.pcapng"), [0; 5000]).unwrap();
        for ids in [1..=2, 3..=5] {
            let mut folder = Folder::open(scratch.path(), 1000).unwrap();
            ids.into_iter().for_each(|id| folder.save(&name(id), &[0; 300]).unwrap());
            assert!(folder.save(&name(9), &[0; 501]).is_err());
        }
        assert_eq!(
            names(scratch.path()),
            [INDEX, &name(3), &name(4), &name(5), "finding-of-mine.pcapng"]
        );
    }

    #[test]
    fn two_watches_do_not_share_a_folder() {
        let scratch = tempfile::tempdir().unwrap();
        let _first = Folder::open(scratch.path(), 1000).unwrap();
        let error = Folder::open(scratch.path(), 1000).err().unwrap();
        assert!(error.to_string().contains("another watch"), "{error}");
    }
}
