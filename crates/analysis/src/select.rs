//! Picks the observations that a filter wants, as the probes do: from a flow's first match on, by every
//! tuple that it is then seen with, on any node.

use std::{collections::BTreeSet, net::IpAddr};

use tracer_model::{
    bounded_map::BoundedMap,
    cluster::{Group, Members, ResolvedTargets, Selector, Target, Unresolved},
    facts::Facts,
    filter::{Filter, Host, Ports},
    net::{Endpoint, IfIndex, Tuple},
    packet::{Fragment, Headers, NeighbourMessage},
    record::{Call, CtEntry, Fact, LinkKind, Observation, Point, SkbId, Start, Tracking},
};

use crate::wire::WireHash;

#[derive(Default)]
pub(crate) struct FollowedFlows {
    flows: BoundedMap<Tuple, (), 65_536>,
    left_out: BoundedMap<Tuple, (), 32_768>,
    /// Datagrams whose first fragment was wanted.
    fragments: BoundedMap<(IpAddr, IpAddr, u32), (), 4096>,
}

#[derive(Default)]
pub(crate) struct Selection {
    filter: Filter,
    takes_all: bool,
    /// The targets, and the names that other options were given.
    subjects: Vec<Target>,
    /// What they stand for, and whether a fact may have changed that.
    resolved_targets: ResolvedTargets,
    is_outdated: bool,
    /// For each of them: whether it has ever had a meaning, or else why not.
    resolved: Vec<Option<Result<(), Unresolved>>>,
    link_names: BTreeSet<String>,
    /// The wanted packet in each skb, for a rewrite that leaves no conntrack entry.
    carried: BoundedMap<SkbId, WireHash, 4096>,
}

impl Selection {
    pub(crate) fn new(filter: &Filter) -> Self {
        let subjects = filter.subjects();
        Self {
            filter: filter.clone(),
            takes_all: !filter.selects_flows(),
            resolved: vec![None; subjects.len()],
            subjects,
            is_outdated: true,
            ..Self::default()
        }
    }

    /// The probes have applied the live trace's own filter already, and knew more of its names.
    pub(crate) fn start(&mut self, start: &Start) {
        let own = Filter { drops: self.filter.drops, ..start.filter.clone().unwrap_or_default() };
        self.takes_all |= own == self.filter;
    }

    pub(crate) fn note(&mut self, fact: &Fact, facts: &Facts) {
        match fact {
            Fact::Connections(_) => self.resolve(facts),
            Fact::Cluster(_) => self.is_outdated = true,
            Fact::Link(link)
                if self.filter.interfaces().next().is_some() && self.link_names.len() < 4096 =>
            {
                self.link_names.insert(link.name.clone());
            }
            _ => {}
        }
    }

    fn resolve(&mut self, facts: &Facts) {
        if !std::mem::take(&mut self.is_outdated) {
            return;
        }
        self.resolved_targets.0.clear();
        for (target, resolved) in self.subjects.iter().zip(&mut self.resolved) {
            let found = facts.cluster.select_traffic(target);
            let outcome = found.map(|it| drop(self.resolved_targets.0.insert(target.clone(), it)));
            if *resolved != Some(Ok(())) {
                *resolved = Some(outcome);
            }
        }
    }

    pub(crate) fn wants(
        &mut self,
        observation: &Observation,
        facts: &Facts,
        followed: &mut FollowedFlows,
    ) -> bool {
        let Observation { context: at, headers, .. } = observation;
        if !self.filter.selects_flows() {
            return true;
        }
        let datagram = (headers.tuple.src, headers.tuple.dst, headers.id);
        let entry = match &at.tracking {
            Tracking::Entry(entry) | Tracking::Ovs { entry, .. } if !headers.is_of_tunnel() => {
                Some(entry)
            }
            _ => None,
        };
        // An ESP packet's own flow is everybody's.
        if at.esp.is_some() && at.point != Point::Ingress {
            return self.takes_all || self.carried.peek(&at.skb).is_some();
        }
        let ends = entry.into_iter().flat_map(|entry| [entry.original, entry.reply.reversed()]);
        let tuples = || ends.clone().chain([headers.flow()]);
        let hash = WireHash::of(&Headers { tuple: blank(headers.tuple), ..*headers });
        let is_followed = self.takes_all
            || tuples().any(|tuple| followed.flows.peek(&tuple.either_direction()).is_some())
            || (headers.fragment.is_later() && followed.fragments.peek(&datagram).is_some())
            || self.carried.peek(&at.skb) == Some(&hash)
                && at.in_link.is_some()
                && !is_arrival(observation, facts);
        self.resolve(facts);
        let is_wanted = is_followed
            || (!self.is_left_out(headers.flow(), entry, followed)
                && self.passes(observation)
                && (self.meets(headers, at.link, facts)
                    || ends.clone().any(|tuple| self.matches(tuple, at.link, facts))));
        if !is_wanted {
            self.carried.remove(&at.skb);
        } else {
            tuples().for_each(|tuple| followed.flows.insert(tuple.either_direction(), ()));
            self.carried.insert(at.skb, hash);
            if headers.fragment == Fragment::First {
                followed.fragments.insert(datagram, ());
            }
        }
        is_wanted
    }

