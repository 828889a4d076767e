//! The processor's cache.

/// Has a value fetched while other work goes on.
pub fn prefetch<T: ?Sized>(value: &T) {
    const CACHE_LINE: usize = 64;
    const NEAREST_CACHE: i32 = 0;
    let start = std::ptr::from_ref(value).cast::<u8>();
    for line in 0..size_of_val(value).div_ceil(CACHE_LINE) {
        branches::prefetch_read_data::<u8, NEAREST_CACHE>(start.wrapping_add(line * CACHE_LINE));
    }
}
