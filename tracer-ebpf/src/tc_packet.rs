//! Reads a packet from a tc program's context, the `__sk_buff`.

use core::{arch::asm, hint::assert_unchecked};

use aya_ebpf::{
    EbpfContext,
    bindings::__sk_buff,
    helpers::{bpf_skb_load_bytes, generated::bpf_skb_get_xfrm_state},
    programs::TcContext,
};
use tracer_common::{
    DecryptedSection, EventHeader, EventSource, ExpressionSlot, Prefilter, ProbeConfig,
};

use crate::{
    conntrack::Nfct,
    expression,
    kernel::Pointer,
    maps::config,
    meta::PacketMeta,
    parse::{HeaderWords, PacketBytes},
    payload::classify,
    prefilter::node_has,
    skb::route_device,
};

#[inline(always)]
pub(crate) fn fields(context: &TcContext) -> &__sk_buff {
    // SAFETY: the kernel passes a valid context.
    unsafe { &*context.skb.skb }
}

/// The verifier shows the context as a `__sk_buff`, but at run time it points to the real `sk_buff`.
#[inline(always)]
pub(crate) fn skb(context: &TcContext) -> Pointer {
    Pointer::of(context.as_ptr())
}

/// The low half of [`skb`]. The verifier lets a 32-bit move make a scalar of a pointer. That saves a helper call, which
/// on older kernels would be half of what an unwanted packet costs.
#[inline(always)]
pub(crate) fn skb_low(context: &TcContext) -> u32 {
    let low: u64;
    // SAFETY: the instruction touches only the two registers named.
    unsafe { asm!("w0 = w1", in("r1") context.as_ptr(), lateout("r0") low, options(nostack)) };
    low as u32
}

/// The packet's interfaces, VLAN flag and conntrack entry, from its skb.
#[inline(always)]
pub(crate) fn packet_meta(context: &TcContext) -> PacketMeta {
    let skb = skb(context);
    PacketMeta {
        conntrack: Nfct::of(skb),
        ifindex: fields(context).ifindex,
        in_ifindex: fields(context).ingress_ifindex,
        flags: if fields(context).vlan_present != 0 { EventHeader::TAGGED } else { 0 },
        ..PacketMeta::new(skb.0, false)
    }
}

/// Loads four bytes of a packet, at any alignment.
///
/// An IP header that follows an Ethernet header need not be aligned. Rust's `read_unaligned` would compile to four
/// loads of a byte, although x86-64 and arm64 load an unaligned word at once.
///
/// # Safety
/// The four bytes at `base + HEADER + OFFSET` lie between the context's `data` and `data_end`.
#[inline(always)]
pub(crate) unsafe fn load_word<const HEADER: usize, const OFFSET: usize>(base: usize) -> u32 {
    let word: u64;
    // SAFETY: the caller vouches for the bytes, and the instruction clears the register's upper half.
    unsafe {
        asm!(
            "{word} = *(u32 *)({base} + {offset})",
            word = lateout(reg) word,
            base = in(reg) base,
            offset = const HEADER + OFFSET,
            options(nostack, readonly),
        );
        assert_unchecked(word <= u32::MAX.into());
    }
    word as u32
}

/// The skb's linear area, read by direct packet access, after a link-layer header of this length.
pub(crate) struct Linear<'a, const LINK_HEADER: usize>(pub &'a TcContext);

impl<const LINK_HEADER: usize> HeaderWords for Linear<'_, LINK_HEADER> {
    #[inline(always)]
    fn word(&self, offset: usize) -> Option<u32> {
        let at = self.0.data() + LINK_HEADER + offset;
        if at + size_of::<u32>() > self.0.data_end() {
            return None;
        }
        // SAFETY: the four bytes lie between `data` and `data_end`.
        Some(unsafe { load_word::<0, 0>(at) })
    }

    /// The payload is seldom in the linear area.
    #[inline(always)]
    fn message(&self, at: u32, length: u32) -> u16 {
        let whole =
            TcPacket { context: self.0, network_at: LINK_HEADER as u32, has_link_header: false };
        classify(&whole, at, length)
    }
}

/// The whole packet, linear or not, read with `bpf_skb_load_bytes`.
pub(crate) struct TcPacket<'a> {
    pub context: &'a TcContext,
    pub network_at: u32,
    pub has_link_header: bool,
}

impl TcPacket<'_> {
    #[inline(always)]
    pub(crate) fn describe_skb(&self, event: &mut EventHeader) {
        event.mark = fields(self.context).mark;
        event.gso_size = fields(self.context).gso_size as u16;
        event.length_kib = (self.available() >> 10) as u16;
    }

    /// Adds the skb's mark, GSO size, length, route and MAC addresses.
    #[inline(never)]
    pub(crate) fn describe(&self, event: &mut EventHeader) {
        self.describe_skb(event);
        // A packet that leaves with no route has been redirected.
        if event.source == EventSource::Egress as u8 && node_has(Prefilter::LINK_PROGRAMS) {
            event.route_ifindex = route_device(Pointer(event.skb)).ifindex();
        }
        let whole = TcPacket { network_at: 0, ..*self };
        // SAFETY: the length is that of the field.
        if self.has_link_header && unsafe { whole.copy(0, event.macs.as_mut_ptr(), 12) } {
            event.flags |= EventHeader::HAS_MACS;
        }
    }
}

// SAFETY: `bpf_skb_load_bytes` copies all of the bytes, or fails.
unsafe impl PacketBytes for TcPacket<'_> {
    #[inline(always)]
    fn available(&self) -> u32 {
        self.context.len().saturating_sub(self.network_at)
    }

    #[inline(always)]
    fn matches_expression(&self, offset: u32) -> bool {
        let (context, length) =
            (self.context.as_ptr() as u64, self.available().saturating_sub(offset));
        expression::run::<{ ExpressionSlot::IN_CONTEXT }>(
            context,
            self.network_at + offset,
            length,
            length,
        )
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

/// False unless IPsec has decrypted the packet.
#[inline(always)]
pub(crate) fn read_ipsec_state(context: &TcContext, state: &mut DecryptedSection) -> bool {
    let size = size_of::<DecryptedSection>() as u32;
    config().has(ProbeConfig::IPSEC)
        // SAFETY: the section has the layout of the helper's struct, and the helper checks its size.
        && unsafe { bpf_skb_get_xfrm_state(context.skb.skb, 0, (&raw mut *state).cast(), size, 0) } == 0
}
