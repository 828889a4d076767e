//! The cgroup v2 hierarchy, to which socket programs are attached.

use std::{
    fs,
    path::{Component, Path, PathBuf},
};

/// Where its root may be: seen from a pod with `hostPID`, from the node, and on a node that mounts both v1 and v2.
const ROOTS: [&str; 3] = ["/proc/1/root/sys/fs/cgroup", "/sys/fs/cgroup", "/sys/fs/cgroup/unified"];

pub(crate) fn unified_root() -> Option<&'static Path> {
    ROOTS.into_iter().map(Path::new).find(|root| root.join("cgroup.controllers").exists())
}

/// A process's cgroup, as a path from the root of the reader's own cgroup namespace. `process` is its folder in `/proc`.
pub(crate) fn of(process: &Path) -> Option<PathBuf> {
    let lines = fs::read_to_string(process.join("cgroup")).ok()?;
    lines.lines().find_map(|line| line.strip_prefix("0::/")).map(PathBuf::from)
}

/// The folder of such a cgroup, in which `pid` is listed. One outside the reader's cgroup namespace has none.
pub(crate) fn folder(cgroup: &Path, pid: u32) -> Option<PathBuf> {
    let is_outside = cgroup.components().any(|part| part == Component::ParentDir);
    let lists_it = |folder: &PathBuf| {
        let members = fs::read_to_string(folder.join("cgroup.procs"));
        members.is_ok_and(|it| it.lines().any(|line| line.parse() == Ok(pid)))
    };
    ROOTS
        .into_iter()
        .filter(|_| !is_outside)
        .map(|root| Path::new(root).join(cgroup))
        .find(lists_it)
}
