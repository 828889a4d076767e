//! What each source adds to an event. A new source adds a section here, and widens no other event.

use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

use crate::{Address, MessageClass, Protocol, RequestDetail, RequestEnd, Tuple};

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
    /// What tc programs have left in `skb->cb`, and one word more.
    pub control: [u32; 6],
}

#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct StackSection {
    /// Return addresses, the innermost first, and then zeros.
    pub frames: [u64; 48],
}

#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct FunctionSection {
    /// An address near the function's start.
    pub address: u64,
}

#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct ArrivalSection {
    pub tuple: Tuple,
    pub ifindex: u64,
}

#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct SamplingEndSection {
    pub tuple: Tuple,
}

#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct FailedRequestSection {
    /// Of the packet that shows the failure, on the client's side of any NAT.
    pub tuple: Tuple,
    pub backend: Address,
    pub waited_us: u32,
    bytes: u32,
    idle_ms: u32,
    /// In network byte order.
    pub backend_port: u16,
    pub server_ttl: u8,
    pub is_from_client: u8,
    /// The numbers of a [`RequestEnd`], and of a [`RequestDetail`]'s enums and flags.
    details: [u8; 8],
}

impl FailedRequestSection {
    #[inline(always)]
    pub fn describe(&mut self, end: RequestEnd, request: &RequestDetail) {
        (self.bytes, self.idle_ms) = (request.bytes, request.idle_ms);
        self.details = [
            end as u8,
            request.class as u8,
            request.protocol as u8,
            request.is_first.into(),
            request.is_after_longest_idle.into(),
            request.has_proxy_header.into(),
            request.is_in_parts.into(),
            0,
        ];
    }

    pub fn description(&self) -> Option<(RequestEnd, RequestDetail)> {
        let [
            end,
            class,
            protocol,
            is_first,
            is_after_longest_idle,
            has_proxy_header,
            is_in_parts,
            _,
        ] = self.details;
        let request = RequestDetail {
            bytes: self.bytes,
            idle_ms: self.idle_ms,
            class: MessageClass::try_read_from_bytes(&[class]).ok()?,
            protocol: Protocol::try_read_from_bytes(&[protocol]).ok()?,
            is_first: is_first != 0,
            is_after_longest_idle: is_after_longest_idle != 0,
            has_proxy_header: has_proxy_header != 0,
            is_in_parts: is_in_parts != 0,
        };
        Some((RequestEnd::from_number(end), request))
    }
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

/// The jumps that a flow's first packet has taken in a base chain.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct JumpList {
    pub taken: u64,
    /// The handles of the first ones. Each further jump is an event of its own.
    pub first: [u64; Self::KEPT],
}

impl JumpList {
    pub const KEPT: usize = 12;
}

/// The nftables rule that accepted or dropped a packet, with the jumps that led to it.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct VerdictSection {
    pub rule: RuleSection,
    pub jumps: JumpList,
    /// The table's `NFPROTO_*` number.
    pub family: u64,
    pub table: Text,
    pub base_chain: Text,
}

#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct CtInvalidSection {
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

impl NatRange {
    /// The flags that say it has addresses, and ports. They are from the kernel's user API.
    pub const MAP_IPS: u32 = 1;
    pub const PROTO_SPECIFIED: u32 = 2;
}

/// A process's `connect()`, or its first datagram to an address. The header's `skb` is the socket, and its `ifindex` is
/// that of the pod's interface, or 0 for the node.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct CallSection {
    pub tuple: Tuple,
    /// A [`CallStep`].
    pub step: u32,
    /// 0 if the probe did not run in the calling process.
    pub pid: u32,
    pub name: [u8; 16],
    /// The last part of the name of the process's cgroup.
    pub cgroup: Text,
    pub hook: HookSection,
}

/// The cgroup socket hook that a call has passed, such as `cgroup/connect4`.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct HookSection {
    /// The address that the caller gave. Its port is 0 unless the hook changed or refused it.
    pub address: Address,
    /// The ids of the first programs at the hook, and then zeros.
    pub programs: [u32; 4],
    /// In network byte order.
    pub port: u16,
    /// Nonzero for `connect()`, and zero for a datagram that names its receiver.
    pub is_connect: u8,
    /// Nonzero if a `cgroup/recvmsg` program is attached too.
    pub has_receive_hook: u8,
    /// The error that the caller got.
    pub error: u32,
}

#[repr(u32)]
#[derive(Clone, Copy, PartialEq, Eq, TryFromBytes)]
pub enum CallStep {
    Begun,
    Established,
    NoRoute,
    NoFreePort,
    Refused,
    Unanswered,
    Denied,
    /// The system call returned the error in [`HookSection::error`], and no program had denied it.
    Failed,
}

/// The fields of Open vSwitch's flow key that are not in the packet's headers, for one lookup.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
pub struct OvsKeySection {
    pub ct_label: [u8; 16],
    /// `recirc_id`, which is 0 for a packet's first lookup.
    pub recirculation: u32,
    pub hash: u32,
    pub ct_mark: u32,
    pub ct_zone: u16,
    pub ct_state: u16,
    /// Nonzero for an upcall that an action asked for, and not the lack of a flow.
    pub is_by_action: u32,
}

/// The kernel's `struct bpf_xfrm_state`.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct DecryptedSection {
    pub reqid: u32,
    /// In network byte order.
    pub spi: u32,
    pub family: u16,
    pub unused: u16,
    pub remote: [u8; 16],
}
