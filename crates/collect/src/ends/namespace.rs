//! Finds the network namespace behind a pod's link, and works inside it.
//!
//! The kernel names the other end's namespace by an id, and offers no way from an id to a namespace. So
//! every namespace in reach is asked for its id. Only paths are kept, since an open namespace would
//! outlive its pod.

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::PathBuf,
};

use anyhow::{Context, Result};
use rustc_hash::{FxHashMap, FxHashSet};
use tracer_model::{
    facts::Facts,
    net::IfIndex,
    record::{LinkKind, Namespace, StackedLink},
};

use crate::{
    links::far_end,
    netlink::Netlink,
    netns::{self, entries, id_of, processes},
};

/// A namespace that is open for the length of one look.
pub(crate) struct OpenNetns {
    /// The node's own needs no entering.
    pub file: Option<File>,
    pub inode: u64,
    /// The pod's end of its link.
    pub own_link: Option<IfIndex>,
}

impl OpenNetns {
    /// Runs `work` on a thread that is in the namespace, and ends with the work.
    pub(super) fn run<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        match &self.file {
            Some(file) => netns::run_inside(file, work),
            None => work(),
        }
    }
}

#[derive(Default)]
pub(crate) struct NetnsResolver {
    /// By the ids that the node has for them.
    paths: FxHashMap<i32, PathBuf>,
}

impl NetnsResolver {
    pub(crate) fn open(&mut self, namespace: Namespace, facts: &Facts) -> Result<OpenNetns> {
        let Namespace::Pod(link) = namespace else {
            let inode = fs::metadata(netns::OWN)?.ino();
            return Ok(OpenNetns { file: None, inode, own_link: None });
        };
        if let Some(LinkKind::Stacked(stacked)) = facts.link(link).map(|link| &link.kind) {
            return open_stacked(stacked);
        }
        let mut netlink = Netlink::open()?;
        let (id, own_link) =
            far_end(&mut netlink, link)?.context("its link leads to no namespace")?;
        let known = self.paths.get(&id).and_then(|path| File::open(path).ok());
        let file = match known.filter(|file| id_of(&mut netlink, file) == Some(id)) {
            Some(file) => file,
            None => self.search(&mut netlink, id).context(
                "its namespace is in neither /run/netns nor /proc; in a pod, viptrace needs hostPID",
            )?,
        };
        Ok(OpenNetns { inode: file.metadata()?.ino(), file: Some(file), own_link })
    }

    /// Notes every namespace that it meets on the way.
    fn search(&mut self, netlink: &mut Netlink, wanted: i32) -> Option<File> {
        let tasks = processes().flat_map(|process| entries(&process.join("task")));
        let mut seen = FxHashSet::default();
        for path in netns::paths().chain(tasks.map(|task| task.join("ns/net"))) {
            if !matches!(fs::metadata(&path), Ok(it) if seen.insert(it.ino())) {
                continue;
            }
            let Ok(file) = File::open(&path) else { continue };
            let Some(id) = id_of(netlink, &file) else { continue };
            self.paths.insert(id, path);
            if id == wanted {
                return Some(file);
            }
        }
        None
    }
}

fn open_stacked(link: &StackedLink) -> Result<OpenNetns> {
    let inode = link.namespace.into();
    let path =
        netns::paths().find(|path| matches!(fs::metadata(path), Ok(it) if it.ino() == inode));
    let file = File::open(path.context("its namespace is gone")?)?;
    Ok(OpenNetns { file: Some(file), inode, own_link: Some(link.own_index) })
}

/// Whether a pod's link has been deleted, perhaps before the records say so.
pub(crate) fn is_gone(link: IfIndex) -> bool {
    !matches!(Netlink::open().and_then(|mut netlink| far_end(&mut netlink, link)), Ok(Some(_)))
}
