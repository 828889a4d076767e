//! The time of a record.

use std::{
    ops::{Add, Sub},
    time::Duration,
};

use serde::{Deserialize, Serialize};

/// Nanoseconds since the Unix epoch. Within a trace it never steps, whatever the node's clock does.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Time(pub u64);

impl Time {
    /// Zero if `earlier` is not.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    pub fn timestamp(self) -> jiff::Timestamp {
        // Every u64 of nanoseconds is within jiff's range of years.
        jiff::Timestamp::from_nanosecond(self.0.into()).unwrap_or_default()
    }
}

/// The nanoseconds by which the wall clock is ahead of a trace's [`Time`]: the sum of its steps since the trace began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClockOffset(pub i64);

impl ClockOffset {
    pub fn to_wall(self, time: Time) -> Time {
        Time(time.0.saturating_add_signed(self.0))
    }

    pub fn to_trace(self, wall: Time) -> Time {
        Time(wall.0.saturating_sub_signed(self.0))
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

impl Sub<Duration> for Time {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(duration.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}
