//! The time of live records, and the wall clock's steps away from it.

use std::{
    collections::VecDeque,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use tracer_model::time::{ClockOffset, Time};

/// NTP slews `CLOCK_MONOTONIC` along with `CLOCK_REALTIME`, so only a step or a suspend moves them this far apart.
const MIN_STEP: Duration = Duration::from_millis(10);

/// The probes' monotonic clock, set once against the wall clock, so that no step of that one ends a time-out.
#[derive(Clone, Copy)]
pub(crate) struct TraceClock {
    offset: u64,
}

fn nanoseconds(clock: libc::clockid_t) -> u64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live `timespec`.
    unsafe { libc::clock_gettime(clock, &mut now) };
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

fn monotonic() -> u64 {
    nanoseconds(libc::CLOCK_MONOTONIC)
}

/// The processor time of all this process's threads so far.
pub(crate) fn cpu_time() -> Duration {
    Duration::from_nanos(nanoseconds(libc::CLOCK_PROCESS_CPUTIME_ID))
}

/// The wall clock, between two readings of the monotonic one. The thread may be preempted between any of them.
#[derive(Clone, Copy)]
struct ClockSample {
    before: u64,
    wall: u64,
    after: u64,
}

impl ClockSample {
    /// The narrowest of a few.
    fn take() -> Self {
        let read = || {
            let before = monotonic();
            let wall = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
            Self { before, wall: wall.as_nanos() as u64, after: monotonic() }
        };
        [read(), read()]
            .into_iter()
            .fold(read(), |best, other| if other.width() < best.width() { other } else { best })
    }

    fn width(self) -> u64 {
        self.after - self.before
    }
}

impl TraceClock {
    pub(crate) fn start() -> Self {
        let sample = ClockSample::take();
        Self { offset: sample.wall.wrapping_sub(sample.after) }
    }

    pub(crate) fn at(&self, monotonic: u64) -> Time {
        Time(monotonic.wrapping_add(self.offset))
    }

    pub(crate) fn now(&self) -> Time {
        self.at(monotonic())
    }

    /// The wall clock's offset, if it is no longer the known one.
    pub(crate) fn new_offset(&self, known: ClockOffset) -> Option<ClockOffset> {
        self.offset_in(ClockSample::take(), known)
    }

    fn offset_in(&self, sample: ClockSample, known: ClockOffset) -> Option<ClockOffset> {
        let offset = sample.wall.wrapping_sub(self.at(sample.after).0).cast_signed();
        let step = Duration::from_nanos(offset.abs_diff(known.0).saturating_sub(sample.width()));
        (step >= MIN_STEP).then_some(ClockOffset(offset))
    }
}

/// The wall clock's latest offsets, each with the time at which it was noticed.
pub(crate) struct OffsetHistory(VecDeque<(Time, ClockOffset)>);

impl Default for OffsetHistory {
    fn default() -> Self {
        Self([Default::default()].into())
    }
}

impl OffsetHistory {
    const KEPT: usize = 16;
    /// A step is noticed at the next tick, and a stamp may be cut to whole seconds.
    const SLACK: Duration = Duration::from_secs(2);

    pub(crate) fn latest(&self) -> ClockOffset {
        self.0.front().map(|(_, offset)| *offset).unwrap_or_default()
    }

    pub(crate) fn push(&mut self, time: Time, offset: ClockOffset) {
        self.0.truncate(Self::KEPT - 1);
        self.0.push_front((time, offset));
    }

    /// When the wall clock last showed this. It is for what the kernel stamps by `CLOCK_REALTIME`.
    pub(crate) fn trace_time(&self, wall: Time, now: Time) -> Time {
        let mut until = now;
        for &(since, offset) in &self.0 {
            let time = offset.to_trace(wall);
            if (since - Self::SLACK..=until + Self::SLACK).contains(&time) {
                return time;
            }
            until = since;
        }
        self.latest().to_trace(wall)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;
    const HOUR: i64 = 3600 * SECOND as i64;
    const CLOCK: TraceClock = TraceClock { offset: 1_000_000 * SECOND };

    /// The wall clock is read at once, and the thread is then held up.
    fn sample(offset: i64, preempted: u64) -> ClockSample {
        let wall = ClockOffset(offset).to_wall(CLOCK.at(50 * SECOND)).0;
        ClockSample { before: 50 * SECOND, wall, after: 50 * SECOND + preempted }
    }

    #[test]
    fn a_step_either_way_is_noticed_once() {
        for (known, now) in [(0, HOUR), (0, -HOUR), (HOUR, 0), (HOUR, HOUR + 20_000_000)] {
            let found = |known| CLOCK.offset_in(sample(now, 0), ClockOffset(known));
            assert_eq!([found(known), found(now)], [Some(ClockOffset(now)), None]);
        }
    }

    #[test]
    fn jitter_and_preemption_are_no_step() {
        for sample in [sample(40_000, 100), sample(-40_000, 100), sample(0, 3 * SECOND)] {
            assert_eq!(CLOCK.offset_in(sample, ClockOffset(0)), None);
        }
    }

    #[test]
    fn a_stamp_is_read_by_the_offset_of_its_own_time() {
        let at = |seconds| CLOCK.at(seconds * SECOND);
        for offset in [HOUR, -HOUR].map(ClockOffset) {
            let mut offsets = OffsetHistory::default();
            assert_eq!(offsets.trace_time(at(70), at(90)), at(70));
            offsets.push(at(100), offset);
            assert_eq!(offsets.trace_time(at(70), at(160)), at(70));
            assert_eq!(offsets.trace_time(offset.to_wall(at(130)), at(160)), at(130));
        }
    }
}
