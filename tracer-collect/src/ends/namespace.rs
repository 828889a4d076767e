//! Finds the network namespace behind a pod's link, and works inside it.
//!
//! The kernel names the other end's namespace by an id, and offers no way from an id to a namespace. So
//! every namespace in reach is asked for its id. Only paths are kept, since an open namespace would
//! outlive its pod.

use std::{
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    thread,
};

use anyhow::{Context, Result};
use netlink_packet_core::NLM_F_ACK;
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    nsid::{NsidAttribute, NsidMessage},
};
use rustc_hash::{FxHashMap, FxHashSet};
use tracer_model::{net::IfIndex, record::Namespace};

use crate::{links::far_end, netlink::Netlink};

/// Where container runtimes and `ip netns` keep namespaces.
const FOLDERS: [&str; 2] = ["/run/netns", "/run/docker/netns"];

/// A namespace that is open for the length of one look.
pub(super) struct Entered {
    /// The node's own needs no entering.
    file: Option<File>,
    pub inode: u64,
    /// The pod's end of its link.
    pub own_link: Option<IfIndex>,
}

impl Entered {
    /// Runs `work` on a thread that is in the namespace, and ends with the work.
    pub(super) fn run<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let Some(file) = &self.file else { return work() };
        let inside = || {
            // SAFETY: the call takes no pointer, and changes only the thread that makes it.
            if unsafe { libc::setns(file.as_raw_fd(), libc::CLONE_NEWNET) } != 0 {
                return Err(io::Error::last_os_error()).context("entering it takes CAP_SYS_ADMIN");
            }
            work()
        };
        thread::scope(|scope| {
            scope.spawn(inside).join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}

#[derive(Default)]
pub(super) struct Namespaces {
    /// By the ids that the node has for them.
    paths: FxHashMap<i32, PathBuf>,
}

impl Namespaces {
    pub(super) fn open(&mut self, namespace: Namespace) -> Result<Entered> {
        let Namespace::Pod(link) = namespace else {
            let inode = fs::metadata("/proc/thread-self/ns/net")?.ino();
            return Ok(Entered { file: None, inode, own_link: None });
        };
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
        Ok(Entered { inode: file.metadata()?.ino(), file: Some(file), own_link })
    }

    /// Notes every namespace that it meets on the way.
    fn search(&mut self, netlink: &mut Netlink, wanted: i32) -> Option<File> {
        let named = FOLDERS.into_iter().flat_map(|folder| entries(Path::new(folder)));
        let tasks =
            processes().chain(processes().flat_map(|process| entries(&process.join("task"))));
        let mut seen = FxHashSet::default();
        for path in named.chain(tasks.map(|task| task.join("ns/net"))) {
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

/// Asking does not make the kernel give an id to a namespace that has none.
fn id_of(netlink: &mut Netlink, namespace: &File) -> Option<i32> {
    let mut request = NsidMessage::default();
    request.attributes.push(NsidAttribute::Fd(namespace.as_raw_fd() as u32));
    let mut found = None;
    let each = |reply| {
        if let Message::NewNsId(reply) = reply
            && let [NsidAttribute::Id(id @ 0..), ..] = reply.attributes[..]
        {
            found = Some(id);
        }
    };
    netlink.ask(Message::GetNsId(request), NLM_F_ACK, each).ok()?;
    found
}

/// Whether a pod's link has been deleted, perhaps before the records say so.
pub(super) fn is_gone(link: IfIndex) -> bool {
    !matches!(Netlink::open().and_then(|mut netlink| far_end(&mut netlink, link)), Ok(Some(_)))
}

/// The folder of every process in `/proc`.
pub(super) fn processes() -> impl Iterator<Item = PathBuf> {
    entries(Path::new("/proc")).filter(|path| pid_of(path).is_some())
}

pub(super) fn pid_of(process: &Path) -> Option<u32> {
    process.file_name()?.to_str()?.parse().ok()
}

/// A folder that cannot be read, such as that of a process that has ended, has none.
pub(super) fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
