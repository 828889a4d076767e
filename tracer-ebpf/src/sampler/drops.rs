//! The symptoms that other probes find: a packet at `kfree_skb`, and a call that fails before it has a packet.

use tracer_common::Tuple;

use super::{
    packets::SYN,
    tables::{AddressPort, SAMPLER, on_symptom},
};
use crate::{
    budget::Trigger,
    parse::{PacketBytes, Parsed, TCP, UDP},
};

const UDP_CALLS: u32 = 64;

/// Whether a drop is one that TCP makes up for, or makes in the ordinary course of things. If it does harm, the
/// retransmission is the sign.
#[inline(always)]
pub(crate) fn is_routine_drop(bytes: &impl PacketBytes, parsed: &Parsed) -> bool {
    parsed.tuple.proto == u32::from(TCP)
        && !matches!(bytes.read::<u8>(parsed.at + 13), Some(flags) if flags & SYN != 0)
}

/// A drop on a loopback is a pod's own business, unless a rule in it sent a call there. Only that call can tell.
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

/// Seeing UDP's calls takes a look at every route lookup, so it is done only after such a drop.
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
