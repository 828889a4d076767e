//! Finds and opens the network namespace at the other end of a pod's interface.
//!
//! rtnetlink identifies the peer's namespace by an nsid, and has no way to open a namespace from
//! its nsid. So each namespace under `/run/netns` and `/proc` is opened and its nsid queried with
//! `RTM_GETNSID`. Only paths are cached, since an open file would keep a namespace alive after its
//! pod is deleted.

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
    record::{Link, LinkKind, Namespace, StackedLink},
};

use crate::{
    links::link_peer,
    netlink::Netlink,
    netns::{self, entries, id_of, processes},
};

/// A network namespace, held open for one inspection.
pub(crate) struct OpenNetns {
    /// `None` for the node's own namespace, which needs no `setns`.
    pub file: Option<File>,
    pub inode: u64,
    /// Where it was opened. The node's own has none.
    pub path: Option<PathBuf>,
    /// The index of the pod's end of the interface pair, in the pod's namespace.
    pub own_link: Option<IfIndex>,
}

impl OpenNetns {
    /// Runs `work` in the namespace. For a pod that takes a short-lived thread, which calls
    /// `setns`.
    pub(crate) fn run<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        match &self.file {
            Some(file) => netns::run_inside(file, work),
            None => work(),
        }
    }
}

#[derive(Default)]
pub(crate) struct NetnsResolver {
    /// By nsid. An nsid or a pid can be reused, so a path is verified each time it is opened.
    paths: FxHashMap<i32, PathBuf>,
}

impl NetnsResolver {
    pub(crate) fn open(&mut self, namespace: Namespace, facts: &Facts) -> Result<OpenNetns> {
        let Namespace::Pod(link) = namespace else {
            let inode = fs::metadata(netns::OWN)?.ino();
            return Ok(OpenNetns { file: None, inode, path: None, own_link: None });
        };
        if let Some(LinkKind::Stacked(stacked)) = facts.link(link).map(|link| &link.kind) {
            return open_stacked(stacked);
        }
        let mut netlink = Netlink::open()?;
        let (id, own_link) = link_peer(&mut netlink, link)?
            .context("its interface has no peer in another namespace")?;
        if let Some(open) = self.open_known(&mut netlink, id, own_link) {
            return Ok(open);
        }
        let mut found = self.search(&mut netlink, FxHashSet::from_iter([id]));
        self.take(&mut found, id, own_link).context(
            "its namespace is in neither /run/netns nor /proc; in a pod, viptrace needs hostPID",
        )
    }

    /// The namespaces behind many interfaces, for the price of one search at most. An interface whose namespace cannot
    /// be found is left out.
    pub(crate) fn open_all(&mut self, links: &[Link]) -> Result<Vec<(IfIndex, OpenNetns)>> {
        let (mut netlink, mut all, mut unknown) = (Netlink::open()?, Vec::new(), Vec::new());
        for link in links {
            if let LinkKind::Stacked(stacked) = &link.kind {
                all.extend(open_stacked(stacked).map(|open| (link.index, open)));
            } else if let Ok(Some((id, own_link))) = link_peer(&mut netlink, link.index) {
                match self.open_known(&mut netlink, id, own_link) {
                    Some(open) => all.push((link.index, open)),
                    None => unknown.push((link.index, id, own_link)),
                }
            }
        }
        let mut found = self.search(&mut netlink, unknown.iter().map(|(_, id, _)| *id).collect());
        for (link, id, own_link) in unknown {
            // A pod may have several interfaces.
            let open = self
                .take(&mut found, id, own_link)
                .or_else(|| self.open_known(&mut netlink, id, own_link));
            all.extend(open.map(|open| (link, open)));
        }
        all.sort_by_key(|(link, _)| *link);
        Ok(all)
    }

    fn open_known(
        &self,
        netlink: &mut Netlink,
        id: i32,
        own_link: Option<IfIndex>,
    ) -> Option<OpenNetns> {
        let path = self.paths.get(&id)?.clone();
        let file = File::open(&path).ok().filter(|file| id_of(netlink, file) == Some(id))?;
        let inode = file.metadata().ok()?.ino();
        Some(OpenNetns { file: Some(file), inode, path: Some(path), own_link })
    }

    fn take(
        &self,
        found: &mut FxHashMap<i32, File>,
        id: i32,
        own_link: Option<IfIndex>,
    ) -> Option<OpenNetns> {
        let file = found.remove(&id)?;
        let inode = file.metadata().ok()?.ino();
        Some(OpenNetns { file: Some(file), inode, path: self.paths.get(&id).cloned(), own_link })
    }

    /// Caches the paths of namespaces, until it has passed those with these nsids. It returns those open, because a path
    /// may be that of a process which is about to end, such as an exec probe.
    fn search(&mut self, netlink: &mut Netlink, wanted: FxHashSet<i32>) -> FxHashMap<i32, File> {
        let tasks = processes().flat_map(|process| entries(&process.join("task")));
        let mut paths = netns::paths().chain(tasks.map(|task| task.join("ns/net")));
        let (mut seen, mut found) = (FxHashSet::default(), FxHashMap::default());
        while found.len() < wanted.len()
            && let Some(path) = paths.next()
        {
            let inode = fs::metadata(&path).ok().map(|it| it.ino()).filter(|it| !seen.contains(it));
            let Some(inode) = inode else { continue };
            let Ok(file) = File::open(&path) else { continue };
            seen.insert(inode);
            let Some(id) = id_of(netlink, &file) else { continue };
            self.paths.insert(id, path);
            if wanted.contains(&id) {
                found.insert(id, file);
            }
        }
        found
    }
}

/// A macvlan or ipvlan interface has no peer on the node, so its namespace is found by inode.
fn open_stacked(link: &StackedLink) -> Result<OpenNetns> {
    let inode = link.namespace.into();
    let path =
        netns::paths().find(|path| matches!(fs::metadata(path), Ok(it) if it.ino() == inode));
    let file = File::open(path.as_ref().context("its namespace is gone")?)?;
    Ok(OpenNetns { path, file: Some(file), inode, own_link: Some(link.own_index) })
}

/// Whether a pod's interface has been deleted. It asks the kernel, since the facts may lag behind.
pub(crate) fn is_gone(link: IfIndex) -> bool {
    !matches!(Netlink::open().and_then(|mut netlink| link_peer(&mut netlink, link)), Ok(Some(_)))
}
