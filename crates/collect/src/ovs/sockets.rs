//! Finds the Unix sockets of the Open vSwitch and OVN daemons.
//!
//! They may be on the host or only in the daemons' containers, and viptrace may be in a container
//! too. So the usual run directories are tried under viptrace's own root, the host's
//! (`/proc/1/root`) and each daemon's (`/proc/PID/root`).

use std::{
    env, fs, io,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
};

use tracer_model::record::OvsDaemon;

use super::rpc::RpcConnection;
use crate::netns::{self, entries, processes};

/// These avoid `var/run`. It is an absolute symlink, so under `/proc/PID/root` it would lead back
/// to viptrace's own `/run`.
const OVS_FOLDERS: &[&str] = &["run/openvswitch", "run/antrea/openvswitch"];
const OVN_FOLDERS: &[&str] = &["run/ovn", "run/ovn-ic", "run/openvswitch"];
const VSWITCHD: &str = "ovs-vswitchd";
const DAEMONS: [&str; 3] = [VSWITCHD, "ovn-controller", "ovsdb-server"];

/// The directories to try, or only the one that the environment variable gives. The iterator is
/// lazy, since listing the processes is slow.
fn folders(variable: &str, usual: &'static [&'static str]) -> Box<dyn Iterator<Item = PathBuf>> {
    if let Some(given) = env::var_os(variable).filter(|given| !given.is_empty()) {
        return Box::new([given.into()].into_iter());
    }
    let is_daemon = |process: &PathBuf| is_named(process, &DAEMONS) && !is_in_other_netns(process);
    let daemons = std::iter::once_with(processes)
        .flatten()
        .filter(is_daemon)
        .map(|process| process.join("root"));
    let roots = ["/", "/proc/1/root"].map(PathBuf::from).into_iter().chain(daemons);
    Box::new(roots.flat_map(move |root| usual.iter().map(move |folder| root.join(folder))))
}

fn is_named(process: &Path, names: &[&str]) -> bool {
    fs::read_to_string(process.join("comm")).is_ok_and(|name| names.contains(&name.trim()))
}

/// Whether a process is known to be in another network namespace, and so to serve another node.
fn is_in_other_netns(process: &Path) -> bool {
    let inode = |path: &Path| fs::metadata(path).map(|it| it.ino());
    matches!((inode(&process.join("ns/net")), inode(netns::OWN.as_ref())), (Ok(its), Ok(own)) if its != own)
}

/// Whether the daemon at the other end, by `SO_PEERCRED`, is in another network namespace.
fn serves_another_node(connection: &RpcConnection) -> bool {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut size = size_of::<libc::ucred>() as libc::socklen_t;
    // SAFETY: both pointers are to live values, and the size is that of the first. A failure leaves pid 0.
    unsafe {
        libc::getsockopt(
            connection.stream().as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut size,
        )
    };
    is_in_other_netns(Path::new(&format!("/proc/{}", peer.pid)))
}

/// The control socket of `ovs-vswitchd`, or else what state the daemon is in.
pub(super) fn vswitchd() -> Result<RpcConnection, OvsDaemon> {
    let mut state = OvsDaemon::OutOfReach;
    for folder in folders("OVS_RUNDIR", OVS_FOLDERS) {
        let is_control = |path: &PathBuf| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            name.starts_with("ovs-vswitchd.") && name.ends_with(".ctl")
        };
        // A killed daemon leaves its control socket behind, which refuses connections. After a
        // clean exit only the database's socket remains.
        let mut is_dead = folder.join("db.sock").exists();
        for path in entries(&folder).filter(is_control) {
            match RpcConnection::open(&path).map_err(|error| error.kind()) {
                Ok(connection) if !serves_another_node(&connection) => return Ok(connection),
                Err(io::ErrorKind::WouldBlock) => return Err(OvsDaemon::Hung),
                Err(io::ErrorKind::ConnectionRefused) => is_dead = true,
                _ => {
                    is_dead = false;
                    break;
                }
            }
        }
        if is_dead {
            state = OvsDaemon::NotRunning;
        }
    }
    // The control socket may be in an unusual place, so a daemon that has a process is not reported
    // as dead.
    let is_running = |process: PathBuf| {
        is_named(&process, &[VSWITCHD])
            && process.join("ns/net").exists()
            && !is_in_other_netns(&process)
    };
    Err(if processes().any(is_running) { OvsDaemon::OutOfReach } else { state })
}

pub(super) fn ovs_database() -> Option<RpcConnection> {
    folders("OVS_RUNDIR", OVS_FOLDERS)
        .find_map(|folder| RpcConnection::open(&folder.join("db.sock")).ok())
}

/// `file` is `ovnnb_db.sock` or `ovnsb_db.sock`.
pub(super) fn ovn_database(file: &str) -> Option<RpcConnection> {
    folders("OVN_RUNDIR", OVN_FOLDERS)
        .find_map(|folder| RpcConnection::open(&folder.join(file)).ok())
}
