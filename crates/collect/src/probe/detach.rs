//! Detaches the TCX programs, by closing the descriptors of their BPF links.
//!
//! The kernel takes about 10 ms for each, one at a time. On a large node a child process does the waiting, so that
//! viptrace can exit. The programs record nothing by then. If the child is killed, the kernel detaches them itself.

use std::{
    io::{self, Read},
    mem::MaybeUninit,
    os::fd::{AsRawFd, OwnedFd, RawFd},
    ptr,
};

use super::rtnl_backoff::RtnlBackoff;

/// So many are detached in a quarter of a second.
const MAX_DETACHED_IN_PROCESS: usize = 24;

pub(super) fn is_slow(links: &[OwnedFd]) -> bool {
    links.len() > MAX_DETACHED_IN_PROCESS
}

pub(super) fn in_process(links: Vec<OwnedFd>) {
    let mut backoff = RtnlBackoff::new();
    links.into_iter().for_each(|link| backoff.step(|| drop(link)));
}

/// Falls back to this process if no child can be made, or if one would be killed.
pub(super) fn in_child(mut links: Vec<OwnedFd>) {
    if leads_session() || fork_detacher(&mut links).is_err() {
        in_process(links);
    }
}

/// The main process of a container or a service leads its session, and what it leaves running is killed.
fn leads_session() -> bool {
    // SAFETY: neither call takes a pointer.
    unsafe { libc::getsid(0) == libc::getpid() }
}

fn fork_detacher(links: &mut Vec<OwnedFd>) -> io::Result<()> {
    let mut backoff = RtnlBackoff::new();
    let (mut parent_closed, parent_end) = io::pipe()?;
    let mut kept: Vec<_> = links.iter().map(AsRawFd::as_raw_fd).collect();
    kept.extend(backoff.descriptor().into_iter().chain([parent_closed.as_raw_fd()]));
    kept.sort_unstable();
    // SAFETY: the child makes only system calls, and so needs nothing that another thread may have held.
    match unsafe { libc::fork() } {
        ..0 => Err(io::Error::last_os_error()),
        0 => {
            drop(parent_end);
            // SAFETY: the child ends in `_exit`, and until then uses only the interfaces, the pipe and the back-off's
            // socket.
            unsafe { leave_parent(&kept) };
            // Whoever closes a BPF link's last descriptor waits for the kernel. So this waits until the parent has
            // closed its own, which it shows by closing the pipe.
            let _ = parent_closed.read(&mut [0]);
            links.drain(..).for_each(|link| backoff.step(|| drop(link)));
            // SAFETY: it runs none of the parent's exit handlers.
            unsafe { libc::_exit(0) }
        }
        _ => {
            links.clear();
            Ok(())
        }
    }
}

/// Blocks every signal, and closes all descriptors but these. Whoever reads the parent's output must not have to wait
/// for the child.
///
/// # Safety
/// `kept` is sorted, and the process never again uses or drops any other descriptor.
unsafe fn leave_parent(kept: &[RawFd]) {
    let mut all = MaybeUninit::uninit();
    let mut first = 0;
    // SAFETY: the set is filled before it is read, and the name ends in a zero. The caller vouches for the
    // descriptors that are closed.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::sigprocmask(libc::SIG_BLOCK, all.as_ptr(), ptr::null_mut());
        libc::prctl(libc::PR_SET_NAME, c"viptrace-detach".as_ptr());
        for &next in kept.iter().chain(&[RawFd::MAX]) {
            if first < next {
                libc::syscall(libc::SYS_close_range, first, next - 1, 0);
            }
            first = next.saturating_add(1);
        }
    }
}
