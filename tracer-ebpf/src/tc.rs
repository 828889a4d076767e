//! The tc programs, which see a packet enter and leave each link.

use core::{arch::asm, mem::offset_of};

use aya_ebpf::{
    EbpfContext,
    bindings::{__sk_buff, TC_ACT_UNSPEC},
    helpers::{bpf_skb_load_bytes, generated::bpf_skb_get_xfrm_state},
    macros::classifier,
    programs::TcContext,
};
use aya_log_ebpf::debug;
use network_types::{
    eth::{EthHdr, EtherType},
    ip::Ipv4Hdr,
};
use tracer_common::{
    Address, DecryptedSection, Event, Hints, Recency, Room, Settings, Source, Tuple,
};

use crate::{
    allowance::{Lease, Occasion, Released},
    conntrack::Conntrack,
    crossing::{
        Way, crossing_for, forget_crossing, last_crossing, note_crossing, recall_link,
        report_arrival,
    },
    emit::{emit, emit_packet},
    expression,
    follow::{Spot, carry, follow},
    kernel::{Device, Pointer, blur},
    maps::{HINTS, constant, is_watching, memory, node_has, settings},
    namespace::pod_link,
    parse::{Bytes, Parsed, TCP, UDP, is_ip, parse},
    ring::Interest,
    sentry::{self, Post, Words},
    skb::route_device,
};

const VLAN_TAGS: [u16; 2] = [0x8100u16.to_be(), 0x88a8u16.to_be()];
const VLAN_TAG_BYTES: u32 = 4;

/// Each returns `TC_ACT_UNSPEC`, which leaves the verdict to whatever comes next.
macro_rules! programs {
    ($($name:ident: $source:expr, $link_header:expr;)+) => {$(
        #[classifier]
        pub(crate) fn $name(context: TcContext) -> i32 {
            let occasion = match is_watching() {
                true => look_for_occasion::<{ $link_header }>(&context, $source),
                false => Occasion::None,
            };
            if occasion != Occasion::None || !plainly_unwanted(&context, $source, $link_header) {
                observe(&context, $source, $link_header as u32, occasion);
            }
            TC_ACT_UNSPEC
        }
    )+};
}

programs! {
    viptrace_in: Source::Ingress, EthHdr::LEN;
    viptrace_out: Source::Egress, EthHdr::LEN;
    viptrace_ip_in: Source::Ingress, 0;
    viptrace_ip_out: Source::Egress, 0;
}

/// At the ingress of a pod's own end of its link. It sees what a program on the node has redirected there.
#[classifier]
pub(crate) fn viptrace_pod_in(context: TcContext) -> i32 {
    if matches!(last_crossing(), Some(it) if it.is(Way::In) && it.buffer.get() as u32 == buffer_low(&context))
    {
        observe(&context, Source::PodIngress, EthHdr::LEN as u32, Occasion::None);
    }
    TC_ACT_UNSPEC
}

#[inline(always)]
fn fields(context: &TcContext) -> &__sk_buff {
    // SAFETY: the kernel passes a valid context.
    unsafe { &*context.skb.skb }
}

/// The context is the `sk_buff` itself. Through a helper, its address becomes a plain number.
#[inline(always)]
fn buffer(context: &TcContext) -> Pointer {
    let address = context.as_ptr() as u64;
    Pointer(&raw const address as u64).read(0)
}

/// The low half of [`buffer`]. The verifier lets a 32-bit move make a number of a pointer, and that
/// saves the helper, which would be half of what an unwanted packet costs.
#[inline(always)]
fn buffer_low(context: &TcContext) -> u32 {
    let low: u64;
    // SAFETY: the instruction touches only the two registers named.
    unsafe { asm!("w0 = w1", in("r1") context.as_ptr(), lateout("r0") low, options(nostack)) };
    low as u32
}

/// The part of a packet that can be read in place, after a link header of this length.
struct Linear<'a, const LINK_HEADER: usize>(&'a TcContext);

impl<const LINK_HEADER: usize> Words for Linear<'_, LINK_HEADER> {
    #[inline(always)]
    fn word(&self, offset: usize) -> Option<u32> {
        let at = self.0.data() + LINK_HEADER + offset;
        if at + size_of::<u32>() > self.0.data_end() {
            return None;
        }
        // SAFETY: the bounds are checked above, and both architectures load unaligned words.
        Some(unsafe { (at as *const u32).read_volatile() })
    }
}

#[inline(never)]
fn look_for_occasion<const LINK_HEADER: usize>(context: &TcContext, source: Source) -> Occasion {
    if !is_ip(fields(context).protocol as u16) {
        return Occasion::None;
    }
    let is_entering = source == Source::Ingress || fields(context).ingress_ifindex == 0;
    let post = Post { ifindex: fields(context).ifindex, is_entering };
    let mut occasion =
        sentry::examine(&Linear::<LINK_HEADER>(context), post).unwrap_or(Occasion::None);
    if occasion != Occasion::None {
        blur(&mut occasion);
    }
    occasion
}

