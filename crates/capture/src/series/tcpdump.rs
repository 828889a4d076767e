//! Tells the files of a rotated tcpdump from those of different nodes.
//!
//! pcap names neither its node nor its run. Files that overlap in time, or hold the same packets, are never one
//! rotation. Others are one if their names follow one pattern, or if they show the same hosts on the same interface.

use std::{collections::BTreeMap, path::PathBuf};

use super::{extent::Extent, name::FileName};
use crate::TraceId;

/// A file's index among those that were given.
pub(super) type FileIndex = usize;

struct TcpdumpFile {
    index: FileIndex,
    name: FileName,
    extent: Extent,
}

/// Files in the order of their times, and what they hold together.
struct TcpdumpRotation<'a> {
    files: Vec<&'a TcpdumpFile>,
    extent: Extent,
}

impl<'a> TcpdumpRotation<'a> {
    /// `None` if one of the files cannot follow those before it.
    fn of(files: &[&'a TcpdumpFile]) -> Option<Self> {
        let (first, rest) = files.split_first()?;
        let mut extent = first.extent.clone();
        for next in rest {
            extent.may_precede(&next.extent).then(|| extent.extend(&next.extent))?;
        }
        Some(Self { files: files.to_vec(), extent })
    }

    /// How alike the names are, if the other's content shows that it goes on from this one.
    fn goes_on_in(&self, next: &Self) -> Option<usize> {
        let (own, other) = (&self.files.last()?.name, &next.files.first()?.name);
        let fits = own.machines == other.machines
            && self.extent.may_precede(&next.extent)
            && self.extent.is_from_same_place(&next.extent);
        fits.then(|| own.likeness(other))
    }
}

/// Each rotation's files in their order. `captures` have the trace that their first packet gives them.
pub(super) fn rotations(
    paths: &[PathBuf],
    captures: &[(TraceId, FileIndex)],
) -> Vec<Vec<FileIndex>> {
    if let [(_, only)] = captures {
        return vec![vec![*only]];
    }
    // Files that begin with the same packet at the same time are copies, of which one may have been cut short.
    let mut originals = BTreeMap::<_, TcpdumpFile>::new();
    for &(trace, index) in captures {
        let extent = Extent::of(&paths[index]);
        let key = (extent.first, trace);
        if originals.get(&key).is_none_or(|known| known.extent.count < extent.count) {
            originals.insert(key, TcpdumpFile { index, name: FileName::of(&paths[index]), extent });
        }
    }
    let mut files: Vec<_> = originals.values().collect();
    files.sort_by_key(|it| (it.extent.first, it.extent.last, it.name.path.len(), &it.name.path));

    let by_pattern = split(&files, |file| &file.name.pattern);
    let mut by_name: Vec<_> = by_pattern.iter().flat_map(|files| separate_nodes(files)).collect();
    by_name.sort_by_key(|rotation| rotation.extent.first);
    let joined = join_by_content(by_name).into_iter();
    joined.map(|rotation| rotation.files.iter().map(|file| file.index).collect()).collect()
}

/// Adds a file with no IP packet to the rotation whose pattern its name has, if there is one. `-G` writes such files.
pub(super) fn adopt(paths: &[PathBuf], rotations: &mut [Vec<FileIndex>], empty: FileIndex) -> bool {
    let pattern = |index: FileIndex| FileName::of(&paths[index]).pattern;
    let own = pattern(empty);
    let rotation = rotations.iter_mut().find(|files| files.iter().any(|&it| pattern(it) == own));
    // The first file names the node, and the last says whether the capture was cut short.
    rotation.map(|files| files.insert(1, empty)).is_some()
}

/// Several nodes can share a pattern, as with an address in the name. Then one of its numbers is the node's.
fn separate_nodes<'a>(files: &[&'a TcpdumpFile]) -> Vec<TcpdumpRotation<'a>> {
    if let Some(rotation) = TcpdumpRotation::of(files) {
        return vec![rotation];
    }
    let numbers = files.iter().map(|file| file.name.numbers.len()).min().unwrap_or(0);
    let by_number = (0..numbers).filter_map(|at| {
        let groups = split(files, |file| &file.name.numbers[at]);
        groups.iter().map(|group| TcpdumpRotation::of(group)).collect::<Option<Vec<_>>>()
    });
    by_number.min_by_key(Vec::len).unwrap_or_else(|| {
        let longest = files.iter().map(|file| file.name.path.len()).max().unwrap_or(0);
        let mut by_byte = (0..longest).map(|at| split(files, |it| it.name.path.as_bytes().get(at)));
        let groups = by_byte.find(|groups| groups.len() > 1);
        let groups = groups.unwrap_or_else(|| split(files, |file| file.index));
        groups.iter().flat_map(|group| separate_nodes(group)).collect()
    })
}

fn join_by_content(rotations: Vec<TcpdumpRotation<'_>>) -> Vec<TcpdumpRotation<'_>> {
    let mut joined = Vec::<TcpdumpRotation>::new();
    for next in rotations {
        let fitting = joined.iter_mut().filter_map(|it| Some((it.goes_on_in(&next)?, it)));
        match fitting.max_by_key(|(likeness, _)| *likeness) {
            Some((_, earlier)) => {
                earlier.extent.extend(&next.extent);
                earlier.files.extend(next.files);
            }
            None => joined.push(next),
        }
    }
    joined
}

fn split<'a, K: Ord>(
    files: &[&'a TcpdumpFile],
    key: impl Fn(&'a TcpdumpFile) -> K,
) -> Vec<Vec<&'a TcpdumpFile>> {
    let mut groups = BTreeMap::<K, Vec<_>>::new();
    files.iter().for_each(|&file| groups.entry(key(file)).or_default().push(file));
    groups.into_values().collect()
}
