//! Decides whether a packet is wanted.
//!
//! A packet that meets the conditions starts a flow, and every tuple that the flow is then seen with
//! goes into the flow table, so that its replies match whether or not anything translates them back. A
//! rewritten packet is known again by its conntrack entry or, for rewrites that leave none (IPVS,
//! another tc program), because its buffer is the one that a wanted packet arrived in.
//!
//! A UDP server can answer from another address than the one that was called. So for a moment after a
//! UDP flow begins, any datagram to its client's socket is wanted. So is whatever IPsec decrypts for a
//! new client, since IPsec hides where NAT sent its request. And so is what the node itself sends to a new client,
//! since no probe sees a request that a tc program has translated and passed to the node's own stack.
//!
//! No packet of a call that a socket hook has translated holds the service's address. So for a moment after
//! such a call, what its caller sends to the backend is wanted.
//!
//! A watch has no conditions. There the sentry gives a packet an occasion, and its flow takes a lease.

use core::ptr::read_volatile;

use aya_ebpf::helpers::bpf_ktime_get_ns;
use tracer_common::{
    Address, ConditionKey, ConditionKind, EventHeader, FlowKey, FlowWord, Prefilter, ProbeConfig,
    TICK_BITS, Tuple,
};

use crate::{
    budget::{EventBudget, Trigger, admit},
    conntrack::Conntrack,
    except,
    flows::{self, Slot},
    kernel::blur,
    maps::{Carried, config, holds, holds_number, is_watching, memory, node_has, prefilter},
    parse::{Fragment, Parsed, UDP},
    ring::{Interest, emit_sampling_end},
};

const NEW_CLIENT_TICKS: u32 = 1000;
/// A call's first packet can wait for three seconds of neighbour discovery.
const CALL_TICKS: u32 = 4000;
/// In place of a time among the clients: it is a backend, and only keeps packets from being turned away early.
const BACKEND: u32 = u32::MAX;

/// Where a packet is.
#[derive(Clone, Copy)]
pub(crate) struct Spot {
    pub skb: u64,
    pub conntrack: Conntrack,
    /// Set by [`follow`] if the packet is wanted.
    pub time: u64,
    pub ifindex: u32,
    pub in_ifindex: u32,
    /// It is being dropped.
    pub dropping: bool,
    /// It has just come in, so that whatever its buffer held before is another packet.
    pub arriving: bool,
    pub is_decrypted: bool,
    /// Those of the [`EventHeader`]'s flags that are known before it is written.
    pub flags: u16,
    /// These are for a watch alone. [`follow`] sets the lease.
    pub trigger: Trigger,
    pub budget: EventBudget,
}

impl Spot {
    /// On no link, and with no entry.
    #[inline(always)]
    pub(crate) fn new(skb: u64, dropping: bool) -> Self {
        let conntrack = Conntrack(0);
        Self {
            skb,
            conntrack,
            time: 0,
            ifindex: 0,
            in_ifindex: 0,
            dropping,
            arriving: false,
            is_decrypted: false,
            flags: 0,
            trigger: Trigger::None,
            budget: EventBudget::NONE,
        }
    }
}

