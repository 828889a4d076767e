//! The packet that last crossed a link on this processor, as it was before others' programs had it.
//!
//! Those programs run right after viptrace's, on the same processor. They may rewrite the packet, and send it
//! where no tc program of the node sees it again. The note that is kept here tells the next probe what the
//! packet was, and tells a probe that gets no packet which one it is about.

use aya_ebpf::{macros::map, maps::PerCpuArray};
use tracer_common::{Address, ArrivalSection, EventSource, Prefilter, Tuple};

use crate::{
    emit::emit,
    follow::{Spot, carry_past_egress_programs, remember},
    maps::node_has,
    parse::Parsed,
    ring::Interest,
    shared::Shared,
};

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum Way {
    In = 1,
    /// It comes in by a netkit link, whose programs have it before the kernel notes the link in its buffer.
    InByNetkit,
    /// It came in, and has since been redirected into a pod.
    IntoPod,
    Out,
}

#[repr(C)]
pub(crate) struct Crossing {
    /// 0 if there is nothing to know.
    pub skb: Shared<u64>,
    /// The source and then the destination.
    addresses: [Shared<u64>; 4],
    ports: Shared<u32>,
    /// The half of the packet's stamp that comes from its IP header.
    stamp: Shared<u32>,
    pub ifindex: Shared<u32>,
    way: Shared<u32>,
    is_wanted: Shared<u32>,
}

#[map]
static CROSSING: PerCpuArray<Crossing> = PerCpuArray::with_max_entries(1, 0);

/// `None` on a node where nothing needs it.
#[inline(always)]
pub(crate) fn last_crossing() -> Option<&'static Crossing> {
    if node_has(Prefilter::LINK_PROGRAMS | Prefilter::NETKIT) { CROSSING.get(0) } else { None }
}

#[inline(never)]
pub(crate) fn forget_crossing() {
    if let Some(crossing) = last_crossing() {
        crossing.skb.set(0);
    }
}

impl Crossing {
    #[inline(always)]
    pub(crate) fn set(&self, (skb, stamp): (u64, u32), ifindex: u32, way: Way, tuple: &Tuple) {
        self.skb.set(skb);
        self.stamp.set(stamp);
        self.ifindex.set(ifindex);
        self.way.set(way as u32);
        self.is_wanted.set(0);
        self.addresses[0].set(tuple.src.head);
        self.addresses[1].set(tuple.src.tail);
        self.addresses[2].set(tuple.dst.head);
        self.addresses[3].set(tuple.dst.tail);
        self.ports.set(ports(tuple));
    }

    #[inline(always)]
    pub(crate) fn is(&self, way: Way) -> bool {
        self.way.get() == way as u32
    }

    /// Keeps a second redirect from being taken for this packet's.
    #[inline(always)]
    pub(crate) fn leave(&self) {
        self.way.set(Way::IntoPod as u32);
    }

    #[inline(always)]
    pub(crate) fn is_wanted(&self) -> bool {
        self.is_wanted.get() != 0
    }

    /// Whether viptrace's tc program has just seen a wanted packet leave in this buffer.
    #[inline(always)]
    pub(crate) fn has_just_left(&self, skb: u64) -> bool {
        self.skb.get() == skb && self.is(Way::Out) && self.is_wanted()
    }

    #[inline(never)]
    pub(crate) fn has_tuple(&self, tuple: &Tuple) -> bool {
        let [src_head, src_tail, dst_head, dst_tail] = &self.addresses;
        let source = (src_head.get() ^ tuple.src.head) | (src_tail.get() ^ tuple.src.tail);
        let destination = (dst_head.get() ^ tuple.dst.head) | (dst_tail.get() ^ tuple.dst.tail);
        source | destination | u64::from(self.ports.get() ^ ports(tuple)) == 0
    }

    #[inline(always)]
    fn read_ends(&self, tuple: &mut Tuple) {
        let ([src_head, src_tail, dst_head, dst_tail], ports) = (&self.addresses, self.ports.get());
        tuple.src = Address { head: src_head.get(), tail: src_tail.get() };
        tuple.dst = Address { head: dst_head.get(), tail: dst_tail.get() };
        (tuple.sport, tuple.dport) = (ports as u16, (ports >> 16) as u16);
    }

    /// Whether this is the packet that came in, and not the node's answer to it in the same buffer.
    #[inline(always)]
    pub(crate) fn came_in_as(&self, parsed: &Parsed, spot: &Spot) -> bool {
        let is_answer = self.addresses[1].get() == parsed.tuple.dst.tail
            && self.ports.get() as u16 == parsed.tuple.dport;
        self.skb.get() == spot.skb
            && self.stamp.get() == parsed.stamp as u32
            && !self.is(Way::Out)
            && !is_answer
    }
}

#[inline(always)]
fn ports(tuple: &Tuple) -> u32 {
    u32::from(tuple.dport) << 16 | u32::from(tuple.sport)
}

#[inline(never)]
pub(crate) fn note_crossing(parsed: &Parsed, spot: &Spot, way: Way, interest: Interest) -> bool {
    let Some(crossing) = last_crossing() else { return false };
    crossing.set((spot.skb, parsed.stamp as u32), spot.ifindex, way, &parsed.tuple);
    crossing.is_wanted.set(interest as u32);
    true
}

/// Gives a packet that a netkit program has the link that it came in by.
#[inline(never)]
pub(crate) fn recall_link(parsed: &Parsed, spot: &mut Spot) -> bool {
    let Some(crossing) = last_crossing() else { return false };
    let is_known = crossing.is(Way::InByNetkit) && crossing.came_in_as(parsed, spot);
    if is_known {
        spot.in_ifindex = crossing.ifindex.get();
    }
    is_known
}

/// An egress program may rewrite a wanted packet and redirect it to another link, as one on `cilium_host` does.
#[inline(never)]
pub(crate) fn carry_if_redirected(spot: &Spot) -> bool {
    let Some(crossing) = last_crossing() else { return false };
    let is_redirected = crossing.has_just_left(spot.skb) && crossing.ifindex.get() != spot.ifindex;
    if is_redirected {
        carry_past_egress_programs(spot.skb);
    }
    is_redirected
}

/// For a wanted packet that a program's rewrite has made so, reports and follows the tuple that it came with.
#[inline(never)]
pub(crate) fn report_arrival(parsed: &Parsed, spot: &Spot) -> bool {
    let Some(crossing) = last_crossing() else { return false };
    if crossing.is_wanted()
        || !crossing.came_in_as(parsed, spot)
        || crossing.ifindex.get() != spot.in_ifindex
        || crossing.has_tuple(&parsed.tuple)
        || spot.conntrack.has_entry()
    {
        return false;
    }
    crossing.is_wanted.set(1);
    let mut tuple = Tuple { proto: parsed.tuple.proto, ..Tuple::default() };
    crossing.read_ends(&mut tuple);
    emit_arrival(&tuple, spot);
    remember(&tuple, spot.time, spot.budget)
}

#[inline(never)]
fn emit_arrival(tuple: &Tuple, spot: &Spot) {
    emit::<ArrivalSection, 0>(EventSource::Arrival, Interest::Fresh, spot, |record| {
        (record.section.tuple, record.section.ifindex) = (*tuple, spot.in_ifindex.into());
    });
}
