//! The tracepoints `net_dev_queue` and `netif_receive_skb`, which see a packet cross an interface where no tc program
//! can.
//!
//! - A pod's macvlan or ipvlan interface has no peer on the node.
//! - A netkit interface's programs get a pod's packet before the node's end does.
//! - viptrace's egress program runs first, and so cannot see what the programs after it do.
//! - Without TCX, a `clsact` qdisc would be in the way of a CNI plugin that is setting the interface up. An interface
//!   that is left to these tracepoints is called *tapped*.
//!
//! They fire for every interface of the machine, so each is attached only once the node needs it.

use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};
use tracer_common::{ConditionKind, EventSource, Prefilter};

use crate::{
    budget::Trigger,
    conntrack::Nfct,
    emit::emit_packet,
    filter::is_number_listed,
    kernel::{NetDevice, Pointer},
    last_packet::{
        PacketDirection, clear_last_packet, last_packet, report_arrival, restore_netkit_ingress,
        set_last_packet,
    },
    maps::{config, constant, is_watching},
    namespace::{netkit_link, stacked_link},
    prefilter::{is_bridge, node_has},
    requests,
    ring::EventPriority,
    sampler::{self, SamplingPoint},
    skb::ProbedSkb,
    skb_tracking::{track_past_egress_programs, track_skb},
};

/// `net_dev_queue(skb)`, which comes after an interface's egress programs.
#[raw_tracepoint(tracepoint = "net_dev_queue")]
pub(crate) fn viptrace_queue(context: RawTracePointContext) -> i32 {
    let mut packet = ProbedSkb::new(Pointer(context.arg(0)), false);
    let has_links = node_has(Prefilter::STACKED | Prefilter::NETKIT | Prefilter::TAPPED);
    if !has_links && !has_just_left(packet.meta.skb) {
        return 0;
    }
    let mut point = TapPoint { source: EventSource::PodSends, direction: PacketDirection::Ingress };
    if find_tap_point(&mut packet, &mut point) && packet.read() {
        observe(&mut packet, &point);
    }
    0
}

/// `netif_receive_skb(skb)`, which comes before an interface's ingress programs.
#[raw_tracepoint(tracepoint = "netif_receive_skb")]
pub(crate) fn viptrace_receive(context: RawTracePointContext) -> i32 {
    let mut packet = ProbedSkb::new(Pointer(context.arg(0)), false);
    let device = device_of(&packet);
    if device.netns() != config().netns
        || !is_number_listed(ConditionKind::TappedLink, device.ifindex())
    {
        return 0;
    }
    clear_last_packet();
    packet.locate();
    (packet.meta.in_ifindex, packet.meta.arriving) = (packet.meta.ifindex, true);
    if packet.read_from_data() {
        observe(
            &mut packet,
            &TapPoint { source: EventSource::Receive, direction: PacketDirection::Ingress },
        );
    }
    0
}

struct TapPoint {
    source: EventSource,
    direction: PacketDirection,
}

#[inline(always)]
fn device_of(packet: &ProbedSkb) -> NetDevice {
    NetDevice(packet.skb.address.read(constant!(LAYOUT.skb_dev)))
}

#[inline(always)]
fn has_just_left(skb: u64) -> bool {
    matches!(last_packet(), Some(it) if it.has_just_left(skb))
}

/// Works out which of the cases above applies to the interface that the packet is sent on. False if none does.
#[inline(never)]
fn find_tap_point(packet: &mut ProbedSkb, point: &mut TapPoint) -> bool {
    let device = device_of(packet);
    let (netns, ifindex) = (device.netns(), device.ifindex());
    if netns == config().netns {
        let is_tapped =
            node_has(Prefilter::TAPPED) && is_number_listed(ConditionKind::TappedLink, ifindex);
        *point = TapPoint {
            source: if is_tapped { EventSource::Transmit } else { EventSource::Rewritten },
            direction: PacketDirection::Egress,
        };
        return (is_tapped || has_just_left(packet.meta.skb)) && packet.locate();
    }
    let mut link = stacked_link(netns, ifindex);
    if link == 0 && node_has(Prefilter::NETKIT) {
        (link, point.direction) = (netkit_link(device), PacketDirection::NetkitIngress);
    }
    if link != 0 {
        clear_last_packet();
    }
    (packet.meta.ifindex, packet.meta.in_ifindex, packet.meta.arriving) = (link, link, true);
    link != 0
}

#[inline(always)]
fn observe(packet: &mut ProbedSkb, point: &TapPoint) {
    if point.source == EventSource::Rewritten {
        if !is_rewritten(packet) {
            return;
        }
        track_past_egress_programs(packet.meta.skb);
    }
    restore_netkit_ingress(&packet.parsed, &mut packet.meta);
    if is_watching() && point.source != EventSource::Rewritten {
        packet.meta.trigger = requests::count_after(look_for_trigger(packet));
    }
    let priority = packet.follow();
    let ProbedSkb { skb, parsed, meta } = &*packet;
    if priority != EventPriority::Unwanted {
        report_arrival(parsed, meta);
    }
    set_last_packet(parsed, meta, point.direction, priority);
    if priority == EventPriority::Unwanted {
        return;
    }
    track_skb(
        parsed,
        meta,
        if point.direction == PacketDirection::Egress { meta.ifindex } else { 0 },
    );
    emit_packet(point.source, priority, meta, (skb, parsed), |event, (): &mut ()| {
        packet.describe(event);
        event.gso_size = packet.segment_size();
        // A route that a packet has as it arrives is the pod's, and means nothing on the node.
        if meta.arriving {
            event.route_ifindex = 0;
        }
    });
}

#[inline(never)]
fn look_for_trigger(packet: &ProbedSkb) -> Trigger {
    let meta = &packet.meta;
    if is_bridge(meta.ifindex) {
        return Trigger::None;
    }
    let is_from_node = !meta.arriving && meta.in_ifindex == 0;
    let point = SamplingPoint {
        ifindex: meta.ifindex,
        is_entering: meta.arriving || is_from_node,
        conntrack: if is_from_node { meta.conntrack } else { Nfct(0) },
    };
    sampler::examine(&packet.skb, point).unwrap_or(Trigger::None)
}

#[inline(never)]
fn is_rewritten(packet: &ProbedSkb) -> bool {
    let Some(last) = last_packet() else { return false };
    last.ifindex.get() == packet.meta.ifindex && !last.has_tuple(&packet.parsed.tuple)
}
