//! The tc classifiers, which see a packet enter and leave each of the node's interfaces.
//!
//! They are attached ahead of any other program, so they see a packet before a CNI's programs change it. There is one
//! pair for Ethernet, and one for interfaces whose packets start at the IP header. Most packets end in `fast_path.rs`.

use aya_ebpf::{bindings::TC_ACT_UNSPEC, macros::classifier, programs::TcContext};
use aya_log_ebpf::debug;
use network_types::eth::EthHdr;
use tracer_common::{DecryptedSection, EventSource, ProbeConfig, Tuple};

use crate::{
    budget::Trigger,
    conntrack::Nfct,
    emit::{emit, emit_packet},
    expression, fast_path,
    follow::follow,
    kernel::{NetDevice, Pointer, hide_from_verifier},
    last_packet::{
        PacketDirection, clear_last_packet, keep_tracking_if_redirected, last_packet,
        report_arrival, restore_netkit_ingress, set_last_packet,
    },
    maps::{config, constant, is_watching},
    meta::PacketMeta,
    namespace::pod_link,
    neighbour,
    parse::{PacketBytes, Parsed, is_ip, parse},
    prefilter::is_bridge,
    requests, returning,
    ring::EventPriority,
    sampler::{self, SamplingPoint},
    skb_tracking::track_skb,
    tc_packet::{Linear, TcPacket, fields, packet_meta, read_ipsec_state, skb, skb_low},
};

const VLAN_TAGS: [u16; 2] = [0x8100u16.to_be(), 0x88a8u16.to_be()];
const VLAN_TAG_BYTES: u32 = 4;

