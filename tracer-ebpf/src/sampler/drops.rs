//! The symptoms that other probes find: a packet at `kfree_skb`, a failed request, and a call that fails before it has a packet.

use tracer_common::Tuple;

use super::tables::{AddressPort, SAMPLER, on_symptom};
use crate::{
    budget::Trigger,
    parse::{PacketBytes, Parsed, SYN, TCP, UDP},
};

/// How many UDP calls are examined after a drop on a loopback.
const UDP_CALLS: u32 = 64;

/// Whether this is a TCP segment other than a SYN. TCP makes up for such drops, and makes some in normal operation. If
/// one does harm, its retransmission is the symptom.
#[inline(always)]
pub(crate) fn is_routine_drop(bytes: &impl PacketBytes, parsed: &Parsed) -> bool {
    parsed.tuple.proto == u32::from(TCP)
        && !matches!(bytes.read::<u8>(parsed.at + 13), Some(flags) if flags & SYN != 0)
}

/// A drop on a pod's loopback is the pod's own business, unless a NAT rule in the pod sent a call there. Only the call
/// shows that, so the next UDP calls are examined at their route lookups.
#[inline(always)]
pub(crate) fn on_drop(tuple: &Tuple) -> Trigger {
    if tuple.dst.is_loopback()
        && tuple.proto == u32::from(UDP)
        && let Some(tables) = SAMPLER.get(0)
    {
        tables.udp_calls.set(UDP_CALLS);
    }
    on_failure(tuple)
}

/// Seeing UDP calls means examining every route lookup, so it is done only after a drop on a loopback.
#[inline(always)]
pub(crate) fn wants_udp_calls() -> bool {
    matches!(SAMPLER.get(0), Some(tables) if tables.udp_calls.get() != 0)
}

/// A packet has been dropped, or a call has failed before it had one.
#[inline(always)]
pub(crate) fn on_failure(tuple: &Tuple) -> Trigger {
    if tuple.dst.is_loopback() {
        return Trigger::None;
    }
    on_symptom(AddressPort::destination_of(tuple).hash())
}

/// A request to the server with this port, and an address that ends in these four bytes, has failed.
#[inline(always)]
pub(crate) fn on_failed_request(address: u32, port: u16) -> Trigger {
    on_symptom(AddressPort(address, port).hash())
}
