//! The two tracepoints of Open vSwitch's kernel datapath.
//!
//! A packet that misses the flow cache goes up to `ovs-vswitchd`, and comes back in a new skb. One that passes
//! conntrack is recirculated, and may lose its entry before it leaves. These probes pick the packet up again at each of
//! those points. They also record the fields of its `sw_flow_key` that are not in its headers, which the daemon needs
//! to explain the packet if it never comes out.

use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};
use network_types::eth::EtherType;
use tracer_common::{Address, EventSource, OvsKeySection, Tuple};

use crate::{
    conntrack::Nfct,
    emit::{capture, emit},
    follow::may_be_followed,
    kernel::Pointer,
    maps::{constant, volatile},
    parse::{TCP, UDP, address_v6},
    ring::EventPriority,
    skb::ProbedSkb,
    skb_tracking::track_skb,
};

// From the kernel's user API.
const ACTION_RECIRC: u16 = 7;
const ACTION_SET_MASKED: u16 = 11;
const ACTION_CT_CLEAR: u16 = 16;
const PACKET_CMD_MISS: u8 = 1;
/// The offsets of the type and the value in an action, which is a netlink attribute.
const ATTRIBUTE_TYPE: u32 = 2;
const ATTRIBUTE_VALUE: u32 = 4;

/// Enough for the headers of a packet in a tunnel.
const DATA_BYTES: usize = 256;

/// `ovs_dp_upcall(datapath, skb, key, upcall)`
#[raw_tracepoint(tracepoint = "ovs_dp_upcall")]
pub(crate) fn viptrace_upcall(context: RawTracePointContext) -> i32 {
    let (skb, key, upcall) =
        (Pointer(context.arg(1)), Pointer(context.arg(2)), Pointer(context.arg(3)));
    let mut packet = ProbedSkb::new(skb, false);
    let priority = packet.priority();
    if priority != EventPriority::Unwanted {
        track_skb(&packet.parsed, &packet.meta, 0);
        record(EventSource::Upcall, priority, &packet, key, |pass| {
            pass.recirculation = key.read(volatile!(MODULES.ovs.recirculation));
            pass.is_by_action = u32::from(
                upcall.read::<u8>(volatile!(MODULES.ovs.upcall_command)) != PACKET_CMD_MISS,
            );
        });
    }
    0
}

/// `ovs_do_execute_action(datapath, skb, key, action, rest)`, which comes before each action.
#[raw_tracepoint(tracepoint = "ovs_do_execute_action")]
pub(crate) fn viptrace_action(context: RawTracePointContext) -> i32 {
    let (skb, key, action) =
        (Pointer(context.arg(1)), Pointer(context.arg(2)), Pointer(context.arg(3)));
    let kind: u16 = action.read(ATTRIBUTE_TYPE);
    let may_lose_track = match kind {
        ACTION_RECIRC | ACTION_CT_CLEAR => true,
        // An skb that the daemon made has no `skb_iif`, and is known only by the tuple that this action may change.
        ACTION_SET_MASKED => skb.read::<u32>(constant!(LAYOUT.skb_iif)) == 0,
        _ => false,
    };
    if !may_lose_track || !may_be_wanted(skb, key) {
        return 0;
    }
    let mut packet = ProbedSkb::new(skb, false);
    let priority = packet.priority();
    if priority == EventPriority::Unwanted {
        return 0;
    }
    track_skb(&packet.parsed, &packet.meta, 0);
    if action.read::<u16>(ATTRIBUTE_TYPE) == ACTION_RECIRC {
        record(EventSource::Recirculation, priority, &packet, key, |pass| {
            (pass.recirculation, pass.is_by_action) = (action.read(ATTRIBUTE_VALUE), 0);
        });
    }
    0
}

/// Turns most packets away by their `sw_flow_key`. A wanted one has passed a tc program, so its flow is followed.
#[inline(never)]
fn may_be_wanted(skb: Pointer, key: Pointer) -> bool {
    if Nfct::of(skb).is_newly_translated() {
        return true;
    }
    let proto: u8 = key.read(volatile!(MODULES.ovs.proto));
    if !matches!(proto, TCP | UDP) {
        return true;
    }
    let [src, dst] =
        match key.read::<u16>(volatile!(MODULES.ovs.ether_type)) == EtherType::Ipv4 as u16 {
            true => key.read::<[u32; 2]>(volatile!(MODULES.ovs.addresses4)).map(Address::v4),
            false => key
                .read::<[[u32; 4]; 2]>(volatile!(MODULES.ovs.addresses6))
                .map(|address| address_v6(&address)),
        };
    let [sport, dport] = key.read::<[u16; 2]>(volatile!(MODULES.ovs.ports));
    may_be_followed(&Tuple { src, dst, sport, dport, proto: proto.into() }, skb.0)
}

#[inline(always)]
fn record(
    source: EventSource,
    priority: EventPriority,
    packet: &ProbedSkb,
    key: Pointer,
    complete: impl FnOnce(&mut OvsKeySection),
) {
    emit::<OvsKeySection, DATA_BYTES>(source, priority, &packet.meta, |record| {
        packet.describe(&mut record.event);
        capture(record, &packet.skb, &packet.parsed, DATA_BYTES);
        let pass = &mut record.section;
        pass.hash = key.read(volatile!(MODULES.ovs.hash));
        pass.ct_state = key.read::<u8>(volatile!(MODULES.ovs.ct_state)).into();
        (pass.ct_zone, pass.ct_mark) =
            (key.read(volatile!(MODULES.ovs.ct_zone)), key.read(volatile!(MODULES.ovs.ct_mark)));
        pass.ct_label = key.read(volatile!(MODULES.ovs.ct_label));
        complete(pass);
    });
}
