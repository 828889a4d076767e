//! The tracepoint that sees a pod send on a macvlan or ipvlan link.
//!
//! Such a link has no end on the node for a tc program to sit on, and nothing is attached inside a pod.
//! The tracepoint fires for every link of the machine, so it is attached only once there is such a pod.

use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};
use tracer_common::Source;

use crate::{
    emit::emit_packet,
    follow::{Interest, carry},
    kernel::{Device, Pointer},
    maps::constant,
    namespace::stacked_link,
    skb::Wanted,
};

/// `net_dev_queue(skb)`
#[raw_tracepoint(tracepoint = "net_dev_queue")]
pub(crate) fn viptrace_stacked(context: RawTracePointContext) -> i32 {
    let skb = Pointer(context.arg(0));
    let device = Device(skb.read(constant!(LAYOUT.skb_dev)));
    let link = stacked_link(device.netns(), device.ifindex());
    if link == 0 {
        return 0;
    }
    let mut packet = Wanted::new(skb, false);
    (packet.spot.ifindex, packet.spot.arriving) = (link, true);
    let interest = if packet.read() { packet.follow() } else { Interest::None };
    if interest == Interest::None {
        return 0;
    }
    carry(&packet.parsed, &packet.spot, 0);
    let bytes = (&packet.skb, &packet.parsed);
    emit_packet(Source::Stacked, interest, &packet.spot, bytes, |event, (): &mut ()| {
        packet.describe(event);
        // Its route is one of the pod's, and means nothing on the node.
        (event.route_ifindex, event.in_ifindex) = (0, link);
    });
    0
}
