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

use tracer_common::{EventHeader, FlowKey, FlowWord, ProbeConfig, Tuple};

use crate::{
    budget::{EventBudget, Trigger, admit},
    cache::cache,
    except,
    expected::{is_expected, is_for_new_client, record_client},
    filter::matches,
    flows::{FlowSlot, add_tuple, lookup},
    kernel::{hide_from_verifier, now},
    maps::{config, is_watching},
    meta::PacketMeta,
    parse::{FragmentKind, Parsed},
    ring::{EventPriority, emit_sampling_end},
    skb_tracking::{is_encrypted, is_tracked_skb},
};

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
