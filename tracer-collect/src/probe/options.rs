//! What the user can choose about the probes.

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub no_rules: bool,
    /// Each drop comes with the kernel's stack.
    pub has_stacks: bool,
    /// Bytes to keep of each packet, where that is more than its headers.
    pub snaplen: u16,
    /// Signs of harm and a sample decide which flows are followed, and the filter is left to the analysis.
    pub is_watch: bool,
}
