//! Keeps the packet that last crossed an interface on this CPU, as it was before third-party BPF programs saw it.
//!
//! Their tc and netkit programs run right after viptrace's, on the same CPU. They may rewrite the packet, and redirect
//! it where no tc program on the node sees it again, as `bpf_redirect_peer` does. The per-CPU record that is kept here
//! tells the next probe which tuple the packet had. It also gives the skb to the kprobes on `ndo_get_peer_dev`, which
//! have none among their arguments.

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
    /// It comes in by a netkit interface, whose programs run before the kernel sets `skb_iif`.
    NetkitIngress,
    /// It came in, and has since been redirected into a pod.
    RedirectedToPod,
    Egress,
}

#[repr(C)]
pub(crate) struct LastPacket {
    /// 0 if no packet is recorded.
    pub skb: Relaxed<u64>,
    /// The source and then the destination.
    addresses: [Relaxed<u64>; 4],
    ports: Relaxed<u32>,
    /// The half of [`Parsed::fingerprint`] that comes from the IP header.
    fingerprint: Relaxed<u32>,
    pub ifindex: Relaxed<u32>,
    direction: Relaxed<u32>,
    is_wanted: Relaxed<u32>,
}

#[map]
static LAST_PACKET: PerCpuArray<LastPacket> = PerCpuArray::with_max_entries(1, 0);

/// `None` on a node with neither third-party tc programs nor netkit, which need not pay for the record.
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

    /// Whether viptrace's egress program has just seen a wanted packet leave in this skb.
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

    /// Whether this is the packet that came in, and not a reply that the node has made of it in the same skb.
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

/// Sets the ingress interface of a packet that a netkit program has redirected, since its `skb_iif` does not say.
#[inline(never)]
pub(crate) fn restore_netkit_ingress(parsed: &Parsed, meta: &mut PacketMeta) -> bool {
    let Some(last) = last_packet() else { return false };
    let is_known = last.is(PacketDirection::NetkitIngress) && last.came_in_as(parsed, meta);
    if is_known {
        meta.in_ifindex = last.ifindex.get();
    }
    is_known
}

/// An egress program may rewrite a wanted packet and redirect it to another interface, as Cilium's on `cilium_host`
/// does. The packet has then not left the node after all.
#[inline(never)]
pub(crate) fn keep_tracking_if_redirected(meta: &PacketMeta) -> bool {
    let Some(last) = last_packet() else { return false };
    let is_redirected = last.has_just_left(meta.skb) && last.ifindex.get() != meta.ifindex;
    if is_redirected {
        track_past_egress_programs(meta.skb);
    }
    is_redirected
}

/// If this packet became wanted only through a third-party program's rewrite, its ingress was not reported. This
/// reports the tuple that it came in with, and follows that too.
#[inline(never)]
pub(crate) fn report_arrival(parsed: &Parsed, meta: &PacketMeta) -> bool {
    let Some(last) = last_packet() else { return false };
    let is_same_packet = || last.came_in_as(parsed, meta) && last.ifindex.get() == meta.in_ifindex;
    // With a conntrack entry, the entry's own tuples show the rewrite.
    let is_rewritten_by_program = || !last.has_tuple(&parsed.tuple) && !meta.conntrack.has_entry();
    if last.is_wanted() || !is_same_packet() || !is_rewritten_by_program() {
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
