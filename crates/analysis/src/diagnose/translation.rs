//! Replies that reached the client without being translated back.

use tracer_model::{
    finding::{Bypass, Cause},
    named::{NamedLink, Sysctl},
    net::{Direction, Proto},
    record::{BpfProgram, Hook, LinkKind, Tracking},
};

use super::case::Case;
use super::conntrack::BE_LIBERAL;
use crate::candidate::{Candidate, PathStage, Support};
use crate::flow::Hop;

pub(super) fn stray_reply(case: &Case) -> Option<Candidate> {
    let stray = case.symptoms()?.stray.as_ref()?;
    let bridge = if stray.is_bridged { case.facts.bridge_of(stray.in_link?) } else { None };
    let sysctl = bridge_nf_sysctl(case, stray);
    // A reply with no entry either met conntrack and was found invalid, or never met it. On a bridge it
    // met conntrack if earlier replies did and the bridge still calls iptables.
    let has_worked = case.flow.progress.has_passed[Direction::Reply as usize];
    let met_conntrack =
        stray.ct_invalid.is_some() || bridge.is_none() || (has_worked && sysctl.is_none());
    let ends = case.ends();
    let keeps_program_snat =
        case.flow.has_program_snat && stray.tuple.destination() == ends.translated.source();
    let bypass = match (stray.tracking, bridge) {
        _ if ![ends.translated.dst, ends.original.dst].contains(&stray.tuple.src)
            && stray.tuple.proto == Proto::UDP
            && stray.sender(case.facts).is_some() =>
        {
            Bypass::OtherSource
        }
        _ if stray.tuple == ends.original.reversed() => Bypass::NoReceiveHook,
        _ if case.flow.translation.is_some() || keeps_program_snat => {
            Bypass::Programs(programs_on_path(case, stray))
        }
        (Tracking::None, _) if stray.is_steered_by_ovs && stray.ct_invalid.is_none() => Bypass::Ovs,
        (Tracking::None, _) if met_conntrack => return Some(invalid_reply(case, stray)),
        (Tracking::Untracked, _) => Bypass::Untracked,
        (_, Some(bridge)) => Bypass::Bridge { name: bridge.name.clone(), sysctl },
        (_, None) => Bypass::OtherEntry,
    };
    let client_reset = case.flow.progress.closed;
    let cause = Cause::ReplyNotTranslated { reply: stray.tuple, bypass, client_reset };
    Some(Candidate::new(cause, PathStage::Translation, Support::Observed))
}

fn programs_on_path(case: &Case, reply: &Hop) -> Vec<(NamedLink, BpfProgram)> {
    let mut found = Vec::new();
    for (link, hooks) in
        [(reply.in_link, Hook::AFTER_INGRESS), (reply.out_link, Hook::AFTER_EGRESS)]
    {
        let programs = case.facts.programs_at(link, hooks).into_iter();
        found.extend(programs.filter_map(|program| Some((case.named_link(link)?, program))));
    }
    found
}

/// Conntrack saw the reply and gave it no entry, so NAT passed it by.
fn invalid_reply(case: &Case, stray: &Hop) -> Candidate {
    let cause = Cause::InvalidReply {
        reply: stray.tuple,
        expected: case.ends().original.reversed(),
        ct_invalid: stray.ct_invalid.clone(),
        liberal: case.facts.named_sysctl(BE_LIBERAL),
    };
    Candidate::new(cause, PathStage::Translation, Support::observed_if(stray.ct_invalid.is_some()))
}

/// The sysctl that keeps the reply's bridge from passing its traffic to iptables.
fn bridge_nf_sysctl(case: &Case, stray: &Hop) -> Option<Sysctl> {
    let bridge = case.facts.bridge_of(stray.in_link?)?;
    let LinkKind::Bridge { calls_iptables, calls_ip6tables } = bridge.kind else { return None };
    let (sysctl, own_option) = match stray.tuple.src.is_ipv6() {
        true => ("net.bridge.bridge-nf-call-ip6tables", calls_ip6tables),
        false => ("net.bridge.bridge-nf-call-iptables", calls_iptables),
    };
    // The bridge's own option does nothing without the module that has the sysctl.
    let is_off = case.facts.number(sysctl).is_none_or(|value| value == 0 && !own_option);
    is_off.then(|| case.facts.named_sysctl(sysctl))
}
