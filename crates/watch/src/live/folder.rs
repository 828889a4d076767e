//! The folder in which a watch keeps a capture of each finding, and an index of them.
//!
//! It never holds more than its limit, not even while a file is being replaced. Only files with the names that a
//! watch gives are counted, and only those are ever deleted. The path is checked before each write, since the
//! directory that is locked may have been deleted or replaced.
//!
//! Captures are evicted by their [`DestinationRank`] first and their age second, so that a port scan cannot push out the
//! captures of a service's failures.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use tracer_model::finding::DestinationRank;

use super::lock::{is_at, lock};
use crate::index::{FindingState, INDEX, IndexEntry, default_callee, is_capture_name, read_index};

/// A file is written under this name, and then renamed.
const TEMPORARY: &str = ".draft";
/// This bounds the index, which has a line for each capture and is rewritten whole.
const MAX_FILES: usize = 1000;

#[derive(Clone, Copy)]
struct StoredCapture {
    size: u64,
    callee: DestinationRank,
    /// The order in which this run saved it, from 1, or 0 if an earlier run did. Names hold the wall-clock time, so
    /// they are out of order once the clock steps back.
    sequence: u64,
}

pub struct Folder {
    path: PathBuf,
    max_size: u64,
    /// Both maps are keyed by the capture's file name.
    captures: BTreeMap<String, StoredCapture>,
    entries: BTreeMap<String, IndexEntry>,
    /// `None` until there is an index.
    index_size: Option<u64>,
    is_index_stale: bool,
    was_restored: bool,
    /// The directory, with a `flock` on it.
    lock: File,
}

impl Folder {
    pub fn open(path: &Path, max_size: u64) -> Result<Self> {
        let shown = path.display();
        let mut folder = Self {
            lock: lock(path)?,
            path: std::path::absolute(path)?,
            max_size,
            captures: BTreeMap::new(),
            entries: BTreeMap::new(),
            index_size: None,
            is_index_stale: true,
            was_restored: false,
        };
        folder.scan().with_context(|| format!("cannot read {shown}"))?;
        match folder.write_index() {
            // There may be room again by the time of the first finding.
            Err(error) if error.kind() != io::ErrorKind::StorageFull => Err(error)
                .with_context(|| format!("cannot write in {shown}; give --dir another folder")),
            _ => Ok(folder),
        }
    }

    /// Reads the directory and its index. Entries in memory are newer than the index, and are kept. One that the index
    /// lists as open belongs to an earlier run, and so has ended.
    fn scan(&mut self) -> io::Result<()> {
        let listed = read_index(&self.path).unwrap_or_default();
        for entry in listed {
            let state =
                if entry.state == FindingState::Open { FindingState::Ended } else { entry.state };
            self.entries.entry(entry.capture.clone()).or_insert(IndexEntry { state, ..entry });
        }
        let known = std::mem::take(&mut self.captures);
        for file in fs::read_dir(&self.path)?.flatten() {
            if let (Some(name), Ok(found)) = (file.file_name().to_str(), file.metadata())
                && is_capture_name(name)
                && found.is_file()
            {
                let callee = self.entries.get(name).map_or(default_callee(), |it| it.callee);
                let sequence = known.get(name).map_or(0, |it| it.sequence);
                self.captures
                    .insert(name.to_owned(), StoredCapture { size: found.len(), callee, sequence });
            }
        }
        self.entries.retain(|name, _| self.captures.contains_key(name));
        self.index_size = fs::metadata(self.path.join(INDEX)).ok().map(|index| index.len());
        self.is_index_stale = true;
        Ok(())
    }

    /// Makes the folder again if it has been deleted, and takes over one that has been put in its place or emptied.
    fn restore(&mut self) -> io::Result<()> {
        if !is_at(&self.lock, &self.path) {
            self.captures.clear();
            self.index_size = None;
            self.lock = lock(&self.path)
                .map_err(|error| io::Error::other(error.root_cause().to_string()))?;
        } else if self.index_size.is_none() || self.path.join(INDEX).exists() {
            return Ok(());
        }
        self.was_restored = true;
        self.scan()
    }

    /// Whether the folder has been restored since the last call.
    pub(super) fn take_restored(&mut self) -> bool {
        std::mem::take(&mut self.was_restored)
    }

    pub(super) fn size(&self) -> u64 {
        self.captures.values().map(|it| it.size).sum::<u64>() + self.index_size.unwrap_or(0)
    }

    /// `None` if the capture has been evicted, or was never saved.
    pub(super) fn path_of(&self, name: &str) -> Option<PathBuf> {
        Some(self.path.join(name)).filter(|_| self.captures.contains_key(name))
    }

