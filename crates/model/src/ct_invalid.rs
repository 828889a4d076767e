//! Conntrack's reasons for calling a packet invalid.
//!
//! The kernel has no numbers for them. It passes a format string to its log function, and those strings
//! have stayed the same from 5.10 on, so they serve as the reasons' names.

/// The kinds of reason that call for different fixes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CtInvalidKind {
    /// Conntrack would refuse the packet in any state of its connection.
    Malformed,
    /// There is no entry, and the packet cannot start one.
    NoEntry,
    Other,
}

impl CtInvalidKind {
    pub fn of(kernel_message: &str) -> Self {
        const MALFORMED: [&str; 4] = ["flag combination", "checksum", "short", "truncated"];
        if MALFORMED.iter().any(|name| kernel_message.contains(name)) {
            Self::Malformed
        } else if kernel_message.contains("invalid new") {
            Self::NoEntry
        } else {
            Self::Other
        }
    }
}
