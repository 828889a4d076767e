//! Keeps what start-up has freed from staying in memory for the whole trace. Only glibc needs to be told.

/// Has large buffers go back to the kernel as soon as they are freed. glibc would raise this limit by itself.
pub(super) fn free_large_buffers_at_once() {
    // SAFETY: the call takes no pointer, and locks what it changes.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 512 << 10);
        // Fixing that limit fixes this one too, and each batch of events would then grow and shrink the heap.
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 20);
    }
}

pub(super) fn trim() {
    // SAFETY: as above.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
