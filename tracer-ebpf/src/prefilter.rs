//! Reads the [`Prefilter`], whose bitmaps turn most packets away without a helper call or a map lookup.

use tracer_common::Prefilter;

use crate::maps::volatile;

macro_rules! is_set {
    ($bitmap:ident, $index:expr) => {{
        let (byte, bit) = Prefilter::position($index);
        volatile!(PREFILTER.$bitmap[byte]) >> bit & 1 != 0
    }};
}

/// Whether an address may match the filter, from its last four bytes as they lie in a packet.
#[inline(always)]
pub(crate) fn address_may_match(last_word: u32) -> bool {
    is_set!(addresses, (last_word >> 16) as u16)
}

/// Whether a VXLAN or Geneve device uses this UDP port, which is in network order.
#[inline(always)]
pub(crate) fn is_tunnel_port(port: u16) -> bool {
    is_set!(tunnel_ports, port)
}

#[inline(always)]
pub(crate) fn is_geneve_port(port: u16) -> bool {
    is_set!(geneve_ports, port)
}

#[inline(always)]
pub(crate) fn is_bridge(ifindex: u32) -> bool {
    is_set!(bridges, ifindex as u16)
}

/// Whether the node has any of these features, such as [`Prefilter::NETKIT`].
#[inline(always)]
pub(crate) fn node_has(features: u64) -> bool {
    volatile!(PREFILTER.features) & features != 0
}
