//! The packet that is being counted.

use aya_ebpf::{macros::map, maps::PerCpuArray};
use tracer_common::Tuple;

use crate::conntrack::Nfct;

#[repr(u32)]
#[derive(Clone, Copy)]
pub(crate) enum CountedKind {
    None,
    Tcp,
    Dns,
}

#[repr(C)]
pub(crate) struct CountedPacket {
    pub kind: CountedKind,
    pub tuple: Tuple,
    /// It is read only for a packet that the node sends, which is first seen after NAT.
    pub conntrack: Nfct,
    /// For DNS, the first word of the message's header.
    pub seq: u32,
    pub ack: u32,
    pub bytes: u32,
    /// The bits of its `MessageStart`.
    pub message: u16,
    pub flags: u8,
    pub ttl: u8,
    pub is_entering: bool,
    /// The sequence number of the request that last entered the node on this CPU, and its connection's place.
    pub(super) entered_seq: u32,
    pub(super) entered_place: u32,
    pub(super) failure: Failure,
    /// Room for a conntrack tuple, which the stack lacks on Linux 5.10.
    pub(super) scratch: Tuple,
}

/// The request that the packet shows to have failed.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Failure {
    pub place: u32,
    pub waited_us: u32,
    /// The number of a `RequestEnd`.
    pub end: u8,
    pub is_from_client: bool,
}

#[map]
static COUNTED_PACKET: PerCpuArray<CountedPacket> = PerCpuArray::with_max_entries(1, 0);

/// # Safety
/// The caller uses no earlier result afterwards. Nothing else can use it meanwhile, since the hooks that count run with
/// softirqs disabled, and none fires inside another.
#[inline(always)]
pub(crate) unsafe fn counted_packet() -> Option<&'static mut CountedPacket> {
    // SAFETY: the value is this CPU's own, and the caller vouches that this is the only reference.
    unsafe { COUNTED_PACKET.get_ptr_mut(0)?.as_mut() }
}
