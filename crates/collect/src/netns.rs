//! The machine's network namespaces: where they are found, and how work is done inside one.

use std::{
    fs::{self, File},
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    thread,
};

use anyhow::{Context, Result};
use netlink_packet_core::NLM_F_ACK;
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    nsid::{NsidAttribute, NsidMessage},
};
use socket2::{Domain, Socket, Type};
use tracer_model::net::IfIndex;

use crate::{event::text, netlink::Netlink};

pub(crate) const OWN: &str = "/proc/thread-self/ns/net";
/// Where container runtimes and `ip netns` keep namespaces.
const FOLDERS: [&str; 2] = ["/run/netns", "/run/docker/netns"];

/// The paths of the namespaces that have a name or a process. One namespace can have many paths.
pub(crate) fn paths() -> impl Iterator<Item = PathBuf> {
    let named = FOLDERS.into_iter().flat_map(|folder| entries(Path::new(folder)));
    named.chain(processes().map(|process| process.join("ns/net")))
}

/// Runs `work` in the namespace. `setns` moves only the calling thread, so a new thread does it and then ends.
pub(crate) fn run_inside<T: Send>(
    namespace: &File,
    work: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    let inside = || {
        // SAFETY: the call takes no pointer, and changes only the thread that makes it.
        if unsafe { libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWNET) } != 0 {
            return Err(io::Error::last_os_error()).context("entering it takes CAP_SYS_ADMIN");
        }
        work()
    };
    thread::scope(|scope| {
        scope.spawn(inside).join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// The name of an interface in the calling thread's namespace.
pub(crate) fn link_name(link: IfIndex) -> io::Result<String> {
    let mut name = [0u8; libc::IF_NAMESIZE];
    // SAFETY: `name` has the `IF_NAMESIZE` bytes that the function may write.
    if unsafe { libc::if_indextoname(link.get(), name.as_mut_ptr().cast()) }.is_null() {
        return Err(io::Error::last_os_error());
    }
    Ok(text(&name))
}

/// The names of the interfaces with an IPv4 address, in the order of `for_each_netdev`. That is the order in which they
/// came into the calling thread's namespace, whatever their indexes. No netlink dump keeps it.
pub(crate) fn names_in_device_order(address_count: usize) -> io::Result<Vec<String>> {
    const ENTRY: usize = size_of::<libc::ifreq>();
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    let mut entries = vec![0u8; address_count * ENTRY];
    let mut request = libc::ifconf {
        ifc_len: entries.len().try_into().map_err(io::Error::other)?,
        ifc_ifcu: libc::__c_anonymous_ifc_ifcu { ifcu_buf: entries.as_mut_ptr().cast() },
    };
    // SAFETY: the kernel writes at most `ifc_len` bytes to the buffer, which outlives the call.
    if unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFCONF as _, &raw mut request) } != 0 {
        return Err(io::Error::last_os_error());
    }
    entries.truncate(request.ifc_len as usize);
    // An address's label is its interface's name, with a suffix after a colon.
    let name =
        |entry: &[u8]| text(&entry[..libc::IF_NAMESIZE]).split(':').next().map(str::to_owned);
    let mut names: Vec<_> = entries.chunks_exact(ENTRY).filter_map(name).collect();
    names.dedup();
    Ok(names)
}

/// The id that the socket's namespace has for another. `RTM_GETNSID` does not assign one where there is none.
pub(crate) fn id_of(netlink: &mut Netlink, namespace: &File) -> Option<i32> {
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

/// The folder of every process in `/proc`.
pub(crate) fn processes() -> impl Iterator<Item = PathBuf> {
    entries(Path::new("/proc")).filter(|path| pid_of(path).is_some())
}

pub(crate) fn pid_of(process: &Path) -> Option<u32> {
    process.file_name()?.to_str()?.parse().ok()
}

/// A folder that cannot be read, such as that of a process that has ended, has none.
pub(crate) fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// A file of a pod's, up to 1 MiB. The pod decides what is at the path. So a symbolic link may not lead out of its root, and a
/// FIFO is not waited for.
pub(crate) fn read_in_root(root: &Path, path: &str) -> std::io::Result<Vec<u8>> {
    use std::io::{Error, Read};

    use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC | OFlags::NOCTTY;
    let file =
        File::from(openat2(File::open(root)?, path, flags, Mode::empty(), ResolveFlags::IN_ROOT)?);
    if !file.metadata()?.is_file() {
        return Err(Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::new();
    file.take(1 << 20).read_to_end(&mut bytes)?;
    Ok(bytes)
}
