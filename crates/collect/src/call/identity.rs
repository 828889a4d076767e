//! Whom a call is made as: a network namespace, and the cgroup, user and files of a process in it.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use crate::{
    cgroup,
    netns::{pid_of, processes, read_in_root},
};

/// The process that only holds a pod's namespaces, and the sidecars whose own calls a mesh's rules exempt, by `comm`.
const NOT_THE_APPLICATION: [&str; 5] =
    ["pause", "envoy", "pilot-agent", "linkerd2-proxy", "kuma-dp"];

#[derive(Clone, Debug)]
pub struct PodProcess {
    pub pid: u32,
    pub name: String,
    pub uid: u32,
    pub(super) gid: u32,
}

pub(super) enum Cgroup {
    /// viptrace is in it already.
    Own,
    /// Its `cgroup.procs`, open for writing.
    Other(File),
    OutOfReach,
}

pub(super) struct Identity {
    /// `None` for the node's own.
    pub netns: Option<File>,
    pub process: Option<PodProcess>,
    pub cgroup: Cgroup,
    /// The root of the file system that has its `/etc`.
    root: Option<PathBuf>,
}

impl Identity {
    pub(super) fn node() -> Self {
        Self { netns: None, process: None, cgroup: Cgroup::Own, root: Some("/".into()) }
    }

    pub(super) fn pod(path: &Path) -> Result<Self> {
        let netns = File::open(path)
            .context("cannot open the pod's network namespace; see if the pod still runs")?;
        let found = application(netns.metadata()?.ino());
        Ok(Self {
            netns: Some(netns),
            cgroup: found
                .as_ref()
                .map_or(Cgroup::Own, |(folder, process)| cgroup_of(folder, process.pid)),
            root: found.as_ref().map(|(folder, _)| folder.join("root")),
            process: found.map(|(_, process)| process),
        })
    }

    pub(super) fn has_files(&self) -> bool {
        self.root.is_some()
    }

    pub(super) fn read_file(&self, path: &str) -> io::Result<Vec<u8>> {
        read_in_root(self.root.as_ref().ok_or(io::ErrorKind::NotFound)?, path)
    }
}

/// The oldest process in the namespace with this inode, and its folder. A sidecar is taken only if it is alone.
fn application(netns: u64) -> Option<(PathBuf, PodProcess)> {
    let is_inside =
        |folder: &PathBuf| fs::metadata(folder.join("ns/net")).is_ok_and(|it| it.ino() == netns);
    let all = processes().filter(is_inside).filter_map(|folder| Some((describe(&folder)?, folder)));
    let rank = |process: &PodProcess| {
        (process.name == "pause", NOT_THE_APPLICATION.contains(&&*process.name))
    };
    let ((_, process), folder) =
        all.min_by_key(|((started, it), _)| (rank(it), *started, it.pid))?;
    Some((folder, process))
}

/// With its start time, in clock ticks since boot.
fn describe(folder: &Path) -> Option<(u64, PodProcess)> {
    let read =
        |name| fs::read(folder.join(name)).map(|it| String::from_utf8_lossy(&it).into_owned()).ok();
    let (stat, status) = (read("stat")?, read("status")?);
    // `starttime` is the 22nd field, and the 20th after `comm`, which may hold spaces and brackets.
    let started = stat.rsplit_once(") ")?.1.split(' ').nth(19)?.parse().ok()?;
    // The real id comes first, and then the effective one.
    let id = |key| {
        status
            .lines()
            .find_map(|line| line.strip_prefix(key))?
            .split_whitespace()
            .nth(1)?
            .parse()
            .ok()
    };
    let name = read("comm")?.trim_end_matches('\n').to_owned();
    Some((started, PodProcess { pid: pid_of(folder)?, name, uid: id("Uid:")?, gid: id("Gid:")? }))
}

fn cgroup_of(process: &Path, pid: u32) -> Cgroup {
    let theirs = cgroup::of(process);
    if theirs == cgroup::of(Path::new("/proc/self")) {
        return Cgroup::Own;
    }
    let folder = theirs.and_then(|it| cgroup::folder(&it, pid));
    let members =
        folder.and_then(|it| File::options().write(true).open(it.join("cgroup.procs")).ok());
    members.map_or(Cgroup::OutOfReach, Cgroup::Other)
}
