//! Picks the observations that a filter wants, as the probes do: from a flow's first match on, by every
//! tuple that it is then seen with, on any node.

use std::{collections::BTreeSet, net::IpAddr};

use tracer_model::{
    cluster::{Selector, Unresolved},
    facts::Facts,
    filter::Filter,
    net::{Endpoint, IfIndex, Tuple},
    packet::{Fragment, Headers},
    recent::Recent,
    record::{BufferId, Call, Fact, LinkKind, Observation, Point, Start, Tracking},
};

use crate::wire::Print;

#[derive(Default)]
pub(crate) struct Followed {
    flows: Recent<Tuple, (), 65_536>,
    /// Datagrams whose first fragment was wanted.
    fragments: Recent<(IpAddr, IpAddr, u32), (), 4096>,
}

pub(crate) struct Selection {
    filter: Filter,
    takes_all: bool,
    /// What the targets stand for, unless a fact may have changed that.
    selectors: Option<Vec<Selector>>,
    /// For each target: whether it has ever had a meaning, or else why not.
    resolved: Vec<Option<Result<(), Unresolved>>>,
    link_names: BTreeSet<String>,
    /// The wanted packet in each buffer, for a rewrite that leaves no conntrack entry.
    carried: Recent<BufferId, Print, 4096>,
}

impl Selection {
    pub(crate) fn new(filter: &Filter) -> Self {
        let (selectors, link_names, carried) = Default::default();
        let (takes_all, resolved) = (!filter.selects_flows(), vec![None; filter.targets.len()]);
        Self { filter: filter.clone(), takes_all, selectors, resolved, link_names, carried }
    }

    /// The probes have applied the live trace's own filter already, and knew more of its names.
    pub(crate) fn start(&mut self, start: &Start) {
        let own = Filter { drops: self.filter.drops, ..start.filter.clone().unwrap_or_default() };
        self.takes_all |= own == self.filter;
    }

    pub(crate) fn note(&mut self, fact: &Fact) {
        match fact {
            Fact::Cluster(_) => self.selectors = None,
            Fact::Link(link)
                if !self.filter.interfaces.is_empty() && self.link_names.len() < 4096 =>
            {
                self.link_names.insert(link.name.clone());
            }
            _ => {}
        }
    }

    fn resolve(&mut self, facts: &Facts) {
        if self.selectors.is_some() {
            return;
        }
        let mut selectors = Vec::new();
        for (target, resolved) in self.filter.targets.iter().zip(&mut self.resolved) {
            let outcome = facts.cluster.select(target).map(|found| selectors.extend(found));
            if *resolved != Some(Ok(())) {
                *resolved = Some(outcome);
            }
        }
        self.selectors = Some(selectors);
    }

    pub(crate) fn wants(
        &mut self,
        observation: &Observation,
        facts: &Facts,
        followed: &mut Followed,
    ) -> bool {
        let Observation { context: at, headers, .. } = observation;
        if !self.filter.selects_flows() {
            return true;
        }
        let datagram = (headers.tuple.src, headers.tuple.dst, headers.id);
        let entry = match &at.tracking {
            Tracking::Entry(entry) | Tracking::Switch { entry, .. } if !headers.is_of_tunnel() => {
                Some(entry)
            }
            _ => None,
        };
        // An ESP packet's own flow is everybody's.
        if at.seal.is_some() && at.point != Point::Ingress {
            return self.takes_all || self.carried.peek(&at.buffer).is_some();
        }
        let ends = entry.into_iter().flat_map(|entry| [entry.original, entry.reply.reversed()]);
        let tuples = || ends.clone().chain([headers.flow()]);
        let print = Print::of(&Headers { tuple: blank(headers.tuple), ..*headers });
        let is_wanted = self.takes_all
            || tuples().any(|tuple| followed.flows.peek(&tuple.either_way()).is_some())
            || (headers.fragment.is_later() && followed.fragments.peek(&datagram).is_some())
            || self.carried.peek(&at.buffer) == Some(&print)
                && at.in_link.is_some()
                && !is_arrival(observation, facts)
            || self.meets(headers, at.link, facts)
            || ends.clone().any(|tuple| self.matches(tuple, at.link, facts));
        if !is_wanted {
            self.carried.remove(&at.buffer);
        } else {
            tuples().for_each(|tuple| followed.flows.insert(tuple.either_way(), ()));
            self.carried.insert(at.buffer, print);
            if headers.fragment == Fragment::First {
                followed.fragments.insert(datagram, ());
            }
        }
        is_wanted
    }

