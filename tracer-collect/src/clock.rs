//! The time of live records.

use std::time::{SystemTime, UNIX_EPOCH};

use tracer_model::time::Time;

/// The probes' monotonic clock, set once against the wall clock.
#[derive(Clone, Copy)]
pub(crate) struct Clock {
    offset: u64,
}

fn monotonic() -> u64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live `timespec`, and every Linux has this clock.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

impl Clock {
    pub(crate) fn start() -> Self {
        let wall = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        Self { offset: (wall.as_nanos() as u64).wrapping_sub(monotonic()) }
    }

    pub(crate) fn at(&self, monotonic: u64) -> Time {
        Time(monotonic.wrapping_add(self.offset))
    }

    pub(crate) fn now(&self) -> Time {
        self.at(monotonic())
    }
}
