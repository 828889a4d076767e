//! Changes to the node, during the trace, that touch what traced flows use.
//!
//! A change to how the node or its peers are addressed is a finding of its own. Pods come and go all the
//! time, with their links, routes and addresses, so those changes are none. Nor is a route that refuses
//! packets: if it does harm, the flows that it hits have a finding, which then names the change.

use std::{net::IpAddr, time::Duration};

use rustc_hash::FxHashMap;
use tracer_model::{
    cluster::ClusterFact,
    facts::{Facts, RouteQuery},
    finding::{Change, FlowId, Remark, Severity, Subject},
    net::is_link_local,
    packet::Tunnel,
    record::{Address, Fact, LinkKind, Neighbour, NeighbourState, Route, RouteKind},
    time::Time,
};

use crate::{
    exchange::Exchange,
    flow::{Ends, Flow, Transit},
};

/// An address that no flow has used for this long is not in use.
const IN_USE: Duration = Duration::from_secs(120);
const MAX_ADDRESSES: usize = 4096;
/// Changes to one thing beyond this many are announced each time that their number doubles.
const ALWAYS_ANNOUNCED: u32 = 20;

struct Use {
    flow: FlowId,
    time: Time,
    /// A flow that used the address has worked.
    worked: bool,
}

/// What a fact changes.
struct Effect {
    change: Change,
    /// Changes with the same subject are counted together.
    subject: Subject,
    /// The addresses whose flows can feel it.
    touches: Vec<IpAddr>,
    /// The gravest that a finding about it can be, if it is worth one.
    severity: Option<Severity>,
}

pub struct Announcement {
    pub change: Change,
    pub count: u32,
    pub severity: Severity,
    pub flows: Vec<FlowId>,
}

#[derive(Default)]
pub struct Changes {
    used: FxHashMap<IpAddr, Use>,
    /// The last change that touched each address while it worked.
    changed: FxHashMap<IpAddr, (Time, Change)>,
    counts: FxHashMap<Subject, u32>,
}

/// Whether a fact takes away or alters something that the packets before it went by.
pub fn alters_the_node(fact: &Fact, facts: &Facts) -> bool {
    match fact {
        Fact::LinkGone(_) | Fact::AddressGone(_) | Fact::Route(_) | Fact::RouteGone(_) => true,
        Fact::TunnelPeer(_) | Fact::TunnelPeerGone(_) | Fact::PolicyRules(_) => true,
        Fact::Link(link) => {
            matches!(facts.link(link.index), Some(known) if known.up && known != link)
        }
        // Conntrack's count is a reading, and no setting.
        Fact::Setting { name, .. } => facts.setting(name).is_some() && !name.ends_with("_count"),
        Fact::VirtualService(service) => facts.virtual_service(service.address).is_some(),
        _ => false,
    }
}

fn addresses(ends: &Ends, tunnel: Option<Tunnel>) -> impl Iterator<Item = IpAddr> + use<> {
    let Ends { original, translated } = *ends;
    let if_other = |address, known| if address == known { None } else { Some(address) };
    let all = [
        Some(original.src),
        Some(translated.dst),
        if_other(translated.src, original.src),
        if_other(original.dst, translated.dst),
        tunnel.map(|tunnel| tunnel.outer.src),
        tunnel.map(|tunnel| tunnel.outer.dst),
    ];
    all.into_iter().flatten()
}

impl Changes {
    /// Learns from a packet which addresses the traced flows use.
    pub fn observe(&mut self, flow: &Flow, transit: &Transit, facts: &Facts) {
        if facts.is_group_address(flow.ends.original.dst) {
            return;
        }
        if self.used.len() >= MAX_ADDRESSES {
            self.used.retain(|_, used| used.worked && transit.time.since(used.time) < IN_USE);
            if self.used.len() >= MAX_ADDRESSES / 2 {
                self.used.clear();
            }
        }
        // A flow that expects no answer works when its packets get through.
        let works =
            flow.progress.answered || (flow.progress.open_exchanges == 0 && transit.arrived());
        for address in addresses(&flow.ends, transit.tunnel) {
            let used = self.used.entry(address).or_insert(Use {
                flow: flow.id,
                time: transit.time,
                worked: false,
            });
            *used = Use { flow: flow.id, time: transit.time, worked: used.worked || works };
        }
    }

    /// An exchange has worked, so the changes from before it are not to blame for what follows.
    pub fn forget(&mut self, ends: &Ends, time: Time) {
        let backend = ends.translated.dst;
        if matches!(self.changed.get(&backend), Some((changed_at, _)) if *changed_at < time) {
            self.changed.remove(&backend);
        }
    }

    /// The latest change that came before an exchange on a way that had worked.
    pub fn blame(&self, exchange: &Exchange) -> Option<Remark> {
        let failed_at = exchange.witness().time;
        let changes = addresses(&exchange.ends, exchange.witness().tunnel)
            .filter_map(|it| self.changed.get(&it));
        let recent =
            changes.filter(|(time, _)| *time <= failed_at && failed_at.since(*time) < IN_USE);
        Some(Remark::WorkedUntil(recent.max_by_key(|(time, _)| *time)?.1.clone()))
    }

