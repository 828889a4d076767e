//! Samples a call at its `connect()` or route lookup, while the calling process is still known.
//!
//! The decision is recorded, so that the call's first packet is sampled too and takes no second token.

use tracer_common::Tuple;

use super::tables::{AddressPort, SAMPLER, SamplerTables};
use crate::{budget::Trigger, kernel::now, parse::UDP};

/// At most this many calls are ever between their `connect()` and their first packet on the node.
const MAX_SAMPLED_CONNECTS: u32 = 16;

/// A cheap test, which turns most calls away before their namespace is looked up. It takes no token.
#[inline(never)]
pub(crate) fn may_sample_connect(tuple: &Tuple) -> bool {
    let Some(tables) = SAMPLER.get(0).filter(|_| !tuple.dst.is_loopback()) else { return false };
    if tuple.proto == u32::from(UDP) {
        tables.udp_calls.set(tables.udp_calls.get().saturating_sub(1));
    }
    let (destination, time) =
        (tables.destination(AddressPort::destination_of(tuple).hash()), now());
    destination.calls.allows(time, destination.call_interval(time))
}

/// Takes a token of the destination, if it has one, for a call that is to be sampled from its `connect()` on.
#[inline(never)]
pub(crate) fn sample_connect(tuple: &Tuple) -> Trigger {
    let Some(tables) = SAMPLER.get(0) else { return Trigger::None };
    tables.destination(AddressPort::destination_of(tuple).hash()).sample_call(now())
}

/// Records a sampled call, so that its first packet and the end of its handshake are reported too.
#[inline(never)]
pub(crate) fn record_sampled_connect(tuple: &Tuple, socket: u64) -> bool {
    let Some(tables) = SAMPLER.get(0) else { return false };
    let (connects, tag) =
        tables.connects(tuple.src.last_word(), AddressPort::destination_of(tuple));
    let earlier = if connects.tag.get() == tag { connects.count.get() } else { 0 };
    connects.tag.set(tag);
    connects.count.set(MAX_SAMPLED_CONNECTS.min(earlier + 1));
    tables.socket(socket).set(socket);
    true
}

/// Whether the socket's call was sampled. It is true only once.
#[inline(always)]
pub(crate) fn take_sampled_socket(socket: u64) -> bool {
    let Some(tables) = SAMPLER.get(0) else { return false };
    let is_chosen = tables.socket(socket).get() == socket;
    if is_chosen {
        tables.socket(socket).set(0);
    }
    is_chosen
}

/// Whether a call between these ends was sampled at `connect()`. Each such call counts once.
#[inline(always)]
pub(super) fn take_sampled_connect(
    tables: &SamplerTables,
    caller: u32,
    called: AddressPort,
) -> bool {
    let (connects, tag) = tables.connects(caller, called);
    let count = connects.count.get();
    if connects.tag.get() != tag || count == 0 {
        return false;
    }
    connects.count.set(count - 1);
    true
}
