//! Kprobes on NAT, conntrack, the bridge, IPVS and `bpf_redirect_peer`, and on the functions given with `--probe`.
//!
//! The ones on NAT, conntrack and the bridge sit on functions that an ordinary packet of an established flow never
//! reaches, so they cost it nothing. IPVS and redirects have no such function that gives the same fact. The collectors
//! name the function that each program is attached to.

use core::mem::offset_of;

use aya_ebpf::{macros::kprobe, programs::ProbeContext};
use tracer_common::{EventSource, NatRange, NatSection, Tuple};

use crate::{
    conntrack::Nfct,
    emit::emit,
    follow::entry_is_wanted,
    kernel::{NetDevice, Pointer, netns_inode, now},
    last_packet::{PacketDirection, last_packet},
    maps::{config, constant, counters, volatile},
    meta::PacketMeta,
    parse::address_v6,
    report::KprobeHit,
    ring::EventPriority,
};

const NF_NAT_MANIP_SRC: u32 = 0;

/// A function's argument, at a position that may come from BTF at run time.
#[inline(always)]
pub(crate) fn argument(context: &ProbeContext, position: u32) -> Pointer {
    // The verifier allows constant offsets into the context only, so each is read on its own.
    let read = |n| core::hint::black_box(context.arg::<u64>(n).unwrap_or(0));
    Pointer(match position {
        0 => read(0),
        1 => read(1),
        2 => read(2),
        3 => read(3),
        4 => read(4),
        5 => read(5),
        _ => 0,
    })
}

/// Records that a packet got as far as this function.
#[inline(always)]
fn reached(context: &ProbeContext, position: u32, source: EventSource) -> u32 {
    KprobeHit::new(source, argument(context, position)).submit(context);
    0
}

#[kprobe]
pub(crate) fn viptrace_flood(context: ProbeContext) -> u32 {
    reached(&context, 1, EventSource::Flood)
}

#[kprobe]
pub(crate) fn viptrace_clash(context: ProbeContext) -> u32 {
    reached(&context, 0, EventSource::Clash)
}

#[kprobe]
pub(crate) fn viptrace_ipvs4(context: ProbeContext) -> u32 {
    reached(&context, 0, EventSource::Ipvs4)
}

#[kprobe]
pub(crate) fn viptrace_ipvs6(context: ProbeContext) -> u32 {
    reached(&context, 0, EventSource::Ipvs6)
}

/// Where `struct pt_regs` has the instruction pointer. That is a part of the user API.
const INSTRUCTION_POINTER: u32 = if cfg!(bpf_target_arch = "aarch64") { 256 } else { 128 };

/// The programs for `--probe`, one for each position that the skb can have among a function's arguments.
macro_rules! chosen {
    ($($name:ident: $position:expr),+) => {$(
        #[kprobe]
        pub(crate) fn $name(context: ProbeContext) -> u32 {
            // SAFETY: the context is the registers, and the verifier checks the offset against their size.
            let handle = unsafe { context.regs.byte_add(INSTRUCTION_POINTER as usize).cast::<u64>().read() };
            KprobeHit { handle, ..KprobeHit::new(EventSource::Function, argument(&context, $position)) }.submit(&context);
            0
        }
    )+};
}

chosen!(viptrace_arg0: 0, viptrace_arg1: 1, viptrace_arg2: 2, viptrace_arg3: 3, viptrace_arg4: 4, viptrace_arg5: 5);

/// `ndo_get_peer_dev(device)`: a program has called `bpf_redirect_peer` for the packet that just came in.
#[inline(always)]
fn redirected_to_peer(context: &ProbeContext, source: EventSource) -> u32 {
    let Some(last) = last_packet().filter(|it| it.is(PacketDirection::Ingress)) else { return 0 };
    let skb = Pointer(last.skb.get());
    let link = NetDevice(argument(context, 0)).ifindex();
    // The recorded packet may be another namespace's, or one that is long gone.
    let is_still_there =
        NetDevice(skb.read(constant!(LAYOUT.skb_dev))).ifindex() == last.ifindex.get();
    if is_still_there && NetDevice(argument(context, 0)).netns() == config().netns {
        last.mark_redirected();
        KprobeHit { link, ..KprobeHit::new(source, skb) }.submit(context);
    }
    0
}

#[kprobe]
pub(crate) fn viptrace_veth(context: ProbeContext) -> u32 {
    redirected_to_peer(&context, EventSource::VethPeer)
}

#[kprobe]
pub(crate) fn viptrace_netkit(context: ProbeContext) -> u32 {
    redirected_to_peer(&context, EventSource::NetkitPeer)
}

/// `early_drop`: the conntrack table is full. It gets no skb, but a drop for that reason comes next on this CPU.
#[kprobe]
pub(crate) fn viptrace_full(_: ProbeContext) -> u32 {
    if let Some(counters) = counters() {
        counters.table_full_at.set(now());
    }
    0
}

/// Conntrack calls a packet invalid. Its log functions get the reason as a format string, even with logging off.
#[inline(always)]
fn invalid(context: &ProbeContext, format_at: u32, source: EventSource) -> u32 {
    let (format, first) = (argument(context, format_at), argument(context, format_at + 1));
    let texts = match &format.read::<[u8; 4]>(0) {
        [b'%', b's', 0, _] => [format, first],
        // The argument is a `struct va_format`, which starts with the caller's own format.
        b"%pV\0" => [first.read(0), Pointer::NULL],
        _ => [format, Pointer::NULL],
    };
    KprobeHit { texts, ..KprobeHit::new(source, argument(context, 0)) }.submit(context);
    0
}

#[kprobe]
pub(crate) fn viptrace_packet(context: ProbeContext) -> u32 {
    invalid(&context, volatile!(MODULES.invalid_packet_arg), EventSource::InvalidPacket)
}

#[kprobe]
pub(crate) fn viptrace_state(context: ProbeContext) -> u32 {
    invalid(&context, volatile!(MODULES.invalid_state_arg), EventSource::InvalidState)
}

/// `nf_nat_setup_info(entry, range, maniptype)`: NAT is choosing from this range, whichever kind of rule asked for it.
#[kprobe]
pub(crate) fn viptrace_nat(context: ProbeContext) -> u32 {
    let entry = argument(&context, 0);
    let (conntrack, range, side) =
        (Nfct(entry.0), argument(&context, 1), argument(&context, 2).0 as u32);
    if is_null_binding(conntrack, range, side)
        || netns_inode(entry.read(constant!(LAYOUT.ct_net))) != config().netns
    {
        return 0;
    }
    let mut meta = PacketMeta { conntrack, ..PacketMeta::new(0, false) };
    if entry_is_wanted(&mut meta, &mut Tuple::default()) {
        meta.time = now();
        emit::<NatSection, 0>(EventSource::NatSetup, EventPriority::NewFlow, &meta, |record| {
            record.section.side = side.into();
            // SAFETY: the length is that of the range, and any bytes are a valid one.
            unsafe {
                range.copy((&raw mut record.section.range).cast(), size_of::<NatRange>() as u32)
            };
        });
    }
    0
}

/// Whether the range is only the address that the flow already has. NAT sets up such a null binding for each side that
/// no rule translates, so most calls are of this kind.
#[inline(always)]
fn is_null_binding(conntrack: Nfct, range: Pointer, side: u32) -> bool {
    let first = address_v6(&range.load(offset_of!(NatRange, addresses) as u32));
    range.load::<u32>(offset_of!(NatRange, flags) as u32) == NatRange::MAP_IPS
        && first == conntrack.original_words(side == NF_NAT_MANIP_SRC)
}
