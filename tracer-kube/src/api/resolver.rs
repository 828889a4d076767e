//! Host names in a statically linked program.
//!
//! glibc loads a shared library for each source in `nsswitch.conf` other than `files` and `dns`. The
//! machine's libraries belong to another glibc than the one linked in, and can crash it.

use std::ffi::{c_char, c_int};
use std::sync::Once;

unsafe extern "C" {
    fn __nss_configure_lookup(database: *const c_char, sources: *const c_char) -> c_int;
}

/// Keeps to the sources that are built in. Call it before the first look-up.
pub(super) fn use_built_in_sources() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // The home directory comes from `passwd` where `HOME` is not set.
        for (database, sources) in [(c"hosts", c"files dns"), (c"passwd", c"files")] {
            // SAFETY: both strings are static and end in NUL. On failure `nsswitch.conf` applies.
            unsafe { __nss_configure_lookup(database.as_ptr(), sources.as_ptr()) };
        }
    });
}
