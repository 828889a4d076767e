//! Finds the process and the container that own a listening socket.
//!
//! The kernel reports a socket's inode and no pid. So, as in `ss -p`, the links in `/proc/PID/fd`
//! are searched for the inode. The container's id is a part of the process's cgroup path.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_kube::Cluster;
use tracer_model::{bounded_map::BoundedMap, record::Process};

use super::{namespace::OpenNetns, table::SocketTable};
use crate::netns::{entries, pid_of, processes};

const ID_LENGTH: usize = 64;
/// The length at which `crictl` and `docker` cut an id.
const SHORT_ID_LENGTH: usize = 12;
/// How many file descriptors are searched in each process. A listener is among the first that a
/// server opens, however many connections it then has.
const MAX_FILES: usize = 4096;

/// The name of the container whose id is in a cgroup path, or else its short id.
pub(super) fn container(cgroup: &str, cluster: &Cluster) -> Option<String> {
    let id = container_id(cgroup)?;
    Some(cluster.container_name(id).unwrap_or_else(|| id[..SHORT_ID_LENGTH].to_owned()))
}

fn container_id(cgroup: &str) -> Option<&str> {
    cgroup.rsplit(|letter: char| !letter.is_ascii_hexdigit()).find(|word| word.len() == ID_LENGTH)
}

#[derive(Default)]
pub(super) struct SocketOwners {
    /// By socket inode. `None` if no process was found, as for the kernel's own sockets.
    pids: BoundedMap<u32, Option<u32>, 4096>,
}

impl SocketOwners {
    /// Fills in the process of each listener.
    pub(super) fn name(
        &mut self,
        table: &mut SocketTable,
        namespace: &OpenNetns,
        cluster: &Cluster,
    ) {
        let unknown =
            table.inodes.iter().filter(|inode| **inode != 0 && self.pids.peek(inode).is_none());
        self.search(unknown.copied().collect(), namespace.inode);
        let mut described = FxHashMap::default();
        for (listener, inode) in table.sockets.listeners.iter_mut().zip(&table.inodes) {
            if let Some(Some(pid)) = self.pids.get(inode) {
                listener.process =
                    described.entry(*pid).or_insert_with(|| describe(*pid, cluster)).clone();
            }
        }
    }

    /// Searches the processes in the namespace, and then those that have only a thread in it.
    fn search(&mut self, mut inodes: FxHashSet<u32>, namespace: u64) {
        if inodes.is_empty() {
            return;
        }
        let is_inside = |task: &Path| matches!(fs::metadata(task.join("ns/net")), Ok(it) if it.ino() == namespace);
        let visitors = processes()
            .filter(|it| !is_inside(it) && entries(&it.join("task")).any(|task| is_inside(&task)));
        for process in processes().filter(|it| is_inside(it)).chain(visitors) {
            for inode in
                entries(&process.join("fd")).take(MAX_FILES).filter_map(|file| socket_inode(&file))
            {
                if inodes.remove(&inode) {
                    self.pids.insert(inode, pid_of(&process));
                }
            }
            if inodes.is_empty() {
                return;
            }
        }
        for inode in inodes {
            self.pids.insert(inode, None);
        }
    }
}

fn socket_inode(file: &Path) -> Option<u32> {
    fs::read_link(file).ok()?.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
}

fn describe(pid: u32, cluster: &Cluster) -> Option<Process> {
    let name = String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/comm")).ok()?).into_owned();
    let cgroups = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
    Some(Process {
        pid,
        name: name.trim_end_matches('\n').to_owned(),
        container: container(&cgroups, cluster),
    })
}

#[cfg(test)]
mod tests {
    use super::container_id;

    #[test]
    fn finds_a_containers_id_under_each_runtime() {
        let id = "c0ffee".repeat(11)[..64].to_owned();
        for cgroup in [
            format!("cri-containerd-{id}.scope"),
            format!("0::/kubepods.slice/kubepods-pod0b1c_22.slice/crio-{id}.scope/container\n"),
            format!("4:cpu:/kubepods/burstable/pod0b1c-22/{id}\n0::/\n"),
        ] {
            assert_eq!(container_id(&cgroup), Some(&*id), "{cgroup}");
        }
        assert_eq!(container_id("0::/system.slice/kubelet.service"), None);
    }
}