    /// Has a call's packets wanted, if a socket hook translated the address that meets the filter.
    pub(crate) fn note_call(
        &mut self,
        call: &Call,
        first: &Observation,
        facts: &Facts,
        followed: &mut Followed,
    ) {
        self.resolve(facts);
        if call.hook.is_some() && self.matches(call.asked(), first.context.link, facts) {
            followed.flows.insert(first.headers.flow().either_way(), ());
        }
    }

    /// Whether a packet's own headers meet the filter.
    pub(crate) fn meets(
        &mut self,
        headers: &Headers,
        link: Option<IfIndex>,
        facts: &Facts,
    ) -> bool {
        self.resolve(facts);
        let quoted = headers.error().and_then(|error| error.about);
        let tuples = [Some(headers.tuple), quoted, headers.tunnel.map(|tunnel| tunnel.outer)];
        tuples.into_iter().flatten().any(|tuple| self.matches(tuple, link, facts))
    }

    fn matches(&self, tuple: Tuple, link: Option<IfIndex>, facts: &Facts) -> bool {
        fn any<T>(list: &[T], test: impl Fn(&T) -> bool) -> bool {
            list.is_empty() || list.iter().any(test)
        }
        let filter = &self.filter;
        let is_target = |end| self.selectors.iter().flatten().any(|it| selects(it, end, facts));
        // What a bridge switches passes its ports only.
        let is_on = |name: &String| {
            link.is_some_and(|link| {
                [link, facts.routed_link(link)].iter().any(|&it| facts.link_name(it) == *name)
            })
        };
        (filter.targets.is_empty() || is_target(tuple.destination()) || is_target(tuple.source()))
            && any(&filter.src, |net| net.contains(&tuple.src))
            && any(&filter.dst, |net| net.contains(&tuple.dst))
            && any(&filter.protos, |&proto| proto == tuple.proto)
            && any(&filter.ports, |&port| {
                port == tuple.source().port || port == tuple.destination().port
            })
            && any(&filter.interfaces, is_on)
    }
}

/// A tuple without what NAT can change.
fn blank(tuple: Tuple) -> Tuple {
    let nowhere = IpAddr::from([0; 4]);
    Tuple { src: nowhere, sport: 0, dst: nowhere, dport: 0, ..tuple }
}

/// Whether the packet has just come in, so that whatever its buffer held before is another.
fn is_arrival(observation: &Observation, facts: &Facts) -> bool {
    let at = &observation.context;
    at.point == Point::Ingress && at.link.is_some_and(|link| facts.is_exit(link))
}

fn selects(selector: &Selector, end: Endpoint, facts: &Facts) -> bool {
    let is_nodes = || {
        let is_dummy = |link| facts.link_is(Some(link), |kind| *kind == LinkKind::Dummy);
        facts.addresses().any(|own| own.net.addr() == end.address && !is_dummy(own.link))
    };
    selector.port.is_none_or(|port| port == end.port)
        && selector.proto.is_none_or(|proto| proto == end.proto.0)
        && selector.net.map_or_else(is_nodes, |net| net.contains(&end.address))
}

#[derive(Debug, thiserror::Error)]
pub enum SelectionError {
    #[error(
        "{0} is not named in the capture; check the name and its namespace (-n), or give an address"
    )]
    Unnamed(String),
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
        match outcome {
            _ if all.iter().any(|it| it.resolved[index] == Some(Ok(()))) => {}
            Some(Err(Unresolved::Unknown { target, nearest })) if nearest.is_empty() => {
                return Err(SelectionError::Unnamed(target.clone()));
            }
            Some(Err(why)) => return Err(SelectionError::Unresolved(why.clone())),
            _ => {}
        }
    }
    let names: BTreeSet<_> = all.iter().flat_map(|it| &it.link_names).map(String::as_str).collect();
    if let Some(unknown) =
        first.filter.interfaces.iter().find(|name| !names.contains(name.as_str()))
    {
        let known = names.into_iter().take(20).map(str::to_owned).collect();
        return Err(SelectionError::NoInterface { name: unknown.clone(), known });
    }
    Ok(())
}
