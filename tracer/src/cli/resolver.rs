//! Host, service and user names in a statically linked program.
//!
//! glibc loads a shared library for each source in `nsswitch.conf` other than `files` and `dns`. The
//! machine's libraries belong to another glibc than the one linked in, and can crash it.

use std::ffi::{c_char, c_int};

unsafe extern "C" {
    fn __nss_configure_lookup(database: *const c_char, sources: *const c_char) -> c_int;
}

/// Keeps to the sources that are built in. Call it before the first look-up.
pub(super) fn use_built_in_sources() {
    // The home directory comes from `passwd` where `HOME` is not set. A pcap expression can name the others.
    let in_files =
        [c"passwd", c"services", c"protocols", c"networks", c"ethers"].map(|it| (it, c"files"));
    for (database, sources) in in_files.into_iter().chain([(c"hosts", c"files dns")]) {
        // SAFETY: both strings are static and end in NUL. On failure `nsswitch.conf` applies.
        unsafe { __nss_configure_lookup(database.as_ptr(), sources.as_ptr()) };
    }
}
