//! Reads a packet's conntrack entry through `skb->_nfct`.
//!
//! No helper that every supported kernel has gives a tc program or a tracepoint that entry. So `struct nf_conn` is read
//! as kernel memory, at offsets that user space takes from BTF.

use core::mem::offset_of;

use network_types::ip::IpProto;
use tracer_common::{ABSENT, Address, ShortTuple, Tuple};
use zerocopy::FromBytes;

use crate::{kernel::Pointer, maps::constant};

const INFO_MASK: u64 = 7;
const IP_CT_NEW: u8 = 2;
const IP_CT_UNTRACKED: u8 = 7;
const IPS_CONFIRMED: u32 = 1 << 3;
const IPS_NAT_MASK: u32 = 3 << 4;
const AF_INET: u16 = 2;

/// `struct nf_conntrack_tuple`. User space checks these offsets against BTF.
#[repr(C)]
#[derive(Clone, Copy, FromBytes)]
struct KernelTuple {
    src: [u32; 4],
    sport: u16,
    family: u16,
    dst: [u32; 4],
    dport: u16,
    proto: u8,
    direction: u8,
}

/// `sk_buff._nfct`: a pointer to the `nf_conn`, with the packet's `ip_conntrack_info` in its low three bits.
#[derive(Clone, Copy)]
pub(crate) struct Nfct(pub u64);

impl Nfct {
    #[inline(always)]
    pub(crate) fn of(skb: Pointer) -> Self {
        let offset = constant!(LAYOUT.skb_nfct);
        Self(if offset == ABSENT { 0 } else { skb.load(offset) })
    }

    #[inline(always)]
    pub(crate) fn entry(self) -> Pointer {
        Pointer(self.0 & !INFO_MASK)
    }

    #[inline(always)]
    pub(crate) fn has_entry(self) -> bool {
        !self.entry().is_null()
    }

    #[inline(always)]
    pub(crate) fn info(self) -> u8 {
        (self.0 & INFO_MASK) as u8
    }

    #[inline(always)]
    pub(crate) fn is_untracked(self) -> bool {
        self.info() == IP_CT_UNTRACKED
    }

    #[inline(always)]
    pub(crate) fn status(self) -> u32 {
        self.entry().load(constant!(LAYOUT.ct_status))
    }

    /// Whether this packet is creating its entry. It is the only one of its flow that NAT rules see.
    #[inline(always)]
    pub(crate) fn is_first_packet(self) -> bool {
        self.info() == IP_CT_NEW && self.status() & IPS_CONFIRMED == 0
    }

    /// Whether the entry has NAT set up, and has seen no reply yet.
    #[inline(always)]
    pub(crate) fn is_newly_translated(self) -> bool {
        self.info() == IP_CT_NEW && self.status() & IPS_NAT_MASK != 0
    }

    #[inline(always)]
    pub(crate) fn zone(self) -> u16 {
        let offset = constant!(LAYOUT.ct_zone);
        if offset == ABSENT { 0 } else { self.entry().load(offset) }
    }

    /// The original source and destination of an IPv4 entry, in one read.
    #[inline(always)]
    pub(crate) fn original_v4(self) -> (u32, u32) {
        let words: [u32; 6] = self.entry().load(constant!(LAYOUT.ct_original));
        (words[0], words[offset_of!(KernelTuple, dst) / 4])
    }

    /// The original source or destination as the kernel has it, an IPv4 address in the first word.
    #[inline(always)]
    pub(crate) fn original_words(self, of_source: bool) -> Address {
        let end =
            if of_source { offset_of!(KernelTuple, src) } else { offset_of!(KernelTuple, dst) };
        crate::parse::address_v6(&self.entry().at(constant!(LAYOUT.ct_original)).load(end as u32))
    }

    #[inline(always)]
    pub(crate) fn original(self, tuple: &mut Tuple) {
        read_tuple(self.entry().at(constant!(LAYOUT.ct_original)), tuple);
    }

    /// Both tuples, inlined. A call of `read_tuple` would add a stack frame.
    #[inline(always)]
    pub(crate) fn tuples(self, original: &mut Tuple, reply: &mut Tuple) {
        convert(self.entry().read(constant!(LAYOUT.ct_original)), original);
        convert(self.entry().read(constant!(LAYOUT.ct_reply)), reply);
    }

    /// Whether its entry is of IPv4, and of this protocol.
    #[inline(always)]
    pub(crate) fn is_short(self, proto: u8) -> bool {
        let original = self.entry().at(constant!(LAYOUT.ct_original));
        original.load::<u16>(offset_of!(KernelTuple, family) as u32) == AF_INET
            && original.load::<u8>(offset_of!(KernelTuple, proto) as u32) == proto
    }

    /// Both tuples of such an entry, for a protocol that has ports.
    #[inline(always)]
    pub(crate) fn short_tuples(self, [original, reply]: &mut [ShortTuple; 2]) {
        *original = shorten(self.entry().load(constant!(LAYOUT.ct_original)));
        *reply = shorten(self.entry().load(constant!(LAYOUT.ct_reply)));
    }

    #[inline(always)]
    pub(crate) fn reply(self, tuple: &mut Tuple) {
        read_tuple(self.entry().at(constant!(LAYOUT.ct_reply)), tuple);
    }
}

#[inline(never)]
fn read_tuple(from: Pointer, tuple: &mut Tuple) {
    convert(from.read(0), tuple);
}

#[inline(always)]
fn shorten(KernelTuple { src, sport, dst, dport, proto, .. }: KernelTuple) -> ShortTuple {
    ShortTuple { src: src[0], dst: dst[0], sport, dport, proto: proto.into() }
}

#[inline(always)]
fn convert(raw: KernelTuple, tuple: &mut Tuple) {
    if raw.family == AF_INET {
        tuple.src = Address::v4(raw.src[0]);
        tuple.dst = Address::v4(raw.dst[0]);
    } else {
        tuple.src = crate::parse::address_v6(&raw.src);
        tuple.dst = crate::parse::address_v6(&raw.dst);
    }
    // For ICMP the source half holds the identifier, and the other the type and code.
    let icmp = raw.proto == IpProto::Icmp as u8 || raw.proto == IpProto::Ipv6Icmp as u8;
    tuple.sport = raw.sport;
    tuple.dport = if icmp { raw.sport } else { raw.dport };
    tuple.proto = raw.proto.into();
}
