//! Opens and connects sockets in a child process that has taken on a pod's namespace, cgroup and user.
//!
//! `sk_alloc` takes all three from the process that opens a socket, and cgroup programs run at `connect()`. Only a whole
//! process can change its cgroup, and viptrace's own memory must not count against the pod's limit. So a child does these
//! two calls and exits. With `CLONE_FILES` its sockets are in the parent's table of descriptors.

use std::{
    io::{self, PipeWriter, Read, Write},
    os::fd::{AsFd, AsRawFd, FromRawFd, IntoRawFd},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{
        Gid, Pid, Signal, Uid, WaitOptions, kill_process, set_parent_process_death_signal, waitpid,
    },
    thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid},
};
use socket2::{Domain, Protocol, Socket, Type};
use tracer_model::net::{Endpoint, Proto};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{
    IdentityMismatch, MAX_CALLS,
    identity::{Cgroup, Identity},
};

/// The child takes microseconds, unless the cgroup that it joins is frozen.
const CHILD_LIMIT: Timespec = Timespec { tv_sec: 10, tv_nsec: 0 };

/// What the child writes to its pipe. It is shorter than `PIPE_BUF`, and so arrives whole. Each error is an `errno`, or 0.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Report {
    cgroup_error: i32,
    netns_error: i32,
    user_error: i32,
    /// Each descriptor, or -1, and the error of `socket()` or `connect()`.
    sockets: [[i32; 2]; MAX_CALLS],
}

/// A socket whose `connect()` has been called, with its error if that failed at once.
pub(super) struct Connecting {
    pub socket: Socket,
    pub error: Option<i32>,
}

pub(super) fn connect_all(
    identity: &Identity,
    destinations: &[Endpoint],
) -> Result<(Vec<Connecting>, IdentityMismatch)> {
    ensure!(destinations.len() <= MAX_CALLS, "no more than {MAX_CALLS} calls are made at once");
    let report = run_child(identity, destinations)?;
    if report.netns_error != 0 {
        return Err(io::Error::from_raw_os_error(report.netns_error))
            .context("cannot enter the pod's network namespace; that takes CAP_SYS_ADMIN");
    }
    let adopt = |&[descriptor, error]: &[i32; 2]| match descriptor {
        0.. => Ok(Connecting {
            // SAFETY: the child opened it in the table that it shared with this process, and nothing else owns it.
            socket: unsafe { Socket::from_raw_fd(descriptor) },
            error: Some(error).filter(|it| *it != 0),
        }),
        _ => Err(io::Error::from_raw_os_error(error)),
    };
    // Every descriptor is adopted before an error is returned, so that all are closed.
    let sockets: Vec<_> = report.sockets[..destinations.len()].iter().map(adopt).collect();
    let sockets = sockets.into_iter().collect::<io::Result<_>>().context("cannot open a socket")?;
    let cgroup = report.cgroup_error != 0 || matches!(identity.cgroup, Cgroup::OutOfReach);
    Ok((sockets, IdentityMismatch { cgroup, user: report.user_error != 0 }))
}

fn run_child(identity: &Identity, destinations: &[Endpoint]) -> Result<Report> {
    let (mut reader, writer) = io::pipe()?;
    // SAFETY: with no stack given, `clone` copies the address space as `fork` does. The child makes only system calls,
    // which take no lock that another thread may have held, and ends in `_exit`, so it drops and unwinds nothing.
    let pid =
        unsafe { libc::syscall(libc::SYS_clone, libc::CLONE_FILES | libc::SIGCHLD, 0, 0, 0, 0) };
    if pid == 0 {
        in_child(identity, destinations, &writer);
        // SAFETY: it ends the process without running the parent's exit handlers.
        unsafe { libc::_exit(0) }
    }
    let child = i32::try_from(pid).ok().filter(|it| *it > 0).and_then(Pid::from_raw);
    let child = child
        .ok_or_else(io::Error::last_os_error)
        .context("cannot start a process for the calls")?;
    let mut ready = [PollFd::new(&reader, PollFlags::IN)];
    let has_reported = rustix::io::retry_on_intr(|| poll(&mut ready, Some(&CHILD_LIMIT))) == Ok(1);
    if !has_reported {
        kill_process(child, Signal::KILL)?;
    }
    rustix::io::retry_on_intr(|| waitpid(Some(child), WaitOptions::empty()))?;
    if !has_reported {
        bail!("the process for the calls got stuck in the pod's cgroup; see if the pod is paused");
    }
    let mut report = Report::new_zeroed();
    reader.read_exact(report.as_mut_bytes())?;
    Ok(report)
}

/// It must not allocate.
fn in_child(identity: &Identity, destinations: &[Endpoint], mut pipe: &PipeWriter) {
    let _ = set_parent_process_death_signal(Some(Signal::KILL));
    let mut report = Report::new_zeroed();
    if let Cgroup::Other(members) = &identity.cgroup {
        // 0 stands for the process that writes it.
        report.cgroup_error = errno(rustix::io::write(members, b"0").map_err(Into::into));
    }
    if let Some(netns) = &identity.netns
// SAFETY: the call takes no pointer, and changes only this process.
&& unsafe { libc::setns(netns.as_fd().as_raw_fd(), libc::CLONE_NEWNET) } != 0
    {
        report.netns_error = errno::<()>(Err(io::Error::last_os_error()));
    }
    // An echo request needs a raw socket, which the pod's user may not open.
    let needs_root = destinations.iter().any(|to| to.proto.is_icmp());
    if let Some(process) = identity.process.as_ref().filter(|it| it.uid != 0 || it.gid != 0) {
        report.user_error =
            if needs_root { libc::EPERM } else { errno(become_user(process.uid, process.gid)) };
    }
    for (slot, to) in
        report.sockets.iter_mut().zip(destinations).filter(|_| report.netns_error == 0)
    {
        *slot = match open(*to) {
            Ok(socket) => {
                let error = errno(socket.connect(&to.socket().into()));
                [socket.into_raw_fd(), if error == libc::EINPROGRESS { 0 } else { error }]
            }
            error => [-1, errno(error)],
        };
    }
    let _ = pipe.write(report.as_bytes());
}

/// These are the kernel's own calls. The C library's would signal the parent's other threads, which the child lacks.
fn become_user(uid: u32, gid: u32) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw_unchecked(uid), Gid::from_raw_unchecked(gid));
    set_thread_groups(&[])?;
    set_thread_res_gid(gid, gid, gid)?;
    Ok(set_thread_res_uid(uid, uid, uid)?)
}

fn open(to: Endpoint) -> io::Result<Socket> {
    let kind = match to.proto {
        Proto::TCP => Type::STREAM,
        Proto::UDP => Type::DGRAM,
        _ => Type::RAW,
    };
    let protocol = Protocol::from(i32::from(to.proto.0));
    let socket = Socket::new(Domain::for_address(to.socket()), kind.nonblocking(), Some(protocol))?;
    // The close then sends a reset, and leaves no socket in FIN-WAIT or TIME-WAIT in the pod.
    socket.set_linger(Some(Duration::ZERO))?;
    Ok(socket)
}

fn errno<T>(result: io::Result<T>) -> i32 {
    result.map_or_else(|error| error.raw_os_error().unwrap_or(libc::EIO), |_| 0)
}
