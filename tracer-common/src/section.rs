//! What each source adds to an event. A new source adds a section here, and widens no other event.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A C string, cut to fit.
pub type Text = [u8; 128];

#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct DropSection {
    /// The address of the code that freed the packet.
    pub location: u64,
    pub reason: u32,
    /// Nonzero if conntrack looked for an entry to evict just before this drop.
    pub table_full: u32,
}

/// An nftables rule that a packet matched.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct RuleSection {
    /// 0 stands for the base chain's policy.
    pub handle: u64,
    /// Tells the base chain that the packet is in from the others.
    pub chain: u64,
}

/// The rule that decided.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct VerdictSection {
    pub rule: RuleSection,
    /// The table's `NFPROTO_*` number.
    pub family: u64,
    pub table: Text,
    pub base_chain: Text,
}

#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct ObjectionSection {
    /// Conntrack's format string and, if that is `%s`, its argument.
    pub format: Text,
    pub argument: Text,
}

#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct NatSection {
    /// The kernel's `nf_nat_manip_type`.
    pub side: u64,
    pub range: NatRange,
}

/// The kernel's `struct nf_nat_range2`, up to its ports.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct NatRange {
    pub flags: u32,
    pub addresses: [[u8; 16]; 2],
    /// In network byte order.
    pub ports: [u16; 2],
}