    /// Whether the filter names one of an ARP or NDP packet's addresses, on whatever port.
    pub(crate) fn wants_neighbour(&mut self, message: &NeighbourMessage, facts: &Facts) -> bool {
        self.resolve(facts);
        let Filter { targets, only, expression, .. } = &self.filter;
        let is_traced = |address| {
            let mut selectors = targets.iter().flat_map(|target| self.resolved_targets.of(target));
            match targets[..] {
                [] => self.is_among(address, &only.src) || self.is_among(address, &only.dst),
                _ => selectors.any(|it| has_address(it, address, facts)),
            }
        };
        self.takes_all
            || (expression.is_none() && (is_traced(message.sender) || is_traced(message.target)))
    }

    /// Whether the filter takes a connection that is known only from its socket.
    pub(crate) fn wants_connection(&self, request: Tuple, facts: &Facts) -> bool {
        self.takes_all
            || (self.filter.expression.is_none()
                && !self.excepts(request)
                && self.matches(request, None, facts))
    }

    /// Whether the filter takes every call to a service, or to its backend, whoever makes it.
    pub(crate) fn wants_calls_to(&mut self, ends: [Endpoint; 2], facts: &Facts) -> bool {
        self.resolve(facts);
        let from_nowhere = |to: Endpoint| Tuple {
            proto: to.proto,
            src: IpAddr::from([0; 4]),
            sport: 0,
            dst: to.address,
            dport: to.port,
        };
        let tuples = ends.map(from_nowhere);
        self.filter.expression.is_none()
            && !self.excepts(tuples[0])
            && tuples.into_iter().any(|tuple| self.matches(tuple, None, facts))
    }

    /// Has a call's packets wanted, if a cgroup BPF program translated the address that meets the filter.
    pub(crate) fn note_call(
        &mut self,
        call: &Call,
        first: &Observation,
        facts: &Facts,
        followed: &mut FollowedFlows,
    ) {
        self.resolve(facts);
        let is_eligible = self.filter.expression.is_none() && !self.excepts(call.tuple);
        if call.hook.is_some()
            && is_eligible
            && self.matches(call.asked(), first.context.link, facts)
        {
            followed.flows.insert(first.headers.flow().either_direction(), ());
        }
    }

    /// Whether the packet, or the one in its tunnel, matches the pcap expression.
    fn passes(&self, Observation { context, bytes, headers }: &Observation) -> bool {
        let Some(expression) = &self.filter.expression else { return true };
        let overhead = headers.tunnel.map_or(0, |tunnel| u32::from(tunnel.overhead));
        let inner = context.inner_at.and_then(|at| bytes.get(at.into()..));
        expression.matches(bytes, headers.length.saturating_add(overhead))
            || matches!(inner, Some(inner) if expression.matches(inner, headers.length))
    }

    /// A flow is judged as its client sent it. Without an entry, the client is the end with the higher port.
    fn is_left_out(
        &self,
        tuple: Tuple,
        entry: Option<&CtEntry>,
        followed: &mut FollowedFlows,
    ) -> bool {
        let guessed = if tuple.sport < tuple.dport { tuple.reversed() } else { tuple };
        if self.excepts(entry.map_or(guessed, |entry| entry.original)) {
            followed.left_out.insert(tuple.either_direction(), ());
        }
        followed.left_out.peek(&tuple.either_direction()).is_some()
    }

    fn excepts(&self, request: Tuple) -> bool {
        let except = &self.filter.except;
        self.is_among(request.src, &except.src)
            || self.is_among(request.dst, &except.dst)
            || has_port(request, &except.ports)
            || except.protos.contains(&request.proto)
    }

    fn is_among(&self, address: IpAddr, hosts: &[Host]) -> bool {
        Host::nets(hosts, &self.resolved_targets).any(|net| net.contains(&address))
    }

    /// Whether it would surely take a packet of which only the headers are known.
    pub(crate) fn would_take(mut self, headers: &Headers, facts: &Facts) -> bool {
        self.resolve(facts);
        self.filter.expression.is_none()
            && !self.excepts(headers.flow())
            && !self.excepts(headers.flow().reversed())
            && self.meets(headers, None, facts)
    }