#[inline(never)]
pub(crate) fn follow(parsed: &Parsed, spot: &mut Spot) -> Interest {
    // The flow of an encrypted packet is everybody's, and is not to be followed.
    if parsed.is_esp() && is_encrypted(parsed, spot) {
        (spot.time, spot.flags) = (now(), spot.flags | EventHeader::ENCRYPTED);
        return Interest::Routine;
    }
    let mut other = Tuple::default();
    if parsed.fragment == Fragment::Later {
        fragment_key(parsed, &mut other);
        if lookup(&other, spot) != Interest::None {
            return Interest::Routine;
        }
    }
    let mut interest = lookup(&parsed.tuple, spot);
    if is_watching() && interest != Interest::None && !spot.budget.spend() {
        interest = stop_sampling(&parsed.tuple, spot);
    }
    if interest == Interest::None {
        if config().has(ProbeConfig::EXCEPT) && is_left_out(parsed, spot, &mut other) {
            return Interest::None;
        }
        let wanted = matches(&parsed.tuple, spot)
            || (parsed.nested && matches(&parsed.outer, spot))
            || is_carried(parsed, spot)
            || is_for_new_client(&parsed.tuple, spot)
            || is_expected(&parsed.tuple)
            || (has_own_entry(parsed, spot) && entry_is_wanted(spot, &mut other));
        if !wanted && spot.trigger == Trigger::None {
            return Interest::None;
        }
        spot.time = now();
        if is_watching() && !charge_budget(spot) {
            return Interest::None;
        }
        remember(&parsed.tuple, spot.time, spot.budget);
        note_client(&parsed.tuple, spot.time);
        if has_own_entry(parsed, spot) {
            spot.conntrack.original(&mut other);
            blur(&mut other);
            remember(&other, spot.time, spot.budget);
            spot.conntrack.reply(&mut other);
            blur(&mut other);
            remember(&other, spot.time, spot.budget);
        }
        interest = Interest::Fresh;
    }
    if parsed.fragment == Fragment::First {
        fragment_key(parsed, &mut other);
        remember(&other, spot.time, spot.budget);
    }
    interest
}

/// A flow that is being followed stays so, whatever NAT makes of it.
#[inline(always)]
fn is_left_out(parsed: &Parsed, spot: &mut Spot, request: &mut Tuple) -> bool {
    if has_own_entry(parsed, spot) {
        spot.conntrack.original(request);
    } else {
        *request = parsed.tuple;
        if u16::from_be(request.sport) < u16::from_be(request.dport) {
            turn_round(request);
        }
    }
    blur(request);
    lookup(request, spot) == Interest::None
        && !is_carried(parsed, spot)
        && except::is_left_out(&parsed.tuple, request)
}

#[inline(always)]
fn turn_round(tuple: &mut Tuple) {
    (tuple.src, tuple.dst, tuple.sport, tuple.dport) =
        (tuple.dst, tuple.src, tuple.dport, tuple.sport);
}

/// Has a packet go on with the lease of the flow that it was found to belong to, or else with a new one.
#[inline(never)]
fn charge_budget(spot: &mut Spot) -> bool {
    if spot.budget != EventBudget::NONE && spot.budget.spend() {
        return true;
    }
    // An answer from a stranger is wanted with no lease, and is a sign.
    let is_from_other_address = spot.trigger == Trigger::None && spot.budget == EventBudget::NONE;
    if !admit(if is_from_other_address { Trigger::Symptom } else { spot.trigger }, spot.time) {
        return false;
    }
    spot.budget = EventBudget::open();
    true
}

/// Lets go of one of the tuples of a flow whose lease is over.
#[inline(never)]
fn stop_sampling(tuple: &Tuple, spot: &Spot) -> Interest {
    // Another processor may have been quicker.
    if let Some(slot) = Slot::find(FlowKey::of(tuple)) {
        slot.set(FlowWord::EMPTY);
        emit_sampling_end(tuple, spot.time);
    }
    Interest::None
}

/// A tunnel packet's entry is the tunnel's, and says nothing of the flow inside.
///
/// It is worked out anew at each use. Of a flag that stays in a register across calls, the verifier of
/// Debian's 5.10 follows one value only, and removes the code for the other as dead.
#[inline(always)]
fn has_own_entry(parsed: &Parsed, spot: &Spot) -> bool {
    // SAFETY: both pointers come from references.
    unsafe { read_volatile(&spot.conntrack).has_entry() && read_volatile(&parsed.inner_at) == 0 }
}

/// Whether either of the entry's tuples is followed or meets the conditions.
#[inline(always)]
pub(crate) fn entry_is_wanted(spot: &mut Spot, tuple: &mut Tuple) -> bool {
    spot.conntrack.original(tuple);
    blur(tuple);
    if lookup(tuple, spot) != Interest::None || matches(tuple, spot) {
        return true;
    }
    // Turned round, the reply tuple is the request after NAT.
    spot.conntrack.reply(tuple);
    blur(tuple);
    turn_round(tuple);
    lookup(tuple, spot) != Interest::None || matches(tuple, spot)
}

