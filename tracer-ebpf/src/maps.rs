//! The probes' maps and load-time constants.

use core::cell::UnsafeCell;

use aya_ebpf::{
    Global,
    macros::map,
    maps::{HashMap, PerCpuArray, RingBuf},
};
use tracer_common::{
    CallLayout, HookLayout, Layout, ModuleLayout, Prefilter, ProbeConfig, ProbeCounters,
};

use crate::{cache::FollowCache, relaxed::Relaxed};

// SAFETY: these are plain integers, for which zero is a value. The loader overwrites them.
#[unsafe(no_mangle)]
pub(crate) static LAYOUT: Layout = unsafe { core::mem::zeroed() };
// SAFETY: as above.
#[unsafe(no_mangle)]
pub(crate) static CALL_LAYOUT: CallLayout = unsafe { core::mem::zeroed() };
// SAFETY: as above.
#[unsafe(no_mangle)]
pub(crate) static HOOK_LAYOUT: HookLayout = unsafe { core::mem::zeroed() };
#[unsafe(no_mangle)]
static CONFIG: Global<ProbeConfig> =
    Global::new(ProbeConfig { netns: 0, ring_bytes: 0, snaplen: 0, flags: 0 });

/// Reads one field of a load-time constant, in a way that the compiler cannot fold to zero.
macro_rules! constant {
    ($name:ident . $($field:ident).+) => {
        // SAFETY: the pointer comes from a reference to a static.
        unsafe { core::ptr::read_volatile(&$crate::maps::$name.$($field).+) }
    };
}
pub(crate) use constant;

#[inline(always)]
pub(crate) fn config() -> ProbeConfig {
    CONFIG.load()
}

#[inline(always)]
pub(crate) fn is_watching() -> bool {
    config().has(ProbeConfig::WATCH)
}

/// The loader gives it its size.
#[map]
pub(crate) static EVENTS: RingBuf = RingBuf::with_byte_size(0, 0);

/// A value with a section to itself, which the loader makes a map of that name. A probe has its address with no
/// lookup, and the verifier has no failed lookup to follow.
#[repr(transparent)]
struct Section<T>(UnsafeCell<T>);

// SAFETY: the probes write only to its `Shared` fields.
unsafe impl<T> Sync for Section<T> {}

macro_rules! section {
    ($(#[$comment:meta])* $section:literal: $name:ident, fn $function:ident() -> $type:ty) => {
        // SAFETY: each of these types is made of integers, for which zero is a value.
        #[unsafe(no_mangle)]
        #[unsafe(link_section = $section)]
        static $name: Section<$type> = unsafe { core::mem::zeroed() };

        $(#[$comment])*
        #[inline(always)]
        pub(crate) fn $function() -> &'static $type {
            // SAFETY: any bytes that user space writes meanwhile are a value.
            unsafe { &*$name.0.get() }
        }
    };
}

section! {
    /// Nonzero while events are wanted. Attaching and detaching take time, and a packet that only some of
    /// the probes see would look lost.
    ".bss.recording": RECORDING, fn recording() -> u32
}
section! { ".bss.prefilter": PREFILTER, fn prefilter() -> Prefilter }
section! { ".bss.modules": MODULES, fn modules() -> ModuleLayout }
section! { ".bss.cache": CACHE, fn cache() -> FollowCache }

#[map]
pub(crate) static COUNTERS: PerCpuArray<ProbeCounters<Relaxed<u64>>> =
    PerCpuArray::with_max_entries(1, 0);

/// Whether the node has any of these features.
#[inline(always)]
pub(crate) fn node_has(features: u64) -> bool {
    prefilter().features & features != 0
}

/// The index that the records have for each macvlan or ipvlan link in a pod, by its `stacked_key`.
///
/// It is preallocated. Before Linux 6.1 the verifier `WARN`s of a tracing program with a hash map that is not,
/// and with `PREEMPT_RT` refuses it.
#[map]
pub(crate) static STACKED: HashMap<u64, u32> = HashMap::with_max_entries(1 << 12, 0);

#[inline(always)]
pub(crate) fn counters() -> Option<&'static ProbeCounters<Relaxed<u64>>> {
    COUNTERS.get(0)
}
