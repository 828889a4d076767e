//! Why rules could not be read.

use std::io;

#[derive(Debug, thiserror::Error)]
pub enum RulesetError {
    #[error("not permitted to {doing}; run as root, or with CAP_NET_ADMIN and CAP_SYS_ADMIN")]
    Permission { doing: &'static str },
    #[error("the kernel has not loaded nf_tables, so there are no nftables rules to trace")]
    NftablesNotLoaded,
    #[error("cannot {doing}: {cause}; try again, or trace with --no-rules")]
    Kernel { doing: &'static str, cause: io::Error },
}

impl RulesetError {
    /// For `map_err`: what was being done when the system call failed.
    pub(super) fn while_trying(doing: &'static str) -> impl Fn(io::Error) -> Self {
        move |cause| match cause.kind() {
            io::ErrorKind::PermissionDenied => Self::Permission { doing },
            _ => Self::Kernel { doing, cause },
        }
    }
}