    /// Call it before the fact is applied.
    pub fn note(&mut self, time: Time, fact: &Fact, facts: &Facts) -> Option<Announcement> {
        let Effect { change, subject, touches, severity } = self.effect(fact, facts)?;
        if self.changed.len() + self.counts.len() >= MAX_ADDRESSES {
            self.changed.clear();
            self.counts.clear();
        }
        // The API server's word on a node counts whether or not a traced flow goes there.
        let mut disrupts = matches!(change, Change::InternalIp { .. });
        let mut flows = Vec::new();
        for address in touches {
            let Some(used) = self.used.get(&address).filter(|it| time.since(it.time) < IN_USE)
            else {
                continue;
            };
            flows.push(used.flow);
            if used.worked {
                disrupts = true;
                self.changed.insert(address, (time, change.clone()));
            }
        }
        if flows.is_empty() && !disrupts {
            return None;
        }
        flows.sort();
        flows.dedup();
        let severity = severity?.min(if disrupts { Severity::Warning } else { Severity::Info });
        let count = self.counts.entry(subject).or_default();
        *count = count.saturating_add(1);
        if *count > ALWAYS_ANNOUNCED && !count.is_power_of_two() {
            return None;
        }
        Some(Announcement { change, count: *count, severity, flows })
    }

    fn effect(&self, fact: &Fact, facts: &Facts) -> Option<Effect> {
        let warning = |change, subject, touches| Effect {
            change,
            subject,
            touches,
            severity: Some(Severity::Warning),
        };
        match fact {
            Fact::Address(own) => address_effect(own, false, facts),
            Fact::AddressGone(own) => address_effect(own, true, facts),
            Fact::Route(route) => self.route_effect(route, false, facts),
            Fact::RouteGone(route) => self.route_effect(route, true, facts),
            Fact::Neighbour(neighbour) => self.neighbour_effect(neighbour, facts),
            Fact::TunnelPeer(peer) | Fact::TunnelPeerGone(peer) => {
                let before = facts.tunnel_peer(peer.link, peer.mac)?;
                let after = match fact {
                    Fact::TunnelPeerGone(_) if before == peer.remote => None,
                    Fact::TunnelPeer(_) if before != peer.remote => Some(peer.remote),
                    _ => return None,
                };
                let link = facts.link_name(peer.link).into_owned();
                let change = Change::TunnelPeer { link, mac: peer.mac, before, after };
                Some(warning(change, Subject::Mac(peer.mac), vec![before, peer.remote]))
            }
            Fact::Link(link) => {
                let LinkKind::Vxlan { local: Some(before), .. } = facts.link(link.index)?.kind
                else {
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
                Some(warning(
                    change,
                    Subject::Name(node.name.clone()),
                    [&before[..], after].concat(),
                ))
            }
            _ => None,
        }
    }

    fn route_effect(&self, route: &Route, is_gone: bool, facts: &Facts) -> Option<Effect> {
        let in_force = |to| facts.route(RouteQuery::to(to)).route;
        let is_touched = |to: &IpAddr| match in_force(*to) {
            Some(old) if is_gone => old == route,
            Some(old) => {
                old != route
                    && (old.to.prefix_len(), route.metric) <= (route.to.prefix_len(), old.metric)
            }
            None => !is_gone,
        };
        let covered =
            self.used.keys().copied().filter(|to| route.to.contains(to) && !facts.is_local(*to));
        let touches: Vec<_> = covered.filter(is_touched).collect();
        let before = in_force(*touches.iter().min()?);
        let is_a_pods = matches!(route.link, Some(link) if facts.is_pod_link(link) || facts.link(link).is_none());
        let severity = match before {
            _ if route.kind != RouteKind::Unicast || is_a_pods => None,
            // A new source address breaks the flows that the old one masqueraded.
            Some(old) if old.to == route.to && old.source != route.source => {
                Some(Severity::Warning)
            }
            _ => Some(Severity::Info),
        };
        let change = Change::Route {
            before: before.map(|old| facts.named_route(old)),
            after: if is_gone { None } else { Some(facts.named_route(route)) },
        };
        Some(Effect { change, subject: Subject::Network(Some(route.to)), touches, severity })
    }

    fn neighbour_effect(&self, neighbour: &Neighbour, facts: &Facts) -> Option<Effect> {
        let Neighbour { link, address, state: NeighbourState::Resolved(after) } = *neighbour else {
            return None;
        };
        let NeighbourState::Resolved(before) = facts.neighbour(link, address)? else { return None };
        if before == after {
            return None;
        }
        let is_behind = |to: &IpAddr| facts.route(RouteQuery::to(*to)).next_hop(*to) == address;
        let is_a_pod = facts.pod_networks(address).contains(address)
            && !facts.link_is(Some(link), LinkKind::is_tunnel);
        Some(Effect {
            change: Change::Neighbour {
                link: facts.link_name(link).into_owned(),
                address,
                before,
                after,
            },
            subject: Subject::Address(address),
            touches: self.used.keys().copied().filter(is_behind).collect(),
            severity: if is_a_pod { None } else { Some(Severity::Info) },
        })
    }
}

/// Only an address that others know the node by counts. That leaves out those that are link-local, on a
/// pod's link or on a dummy link, and those that another link has too.
fn address_effect(own: &Address, is_gone: bool, facts: &Facts) -> Option<Effect> {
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
    Some(Effect {
        change,
        subject: Subject::Link(Some(own.link)),
        touches: vec![address],
        severity: Some(severity),
    })
}
