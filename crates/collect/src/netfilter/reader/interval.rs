//! Spaces out the polling of ipsets and legacy tables. Neither has a generation number, so only a whole new copy
//! shows whether its contents have changed.

use std::time::{Duration, Instant};

/// The pause after a read grows with the bytes that it copied.
#[derive(Default)]
pub(super) struct ReadInterval {
    not_before: Option<Instant>,
}

impl ReadInterval {
    /// Less than this is read every time.
    const FREE_BYTES: usize = 256 << 10;
    const BYTES_PER_SECOND: f64 = 4e6;

    pub(super) fn is_due(&self) -> bool {
        self.not_before.is_none_or(|time| Instant::now() >= time)
    }

    pub(super) fn note_read(&mut self, bytes: usize) {
        let pause = bytes.saturating_sub(Self::FREE_BYTES) as f64 / Self::BYTES_PER_SECOND;
        self.not_before = Some(Instant::now() + Duration::from_secs_f64(pause));
    }
}
