//! Converts the probes' `CLOCK_MONOTONIC` timestamps to the times of records.
//!
//! Trace time is monotonic time plus the wall clock's offset at start-up. A later step of
//! `CLOCK_REALTIME` thus cannot reorder records or fire a time-out. Steps are detected at each tick
//! and recorded as a [`ClockOffset`], the difference between wall time and trace time.

use std::{
    collections::VecDeque,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use tracer_model::time::{ClockOffset, Time};

/// NTP slews `CLOCK_MONOTONIC` along with `CLOCK_REALTIME`, so only a step or a suspend moves them
/// this far apart.
const MIN_STEP: Duration = Duration::from_millis(10);

/// `CLOCK_MONOTONIC`, shifted to agree with the wall clock at the start of the trace.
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

/// The CPU time that all threads of this process have used.
pub(crate) fn cpu_time() -> Duration {
    Duration::from_nanos(nanoseconds(libc::CLOCK_PROCESS_CPUTIME_ID))
}

/// A reading of the wall clock between two of the monotonic clock. The thread may be preempted
/// between them, so their distance bounds the error.
#[derive(Clone, Copy)]
struct ClockSample {
    before: u64,
    wall: u64,
    after: u64,
}

impl ClockSample {
    /// The most precise of three samples.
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

    /// The wall clock's offset from trace time, if it has stepped away from `known`.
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
    /// A step is not noticed until the next tick, and a timestamp may be truncated to seconds.
    const SLACK: Duration = Duration::from_secs(2);

    pub(crate) fn latest(&self) -> ClockOffset {
        self.0.front().map(|(_, offset)| *offset).unwrap_or_default()
    }

    pub(crate) fn push(&mut self, time: Time, offset: ClockOffset) {
        self.0.truncate(Self::KEPT - 1);
        self.0.push_front((time, offset));
    }

    /// Converts a `CLOCK_REALTIME` timestamp from the kernel, such as a WireGuard handshake's, to
    /// trace time. It uses the latest offset under which the wall clock could have shown `wall`.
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

    /// A sample in which the thread is preempted just after it reads the wall clock.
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
    fn a_timestamp_is_converted_by_the_offset_of_its_own_time() {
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