    /// Adds a capture, or replaces the one of the same name. False if the captures that it may not evict leave no room.
    pub(super) fn save(
        &mut self,
        name: &str,
        capture: &[u8],
        callee: DestinationRank,
    ) -> io::Result<bool> {
        let size = capture.len() as u64;
        if size > self.max_size / 2 {
            let advice =
                format!("a capture of {size} bytes is more than half of --max-size; raise that");
            return Err(io::Error::other(advice));
        }
        self.restore()?;
        let next = || self.captures.values().map(|it| it.sequence).max().unwrap_or(0) + 1;
        let sequence = self.captures.get(name).map_or_else(next, |it| it.sequence);
        if !self.make_room(name, size, callee)? {
            return Ok(false);
        }
        self.replace(name, capture)?;
        self.captures.insert(name.to_owned(), StoredCapture { size, callee, sequence });
        Ok(true)
    }

    pub(super) fn remove(&mut self, name: &str) -> io::Result<()> {
        match fs::remove_file(self.path.join(name)) {
            // The user may have deleted or moved it.
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => self.captures.remove(name),
        };
        self.is_index_stale |= self.entries.remove(name).is_some();
        Ok(())
    }

    pub(super) fn update_entry(&mut self, entry: IndexEntry) {
        if let Some(capture) = self.captures.get_mut(&entry.capture)
            && self.entries.get(&entry.capture) != Some(&entry)
        {
            capture.callee = entry.callee;
            self.entries.insert(entry.capture.clone(), entry);
            self.is_index_stale = true;
        }
    }

    /// Marks an open finding as ended.
    pub(super) fn end(&mut self, name: &str) {
        if let Some(entry) = self.entries.get_mut(name).filter(|it| it.state == FindingState::Open)
        {
            entry.state = FindingState::Ended;
            self.is_index_stale = true;
        }
    }

    pub(super) fn end_all(&mut self) {
        Vec::from_iter(self.entries.keys().cloned()).iter().for_each(|name| self.end(name));
    }

