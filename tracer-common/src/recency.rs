//! How long a flow is followed.

/// A key that is idle for this long is forgotten, since its port may now be another flow's. A flow
/// that wakes up matches again.
pub const IDLE_NS: u64 = 120_000_000_000;

/// Roughly when something was last used, in one byte. It counts periods of 137 s, and wraps.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recency(pub u8);

impl Recency {
    pub const NEVER: Self = Self(0);
    const PERIOD_BITS: u32 = 37;
    const COUNT: u8 = 0x7f;

    #[inline(always)]
    pub const fn at(nanos: u64) -> Self {
        Self((nanos >> Self::PERIOD_BITS) as u8 | !Self::COUNT)
    }

    /// Whether it is surely more than [`IDLE_NS`] ago. Another processor may be one period ahead.
    #[inline(always)]
    pub const fn is_stale(self, now: u64) -> bool {
        matches!(Self::at(now).0.wrapping_sub(self.0) & Self::COUNT, 2..Self::COUNT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;

    #[test]
    fn it_goes_stale_after_a_key_is_forgotten_and_within_five_minutes() {
        // For long enough that the count wraps twice.
        for used in (1..40_000).map(|seconds| seconds * SECOND) {
            let recency = Recency::at(used);
            assert_ne!(recency, Recency::NEVER);
            for now in [used - SECOND, used, used + IDLE_NS] {
                assert!(!recency.is_stale(now), "{used} at {now}");
            }
            assert!(recency.is_stale(used + 300 * SECOND), "{used}");
        }
    }
}
