//! The probes' maps and load-time constants.

use core::cell::UnsafeCell;

use aya_ebpf::{
    Global,
    bindings::BPF_F_NO_PREALLOC,
    macros::map,
    maps::{HashMap, LpmTrie, PerCpuArray, RingBuf, lpm_trie},
};
use network_types::ip::IpProto;
use tracer_common::{
    Address, CallLayout, ConditionKey, ConditionKind, HookLayout, Layout, ModuleLayout, Prefilter,
    ProbeConfig, ProbeCounters, Tuple,
};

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

#[map]
static CONDITIONS: LpmTrie<ConditionKey, u8> =
    LpmTrie::with_max_entries(1 << 17, BPF_F_NO_PREALLOC);

#[inline(always)]
pub(crate) fn is_listed(kind: ConditionKind, number: u32, address: &Address) -> bool {
    has_condition(kind, number, address.head, address.tail)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn has_condition(kind: ConditionKind, number: u32, head: u64, tail: u64) -> bool {
    let key = ConditionKey::new(kind, number, Address { head, tail });
    CONDITIONS.get(lpm_trie::Key::new(ConditionKey::BITS, key)).is_some()
}

#[inline(always)]
pub(crate) fn is_number_listed(kind: ConditionKind, number: u32) -> bool {
    is_listed(kind, number, &Address::default())
}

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

/// A wanted packet that is on its way through the node.
#[repr(C)]
pub(crate) struct TrackedSkb {
    pub skb: Relaxed<u64>,
    /// Tells this packet from the next one to get the same buffer.
    pub fingerprint: Relaxed<u64>,
    pub in_ifindex: Relaxed<u32>,
    /// The link that it left by, or 0 while it is still inside.
    pub out_ifindex: Relaxed<u32>,
    pub budget: Relaxed<u64>,
}

/// What the probes remember without user space. Every field tolerates a race: the worst outcome is
/// a look in the flow table that finds nothing, or a packet found by its conntrack entry instead.
#[repr(C)]
pub(crate) struct FollowCache {
    /// By a hash of the buffer's address.
    tracked: [TrackedSkb; 1 << 12],
    /// The sockets that have just begun a flow: a hash of each one's address and port, and the time.
    clients: [Relaxed<u64>; 1 << 12],
    /// The same for the wanted calls that a socket hook has sent to a backend.
    calls: [Relaxed<u64>; 1 << 12],
    /// The threads whose present system call has looked for a route, and so has passed its socket hook.
    routed_thread: [Relaxed<u32>; 1 << 10],
    /// A hash of each flow that has lately been left out.
    excluded: [Relaxed<u32>; 1 << 12],
}

#[inline(always)]
pub(crate) fn counters() -> Option<&'static ProbeCounters<Relaxed<u64>>> {
    COUNTERS.get(0)
}

impl FollowCache {
    /// The place for a client, and the hash that it has there.
    #[inline(always)]
    pub(crate) fn client(&self, address: u32, port: u16) -> (&Relaxed<u64>, u32) {
        let hash = (address.wrapping_mul(0x9e37_79b1) ^ u32::from(port)).wrapping_mul(0x85eb_ca6b);
        (&self.clients[(hash >> 20) as usize], hash)
    }

    /// The place for a call, and the hash that it has there. Before its first packet, a TCP socket has an
    /// address and no port, and a UDP socket has a port and perhaps no address.
    #[inline(always)]
    pub(crate) fn call(&self, tuple: &Tuple) -> (&Relaxed<u64>, u32) {
        let is_tcp = tuple.proto == IpProto::Tcp as u32;
        let caller = if is_tcp { tuple.src.last_word() } else { tuple.sport.into() };
        let backend = tuple.dst.last_word().wrapping_mul(0x9e37_79b1) ^ u32::from(tuple.dport);
        let hash = (backend.wrapping_mul(0x85eb_ca6b) ^ caller).wrapping_mul(0xc2b2_ae35);
        (&self.calls[(hash >> 20) as usize], hash)
    }

    /// The place for a flow, and the hash that it has there. Both are the same for its two directions.
    #[inline(always)]
    pub(crate) fn excluded(&self, tuple: &Tuple) -> (&Relaxed<u32>, u32) {
        let end = |address: Address, port: u16| {
            (address.last_word().wrapping_mul(0x9e37_79b1) ^ u32::from(port))
                .wrapping_mul(0x85eb_ca6b)
        };
        let hash =
            end(tuple.src, tuple.sport).wrapping_add(end(tuple.dst, tuple.dport)) ^ tuple.proto;
        (&self.excluded[(hash >> 20) as usize], hash | 1 << 31)
    }

    #[inline(always)]
    pub(crate) fn routed_thread(&self, thread: u32) -> &Relaxed<u32> {
        &self.routed_thread[thread as usize & ((1 << 10) - 1)]
    }

    #[inline(always)]
    pub(crate) fn tracked(&self, skb: u64) -> &TrackedSkb {
        &self.tracked[(skb >> 8) as usize & ((1 << 12) - 1)]
    }
}
