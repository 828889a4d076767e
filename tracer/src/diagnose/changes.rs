//! Changes to the node, during the trace, that touch what traced flows use.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use rustc_hash::FxHashMap;
use tracer_model::{
    cluster::ClusterFact,
    facts::{Facts, RouteQuery},
    record::{Fact, LinkKind, NeighbourState, Route},
    time::Time,
};

use super::{Code, Finding, Severity, case::Case, finding::list};
use crate::flow::{Direction, Flow, FlowId, Trip};

/// An address that no flow has used for this long is not in use.
const IN_USE: Duration = Duration::from_secs(120);
const MAX_ADDRESSES: usize = 4096;
/// Changes to one thing beyond this many are counted with the last.
const MAX_ANNOUNCED: u32 = 20;

struct Use {
    flow: FlowId,
    time: Time,
    /// A flow that used it had been answered.
    worked: bool,
}

/// A change, and the addresses whose flows it touches.
struct Change {
    subject: String,
    text: String,
    touches: Vec<IpAddr>,
    /// It takes away what working flows rely on, rather than adding to it.
    disrupts: bool,
}

#[derive(Default)]
pub(super) struct Usage {
    used: FxHashMap<IpAddr, Use>,
    /// The last change that touched each address while it worked.
    changed: FxHashMap<IpAddr, (Time, String)>,
    counts: BTreeMap<String, u32>,
}

/// Whether a fact takes away or moves something that the packets before it went by.
pub fn may_touch_flows(fact: &Fact) -> bool {
    use Fact::*;
    matches!(
        fact,
        LinkGone(_) | AddressGone(_) | Route(_) | RouteGone(_) | TunnelPeer(_) | TunnelPeerGone(_)
    )
}

fn addresses(flow: &Flow, trip: &Trip) -> impl Iterator<Item = IpAddr> + use<> {
    let outer = trip.tunnel.into_iter().flat_map(|tunnel| [tunnel.outer.src, tunnel.outer.dst]);
    let (original, translated) = (flow.original, flow.translated);
    [original.src, translated.dst]
        .into_iter()
        .chain((translated.src != original.src).then_some(translated.src))
        .chain((translated.dst != original.dst).then_some(original.dst))
        .chain(outer)
}

impl Usage {
    pub fn observe(&mut self, flow: &Flow, trip: &Trip) {
        if self.used.len() >= MAX_ADDRESSES {
            self.used.retain(|_, used| used.worked && trip.time.since(used.time) < IN_USE);
            if self.used.len() >= MAX_ADDRESSES / 2 {
                self.used.clear();
            }
        }
        // A flow that expects no answer works when its packets get through.
        let asks = flow.progress.wait(Direction::Original).is_some();
        let works = flow.progress.answered || (!asks && trip.arrived());
        for address in addresses(flow, trip) {
            let used = self.used.entry(address).or_insert(Use {
                flow: flow.id,
                time: trip.time,
                worked: false,
            });
            (used.flow, used.time, used.worked) = (flow.id, trip.time, used.worked || works);
        }
    }

    pub fn change(&mut self, time: Time, fact: &Fact, facts: &Facts) -> Option<Finding> {
        let change = self.describe(fact, facts)?;
        let touched = || {
            let used = change
                .touches
                .iter()
                .filter_map(|address| Some((*address, self.used.get(address)?)));
            used.filter(|(_, used)| time.since(used.time) < IN_USE)
        };
        let of_cluster = matches!(fact, Fact::Cluster(_));
        let mut flows: Vec<_> = touched().map(|(_, used)| used.flow).collect();
        if flows.is_empty() && !of_cluster {
            return None;
        }
        flows.sort();
        flows.dedup();
        let working: Vec<_> =
            touched().filter(|(_, used)| used.worked).map(|(address, _)| address).collect();
        if self.changed.len() + self.counts.len() >= MAX_ADDRESSES {
            self.changed.clear();
            self.counts.clear();
        }
        self.changed.extend(working.iter().map(|&address| (address, (time, change.text.clone()))));
        let count = self.counts.entry(change.subject.clone()).or_default();
        *count += 1;
        let cause = format!("{} {}", change.subject, (*count).min(MAX_ANNOUNCED));
        let mut finding = Finding::new(Code::NodeAddressChanged, cause, change.text)
            .seen(format!("at {:.3}", time.timestamp()))
            .seen((!flows.is_empty()).then(|| "traced flows use it".to_owned()))
            .also((*count > 1).then(|| format!("{} has changed {count} times during this trace", change.subject)))
            .fix(
                "if this was not meant, find what changes it (DHCP, a cloud controller, the CNI's address \
                 detection), and pin the node's address with the kubelet's --node-ip",
            );
        let warns = change.disrupts && (of_cluster || !working.is_empty());
        finding.severity = if warns { Severity::Warning } else { Severity::Info };
        finding.flows = flows;
        Some(finding)
    }

