//! Recognises a wanted packet by the address of its skb, after a rewrite that leaves no conntrack entry.
//!
//! IPVS and third-party tc programs change the tuple in place, so the skb is all that connects the packet before with
//! the packet after. The kernel reuses an skb's address at once. So an entry counts only while the packet has the same
//! fingerprint, and has neither left the node nor just arrived.

use tracer_common::ConditionKind;

use crate::{
    budget::EventBudget,
    cache::{TrackedSkb, cache},
    filter::is_number_listed,
    maps::is_watching,
    meta::PacketMeta,
    parse::Parsed,
};

/// Records that a wanted packet is in this skb, and the interface that it is leaving by, or 0.
#[inline(always)]
pub(crate) fn track_skb(parsed: &Parsed, meta: &PacketMeta, out_ifindex: u32) {
    let tracked = cache().tracked(meta.skb);
    tracked.skb.set(meta.skb);
    tracked.fingerprint.set(parsed.fingerprint);
    tracked.in_ifindex.set(meta.in_ifindex);
    tracked.out_ifindex.set(out_ifindex);
    tracked.budget.set(meta.budget.0.into());
}

/// viptrace's egress program recorded this packet as having left, but a later egress program has rewritten it, as one
/// that masquerades does. It counts as inside the node again, so that its new tuple joins the same flow.
#[inline(always)]
pub(crate) fn track_past_egress_programs(skb: u64) {
    let tracked = cache().tracked(skb);
    if tracked.skb.get() == skb {
        tracked.out_ifindex.set(0);
    }
}

/// Whether this is a tracked packet under a new tuple. If so, it inherits the flow's budget.
#[inline(always)]
pub(crate) fn is_tracked_skb(parsed: &Parsed, meta: &mut PacketMeta) -> bool {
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

/// A packet has not left the node if it has passed no egress hook, or only that of a device such as a tunnel's.
#[inline(never)]
fn is_still_inside(tracked: &TrackedSkb, meta: &PacketMeta) -> bool {
    match tracked.out_ifindex.get() {
        0 => tracked.in_ifindex.get() == meta.in_ifindex,
        link => is_number_listed(ConditionKind::InnerLink, link),
    }
}

/// Whether an ESP packet is in the skb of a wanted packet that has yet to leave. IPsec encrypts in place.
#[inline(never)]
pub(crate) fn is_encrypted(parsed: &Parsed, meta: &PacketMeta) -> bool {
    let tracked = cache().tracked(meta.skb);
    !meta.arriving
        && tracked.skb.get() == meta.skb
        && tracked.fingerprint.get() != parsed.fingerprint
        && is_still_inside(tracked, meta)
}
