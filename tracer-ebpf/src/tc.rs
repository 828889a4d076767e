//! The tc programs, which see a packet enter and leave each link.

use aya_ebpf::{bindings::TC_ACT_UNSPEC, macros::classifier, programs::TcContext};
use aya_log_ebpf::debug;
use network_types::eth::EthHdr;
use tracer_common::{DecryptedSection, EventSource, ProbeConfig, Tuple};

use crate::{
    budget::Trigger,
    crossing::{
        Way, carry_if_redirected, forget_crossing, last_crossing, note_crossing, recall_link,
        report_arrival,
    },
    emit::{emit, emit_packet},
    expression,
    follow::{Spot, carry, follow},
    frame::{Frame, Linear, fields, read_ipsec_state, skb, skb_low, spot},
    kernel::{Device, Pointer, blur},
    maps::{config, constant, is_watching},
    namespace::pod_link,
    parse::{Bytes, Parsed, is_ip, parse},
    plain,
    ring::Interest,
    sampler::{self, SamplingPoint},
};

const VLAN_TAGS: [u16; 2] = [0x8100u16.to_be(), 0x88a8u16.to_be()];
const VLAN_TAG_BYTES: u32 = 4;

/// Each returns `TC_ACT_UNSPEC`, which leaves the verdict to whatever comes next.
macro_rules! programs {
    ($($name:ident: $source:expr, $link_header:expr;)+) => {$(
        #[classifier]
        pub(crate) fn $name(context: TcContext) -> i32 {
            let trigger = match is_watching() {
                true => look_for_trigger::<{ $link_header }>(&context, $source),
                false => Trigger::None,
            };
            if trigger != Trigger::None || !plain::settle(&context, $source, $link_header) {
                observe(&context, $source, $link_header as u32, trigger);
            }
            TC_ACT_UNSPEC
        }
    )+};
}

programs! {
    viptrace_in: EventSource::Ingress, EthHdr::LEN;
    viptrace_out: EventSource::Egress, EthHdr::LEN;
    viptrace_ip_in: EventSource::Ingress, 0;
    viptrace_ip_out: EventSource::Egress, 0;
}

/// At the ingress of a pod's own end of its link. It sees what a program on the node has redirected there.
#[classifier]
pub(crate) fn viptrace_pod_in(context: TcContext) -> i32 {
    if matches!(last_crossing(), Some(it) if it.is(Way::In) && it.skb.get() as u32 == skb_low(&context))
    {
        observe(&context, EventSource::PodIngress, EthHdr::LEN as u32, Trigger::None);
    }
    TC_ACT_UNSPEC
}

#[inline(never)]
fn look_for_trigger<const LINK_HEADER: usize>(context: &TcContext, source: EventSource) -> Trigger {
    if !is_ip(fields(context).protocol as u16) {
        return Trigger::None;
    }
    let is_entering = source == EventSource::Ingress || fields(context).ingress_ifindex == 0;
    let point = SamplingPoint { ifindex: fields(context).ifindex, is_entering };
    let mut trigger =
        sampler::examine(&Linear::<LINK_HEADER>(context), point).unwrap_or(Trigger::None);
    if trigger != Trigger::None {
        blur(&mut trigger);
    }
    trigger
}

/// What precedes the IP header of a packet that arrives on a link with no header of its own. On 5.10
/// that is the tunnel's outer headers, which tc puts back as if they were the link's.
#[inline(always)]
fn leftover(skb: Pointer) -> u32 {
    let network: u16 = skb.read(constant!(LAYOUT.skb_network_header));
    network.saturating_sub(skb.read(constant!(LAYOUT.skb_mac_header))).into()
}

/// Gives a packet in a pod the node's links that it has crossed. False if it has not just come in there.
#[inline(never)]
fn place_on_node(parsed: &Parsed, spot: &mut Spot) -> bool {
    let Some(crossing) = last_crossing() else { return false };
    spot.in_ifindex = crossing.ifindex.get();
    spot.ifindex = pod_link(Device(Pointer(spot.skb).read(constant!(LAYOUT.skb_dev))));
    spot.ifindex != 0 && crossing.came_in_as(parsed, spot)
}

#[inline(always)]
fn observe(context: &TcContext, source: EventSource, link_header: u32, trigger: Trigger) {
    let whole = Frame { context, network_at: 0, has_link_header: link_header != 0 };
    let mut frame = Frame { network_at: link_header, ..whole };
    if link_header == 0 && source == EventSource::Ingress {
        frame.network_at = leftover(skb(context));
    }
    let mut ether_type = fields(context).protocol as u16;
    // The outermost tag is usually held beside the packet, and so needs no skipping.
    for _ in 0..2 {
        if link_header != 0 && (ether_type == VLAN_TAGS[0] || ether_type == VLAN_TAGS[1]) {
            frame.network_at += VLAN_TAG_BYTES;
            ether_type = whole.read(frame.network_at - 2).unwrap_or(0);
        }
    }
    // The verifier would check all that follows once for each number of tags.
    blur(&mut frame.network_at);
    let mut parsed = Parsed::default();
    if !is_ip(ether_type) || !parse(&frame, &mut parsed) {
        return forget_crossing();
    }
    let mut state = DecryptedSection::default();
    let mut spot = Spot { arriving: source == EventSource::Ingress, trigger, ..spot(context) };
    spot.is_decrypted = spot.arriving && read_ipsec_state(context, &mut state);
    if source == EventSource::Egress {
        recall_link(&parsed, &mut spot);
        carry_if_redirected(&spot);
    } else if source == EventSource::PodIngress && !place_on_node(&parsed, &mut spot) {
        return;
    }
    expression::test(&frame, &parsed, &mut spot);
    blur(&mut spot);
    let interest = follow(&parsed, &mut spot);
    let leaving = source != EventSource::Ingress;
    if leaving && interest != Interest::None {
        report_arrival(&parsed, &spot);
    }
    note_crossing(&parsed, &spot, if leaving { Way::Out } else { Way::In }, interest);
    // Where a drop starts the flow, any packet that leaves for a pod may turn out to be wanted.
    if interest != Interest::None || (leaving && config().has(ProbeConfig::FROM_DROP)) {
        carry(&parsed, &spot, if leaving { spot.ifindex } else { 0 });
    }
    if interest == Interest::None {
        return;
    }
    if spot.is_decrypted {
        emit::<_, 0>(EventSource::Decrypted, interest, &spot, |record| record.section = state);
    }
    emit_packet(source, interest, &spot, (&frame, &parsed), |event, (): &mut ()| {
        frame.describe(event)
    });
    if config().has(ProbeConfig::DIAGNOSTICS) && interest == Interest::Fresh {
        log_new_flow(context, &parsed.tuple, spot.ifindex);
    }
}

/// A function of its own keeps the log's stack from adding to that of every other call.
#[inline(never)]
fn log_new_flow(context: &TcContext, tuple: &Tuple, link: u32) {
    let (sport, dport) = (u16::from_be(tuple.sport), u16::from_be(tuple.dport));
    debug!(context, "link {}: following port {} to {}", link, sport, dport);
}
