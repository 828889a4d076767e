//! What the probes write to the ring buffer, and what they count.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

/// The sizes that the data after an [`EventHeader`] comes in. The ring buffer reserves constant sizes only.
pub const FAST_PATH_DATA: usize = 80;
pub const SMALL_DATA: usize = 104;
pub const MEDIUM_DATA: usize = 768;
pub const LARGE_DATA: usize = 4096;

/// The probe that an event comes from. It says which section follows the [`EventHeader`], if any does.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
pub enum EventSource {
    Ingress,
    Egress,
    /// With a [`DropSection`](crate::DropSection).
    Drop,
    /// An nftables jump that a [`JumpList`](crate::JumpList) has no room for. With a
    /// [`RuleSection`](crate::RuleSection), and no packet.
    Jump,
    /// With a [`VerdictSection`](crate::VerdictSection).
    Verdict,
    /// With a [`NatSection`](crate::NatSection), and no packet.
    NatSetup,
    /// The two functions by which conntrack calls a packet invalid, each with a
    /// [`CtInvalidSection`](crate::CtInvalidSection).
    InvalidPacket,
    InvalidState,
    Clash,
    Flood,
    Ipvs4,
    Ipvs6,
    /// A TCP socket's change of state, and a route lookup in each family. Each has a
    /// [`CallSection`](crate::CallSection), and no packet.
    SocketState,
    Route4,
    Route6,
    /// Open vSwitch hands a packet to its daemon, or is about to recirculate it. Each has an
    /// [`OvsKeySection`](crate::OvsKeySection).
    Upcall,
    Recirculation,
    /// IPsec has decrypted the packet that comes in next in this skb. With a
    /// [`DecryptedSection`](crate::DecryptedSection), and no packet.
    Decrypted,
    /// A pod sends a packet on its macvlan, ipvlan or netkit interface.
    PodSends,
    /// A packet leaves, or comes in, by an interface that has no tc program of viptrace's.
    Transmit,
    Receive,
    /// An interface's egress programs have rewritten the packet that was last seen leaving by it.
    Rewritten,
    /// A program redirects a packet straight into a pod. The first two are seen on the node, by the kprobe for each
    /// kind of pair, and the third by a tc program in the pod.
    VethPeer,
    NetkitPeer,
    PodIngress,
    /// The next packet in this skb came in with another tuple, which was not wanted until a program rewrote it. With an
    /// [`ArrivalSection`](crate::ArrivalSection), and no packet.
    Arrival,
    /// A cgroup program has denied a call, as seen in the hook's result and in the system call's. The latter also
    /// shows the kernel's own refusals. Each has a [`CallSection`](crate::CallSection), and no packet.
    HookResult,
    CallResult,
    /// The drop that comes next in this skb has this [`StackSection`](crate::StackSection). It has no packet.
    Stack,
    /// A function that the user chose, with a [`FunctionSection`](crate::FunctionSection).
    Function,
    /// An ARP packet, or a neighbour solicitation or advertisement, comes in or leaves. It is in no flow, and an ARP
    /// packet's bytes start at its ARP header.
    NeighbourIn,
    NeighbourOut,
    /// A watch's counters have seen a request fail, in the packet that comes next. With a
    /// [`FailedRequestSection`](crate::FailedRequestSection), and no packet.
    FailedRequest,
    /// A flow has spent its event budget, and is no longer sampled. With a
    /// [`SamplingEndSection`](crate::SamplingEndSection), and no packet.
    SamplingEnd,
}

impl EventSource {
    pub const COUNT: usize = Self::SamplingEnd as usize + 1;

    /// Which of the [`ProbeCounters`] it uses: that of the tc programs, of a tracepoint, or of the kprobes.
    #[inline(always)]
    pub const fn counter(self) -> usize {
        match self {
            Self::Ingress | Self::Egress | Self::Decrypted | Self::PodIngress => 0,
            Self::NeighbourIn | Self::NeighbourOut | Self::FailedRequest => 0,
            Self::Drop | Self::Stack => 1,
            Self::SocketState => 3,
            Self::Route4 => 4,
            Self::Route6 => 5,
            Self::Upcall => 6,
            Self::Recirculation => 7,
            Self::PodSends | Self::Transmit | Self::Rewritten => 8,
            Self::Receive => 9,
            Self::Arrival => 10,
            Self::CallResult => 11,
            Self::SamplingEnd => 12,
            _ => 2,
        }
    }
}

/// What every probe says of a packet. It is followed by its conntrack entry's original and reply tuples, its source's
/// section, and the packet's bytes from the IP header on.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct EventHeader {
    /// `CLOCK_MONOTONIC`, in nanoseconds.
    pub time: u64,
    /// The address of the `sk_buff`.
    pub skb: u64,
    /// The entry's `IPS_*` bits.
    pub ct_status: u16,
    /// The bits of its [`MessageStart`](crate::MessageStart).
    pub message: u16,
    pub ct_zone: u16,
    pub section_bytes: u16,
    /// The device, or for a packet inside a pod, the node's end of the pod's interface.
    pub ifindex: u32,
    pub in_ifindex: u32,
    /// Where the packet's route leads, if it has one yet. At egress, only beside third-party BPF programs.
    pub route_ifindex: u32,
    pub mark: u32,
    /// Destination and source MAC, if `flags` has [`EventHeader::HAS_MACS`].
    pub macs: [u8; 12],
    pub gso_size: u16,
    pub captured: u16,
    /// Where in the data the IP header of a tunnel's inner packet starts, or 0.
    pub inner_at: u16,
    /// The `sk_buff`'s length, for packets too long for their IP header to say.
    pub length_kib: u16,
    pub flags: u16,
    /// An [`EventSource`].
    pub source: u8,
    /// The kernel's `ip_conntrack_info`, if `flags` has [`EventHeader::HAS_ENTRY`].
    pub ct_info: u8,
}

impl EventHeader {
    pub const HAS_MACS: u16 = 1;
    pub const HAS_ENTRY: u16 = 1 << 1;
    pub const UNTRACKED: u16 = 1 << 2;
    pub const IN_POD: u16 = 1 << 3;
    /// It has a VLAN tag.
    pub const TAGGED: u16 = 1 << 4;
    /// It is the packet that was last seen in this skb, now encrypted by IPsec.
    pub const ENCRYPTED: u16 = 1 << 5;
    /// It is an encrypted tunnel's own packet, of no followed flow, and it is being dropped.
    pub const UNFOLLOWED: u16 = 1 << 6;
    /// It matches the user's pcap expression.
    pub const MATCHES_EXPRESSION: u16 = 1 << 7;
    /// Its entry's tuples are [`ShortTuple`](crate::ShortTuple)s.
    pub const SHORT_TUPLES: u16 = 1 << 8;
    /// It is a SYN with the sequence number of a wanted one that has just left.
    pub const RETURNED: u16 = 1 << 9;
}

/// One CPU's counts. Each kind of probe has its own, because one kind can interrupt another.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable)]
pub struct ProbeCounters<T = u64> {
    pub offered: [T; 13],
    pub lost: [T; 13],
    /// Tuples that were still followed when they had to make room in the flow table.
    pub evicted: T,
    /// When conntrack last found its table full on this CPU.
    pub table_full_at: T,
    /// In watch mode: the packets that enter the node, the calls among them, and the symptoms that were not sampled
    /// because a token bucket was empty.
    pub packets: T,
    pub calls: T,
    pub passed_over: T,
    /// The connections and requests that a watch could not count.
    pub uncounted: T,
}
