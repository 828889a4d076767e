//! What third-party BPF programs did to a packet between two hits.
//!
//! No probe is attached to those programs. A rewrite is attributed to the programs that ran between the two hits if
//! neither netfilter nor IPVS accounts for it. A redirect is, if the packet then reached an egress with no route.

use tracer_model::{
    facts::Facts,
    record::{BpfProgram, Hook, Point},
};

use super::{
    packet::{BpfEffect, ProbeHit, tuple_before_nat},
    state::Flow,
};

/// `earlier` is the last hit in the same skb.
pub(super) fn effect_between(
    earlier: &ProbeHit,
    hit: &ProbeHit,
    flow: &Flow,
    facts: &Facts,
) -> Option<BpfEffect> {
    if hit.in_pod() || facts.comes_from_ovs(&hit.at) {
        return None;
    }
    let mut programs = programs_after(earlier, facts);
    let is_redirected = !programs.is_empty() && is_redirected(earlier, hit, facts);
    // Where a tracepoint watches an interface in place of viptrace's tc program, the egress hit comes after the
    // interface's own programs.
    if programs.is_empty() && (hit.is_egress() || hit.dropped().is_some()) {
        programs = facts.programs_at(hit.at.link, Hook::AFTER_EGRESS);
    }
    let (before, after) = (earlier.headers.tuple, hit.headers.tuple);
    let (source_by_rules, destination_by_rules) =
        if is_redirected { (false, false) } else { translation_by_rules(hit, flow, facts) };
    let effect = BpfEffect {
        has_rewritten_source: before.source() != after.source() && !source_by_rules,
        has_rewritten_destination: before.destination() != after.destination()
            && !destination_by_rules,
        is_redirected,
        programs,
    };
    Some(effect)
        .filter(|effect| !effect.programs.is_empty() && (effect.has_rewritten() || is_redirected))
}

/// The programs that run on the packet right after this hit.
fn programs_after(hit: &ProbeHit, facts: &Facts) -> Vec<BpfProgram> {
    match hit.at.point {
        Point::Ingress => facts.programs_at(hit.at.link, Hook::AFTER_INGRESS),
        Point::Egress | Point::BeforePrograms => facts.programs_at(hit.at.link, Hook::AFTER_EGRESS),
        _ => Vec::new(),
    }
}

fn is_redirected(earlier: &ProbeHit, hit: &ProbeHit, facts: &Facts) -> bool {
    let (true, Some(from), Some(to)) = (hit.is_egress(), earlier.at.link, hit.at.link) else {
        return false;
    };
    if !earlier.is_ingress() {
        // A bond or a VLAN hands a packet down to another interface too, but never to a pod's.
        return from != to && facts.is_pod_link(to) && facts.routed_link(to) != from;
    }
    let is_bridged =
        facts.bridge_of(from).is_some() && facts.routed_link(from) == facts.routed_link(to);
    hit.at.route_link.is_none() && !is_bridged && !facts.is_stacked(to)
}

/// Whether netfilter or IPVS rewrites the packet's source, and whether its destination.
fn translation_by_rules(hit: &ProbeHit, flow: &Flow, facts: &Facts) -> (bool, bool) {
    if let Some(entry) = hit.ct_entry().filter(|entry| entry.translates()) {
        let before = tuple_before_nat(entry);
        let after = if entry.is_reply { entry.original } else { entry.reply }.reversed();
        return (before.source() != after.source(), before.destination() != after.destination());
    }
    // Where conntrack's entries cannot be read, the NAT rules and IPVS's services are all that there is to go by.
    let has_rule =
        flow.nat.iter().chain(&hit.at.nat).any(|nat| nat.dnat.is_some() || nat.snat.is_some());
    let is_translated = has_rule || facts.virtual_service(flow.ends.service()).is_some();
    let may_be_either = is_translated && hit.ct_entry().is_none();
    (may_be_either, may_be_either)
}
