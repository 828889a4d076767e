//! Why a packet went the way that it did. None of this is named as a cause.

use tracer_model::{
    facts::RouteLookup,
    finding::{Cause, Remark, WayChoice},
    record::LinkKind,
};

use super::case::Case;
use crate::candidate::Candidate;

pub(super) fn of(case: &Case, candidate: &Candidate) -> Vec<Remark> {
    let mut remarks = Vec::new();
    let tells_the_way =
        matches!(candidate.cause, Cause::PodRouteDiverted { .. } | Cause::RuleShadowed { .. });
    if !candidate.support.is_seen() && !tells_the_way {
        remarks.extend(way(case).map(|way| Remark::Way(Box::new(way))));
    }
    if case.found_nobody() && !matches!(candidate.cause, Cause::EntryStale { .. }) {
        let shadowed = case.flow.nat.as_ref().and_then(|nat| nat.shadowed.clone());
        remarks.extend(shadowed.map(|shadowed| Remark::Shadowed(Box::new(shadowed))));
    }
    remarks.extend(other_tunnel_end(case));
    remarks
}

/// A node with two addresses can be called at one and answer from the other.
fn other_tunnel_end(case: &Case) -> Option<Remark> {
    let sent_to = case.exchange.sent.tunnel?.outer.dst;
    let came_from = case.packet().came_in.filter(|_| case.node_drop().is_some())?.outer.src;
    let is_answer = case.packet().direction != case.exchange.sent.direction;
    if !is_answer || came_from == sent_to {
        return None;
    }
    let [sent_to, came_from] = [sent_to, came_from].map(|it| case.facts.named_node(it));
    Some(Remark::OtherTunnelEnd { sent_to, came_from })
}

/// `None` if all is the plain default.
fn way(case: &Case) -> Option<WayChoice> {
    let (facts, to) = (case.facts, case.wire().dst);
    if case.receiver_is_alive() || case.packet().switched {
        return None;
    }
    case.routed_out_by()?;
    let taken = case.route();
    let link = taken.link()?;
    let goes_another_way = |other: &RouteLookup| {
        (other.link(), other.next_hop(to)) != (Some(link), taken.next_hop(to))
    };
    let shadowed = match taken.rule {
        Some(_) => facts.lookups(case.route_query(to)).nth(1).filter(goes_another_way),
        // Several default routes are the rule on a machine with several links.
        None if taken.is_default() => None,
        None => facts
            .runner_up(taken.route?)
            .map(|route| RouteLookup { rule: None, route: Some(route) }),
    };
    // A CNI's agent writes all of a tunnel's entries, and some agents those of their pods.
    let is_agents = facts.link_is(Some(link), LinkKind::is_tunnel) || facts.is_pod_link(link);
    let entry = facts
        .neighbour_entry(link, taken.next_hop(to))
        .filter(|entry| entry.is_permanent && !is_agents);
    let way = WayChoice {
        route: if taken.rule.is_some() || shadowed.is_some() {
            Some(facts.named_lookup(taken))
        } else {
            None
        },
        mark: taken.rule.and_then(|rule| rule.mark).map(|_| case.packet().mark),
        shadowed: shadowed.map(|lookup| facts.named_lookup(lookup)),
        neighbour: entry.and_then(|entry| facts.named_neighbour(entry)),
    };
    Some(way).filter(|way| *way != WayChoice::default())
}
