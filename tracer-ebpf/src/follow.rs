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
    conntrack::Nfct,
    except,
    flows::{self, FlowSlot},
    kernel::hide_from_verifier,
    maps::{
        TrackedSkb, cache, config, is_listed, is_number_listed, is_watching, node_has, prefilter,
    },
    parse::{FragmentKind, Parsed, UDP},
    ring::{EventPriority, emit_sampling_end},
};

const NEW_CLIENT_TICKS: u32 = 1000;
/// A call's first packet can wait for three seconds of neighbour discovery.
const CALL_TICKS: u32 = 4000;
/// In place of a time among the clients: it is a backend, and only keeps packets from being turned away early.
const BACKEND: u32 = u32::MAX;

/// Where a packet is.
#[derive(Clone, Copy)]
pub(crate) struct PacketMeta {
    pub skb: u64,
    pub conntrack: Nfct,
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

impl PacketMeta {
    /// On no link, and with no entry.
    #[inline(always)]
    pub(crate) fn new(skb: u64, dropping: bool) -> Self {
        let conntrack = Nfct(0);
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
pub(crate) fn follow(parsed: &Parsed, meta: &mut PacketMeta) -> EventPriority {
    // The flow of an encrypted packet is everybody's, and is not to be followed.
    if parsed.is_esp() && is_encrypted(parsed, meta) {
        (meta.time, meta.flags) = (now(), meta.flags | EventHeader::ENCRYPTED);
        return EventPriority::Routine;
    }
    let mut other = Tuple::default();
    if parsed.fragment == FragmentKind::Later {
        fragment_key(parsed, &mut other);
        if lookup(&other, meta) != EventPriority::Unwanted {
            return EventPriority::Routine;
        }
    }
    let mut priority = lookup(&parsed.tuple, meta);
    if is_watching() && priority != EventPriority::Unwanted && !meta.budget.spend() {
        priority = stop_sampling(&parsed.tuple, meta);
    }
    if priority == EventPriority::Unwanted {
        if config().has(ProbeConfig::EXCEPT) && is_excluded(parsed, meta, &mut other) {
            return EventPriority::Unwanted;
        }
        let wanted = matches(&parsed.tuple, meta)
            || (parsed.nested && matches(&parsed.outer, meta))
            || is_tracked_skb(parsed, meta)
            || is_for_new_client(&parsed.tuple, meta)
            || is_expected(&parsed.tuple)
            || (has_own_entry(parsed, meta) && entry_is_wanted(meta, &mut other));
        if !wanted && meta.trigger == Trigger::None {
            return EventPriority::Unwanted;
        }
        meta.time = now();
        if is_watching() && !charge_budget(meta) {
            return EventPriority::Unwanted;
        }
        add_tuple(&parsed.tuple, meta.time, meta.budget);
        record_client(&parsed.tuple, meta.time);
        if has_own_entry(parsed, meta) {
            meta.conntrack.original(&mut other);
            hide_from_verifier(&mut other);
            add_tuple(&other, meta.time, meta.budget);
            meta.conntrack.reply(&mut other);
            hide_from_verifier(&mut other);
            add_tuple(&other, meta.time, meta.budget);
        }
        priority = EventPriority::NewFlow;
    }
    if parsed.fragment == FragmentKind::First {
        fragment_key(parsed, &mut other);
        add_tuple(&other, meta.time, meta.budget);
    }
    priority
}

/// A flow that is being followed stays so, whatever NAT makes of it.
#[inline(always)]
fn is_excluded(parsed: &Parsed, meta: &mut PacketMeta, request: &mut Tuple) -> bool {
    if has_own_entry(parsed, meta) {
        meta.conntrack.original(request);
    } else {
        *request = parsed.tuple;
        if u16::from_be(request.sport) < u16::from_be(request.dport) {
            reverse(request);
        }
    }
    hide_from_verifier(request);
    lookup(request, meta) == EventPriority::Unwanted
        && !is_tracked_skb(parsed, meta)
        && except::is_excluded(&parsed.tuple, request)
}

#[inline(always)]
fn reverse(tuple: &mut Tuple) {
    (tuple.src, tuple.dst, tuple.sport, tuple.dport) =
        (tuple.dst, tuple.src, tuple.dport, tuple.sport);
}

/// Has a packet go on with the lease of the flow that it was found to belong to, or else with a new one.
#[inline(never)]
fn charge_budget(meta: &mut PacketMeta) -> bool {
    if meta.budget != EventBudget::NONE && meta.budget.spend() {
        return true;
    }
    // An answer from a stranger is wanted with no lease, and is a sign.
    let is_from_other_address = meta.trigger == Trigger::None && meta.budget == EventBudget::NONE;
    if !admit(if is_from_other_address { Trigger::Symptom } else { meta.trigger }, meta.time) {
        return false;
    }
    meta.budget = EventBudget::open();
    true
}

/// Lets go of one of the tuples of a flow whose lease is over.
#[inline(never)]
fn stop_sampling(tuple: &Tuple, meta: &PacketMeta) -> EventPriority {
    // Another processor may have been quicker.
    if let Some(slot) = FlowSlot::find(FlowKey::of(tuple)) {
        slot.set(FlowWord::EMPTY);
        emit_sampling_end(tuple, meta.time);
    }
    EventPriority::Unwanted
}

/// A tunnel packet's entry is the tunnel's, and says nothing of the flow inside.
///
/// It is worked out anew at each use. Of a flag that stays in a register across calls, the verifier of
/// Debian's 5.10 follows one value only, and removes the code for the other as dead.
#[inline(always)]
fn has_own_entry(parsed: &Parsed, meta: &PacketMeta) -> bool {
    // SAFETY: both pointers come from references.
    unsafe { read_volatile(&meta.conntrack).has_entry() && read_volatile(&parsed.inner_at) == 0 }
}

/// Whether either of the entry's tuples is followed or meets the conditions.
#[inline(always)]
pub(crate) fn entry_is_wanted(meta: &mut PacketMeta, tuple: &mut Tuple) -> bool {
    meta.conntrack.original(tuple);
    hide_from_verifier(tuple);
    if lookup(tuple, meta) != EventPriority::Unwanted || matches(tuple, meta) {
        return true;
    }
    // Turned round, the reply tuple is the request after NAT.
    meta.conntrack.reply(tuple);
    hide_from_verifier(tuple);
    reverse(tuple);
    lookup(tuple, meta) != EventPriority::Unwanted || matches(tuple, meta)
}

/// Notes that a wanted packet is in this buffer, and the link that it is leaving by, or 0.
#[inline(always)]
pub(crate) fn track_skb(parsed: &Parsed, meta: &PacketMeta, out_ifindex: u32) {
    let tracked = cache().tracked(meta.skb);
    tracked.skb.set(meta.skb);
    tracked.fingerprint.set(parsed.fingerprint);
    tracked.in_ifindex.set(meta.in_ifindex);
    tracked.out_ifindex.set(out_ifindex);
    tracked.budget.set(meta.budget.0.into());
}

/// The tc program took the packet in this buffer to have left, but a later egress program has rewritten it, as one
/// that masquerades does. So its new tuple is the same flow's.
#[inline(always)]
pub(crate) fn track_past_egress_programs(skb: u64) {
    let tracked = cache().tracked(skb);
    if tracked.skb.get() == skb {
        tracked.out_ifindex.set(0);
    }
}

#[inline(always)]
fn is_tracked_skb(parsed: &Parsed, meta: &mut PacketMeta) -> bool {
    let tracked = cache().tracked(meta.skb);
    if tracked.skb.get() != meta.skb {
        return false;
    }
    if meta.arriving {
        tracked.skb.set(0);
        return false;
    }
    if tracked.fingerprint.get() != parsed.fingerprint || !is_still_inside(tracked, meta) {
        return false;
    }
    if is_watching() {
        meta.budget = EventBudget(tracked.budget.get() as u16);
    }
    true
}

#[inline(never)]
fn is_still_inside(tracked: &TrackedSkb, meta: &PacketMeta) -> bool {
    match tracked.out_ifindex.get() {
        0 => tracked.in_ifindex.get() == meta.in_ifindex,
        link => is_number_listed(ConditionKind::InnerLink, link),
    }
}

/// Whether an ESP packet is in the buffer of a wanted packet that has yet to leave. IPsec encrypts in place.
#[inline(never)]
fn is_encrypted(parsed: &Parsed, meta: &PacketMeta) -> bool {
    let tracked = cache().tracked(meta.skb);
    !meta.arriving
        && tracked.skb.get() == meta.skb
        && tracked.fingerprint.get() != parsed.fingerprint
        && is_still_inside(tracked, meta)
}

/// A client's port is usually higher than its server's.
#[inline(always)]
pub(crate) fn is_from_udp_client(tuple: &Tuple) -> bool {
    tuple.proto == u32::from(UDP) && u16::from_be(tuple.sport) > u16::from_be(tuple.dport)
}

#[inline(never)]
fn record_client(tuple: &Tuple, time: u64) {
    if u16::from_be(tuple.sport) > u16::from_be(tuple.dport) {
        let (slot, hash) = cache().client(tuple.src.last_word(), tuple.sport);
        slot.set(u64::from(hash) << 32 | u64::from(ticks(time)));
    }
}

#[inline(never)]
fn is_for_new_client(tuple: &Tuple, meta: &PacketMeta) -> bool {
    // A watch would pay for such a reply as for a symptom, and can judge the call without it.
    let may_be_from_local_backend =
        meta.in_ifindex == 0 && node_has(Prefilter::LINK_PROGRAMS) && !is_watching();
    let may_be_from_other_address =
        tuple.proto == u32::from(UDP) || meta.is_decrypted || may_be_from_local_backend;
    if !may_be_from_other_address {
        return false;
    }
    let (slot, hash) = cache().client(tuple.dst.last_word(), tuple.dport);
    let stored = slot.get();
    if (stored >> 32) as u32 != hash || stored as u32 == BACKEND {
        return false;
    }
    let is_new = ticks(now()).wrapping_sub(stored as u32) < NEW_CLIENT_TICKS;
    if !is_new {
        slot.set(0);
    }
    is_new
}

/// Has the packets of a call followed. A UDP socket may be connected long before it sends.
#[inline(never)]
pub(crate) fn expect(call: &Tuple, time: u64) -> bool {
    let (slot, hash) = cache().call(call);
    slot.set(u64::from(hash) << 32 | u64::from(ticks(time)));
    let (slot, hash) = cache().client(call.dst.last_word(), call.dport);
    slot.set(u64::from(hash) << 32 | u64::from(BACKEND));
    call.proto == u32::from(UDP) && add_tuple(call, time, EventBudget::NONE)
}

#[inline(never)]
pub(crate) fn is_expected(tuple: &Tuple) -> bool {
    let (slot, hash) = cache().call(tuple);
    let stored = slot.get();
    (stored >> 32) as u32 == hash && ticks(now()).wrapping_sub(stored as u32) < CALL_TICKS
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
    cache().tracked(skb).skb.get() == skb || FlowSlot::find(FlowKey::of(tuple)).is_some()
}

#[inline(never)]
pub(crate) fn lookup(tuple: &Tuple, meta: &mut PacketMeta) -> EventPriority {
    match FlowSlot::find(FlowKey::of(tuple)) {
        Some(slot) => touch(&slot, meta),
        None => EventPriority::Unwanted,
    }
}

/// Notes a packet of the flow in this slot, unless that has been idle for too long.
#[inline(always)]
pub(crate) fn touch(slot: &FlowSlot, meta: &mut PacketMeta) -> EventPriority {
    let (word, time) = (slot.get(), now());
    if !word.is_live(time) {
        // The next packet need not come this far.
        slot.set(FlowWord::EMPTY);
        return EventPriority::Unwanted;
    }
    meta.time = time;
    if let Some(budget) = slot.budget() {
        meta.budget = EventBudget(budget.get());
    }
    if let Some(refreshed) = word.refreshed(time) {
        slot.set(refreshed);
    }
    if word.is_fresh(time) { EventPriority::NewFlow } else { EventPriority::Routine }
}

#[inline(never)]
pub(crate) fn add_tuple(tuple: &Tuple, time: u64, budget: EventBudget) -> bool {
    flows::insert_flow(FlowKey::of(tuple).0, time, budget.0)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn is_target(head: u64, tail: u64, port: u16, proto: u32) -> bool {
    let address = &Address { head, tail };
    prefilter().has_address(address.last_word())
        && (is_listed(ConditionKind::Target, 0, address)
            || is_listed(ConditionKind::TargetPort, ConditionKey::port_number(port, 0), address)
            || is_listed(
                ConditionKind::TargetPort,
                ConditionKey::port_number(port, proto as u8),
                address,
            ))
}

/// Whether a tuple meets the user's conditions.
#[inline(never)]
pub(crate) fn matches(tuple: &Tuple, meta: &PacketMeta) -> bool {
    let on = |flag| config().has(flag);
    !on(ProbeConfig::WATCH)
        && (!on(ProbeConfig::FROM_DROP) || meta.dropping)
        && (!on(ProbeConfig::EXPRESSION) || meta.flags & EventHeader::MATCHES_EXPRESSION != 0)
        && (!on(ProbeConfig::TARGET)
            || is_target(tuple.dst.head, tuple.dst.tail, tuple.dport, tuple.proto)
            || is_target(tuple.src.head, tuple.src.tail, tuple.sport, tuple.proto))
        && (!on(ProbeConfig::SRC) || is_listed(ConditionKind::Src, 0, &tuple.src))
        && (!on(ProbeConfig::DST) || is_listed(ConditionKind::Dst, 0, &tuple.dst))
        && (!on(ProbeConfig::PROTO) || is_number_listed(ConditionKind::Proto, tuple.proto))
        && (!on(ProbeConfig::PORT)
            || is_listed(ConditionKind::Port, 0, &ConditionKey::port_address(tuple.dport))
            || is_listed(ConditionKind::Port, 0, &ConditionKey::port_address(tuple.sport)))
        && (!on(ProbeConfig::INTERFACE) || is_number_listed(ConditionKind::Interface, meta.ifindex))
}
