//! The tracepoints that see a packet cross a link where no tc program can.
//!
//! A macvlan or ipvlan link has no end on the node. A netkit link's programs have a pod's packet before the
//! node's end does. A tc program cannot see what the programs after it do. And without TCX, a filter would
//! be in the way of whoever sets a link up. These tracepoints fire for every link of the machine, so each is
//! attached only once the node has such a link.

use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};
use tracer_common::{ConditionKind, EventSource, Prefilter};

use crate::{
    budget::Trigger,
    crossing::{Way, forget_crossing, last_crossing, note_crossing, recall_link, report_arrival},
    emit::emit_packet,
    follow::{carry, carry_past_egress_programs},
    kernel::{Device, Pointer},
    maps::{config, constant, holds_number, is_watching, node_has},
    namespace::{netkit_link, stacked_link},
    ring::Interest,
    sampler::{self, SamplingPoint},
    skb::Wanted,
};

/// `net_dev_queue(skb)`, which comes after a link's egress programs.
#[raw_tracepoint(tracepoint = "net_dev_queue")]
pub(crate) fn viptrace_queue(context: RawTracePointContext) -> i32 {
    let mut packet = Wanted::new(Pointer(context.arg(0)), false);
    let has_links = node_has(Prefilter::STACKED | Prefilter::NETKIT | Prefilter::TAPPED);
    if !has_links && !has_just_left(packet.spot.skb) {
        return 0;
    }
    let mut place = Place { source: EventSource::PodSends, way: Way::In };
    if find_place(&mut packet, &mut place) && packet.read() {
        observe(&mut packet, &place);
    }
    0
}

/// `netif_receive_skb(skb)`, which comes before a link's ingress programs.
#[raw_tracepoint(tracepoint = "netif_receive_skb")]
pub(crate) fn viptrace_receive(context: RawTracePointContext) -> i32 {
    let mut packet = Wanted::new(Pointer(context.arg(0)), false);
    let device = device_of(&packet);
    if device.netns() != config().netns
        || !holds_number(ConditionKind::TappedLink, device.ifindex())
    {
        return 0;
    }
    forget_crossing();
    packet.locate();
    (packet.spot.in_ifindex, packet.spot.arriving) = (packet.spot.ifindex, true);
    if packet.read_from_data() {
        observe(&mut packet, &Place { source: EventSource::Receive, way: Way::In });
    }
    0
}

struct Place {
    source: EventSource,
    way: Way,
}

#[inline(always)]
fn device_of(packet: &Wanted) -> Device {
    Device(packet.skb.address.read(constant!(LAYOUT.skb_dev)))
}

#[inline(always)]
fn has_just_left(skb: u64) -> bool {
    matches!(last_crossing(), Some(it) if it.has_just_left(skb))
}

/// False if the link that the packet is sent on is none of this probe's business.
#[inline(never)]
fn find_place(packet: &mut Wanted, place: &mut Place) -> bool {
    let device = device_of(packet);
    let (netns, ifindex) = (device.netns(), device.ifindex());
    if netns == config().netns {
        let is_tapped =
            node_has(Prefilter::TAPPED) && holds_number(ConditionKind::TappedLink, ifindex);
        *place = Place {
            source: if is_tapped { EventSource::Transmit } else { EventSource::Rewritten },
            way: Way::Out,
        };
        return (is_tapped || has_just_left(packet.spot.skb)) && packet.locate();
    }
    let mut link = stacked_link(netns, ifindex);
    if link == 0 && node_has(Prefilter::NETKIT) {
        (link, place.way) = (netkit_link(device), Way::InByNetkit);
    }
    if link != 0 {
        forget_crossing();
    }
    (packet.spot.ifindex, packet.spot.in_ifindex, packet.spot.arriving) = (link, link, true);
    link != 0
}

#[inline(always)]
fn observe(packet: &mut Wanted, place: &Place) {
    if place.source == EventSource::Rewritten {
        if !is_rewritten(packet) {
            return;
        }
        carry_past_egress_programs(packet.spot.skb);
    }
    recall_link(&packet.parsed, &mut packet.spot);
    if is_watching() && place.source != EventSource::Rewritten {
        packet.spot.trigger = look_for_trigger(packet);
    }
    let interest = packet.follow();
    let Wanted { skb, parsed, spot } = &*packet;
    if interest != Interest::None {
        report_arrival(parsed, spot);
    }
    note_crossing(parsed, spot, place.way, interest);
    if interest == Interest::None {
        return;
    }
    carry(parsed, spot, if place.way == Way::Out { spot.ifindex } else { 0 });
    emit_packet(place.source, interest, spot, (skb, parsed), |event, (): &mut ()| {
        packet.describe(event);
        event.gso_size = packet.segment_size();
        // A route that it has on its way in is one of the pod's, and means nothing on the node.
        if spot.arriving {
            event.route_ifindex = 0;
        }
    });
}

#[inline(never)]
fn look_for_trigger(packet: &Wanted) -> Trigger {
    let spot = &packet.spot;
    let point =
        SamplingPoint { ifindex: spot.ifindex, is_entering: spot.arriving || spot.in_ifindex == 0 };
    sampler::examine(&packet.skb, point).unwrap_or(Trigger::None)
}

#[inline(never)]
fn is_rewritten(packet: &Wanted) -> bool {
    let Some(crossing) = last_crossing() else { return false };
    crossing.ifindex.get() == packet.spot.ifindex && !crossing.has_tuple(&packet.parsed.tuple)
}