/// Whether a watch has let go of the flow, though its hint is still set.
#[inline(always)]
fn is_released(src: u32, dst: u32, sport: u16, dport: u16) -> bool {
    is_watching() && matches!(Released::of(src, dst, sport, dport), Some(it) if it.is_noted())
}

/// Turns away the bulk of a node's traffic, plain IPv4 TCP and UDP, from hints alone. Whatever this
/// is unsure of takes the full way.
#[inline(always)]
fn plainly_unwanted(context: &TcContext, source: Source, link_header: usize) -> bool {
    let ip = context.data() + link_header;
    if fields(context).protocol != EtherType::Ipv4 as u32
        || ip + Ipv4Hdr::LEN + 4 > context.data_end()
        || settings().has(Settings::FROM_DROP)
    {
        return false;
    }
    // SAFETY: the bounds are checked above, and both architectures load unaligned words.
    let word = |offset: usize| unsafe { ((ip + offset) as *const u32).read_volatile() };
    let proto = (word(offset_of!(Ipv4Hdr, ttl)) >> 8) as u8;
    let fragment_bits = (word(offset_of!(Ipv4Hdr, id)) >> 16) as u16 & 0x3fffu16.to_be();
    if word(0) as u8 != 0x45 || fragment_bits != 0 || (proto != TCP && proto != UDP) {
        return false;
    }
    let (src, dst) = (word(offset_of!(Ipv4Hdr, src_addr)), word(offset_of!(Ipv4Hdr, dst_addr)));
    let ports = word(Ipv4Hdr::LEN);
    let (sport, dport) = (ports as u16, (ports >> 16) as u16);
    let (Some(hints), Some(memory)) = (HINTS.get(0), memory()) else { return false };
    let hinted = |address| Hints::get(&hints.addresses, Hints::address_index(address));
    if hinted(src)
        || hinted(dst)
        || (memory.flow(src, dst, sport, dport).get() != Recency::NEVER.0
            && !is_released(src, dst, sport, dport))
        || (proto == UDP && Hints::get(&hints.tunnel_ports, dport))
    {
        return false;
    }
    let (client, hash) = memory.client(dst, dport);
    if (client.get() >> 32) as u32 == hash {
        return false;
    }
    let low = buffer_low(context);
    if memory.carried(low.into()).buffer.get() as u32 == low {
        return false;
    }
    // A packet has an entry on its way in only at a bridge, and then it was carried there.
    if source == Source::Ingress {
        if let Some(crossing) = crossing_for(hints) {
            let stamp = word(0) & 0xffff_0000 | word(offset_of!(Ipv4Hdr, id)) & 0xffff;
            let tuple = Tuple {
                src: Address::v4(src),
                dst: Address::v4(dst),
                sport,
                dport,
                proto: proto.into(),
            };
            crossing.set(
                (context.as_ptr() as u64, stamp),
                fields(context).ifindex,
                Way::In,
                &tuple,
            );
        }
        return true;
    }
    if hints.features != 0 {
        forget_crossing();
    }
    if is_watching() {
        return true;
    }
    let conntrack = Conntrack::of(Pointer(context.as_ptr() as u64));
    if !conntrack.has_entry() {
        return true;
    }
    let (src, dst) = conntrack.original_v4();
    !hinted(src) && !hinted(dst)
}

/// The packet, linear or not.
struct Frame<'a> {
    context: &'a TcContext,
    network_at: u32,
    has_link_header: bool,
}

impl Frame<'_> {
    /// Adds what the buffer knows beyond its bytes.
    #[inline(never)]
    fn describe(&self, event: &mut Event) {
        event.mark = fields(self.context).mark;
        event.gso_size = fields(self.context).gso_size as u16;
        event.length_kib = (self.available() >> 10) as u16;
        // A packet that leaves with no route has been redirected.
        if event.source == Source::Egress as u8 && node_has(Hints::LINK_PROGRAMS) {
            event.route_ifindex = route_device(Pointer(event.buffer)).ifindex();
        }
        let whole = Frame { network_at: 0, ..*self };
        // SAFETY: the length is that of the field.
        if self.has_link_header && unsafe { whole.copy(0, event.macs.as_mut_ptr(), 12) } {
            event.flags |= Event::HAS_MACS;
        }
    }
}

impl Bytes for Frame<'_> {
    #[inline(always)]
    fn available(&self) -> u32 {
        self.context.len().saturating_sub(self.network_at)
    }

    #[inline(always)]
    fn passes(&self, offset: u32) -> bool {
        let (context, length) =
            (self.context.as_ptr() as u64, self.available().saturating_sub(offset));
        expression::run::<{ Room::IN_CONTEXT }>(context, self.network_at + offset, length, length)
    }

    #[inline(always)]
    unsafe fn copy(&self, offset: u32, to: *mut u8, length: u32) -> bool {
        // SAFETY: the caller vouches for `to`, and the helper checks the packet's bounds.
        unsafe {
            bpf_skb_load_bytes(self.context.as_ptr(), self.network_at + offset, to.cast(), length)
                == 0
        }
    }
}