    /// Puts a change first if it came before the silence of a way that had worked.
    pub fn blame_change(&self, mut finding: Finding, case: &Case) -> Finding {
        finding.service = Some(case.flow.service());
        let changes =
            addresses(case.flow, case.trip).filter_map(|address| self.changed.get(&address));
        let recent =
            changes.filter(|(time, _)| *time <= case.since && case.since.since(*time) < IN_USE);
        let Some((_, change)) = recent.max() else { return finding };
        finding.also(format!("this worked until {change}"))
    }

    fn describe(&self, fact: &Fact, facts: &Facts) -> Option<Change> {
        let change = |subject, text, touches: &[IpAddr], disrupts| {
            Some(Change { subject, text, touches: touches.to_vec(), disrupts })
        };
        match fact {
            Fact::Address(own) | Fact::AddressGone(own) => {
                let (address, link) = (own.net.addr(), facts.link_name(own.link));
                let gone = matches!(fact, Fact::AddressGone(_));
                let verb = if gone { "removed from" } else { "added to" };
                let text = format!("the node's address {address} was {verb} {link}");
                change(format!("the address of {link}"), text, &[address], gone)
            }
            Fact::Route(route) => self.route_change(route, false, facts),
            Fact::RouteGone(route) => self.route_change(route, true, facts),
            Fact::TunnelPeer(peer) | Fact::TunnelPeerGone(peer) => {
                let (old, link) =
                    (facts.tunnel_peer(peer.link, peer.mac), facts.link_name(peer.link));
                let subject = format!("the tunnel peer {} on {link}", peer.mac);
                match (fact, old) {
                    (Fact::TunnelPeerGone(_), Some(old)) if old == peer.remote => change(
                        subject.clone(),
                        format!("{subject} at {old} was removed"),
                        &[old],
                        true,
                    ),
                    (Fact::TunnelPeer(_), Some(old)) if old != peer.remote => {
                        let text = format!("{subject} moved from {old} to {}", peer.remote);
                        change(subject, text, &[old, peer.remote], true)
                    }
                    _ => None,
                }
            }
            Fact::Link(link) => match (&facts.link(link.index)?.kind, &link.kind) {
                (
                    LinkKind::Vxlan { local: Some(old), .. },
                    LinkKind::Vxlan { local: Some(new), .. },
                ) if old != new => {
                    let subject = format!("the local end of {}", link.name);
                    change(
                        subject.clone(),
                        format!("{subject} moved from {old} to {new}"),
                        &[*old, *new],
                        true,
                    )
                }
                _ => None,
            },
            Fact::Neighbour(neighbour) => {
                let known = facts.neighbour(neighbour.link, neighbour.address)?;
                let (NeighbourState::Resolved(old), NeighbourState::Resolved(new)) =
                    (known, neighbour.state)
                else {
                    return None;
                };
                let subject = format!(
                    "the neighbour {} on {}",
                    neighbour.address,
                    facts.link_name(neighbour.link)
                );
                let behind = self.used.keys().copied().filter(|&to| {
                    facts.route(RouteQuery::to(to)).next_hop(to) == neighbour.address
                });
                let touches: Vec<_> = behind.filter(|_| old != new).collect();
                change(
                    subject.clone(),
                    format!("{subject} moved from {old} to {new}"),
                    &touches,
                    false,
                )
            }
            Fact::Cluster(ClusterFact::Node(node)) => {
                let old = &facts.cluster.node(&node.name)?.internal_ips;
                if *old == node.internal_ips || old.is_empty() {
                    return None;
                }
                let subject = format!("the InternalIP of node {}", node.name);
                let text =
                    format!("{subject} changed from {} to {}", list(old), list(&node.internal_ips));
                change(subject, text, &[&old[..], &node.internal_ips].concat(), true)
            }
            _ => None,
        }
    }

    fn route_change(&self, route: &Route, gone: bool, facts: &Facts) -> Option<Change> {
        let in_force = |to| facts.route(RouteQuery::to(to)).route;
        let takes_over = |old: &Route| {
            old != route
                && (old.to.prefix_len(), route.metric) <= (route.to.prefix_len(), old.metric)
        };
        let covered =
            self.used.keys().copied().filter(|to| route.to.contains(to) && !facts.is_local(*to));
        let mut touches: Vec<_> = covered
            .filter(|&to| {
                if gone { in_force(to) == Some(route) } else { in_force(to).is_none_or(takes_over) }
            })
            .collect();
        touches.sort();
        let (subject, new) = (format!("the route to {}", route.to), facts.route_text(route));
        let old = in_force(*touches.first()?).filter(|_| !gone);
        let text = match old {
            _ if gone => format!("the route \"{new}\" was removed"),
            Some(old) => {
                format!("the route \"{new}\" took the place of \"{}\"", facts.route_text(old))
            }
            None => format!("the route \"{new}\" was added"),
        };
        // A new source address breaks the flows that the old one masqueraded.
        let disrupts = old.is_some_and(|old| old.to == route.to && old.source != route.source);
        Some(Change { subject, text, touches, disrupts })
    }
}