/// Notes that a wanted packet is in this buffer, and the link that it is leaving by, or 0.
#[inline(always)]
pub(crate) fn carry(parsed: &Parsed, spot: &Spot, out_ifindex: u32) {
    let carried = memory().carried(spot.skb);
    carried.skb.set(spot.skb);
    carried.stamp.set(parsed.stamp);
    carried.in_ifindex.set(spot.in_ifindex);
    carried.out_ifindex.set(out_ifindex);
    carried.budget.set(spot.budget.0.into());
}

/// The tc program took the packet in this buffer to have left, but a later egress program has rewritten it, as one
/// that masquerades does. So its new tuple is the same flow's.
#[inline(always)]
pub(crate) fn carry_past_egress_programs(skb: u64) {
    let carried = memory().carried(skb);
    if carried.skb.get() == skb {
        carried.out_ifindex.set(0);
    }
}

#[inline(always)]
fn is_carried(parsed: &Parsed, spot: &mut Spot) -> bool {
    let carried = memory().carried(spot.skb);
    if carried.skb.get() != spot.skb {
        return false;
    }
    if spot.arriving {
        carried.skb.set(0);
        return false;
    }
    if carried.stamp.get() != parsed.stamp || !is_still_inside(carried, spot) {
        return false;
    }
    if is_watching() {
        spot.budget = EventBudget(carried.budget.get() as u16);
    }
    true
}

#[inline(never)]
fn is_still_inside(carried: &Carried, spot: &Spot) -> bool {
    match carried.out_ifindex.get() {
        0 => carried.in_ifindex.get() == spot.in_ifindex,
        link => holds_number(ConditionKind::InnerLink, link),
    }
}

/// Whether an ESP packet is in the buffer of a wanted packet that has yet to leave. IPsec encrypts in place.
#[inline(never)]
fn is_encrypted(parsed: &Parsed, spot: &Spot) -> bool {
    let carried = memory().carried(spot.skb);
    !spot.arriving
        && carried.skb.get() == spot.skb
        && carried.stamp.get() != parsed.stamp
        && is_still_inside(carried, spot)
}

/// A client's port is usually higher than its server's.
#[inline(always)]
pub(crate) fn is_from_udp_client(tuple: &Tuple) -> bool {
    tuple.proto == u32::from(UDP) && u16::from_be(tuple.sport) > u16::from_be(tuple.dport)
}

#[inline(never)]
fn note_client(tuple: &Tuple, time: u64) {
    if u16::from_be(tuple.sport) > u16::from_be(tuple.dport) {
        let (place, hash) = memory().client(tuple.src.last_word(), tuple.sport);
        place.set(u64::from(hash) << 32 | u64::from(ticks(time)));
    }
}

#[inline(never)]
fn is_for_new_client(tuple: &Tuple, spot: &Spot) -> bool {
    // A watch would pay for such a reply as for a symptom, and can judge the call without it.
    let may_be_from_local_backend =
        spot.in_ifindex == 0 && node_has(Prefilter::LINK_PROGRAMS) && !is_watching();
    let may_be_from_other_address =
        tuple.proto == u32::from(UDP) || spot.is_decrypted || may_be_from_local_backend;
    if !may_be_from_other_address {
        return false;
    }
    let (place, hash) = memory().client(tuple.dst.last_word(), tuple.dport);
    let noted = place.get();
    if (noted >> 32) as u32 != hash || noted as u32 == BACKEND {
        return false;
    }
    let is_new = ticks(now()).wrapping_sub(noted as u32) < NEW_CLIENT_TICKS;
    if !is_new {
        place.set(0);
    }
    is_new
}

/// Has the packets of a call followed. A UDP socket may be connected long before it sends.
#[inline(never)]
pub(crate) fn expect(call: &Tuple, time: u64) -> bool {
    let (place, hash) = memory().call(call);
    place.set(u64::from(hash) << 32 | u64::from(ticks(time)));
    let (place, hash) = memory().client(call.dst.last_word(), call.dport);
    place.set(u64::from(hash) << 32 | u64::from(BACKEND));
    call.proto == u32::from(UDP) && remember(call, time, EventBudget::NONE)
}