    /// Whether a packet's own headers meet the filter.
    fn meets(&self, headers: &Headers, link: Option<IfIndex>, facts: &Facts) -> bool {
        let quoted = headers.error().and_then(|error| error.about);
        let tuples = [Some(headers.tuple), quoted, headers.tunnel.map(|tunnel| tunnel.outer)];
        tuples.into_iter().flatten().any(|tuple| self.matches(tuple, link, facts))
    }

    fn matches(&self, tuple: Tuple, link: Option<IfIndex>, facts: &Facts) -> bool {
        let (filter, only) = (&self.filter, &self.filter.only);
        let selectors =
            || filter.targets.iter().flat_map(|target| self.resolved_targets.of(target));
        let is_target = |end| selectors().any(|it| selects(it, end, facts));
        // What a bridge switches passes its ports only.
        let is_taken = |link| {
            filter.takes_link([&facts.link_name(link), &facts.link_name(facts.routed_link(link))])
        };
        (filter.targets.is_empty() || is_target(tuple.destination()) || is_target(tuple.source()))
            && (only.src.is_empty() || self.is_among(tuple.src, &only.src))
            && (only.dst.is_empty() || self.is_among(tuple.dst, &only.dst))
            && (only.protos.is_empty() || only.protos.contains(&tuple.proto))
            && (only.ports.is_empty() || has_port(tuple, &only.ports))
            && (filter.interfaces().next().is_none() || link.is_some_and(is_taken))
    }
}

fn has_port(tuple: Tuple, ports: &[Ports]) -> bool {
    let ends = [tuple.source(), tuple.destination()];
    ports.iter().any(|ports| ends.iter().any(|end| ports.range().contains(&end.port)))
}

/// A tuple without what NAT can change.
fn blank(tuple: Tuple) -> Tuple {
    let nowhere = IpAddr::from([0; 4]);
    Tuple { src: nowhere, sport: 0, dst: nowhere, dport: 0, ..tuple }
}

/// Whether the packet has just come in, so that whatever its skb held before is another.
fn is_arrival(observation: &Observation, facts: &Facts) -> bool {
    let at = &observation.context;
    at.point == Point::Ingress && at.link.is_some_and(|link| facts.is_exit(link))
}

fn selects(selector: &Selector, end: Endpoint, facts: &Facts) -> bool {
    selector.port.is_none_or(|port| port == end.port)
        && selector.proto.is_none_or(|proto| proto == end.proto.0)
        && has_address(selector, end.address, facts)
}

fn has_address(selector: &Selector, address: IpAddr, facts: &Facts) -> bool {
    let is_nodes = || {
        let is_dummy = |link| facts.link_is(Some(link), |kind| *kind == LinkKind::Dummy);
        facts.addresses().any(|own| own.net.addr() == address && !is_dummy(own.link))
    };
    selector.net.map_or_else(is_nodes, |net| net.contains(&address))
}

#[derive(Debug, thiserror::Error)]
pub enum SelectionError {
    #[error(
        "{0} is not named in the capture; check the name and its namespace (-n), or give an address"
    )]
    Unnamed(String),
    #[error("a capture holds no labels; give the pods by name, or as deploy/NAME or ns/NAME")]
    NoLabels,
    #[error("in the capture, {0}")]
    Unresolved(Unresolved),
    #[error("the capture has no interface {name:?}; among its own are {}", known.join(", "))]
    NoInterface { name: String, known: Vec<String> },
}

/// Fails if a name meant nothing on any node. Only the end of a capture can tell.
pub(crate) fn check<'a>(
    nodes: impl Iterator<Item = (&'a mut Selection, &'a Facts)>,
) -> Result<(), SelectionError> {
    let resolved = nodes.map(|(selection, facts)| {
        selection.resolve(facts);
        &*selection
    });
    let all: Vec<_> = resolved.collect();
    let Some(first) = all.first().filter(|_| !all.iter().any(|it| it.takes_all)) else {
        return Ok(());
    };
    for (index, outcome) in first.resolved.iter().enumerate() {
        if all.iter().any(|it| it.resolved[index] == Some(Ok(()))) {
            continue;
        }
        if let Target::Group(Group { members: Members::Labelled(_), .. }) = first.subjects[index] {
            return Err(SelectionError::NoLabels);
        }
        let Some(Err(why)) = outcome.clone() else { continue };
        return Err(match why {
            Unresolved::NoPods { target } => SelectionError::Unnamed(target),
            Unresolved::Unknown { target, nearest } if nearest.is_empty() => {
                SelectionError::Unnamed(target)
            }
            why => SelectionError::Unresolved(why),
        });
    }
    let names: BTreeSet<_> = all.iter().flat_map(|it| &it.link_names).map(String::as_str).collect();
    if let Some(unknown) = first.filter.interfaces().find(|name| !names.contains(name.as_str())) {
        let known = names.into_iter().take(20).map(str::to_owned).collect();
        return Err(SelectionError::NoInterface { name: unknown.clone(), known });
    }
    Ok(())
}
