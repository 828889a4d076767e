//! What the probes write to the ring buffer, and what they count.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

use crate::Tuple;

/// The size of the ring buffer.
pub const RING_BYTES: u32 = 8 << 20;

/// The sizes that the data after an [`Event`] comes in. The ring buffer reserves constant sizes only.
pub const SMALL_DATA: usize = 104;
pub const MEDIUM_DATA: usize = 768;
pub const LARGE_DATA: usize = 4096;

/// An event with text has [`MEDIUM_DATA`], which ends in two strings of this size.
pub const TEXT_BYTES: usize = 128;
pub const TEXT_AT: usize = MEDIUM_DATA - 2 * TEXT_BYTES;

/// The probe that an event comes from.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
pub enum Source {
    Ingress,
    Egress,
    /// `code` is the kernel's reason, and `detail` the address of the code that freed the packet.
    Drop,
    /// `detail` is the handle of a rule that jumped, and `chain` tells its base chain from others.
    Jump,
    /// As `Jump`, for the rule that decided, or with handle 0 the policy. `code` is the table's
    /// family, and the texts are the names of the table and the base chain.
    Verdict,
    /// No packet. `code` is the kernel's `nf_nat_manip_type`, and the data its `nf_nat_range2`.
    NatSetup,
    /// The two ways that conntrack objects to a packet. The texts are its format string and, if
    /// that is `%s`, the argument.
    InvalidPacket,
    InvalidState,
    Clash,
    Flood,
    Ipvs4,
    Ipvs6,
}

impl Source {
    pub const COUNT: usize = Self::Ipvs6 as usize + 1;

    /// Which of the [`Counters`] it uses: that of the tc programs, the tracepoint or the kprobes.
    #[inline(always)]
    pub const fn counter(self) -> usize {
        match self {
            Self::Ingress | Self::Egress => 0,
            Self::Drop => 1,
            _ => 2,
        }
    }
}

/// One sighting of a packet. Its bytes follow, from the IP header on.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Event {
    /// `CLOCK_MONOTONIC`, in nanoseconds.
    pub time: u64,
    /// The address of the `sk_buff`.
    pub buffer: u64,
    pub detail: u64,
    pub chain: u64,
    pub ct_original: Tuple,
    pub ct_reply: Tuple,
    /// The entry's `IPS_*` bits.
    pub ct_status: u32,
    pub code: u32,
    /// The device, or for a packet inside a pod, the node's end of the pod's link.
    pub ifindex: u32,
    pub in_ifindex: u32,
    /// Where the packet's route leads, if it has one yet. Not read by the tc programs.
    pub route_ifindex: u32,
    pub mark: u32,
    /// Destination and source MAC, if `flags` has [`Event::HAS_MACS`].
    pub macs: [u8; 12],
    pub gso_size: u16,
    pub captured: u16,
    /// Where in the data the IP header of a tunnel's inner packet starts, or 0.
    pub inner_at: u16,
    /// The `sk_buff`'s length, for packets too long for their IP header to say.
    pub length_kib: u16,
    pub flags: u16,
    /// A [`Source`].
    pub source: u8,
    /// The kernel's `ip_conntrack_info`, if `flags` has [`Event::HAS_ENTRY`].
    pub ct_info: u8,
}

impl Event {
    pub const HAS_MACS: u16 = 1;
    pub const HAS_ENTRY: u16 = 1 << 1;
    pub const UNTRACKED: u16 = 1 << 2;
    pub const IN_POD: u16 = 1 << 3;
    /// Conntrack looked for an entry to evict just before this drop.
    pub const TABLE_FULL: u16 = 1 << 4;
}

/// One CPU's counts. Each kind of probe has its own, because one kind can interrupt another.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
pub struct Counters {
    pub offered: [u64; 3],
    pub lost: [u64; 3],
    /// Keys put in the flow table.
    pub followed: u64,
    /// Keys that the flow table refused.
    pub refused: u64,
    /// When conntrack last found its table full on this CPU.
    pub table_full_at: u64,
}
