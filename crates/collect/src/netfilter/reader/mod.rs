//! Everything that makes a system call.

mod error;
mod ipset;
mod legacy;
mod module;
mod netlink;
mod nft;
mod sockopt;
mod switch;

pub use error::Error;
pub(crate) use ipset::IpsetReader;
pub(crate) use legacy::{LegacyReader, LegacyTable};
pub(crate) use nft::NftReader;
pub(crate) use sockopt::KernelIndexNames;
pub use switch::TraceSwitch;

use std::time::{Duration, Instant};

/// Spaces out reads of data that can change with no sign, in proportion to its size.
#[derive(Default)]
struct Pace {
    not_before: Option<Instant>,
}

impl Pace {
    /// Less than this is read every time.
    const FREE_BYTES: usize = 256 << 10;
    const BYTES_PER_SECOND: f64 = 4e6;

    fn due(&self) -> bool {
        self.not_before.is_none_or(|time| Instant::now() >= time)
    }

    fn spend(&mut self, bytes: usize) {
        let pause = bytes.saturating_sub(Self::FREE_BYTES) as f64 / Self::BYTES_PER_SECOND;
        self.not_before = Some(Instant::now() + Duration::from_secs_f64(pause));
    }
}
