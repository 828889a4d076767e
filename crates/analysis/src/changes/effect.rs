//! What a new fact changes, and whose flows can feel it.

use std::net::IpAddr;
use tracer_model::{
    cluster::ClusterFact,
    facts::{Facts, RouteQuery},
    finding::{Change, Severity, Subject},
    net::is_link_local,
    record::{Address, Fact, LinkKind, Neighbour, NeighbourState, Route, RouteKind},
};

/// What a fact changes.
pub(super) struct ChangeEffect {
    pub change: Change,
    /// Changes with the same subject are counted together.
    pub subject: Subject,
    /// The addresses whose flows can feel it.
    pub touches: Vec<IpAddr>,
    /// The gravest that a finding about it can be, if it is worth one.
    pub severity: Option<Severity>,
}

/// `used` has the addresses that traced flows use.
pub(super) fn of(
    fact: &Fact,
    used: impl Iterator<Item = IpAddr>,
    facts: &Facts,
) -> Option<ChangeEffect> {
    let severity = Some(Severity::Warning);
    let warning = |change, subject, touches| ChangeEffect { change, subject, touches, severity };
    match fact {
        Fact::Address(own) => address_effect(own, false, facts),
        Fact::AddressGone(own) => address_effect(own, true, facts),
        Fact::Route(route) => route_effect(route, false, used, facts),
        Fact::RouteGone(route) => route_effect(route, true, used, facts),
        Fact::Neighbour(neighbour) => neighbour_effect(neighbour, used, facts),
        Fact::FdbEntry(peer) | Fact::FdbEntryGone(peer) => {
            let before = facts.fdb_entry(peer.link, peer.mac)?;
            let after = match fact {
                Fact::FdbEntryGone(_) if before == peer.remote => None,
                Fact::FdbEntry(_) if before != peer.remote => Some(peer.remote),
                _ => return None,
            };
            let link = facts.link_name(peer.link).into_owned();
            let change = Change::FdbEntry { link, mac: peer.mac, before, after };
            Some(warning(change, Subject::Mac(peer.mac), vec![before, peer.remote]))
        }
        Fact::Link(link) => {
            let LinkKind::Vxlan { local: Some(before), .. } = facts.link(link.index)?.kind else {
                return None;
            };
            let LinkKind::Vxlan { local: Some(after), .. } = link.kind else { return None };
            let change = Change::TunnelSource { link: link.name.clone(), before, after };
            (before != after)
                .then(|| warning(change, Subject::Link(Some(link.index)), vec![before, after]))
        }
        Fact::Cluster(ClusterFact::Node(node)) => {
            let (before, after) =
                (&facts.cluster.node(&node.name)?.internal_ips, &node.internal_ips);
            if before == after || before.is_empty() {
                return None;
            }
            let change = Change::InternalIp {
                node: node.name.clone(),
                before: before.clone(),
                after: after.clone(),
            };
            Some(warning(change, Subject::Name(node.name.clone()), [&before[..], after].concat()))
        }
        _ => None,
    }
}

fn route_effect(
    route: &Route,
    is_gone: bool,
    used: impl Iterator<Item = IpAddr>,
    facts: &Facts,
) -> Option<ChangeEffect> {
    let in_force = |to| facts.route(RouteQuery::to(to)).route;
    let is_touched = |to: &IpAddr| match in_force(*to) {
        Some(old) if is_gone => old == route,
        Some(old) => {
            old != route
                && (old.to.prefix_len(), route.metric) <= (route.to.prefix_len(), old.metric)
        }
        None => !is_gone,
    };
    let covered = used.filter(|to| route.to.contains(to) && !facts.is_local(*to));
    let touches: Vec<_> = covered.filter(is_touched).collect();
    let before = in_force(*touches.iter().min()?);
    let is_a_pods =
        matches!(route.link, Some(link) if facts.is_pod_link(link) || facts.link(link).is_none());
    let severity = match before {
        _ if route.kind != RouteKind::Unicast || is_a_pods => None,
        // A new source address breaks the flows that the old one masqueraded.
        Some(old) if old.to == route.to && old.source != route.source => Some(Severity::Warning),
        _ => Some(Severity::Info),
    };
    let change = Change::Route {
        before: before.map(|old| facts.named_route(old).into()),
        after: if is_gone { None } else { Some(facts.named_route(route).into()) },
    };
    Some(ChangeEffect { change, subject: Subject::Network(Some(route.to)), touches, severity })
}

fn neighbour_effect(
    neighbour: &Neighbour,
    used: impl Iterator<Item = IpAddr>,
    facts: &Facts,
) -> Option<ChangeEffect> {
    let Neighbour { link, address, state: NeighbourState::Resolved(after), .. } = *neighbour else {
        return None;
    };
    let NeighbourState::Resolved(before) = facts.neighbour(link, address)? else { return None };
    if before == after {
        return None;
    }
    let is_behind = |to: &IpAddr| facts.route(RouteQuery::to(*to)).next_hop(*to) == address;
    let is_a_pod = facts.pod_networks(address).contains(address)
        && !facts.link_is(Some(link), LinkKind::is_tunnel);
    let link = facts.link_name(link).into_owned();
    Some(ChangeEffect {
        change: Change::Neighbour { link, address, before, after },
        subject: Subject::Address(address),
        touches: used.filter(is_behind).collect(),
        severity: if is_a_pod { None } else { Some(Severity::Info) },
    })
}

/// Only an address that others know the node by counts. That leaves out those that are link-local, on a
/// pod's interface or on a dummy interface, and those that another interface has too.
fn address_effect(own: &Address, is_gone: bool, facts: &Facts) -> Option<ChangeEffect> {
    let (address, link) = (own.net.addr(), facts.link(own.link)?);
    let is_elsewhere_too = facts.addresses_like(address).iter().any(|other| other != own);
    if is_link_local(address)
        || facts.is_pod_link(own.link)
        || link.kind == LinkKind::Dummy
        || is_elsewhere_too
    {
        return None;
    }
    let link = link.name.clone();
    let (change, severity) = match is_gone {
        true => (Change::AddressRemoved { address, link }, Severity::Warning),
        false => (Change::AddressAdded { address, link }, Severity::Info),
    };
    let subject = Subject::Link(Some(own.link));
    Some(ChangeEffect { change, subject, touches: vec![address], severity: Some(severity) })
}
