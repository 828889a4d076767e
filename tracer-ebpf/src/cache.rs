//! Small direct-mapped tables in which the probes keep short-lived state, with no help from user space.

use network_types::ip::IpProto;
use tracer_common::{Address, Tuple};

use crate::relaxed::Relaxed;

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

#[unsafe(no_mangle)]
#[unsafe(link_section = ".bss.cache")]
// SAFETY: it is made of integers, for which zero is a value.
static CACHE: FollowCache = unsafe { core::mem::zeroed() };

#[inline(always)]
pub(crate) fn cache() -> &'static FollowCache {
    &CACHE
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