/// Each returns `TC_ACT_UNSPEC`, which leaves the verdict to whatever comes next.
macro_rules! programs {
    ($($name:ident: $source:expr, $link_header:expr;)+) => {$(
        #[classifier]
        pub(crate) fn $name(context: TcContext) -> i32 {
            let trigger = match is_watching() && may_trigger::<{ $link_header }>(&context, $source) {
                true => requests::count_after(look_for_trigger::<{ $link_header }>(&context, $source)),
                false => Trigger::None,
            };
            if trigger != Trigger::None || !fast_path::handle::<{ $link_header }>(&context, $source) {
                if $link_header != 0 && neighbour::may_be_wanted(&context) {
                    neighbour::report(&context, $source);
                }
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

/// Runs at ingress on the pod's end of a veth. It sees the packets that a program on the node has redirected straight
/// there, past the egress hook of the node's end.
#[classifier]
pub(crate) fn viptrace_pod_in(context: TcContext) -> i32 {
    if matches!(last_packet(), Some(it) if it.is(PacketDirection::Ingress) && it.skb.get() as u32 == skb_low(&context))
    {
        observe(&context, EventSource::PodIngress, EthHdr::LEN as u32, Trigger::None);
    }
    TC_ACT_UNSPEC
}

/// Whether a watch has anything to examine. It is inlined, since the call costs as much as the examination.
#[inline(always)]
fn may_trigger<const LINK_HEADER: usize>(context: &TcContext, source: EventSource) -> bool {
    !is_bridge(fields(context).ifindex)
        && (source == EventSource::Ingress
            || !fast_path::is_forwarded_datagram::<LINK_HEADER>(context))
}

#[inline(never)]
fn look_for_trigger<const LINK_HEADER: usize>(context: &TcContext, source: EventSource) -> Trigger {
    if !is_ip(fields(context).protocol as u16) {
        return Trigger::None;
    }
    let is_entering = source == EventSource::Ingress || fields(context).ingress_ifindex == 0;
    let is_from_node = is_entering && source != EventSource::Ingress;
    let conntrack = if is_from_node { Nfct::of(skb(context)) } else { Nfct(0) };
    let point = SamplingPoint { ifindex: fields(context).ifindex, is_entering, conntrack };
    let mut trigger =
        sampler::examine(&Linear::<LINK_HEADER>(context), point).unwrap_or(Trigger::None);
    if trigger != Trigger::None {
        hide_from_verifier(&mut trigger);
    }
    trigger
}

/// The bytes ahead of the IP header of a packet that arrives on an interface with no link-layer header. On Linux 5.10
/// those are the tunnel's outer headers, which tc pushes back as if they were a MAC header.
#[inline(always)]
fn leftover_header_bytes(skb: Pointer) -> u32 {
    let network: u16 = skb.read(constant!(LAYOUT.skb_network_header));
    network.saturating_sub(skb.read(constant!(LAYOUT.skb_mac_header))).into()
}

/// Describes a packet inside a pod by the node's interfaces: the one that it came in by, and the pod's. False unless it
/// is the packet that has just come in to the node.
#[inline(never)]
fn set_node_interfaces(parsed: &Parsed, meta: &mut PacketMeta) -> bool {
    let Some(last) = last_packet() else { return false };
    meta.in_ifindex = last.ifindex.get();
    meta.ifindex = pod_link(NetDevice(Pointer(meta.skb).read(constant!(LAYOUT.skb_dev))));
    meta.ifindex != 0 && last.came_in_as(parsed, meta)
}

/// The slow path: parses the packet, follows its flow, and emits its event.
#[inline(always)]
fn observe(context: &TcContext, source: EventSource, link_header: u32, trigger: Trigger) {
    let whole = TcPacket { context, network_at: 0, has_link_header: link_header != 0 };
    let mut frame = TcPacket { network_at: link_header, ..whole };
    if link_header == 0 && source == EventSource::Ingress {
        frame.network_at = leftover_header_bytes(skb(context));
    }
    let mut ether_type = fields(context).protocol as u16;
    // The outermost VLAN tag is usually in the skb's metadata and not in its bytes, and so needs no skipping.
    for _ in 0..2 {
        if link_header != 0 && (ether_type == VLAN_TAGS[0] || ether_type == VLAN_TAGS[1]) {
            frame.network_at += VLAN_TAG_BYTES;
            ether_type = whole.read(frame.network_at - 2).unwrap_or(0);
        }
    }
    // The verifier would check all that follows once for each number of tags.
    hide_from_verifier(&mut frame.network_at);
    let mut parsed = Parsed::default();
    if !is_ip(ether_type) || !parse(&frame, &mut parsed) {
        return clear_last_packet();
    }
    let mut state = DecryptedSection::default();
    let mut meta =
        PacketMeta { arriving: source == EventSource::Ingress, trigger, ..packet_meta(context) };
    meta.is_decrypted = meta.arriving && read_ipsec_state(context, &mut state);
    if source == EventSource::Egress {
        restore_netkit_ingress(&parsed, &mut meta);
        keep_tracking_if_redirected(&meta);
    } else if source == EventSource::PodIngress && !set_node_interfaces(&parsed, &mut meta) {
        return;
    }
    if source == EventSource::Ingress && !is_watching() {
        returning::test_ingress(&frame, &parsed, &mut meta);
    }
    expression::test(&frame, &parsed, &mut meta);
    hide_from_verifier(&mut meta);
    let priority = follow(&parsed, &mut meta);
    let leaving = source != EventSource::Ingress;
    if leaving && priority != EventPriority::Unwanted {
        report_arrival(&parsed, &meta);
    }
    set_last_packet(
        &parsed,
        &meta,
        if leaving { PacketDirection::Egress } else { PacketDirection::Ingress },
        priority,
    );
    // Where a drop starts the flow, any packet that leaves for a pod may turn out to be wanted.
    if priority != EventPriority::Unwanted || (leaving && config().has(ProbeConfig::FROM_DROP)) {
        track_skb(&parsed, &meta, if leaving { meta.ifindex } else { 0 });
    }
    if priority == EventPriority::Unwanted {
        return;
    }
    if source == EventSource::Egress {
        returning::note_egress(&frame, &parsed, meta.time);
    }
    if meta.is_decrypted {
        emit::<_, 0>(EventSource::Decrypted, priority, &meta, |record| record.section = state);
    }
    emit_packet(source, priority, &meta, (&frame, &parsed), |event, (): &mut ()| {
        frame.describe(event)
    });
    if config().has(ProbeConfig::DIAGNOSTICS) && priority == EventPriority::NewFlow {
        log_new_flow(context, &parsed.tuple, meta.ifindex);
    }
}

/// A function of its own keeps the log's stack from adding to that of every other call.
#[inline(never)]
fn log_new_flow(context: &TcContext, tuple: &Tuple, link: u32) {
    let (sport, dport) = (u16::from_be(tuple.sport), u16::from_be(tuple.dport));
    debug!(context, "link {}: following port {} to {}", link, sport, dport);
}
