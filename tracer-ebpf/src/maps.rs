//! The maps and load-time constants through which user space and the probes talk to each other.

use core::cell::UnsafeCell;

use aya_ebpf::{
    Global,
    macros::map,
    maps::{HashMap, PerCpuArray, RingBuf},
};
use tracer_common::{
    CallLayout, HookLayout, Layout, ModuleLayout, Prefilter, ProbeConfig, ProbeCounters,
};
use zerocopy::FromBytes;

use crate::relaxed::Relaxed;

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

// The loader makes a map of each `.bss.*` section. A probe has the address of such a value with no lookup, and so the
// verifier has no failed lookup to follow.

/// A value that user space rewrites while the probes run.
///
/// A `&T` would promise the compiler that it does not change, so none is ever made. [`volatile!`] reads one field
/// through a raw pointer. Two reads may see different versions.
#[repr(transparent)]
pub(crate) struct UserWritten<T>(UnsafeCell<T>);

// SAFETY: the probes only read it, by volatile loads, and whatever bytes user space has written by then are a `T`.
unsafe impl<T: FromBytes + Sync> Sync for UserWritten<T> {}

impl<T: FromBytes> UserWritten<T> {
    const fn zeroed() -> Self {
        // SAFETY: any bytes are a `T`.
        Self(UnsafeCell::new(unsafe { core::mem::zeroed() }))
    }

    #[inline(always)]
    pub(crate) fn as_ptr(&self) -> *const T {
        self.0.get()
    }
}

/// Reads a [`UserWritten`] value, one of its fields, or an element of one.
macro_rules! volatile {
    ($name:ident $(. $field:ident)* $([$index:ident])?) => {{
        let value = $crate::maps::$name.as_ptr();
        // SAFETY: the place is aligned and inside a static. An array's index is checked, and no reference is made.
        unsafe { (&raw const (*value) $(.$field)* $([$index])?).read_volatile() }
    }};
}
pub(crate) use volatile;

/// Nonzero while events are wanted. Attaching and detaching take time, and a packet that only some of the probes see
/// would look lost.
#[unsafe(no_mangle)]
#[unsafe(link_section = ".bss.recording")]
pub(crate) static RECORDING: UserWritten<u32> = UserWritten::zeroed();

#[unsafe(no_mangle)]
#[unsafe(link_section = ".bss.prefilter")]
pub(crate) static PREFILTER: UserWritten<Prefilter> = UserWritten::zeroed();

#[unsafe(no_mangle)]
#[unsafe(link_section = ".bss.modules")]
pub(crate) static MODULES: UserWritten<ModuleLayout> = UserWritten::zeroed();

#[map]
pub(crate) static COUNTERS: PerCpuArray<ProbeCounters<Relaxed<u64>>> =
    PerCpuArray::with_max_entries(1, 0);

/// For each macvlan or ipvlan interface in a pod, by its `stacked_key`: the ifindex that stands for it in the records.
///
/// It is preallocated. Before Linux 6.1 the verifier `WARN`s of a tracing program with a hash map that is not,
/// and with `PREEMPT_RT` refuses it.
#[map]
pub(crate) static STACKED: HashMap<u64, u32> = HashMap::with_max_entries(1 << 12, 0);

#[inline(always)]
pub(crate) fn counters() -> Option<&'static ProbeCounters<Relaxed<u64>>> {
    COUNTERS.get(0)
}
