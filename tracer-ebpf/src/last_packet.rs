//! The packet that last crossed a link on this processor, as it was before others' programs had it.
//!
//! Those programs run right after viptrace's, on the same processor. They may rewrite the packet, and send it
//! where no tc program of the node sees it again. The note that is kept here tells the next probe what the
//! packet was, and tells a probe that gets no packet which one it is about.

use aya_ebpf::{macros::map, maps::PerCpuArray};
use tracer_common::{Address, ArrivalSection, EventSource, Prefilter, Tuple};

use crate::{
    emit::emit, flows::add_tuple, meta::PacketMeta, parse::Parsed, prefilter::node_has,
    relaxed::Relaxed, ring::EventPriority, skb_tracking::track_past_egress_programs,
};

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum PacketDirection {
    Ingress = 1,
    /// It comes in by a netkit link, whose programs have it before the kernel notes the link in its buffer.
    NetkitIngress,
    /// It came in, and has since been redirected into a pod.
    RedirectedToPod,
    Egress,
}

#[repr(C)]
pub(crate) struct LastPacket {
    /// 0 if there is nothing to know.
    pub skb: Relaxed<u64>,
    /// The source and then the destination.
    addresses: [Relaxed<u64>; 4],
    ports: Relaxed<u32>,
    /// The half of the packet's stamp that comes from its IP header.
    fingerprint: Relaxed<u32>,
    pub ifindex: Relaxed<u32>,
    direction: Relaxed<u32>,
    is_wanted: Relaxed<u32>,
}

#[map]
static LAST_PACKET: PerCpuArray<LastPacket> = PerCpuArray::with_max_entries(1, 0);

/// `None` on a node where nothing needs it.
#[inline(always)]
pub(crate) fn last_packet() -> Option<&'static LastPacket> {
    if node_has(Prefilter::LINK_PROGRAMS | Prefilter::NETKIT) { LAST_PACKET.get(0) } else { None }
}

#[inline(never)]
pub(crate) fn clear_last_packet() {
    if let Some(last) = last_packet() {
        last.skb.set(0);
    }
}

impl LastPacket {
    #[inline(always)]
    pub(crate) fn set(
        &self,
        (skb, fingerprint): (u64, u32),
        ifindex: u32,
        direction: PacketDirection,
        tuple: &Tuple,
    ) {
        self.skb.set(skb);
        self.fingerprint.set(fingerprint);
        self.ifindex.set(ifindex);
        self.direction.set(direction as u32);
        self.is_wanted.set(0);
        self.addresses[0].set(tuple.src.head);
        self.addresses[1].set(tuple.src.tail);
        self.addresses[2].set(tuple.dst.head);
        self.addresses[3].set(tuple.dst.tail);
        self.ports.set(ports(tuple));
    }

    #[inline(always)]
    pub(crate) fn is(&self, direction: PacketDirection) -> bool {
        self.direction.get() == direction as u32
    }

    /// Keeps a second redirect from being taken for this packet's.
    #[inline(always)]
    pub(crate) fn mark_redirected(&self) {
        self.direction.set(PacketDirection::RedirectedToPod as u32);
    }

    #[inline(always)]
    pub(crate) fn is_wanted(&self) -> bool {
        self.is_wanted.get() != 0
    }

    /// Whether viptrace's tc program has just seen a wanted packet leave in this buffer.
    #[inline(always)]
    pub(crate) fn has_just_left(&self, skb: u64) -> bool {
        self.skb.get() == skb && self.is(PacketDirection::Egress) && self.is_wanted()
    }

    #[inline(never)]
    pub(crate) fn has_tuple(&self, tuple: &Tuple) -> bool {
        let [src_head, src_tail, dst_head, dst_tail] = &self.addresses;
        let source = (src_head.get() ^ tuple.src.head) | (src_tail.get() ^ tuple.src.tail);
        let destination = (dst_head.get() ^ tuple.dst.head) | (dst_tail.get() ^ tuple.dst.tail);
        source | destination | u64::from(self.ports.get() ^ ports(tuple)) == 0
    }

    #[inline(always)]
    fn read_addresses_and_ports(&self, tuple: &mut Tuple) {
        let ([src_head, src_tail, dst_head, dst_tail], ports) = (&self.addresses, self.ports.get());
        tuple.src = Address { head: src_head.get(), tail: src_tail.get() };
        tuple.dst = Address { head: dst_head.get(), tail: dst_tail.get() };
        (tuple.sport, tuple.dport) = (ports as u16, (ports >> 16) as u16);
    }

    /// Whether this is the packet that came in, and not the node's answer to it in the same buffer.
    #[inline(always)]
    pub(crate) fn came_in_as(&self, parsed: &Parsed, meta: &PacketMeta) -> bool {
        let is_answer = self.addresses[1].get() == parsed.tuple.dst.tail
            && self.ports.get() as u16 == parsed.tuple.dport;
        self.skb.get() == meta.skb
            && self.fingerprint.get() == parsed.fingerprint as u32
            && !self.is(PacketDirection::Egress)
            && !is_answer
    }
}

#[inline(always)]
fn ports(tuple: &Tuple) -> u32 {
    u32::from(tuple.dport) << 16 | u32::from(tuple.sport)
}

#[inline(never)]
pub(crate) fn set_last_packet(
    parsed: &Parsed,
    meta: &PacketMeta,
    direction: PacketDirection,
    priority: EventPriority,
) -> bool {
    let Some(last) = last_packet() else { return false };
    last.set((meta.skb, parsed.fingerprint as u32), meta.ifindex, direction, &parsed.tuple);
    last.is_wanted.set(priority as u32);
    true
}

/// Gives a packet that a netkit program has the link that it came in by.
#[inline(never)]
pub(crate) fn restore_netkit_ingress(parsed: &Parsed, meta: &mut PacketMeta) -> bool {
    let Some(last) = last_packet() else { return false };
    let is_known = last.is(PacketDirection::NetkitIngress) && last.came_in_as(parsed, meta);
    if is_known {
        meta.in_ifindex = last.ifindex.get();
    }
    is_known
}

/// An egress program may rewrite a wanted packet and redirect it to another link, as one on `cilium_host` does.
#[inline(never)]
pub(crate) fn keep_tracking_if_redirected(meta: &PacketMeta) -> bool {
    let Some(last) = last_packet() else { return false };
    let is_redirected = last.has_just_left(meta.skb) && last.ifindex.get() != meta.ifindex;
    if is_redirected {
        track_past_egress_programs(meta.skb);
    }
    is_redirected
}

/// For a wanted packet that a program's rewrite has made so, reports and follows the tuple that it came with.
#[inline(never)]
pub(crate) fn report_arrival(parsed: &Parsed, meta: &PacketMeta) -> bool {
    let Some(last) = last_packet() else { return false };
    if last.is_wanted()
        || !last.came_in_as(parsed, meta)
        || last.ifindex.get() != meta.in_ifindex
        || last.has_tuple(&parsed.tuple)
        || meta.conntrack.has_entry()
    {
        return false;
    }
    last.is_wanted.set(1);
    let mut tuple = Tuple { proto: parsed.tuple.proto, ..Tuple::default() };
    last.read_addresses_and_ports(&mut tuple);
    emit_arrival(&tuple, meta);
    add_tuple(&tuple, meta.time, meta.budget)
}

#[inline(never)]
fn emit_arrival(tuple: &Tuple, meta: &PacketMeta) {
    emit::<ArrivalSection, 0>(EventSource::Arrival, EventPriority::NewFlow, meta, |record| {
        (record.section.tuple, record.section.ifindex) = (*tuple, meta.in_ifindex.into());
    });
}
