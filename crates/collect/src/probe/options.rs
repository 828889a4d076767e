//! What the user can choose about the probes.

use tracer_common::SMALL_DATA;

#[derive(Clone, Copy, Debug, Default)]
pub struct ProbeOptions {
    pub no_rules: bool,
    /// Each drop comes with the kernel's stack.
    pub has_stacks: bool,
    /// Bytes to keep of each packet, where that is more than its headers.
    pub snaplen: u16,
    /// Watch mode: the probes' sampler decides which flows are followed, and the filter is left to the analysis.
    pub is_watch: bool,
}

impl ProbeOptions {
    /// The ring buffer only has to last until it is next read. What waits for longer does so in user space, where it
    /// takes memory only while it waits.
    pub(super) fn ring_bytes(self) -> u32 {
        if usize::from(self.snaplen) > SMALL_DATA { 8 << 20 } else { 4 << 20 }
    }
}