#[inline(never)]
pub(crate) fn is_expected(tuple: &Tuple) -> bool {
    let (place, hash) = memory().call(tuple);
    let noted = place.get();
    (noted >> 32) as u32 == hash && ticks(now()).wrapping_sub(noted as u32) < CALL_TICKS
}

#[inline(always)]
fn ticks(time: u64) -> u32 {
    (time >> TICK_BITS) as u32
}

#[inline(always)]
pub(crate) fn now() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_ktime_get_ns() }
}

#[inline(always)]
fn fragment_key(parsed: &Parsed, key: &mut Tuple) {
    let Tuple { src, dst, .. } = *parsed.outermost();
    let id = parsed.fragment_id;
    *key = Tuple { src, dst, sport: id, dport: id, proto: Tuple::FRAGMENTS };
}

/// A packet that has been rewritten since it came in may be known by its buffer alone.
#[inline(never)]
pub(crate) fn may_be_followed(tuple: &Tuple, skb: u64) -> bool {
    memory().carried(skb).skb.get() == skb || Slot::find(FlowKey::of(tuple)).is_some()
}

#[inline(never)]
pub(crate) fn lookup(tuple: &Tuple, spot: &mut Spot) -> Interest {
    match Slot::find(FlowKey::of(tuple)) {
        Some(slot) => touch(&slot, spot),
        None => Interest::None,
    }
}

/// Notes a packet of the flow in this slot, unless that has been idle for too long.
#[inline(always)]
pub(crate) fn touch(slot: &Slot, spot: &mut Spot) -> Interest {
    let (word, time) = (slot.get(), now());
    if !word.is_live(time) {
        // The next packet need not come this far.
        slot.set(FlowWord::EMPTY);
        return Interest::None;
    }
    spot.time = time;
    if let Some(budget) = slot.budget() {
        spot.budget = EventBudget(budget.get());
    }
    if let Some(refreshed) = word.refreshed(time) {
        slot.set(refreshed);
    }
    if word.is_fresh(time) { Interest::Fresh } else { Interest::Routine }
}

#[inline(never)]
pub(crate) fn remember(tuple: &Tuple, time: u64, budget: EventBudget) -> bool {
    flows::insert_flow(FlowKey::of(tuple).0, time, budget.0)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn is_target(head: u64, tail: u64, port: u16, proto: u32) -> bool {
    let address = &Address { head, tail };
    prefilter().has_address(address.last_word())
        && (holds(ConditionKind::Target, 0, address)
            || holds(ConditionKind::TargetPort, ConditionKey::port_number(port, 0), address)
            || holds(
                ConditionKind::TargetPort,
                ConditionKey::port_number(port, proto as u8),
                address,
            ))
}

/// Whether a tuple meets the user's conditions.
#[inline(never)]
pub(crate) fn matches(tuple: &Tuple, spot: &Spot) -> bool {
    let on = |flag| config().has(flag);
    !on(ProbeConfig::WATCH)
        && (!on(ProbeConfig::FROM_DROP) || spot.dropping)
        && (!on(ProbeConfig::EXPRESSION) || spot.flags & EventHeader::PASSES != 0)
        && (!on(ProbeConfig::TARGET)
            || is_target(tuple.dst.head, tuple.dst.tail, tuple.dport, tuple.proto)
            || is_target(tuple.src.head, tuple.src.tail, tuple.sport, tuple.proto))
        && (!on(ProbeConfig::SRC) || holds(ConditionKind::Src, 0, &tuple.src))
        && (!on(ProbeConfig::DST) || holds(ConditionKind::Dst, 0, &tuple.dst))
        && (!on(ProbeConfig::PROTO) || holds_number(ConditionKind::Proto, tuple.proto))
        && (!on(ProbeConfig::PORT)
            || holds(ConditionKind::Port, 0, &ConditionKey::port_address(tuple.dport))
            || holds(ConditionKind::Port, 0, &ConditionKey::port_address(tuple.sport)))
        && (!on(ProbeConfig::INTERFACE) || holds_number(ConditionKind::Interface, spot.ifindex))
}