    /// Does nothing unless the index has changed.
    pub(super) fn write_index(&mut self) -> io::Result<()> {
        self.restore()?;
        if !self.is_index_stale {
            return Ok(());
        }
        self.make_room(INDEX, self.index()?.len() as u64, DestinationRank::Service)?;
        let index = self.index()?;
        self.replace(INDEX, &index)?;
        (self.index_size, self.is_index_stale) = (Some(index.len() as u64), false);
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

    /// Evicts captures until `size` more bytes fit. A capture that is being replaced may evict itself, but then no
    /// more: the rest would have outlasted it.
    fn make_room(&mut self, name: &str, size: u64, callee: DestinationRank) -> io::Result<bool> {
        let mut has_evicted_itself = false;
        while self.size() + size > self.max_size || self.captures.len() > MAX_FILES {
            let Some(next) = self.next_to_evict(callee).filter(|_| !has_evicted_itself) else {
                return Ok(false);
            };
            has_evicted_itself = next == name;
            self.remove(&next)?;
        }
        Ok(true)
    }

    /// The oldest capture of the lowest callee. Captures of a higher callee than `incoming` are evicted only while they
    /// hold over three quarters of the folder, so that months of them do not keep all others out.
    fn next_to_evict(&self, incoming: DestinationRank) -> Option<String> {
        for callee in [DestinationRank::Unknown, DestinationRank::Retried, DestinationRank::Service]
        {
            let higher = || self.captures.values().filter(|it| it.callee > callee);
            let is_crowded_out = higher().map(|it| it.size).sum::<u64>() > self.max_size / 4 * 3
                || higher().count() > MAX_FILES / 4 * 3;
            let of_callee = self.captures.iter().filter(|(_, it)| it.callee == callee);
            match of_callee.min_by_key(|(_, it)| it.sequence) {
                _ if callee >= incoming && is_crowded_out => {}
                Some((name, _)) => return Some(name.clone()),
                None if callee >= incoming => return None,
                None => {}
            }
        }
        None
    }

    /// `rename` is atomic, so a reader finds the old file or the new one, and never a part of either.
    fn replace(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let temporary = self.path.join(TEMPORARY);
        // A leftover file may be a symlink, which must not be written through.
        let _ = fs::remove_file(&temporary);
        let written =
            tracer_capture::create(&temporary, false).and_then(|mut file| file.write_all(bytes));
        let replaced = written.and_then(|()| fs::rename(&temporary, self.path.join(name)));
        if replaced.is_err() {
            let _ = fs::remove_file(&temporary);
        }
        replaced
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::index::capture_name;

    fn name(id: u64) -> String {
        capture_name(jiff::Timestamp::from_second(id as i64).unwrap(), id)
    }

    fn save(folder: &mut Folder, id: u64, size: usize, callee: DestinationRank) -> bool {
        folder.save(&name(id), &vec![0; size], callee).unwrap()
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
            ids.into_iter()
                .for_each(|id| assert!(save(&mut folder, id, 300, DestinationRank::Service)));
            assert!(folder.save(&name(9), &[0; 501], DestinationRank::Service).is_err());
        }
        assert_eq!(
            names(scratch.path()),
            [INDEX, &name(3), &name(4), &name(5), "finding-of-mine.pcapng"]
        );
    }

    #[test]
    fn the_newest_captures_stay_after_the_clock_steps_back() {
        let scratch = tempfile::tempdir().unwrap();
        let mut folder = Folder::open(scratch.path(), 1000).unwrap();
        [8, 9, 1, 2, 3]
            .into_iter()
            .for_each(|id| assert!(save(&mut folder, id, 300, DestinationRank::Service)));
        assert_eq!(names(scratch.path()), [INDEX, &name(1), &name(2), &name(3)]);
    }

    #[test]
    fn a_capture_that_is_replaced_stays_the_oldest() {
        for (size, is_saved) in [(300, true), (450, false)] {
            let scratch = tempfile::tempdir().unwrap();
            let mut folder = Folder::open(scratch.path(), 1000).unwrap();
            (1..=3).for_each(|id| assert!(save(&mut folder, id, 300, DestinationRank::Service)));
            assert_eq!(save(&mut folder, 1, size, DestinationRank::Service), is_saved);
            assert!(save(&mut folder, 4, 300, DestinationRank::Service));
            assert_eq!(names(scratch.path()), [INDEX, &name(2), &name(3), &name(4)]);
        }
    }

    #[test]
    fn a_flood_pushes_out_only_its_own_captures() {
        let scratch = tempfile::tempdir().unwrap();
        let mut folder = Folder::open(scratch.path(), 1000).unwrap();
        assert!(save(&mut folder, 1, 400, DestinationRank::Service));
        assert!(save(&mut folder, 2, 200, DestinationRank::Retried));
        (3..=20).for_each(|id| assert!(save(&mut folder, id, 200, DestinationRank::Unknown)));
        assert_eq!(names(scratch.path()), [INDEX, &name(1), &name(2), &name(19), &name(20)]);
        assert!(save(&mut folder, 21, 300, DestinationRank::Service));
        assert_eq!(names(scratch.path()), [INDEX, &name(1), &name(2), &name(21)]);
        // The services' captures keep three quarters of the folder.
        assert!(!save(&mut folder, 22, 400, DestinationRank::Unknown));
        assert!(folder.path_of(&name(1)).is_some());
    }

    #[test]
    fn a_folder_full_of_services_still_takes_other_captures() {
        let scratch = tempfile::tempdir().unwrap();
        let mut folder = Folder::open(scratch.path(), 1000).unwrap();
        (1..=5).for_each(|id| assert!(save(&mut folder, id, 200, DestinationRank::Service)));
        assert!(save(&mut folder, 6, 200, DestinationRank::Unknown));
        assert_eq!(names(scratch.path())[1], name(2));
    }

    #[test]
    fn a_folder_that_is_taken_away_is_made_and_locked_again() {
        let removals: [fn(&Path) -> io::Result<()>; 4] = [
            |path| fs::remove_dir_all(path),
            |path| fs::remove_dir_all(path.parent().unwrap()),
            |path| fs::rename(path, path.with_file_name("old")).and_then(|()| fs::create_dir(path)),
            |path| fs::read_dir(path)?.try_for_each(|file| fs::remove_file(file?.path())),
        ];
        for remove in removals {
            let scratch = tempfile::tempdir().unwrap();
            let path = scratch.path().join("parent/kept");
            let mut folder = Folder::open(&path, 1000).unwrap();
            assert!(save(&mut folder, 1, 300, DestinationRank::Service) && !folder.take_restored());
            remove(&path).unwrap();
            assert!(save(&mut folder, 2, 300, DestinationRank::Service) && folder.take_restored());
            folder.write_index().unwrap();
            assert_eq!(names(&path), [INDEX, &name(2)]);
            assert_eq!((folder.size(), folder.path_of(&name(1))), (300, None));
            assert!(Folder::open(&path, 1000).is_err());
        }
    }

    #[test]
    fn a_folder_that_another_watch_has_made_again_is_left_to_it() {
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path().join("kept");
        let mut first = Folder::open(&path, 1000).unwrap();
        fs::remove_dir_all(&path).unwrap();
        let _second = Folder::open(&path, 1000).unwrap();
        assert!(first.save(&name(1), &[0; 300], DestinationRank::Service).is_err());
        assert_eq!(names(&path), [INDEX]);
    }

    #[test]
    fn two_watches_do_not_share_a_folder() {
        let scratch = tempfile::tempdir().unwrap();
        let _first = Folder::open(scratch.path(), 1000).unwrap();
        let error = Folder::open(scratch.path(), 1000).err().unwrap();
        assert!(error.to_string().contains("another watch"), "{error}");
    }
}
