//! Backs off from the RTNL lock while someone else is changing interfaces or routes.
//!
//! The kernel waits out an RCU grace period for each tc program that is detached, and in some versions for each that is
//! attached. Meanwhile it holds the RTNL lock, which every change of an interface needs. Setting up a pod takes that
//! lock a dozen times, and would wait each time. So viptrace listens for rtnetlink notifications, and pauses from the
//! first one until they have stopped.

use std::{
    os::fd::{AsRawFd, RawFd},
    thread,
    time::{Duration, Instant},
};

use netlink_sys::{Socket, protocols::NETLINK_ROUTE};

const GROUPS: [u32; 3] = [libc::RTNLGRP_LINK, libc::RTNLGRP_IPV4_ROUTE, libc::RTNLGRP_IPV6_ROUTE];
/// The changes have stopped when there has been no notification for this long.
const QUIET_MS: i32 = 50;
/// The pauses add up to no more than this, even on a node whose interfaces never stop changing.
const MAX_TOTAL_WAIT: Duration = Duration::from_secs(3);
/// A step that took this long has waited for a grace period.
const SLOW_STEP: Duration = Duration::from_millis(2);
/// Enough for a thread that waited for the lock to wake and take it.
const HANDOVER: Duration = Duration::from_micros(300);

pub(super) struct RtnlBackoff {
    /// Without this socket, viptrace does not pause.
    notifications: Option<Socket>,
    wait_left: Duration,
}

impl RtnlBackoff {
    pub(super) fn new() -> Self {
        let listen = || {
            let mut socket = Socket::new(NETLINK_ROUTE)?;
            socket.bind_auto()?;
            GROUPS.into_iter().try_for_each(|group| socket.add_membership(group)).map(|()| socket)
        };
        Self { notifications: listen().ok(), wait_left: MAX_TOTAL_WAIT }
    }

    pub(super) fn descriptor(&self) -> Option<RawFd> {
        self.notifications.as_ref().map(AsRawFd::as_raw_fd)
    }

    /// Takes a step that needs the RTNL lock, and then pauses if need be. It allocates nothing and takes no lock of its
    /// own, so a forked child may call it.
    pub(super) fn step<T>(&mut self, step: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let outcome = step();
        if start.elapsed() >= SLOW_STEP {
            thread::sleep(HANDOVER);
            let (start, mut wait) = (Instant::now(), 0);
            while start.elapsed() < self.wait_left && self.receive_notification(wait) {
                wait = QUIET_MS;
            }
            self.wait_left = self.wait_left.saturating_sub(start.elapsed());
        }
        outcome
    }

    fn receive_notification(&self, millis: i32) -> bool {
        let Some(fd) = self.descriptor() else { return false };
        let mut poll = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
        // SAFETY: the first pointer is to one live `pollfd`, and the second goes with a length of 0.
        unsafe {
            let is_ready = libc::poll(&mut poll, 1, millis) > 0;
            if is_ready {
                libc::recv(fd, std::ptr::null_mut(), 0, libc::MSG_DONTWAIT);
            }
            is_ready
        }
    }
}