/// What precedes the IP header of a packet that arrives on a link with no header of its own. On 5.10
/// that is the tunnel's outer headers, which tc puts back as if they were the link's.
#[inline(always)]
fn leftover(buffer: Pointer) -> u32 {
    let network: u16 = buffer.read(constant!(LAYOUT.skb_network_header));
    network.saturating_sub(buffer.read(constant!(LAYOUT.skb_mac_header))).into()
}

/// False unless IPsec has decrypted the packet.
#[inline(always)]
fn read_ipsec_state(context: &TcContext, state: &mut DecryptedSection) -> bool {
    let size = size_of::<DecryptedSection>() as u32;
    settings().has(Settings::IPSEC)
        // SAFETY: the section has the layout of the helper's struct, and the helper checks its size.
        && unsafe { bpf_skb_get_xfrm_state(context.skb.skb, 0, (&raw mut *state).cast(), size, 0) } == 0
}

/// Gives a packet in a pod the node's links that it has crossed. False if it has not just come in there.
#[inline(never)]
fn place_on_node(parsed: &Parsed, spot: &mut Spot) -> bool {
    let Some(crossing) = last_crossing() else { return false };
    spot.in_ifindex = crossing.ifindex.get();
    spot.ifindex = pod_link(Device(Pointer(spot.buffer).read(constant!(LAYOUT.skb_dev))));
    spot.ifindex != 0 && crossing.came_in_as(parsed, spot)
}

#[inline(always)]
fn observe(context: &TcContext, source: Source, link_header: u32, occasion: Occasion) {
    let whole = Frame { context, network_at: 0, has_link_header: link_header != 0 };
    let mut frame = Frame { network_at: link_header, ..whole };
    if link_header == 0 && source == Source::Ingress {
        frame.network_at = leftover(buffer(context));
    }
    let mut ether_type = fields(context).protocol as u16;
    // The outermost tag is usually held beside the packet, and so needs no skipping.
    for _ in 0..2 {
        if link_header != 0 && (ether_type == VLAN_TAGS[0] || ether_type == VLAN_TAGS[1]) {
            frame.network_at += VLAN_TAG_BYTES;
            ether_type = whole.read(frame.network_at - 2).unwrap_or(0);
        }
    }
    let mut parsed = Parsed::default();
    if !is_ip(ether_type) || !parse(&frame, &mut parsed) {
        return forget_crossing();
    }
    let buffer = buffer(context);
    let mut state = DecryptedSection::default();
    let mut spot = Spot {
        buffer: buffer.0,
        conntrack: Conntrack::of(buffer),
        time: 0,
        ifindex: fields(context).ifindex,
        in_ifindex: fields(context).ingress_ifindex,
        dropping: false,
        arriving: source == Source::Ingress,
        is_decrypted: source == Source::Ingress && read_ipsec_state(context, &mut state),
        flags: if fields(context).vlan_present != 0 { Event::TAGGED } else { 0 },
        occasion,
        lease: Lease::NONE,
    };
    if source == Source::Egress {
        recall_link(&parsed, &mut spot);
    } else if source == Source::PodIngress && !place_on_node(&parsed, &mut spot) {
        return;
    }
    expression::test(&frame, &parsed, &mut spot);
    blur(&mut spot);
    let interest = follow(&parsed, &mut spot);
    let leaving = source != Source::Ingress;
    if leaving && interest != Interest::None {
        report_arrival(&parsed, &spot);
    }
    note_crossing(&parsed, &spot, if leaving { Way::Out } else { Way::In }, interest);
    // Where a drop starts the flow, any packet that leaves for a pod may turn out to be wanted.
    if interest != Interest::None || (leaving && settings().has(Settings::FROM_DROP)) {
        carry(&parsed, &spot, if leaving { spot.ifindex } else { 0 });
    }
    if interest == Interest::None {
        return;
    }
    if spot.is_decrypted {
        emit::<_, 0>(Source::Decrypted, interest, &spot, |record| record.section = state);
    }
    emit_packet(source, interest, &spot, (&frame, &parsed), |event, (): &mut ()| {
        frame.describe(event)
    });
    if settings().has(Settings::DIAGNOSTICS) && interest == Interest::Fresh {
        log_new_flow(context, &parsed.tuple, spot.ifindex);
    }
}

/// A function of its own keeps the log's stack from adding to that of every other call.
#[inline(never)]
fn log_new_flow(context: &TcContext, tuple: &Tuple, link: u32) {
    let (sport, dport) = (u16::from_be(tuple.sport), u16::from_be(tuple.dport));
    debug!(context, "link {}: following port {} to {}", link, sport, dport);
}
