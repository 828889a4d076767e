//! Puts a packet's questions to the node's ruleset.

use std::{sync::Arc, thread};

use ipnet::IpNet;
use tracer_kube::Cluster;
use tracer_model::{
    bounded_map::BoundedMap,
    facts::Facts,
    net::{IfIndex, Proto, Tuple},
    record::{CtEntry, CtEntryState, LinkKind, Observation, Point, Tracking},
    rule::{Action, Explanation, Family, NatExplanation},
};
use tracer_netfilter::{CtState, DropOrigin, NfHook, PacketInfo};

use super::{decode::RuleHit, reader::LiveRuleset, services::services};
use crate::throttle::{Throttle, Urgency};

const MAX_CACHED: usize = 4096;
const MAX_OBSERVED: usize = 512;

/// An entry's two tuples, and the links that its first packet came and went by.
type NatQuestion = (Tuple, Tuple, [Option<IfIndex>; 2]);
/// A rule that the kernel has named, with the tuple, links and mark of its packet.
type RuleQuestion = (RuleHit, Tuple, [Option<IfIndex>; 3], u32);

/// The ruleset, first read on a thread of its own so that a large one does not delay the start.
pub(crate) struct Rules {
    reading: Option<thread::JoinHandle<Option<LiveRuleset>>>,
    ruleset: Option<LiveRuleset>,
    cluster: Cluster,
    checks: Throttle,
    /// Flows that differ in their source ports alone have the same rules.
    nat: BoundedMap<NatQuestion, Arc<NatExplanation>, MAX_CACHED>,
    /// The same holds here. Drops are left out, so that their rules are checked against the very packet.
    observed: BoundedMap<RuleQuestion, Arc<Explanation>, MAX_OBSERVED>,
}

impl Rules {
    /// The services that the rules name are offered to `cluster`, now and after each change.
    /// `are_awaited` is whether a target's name may be waiting for them.
    pub(crate) fn start(
        cluster: Cluster,
        are_awaited: bool,
        notify: impl Fn(String) + Send + 'static,
    ) -> Self {
        let handle = cluster.clone();
        let reading = thread::spawn(move || {
            let ruleset = match are_awaited {
                true => LiveRuleset::read_services_first(|it| handle.offer_services(services(it))),
                false => LiveRuleset::read(),
            };
            let ruleset = ruleset
                .inspect_err(|error| notify(format!("Rules will not be named: {error}")))
                .ok();
            handle.offer_services(services(ruleset.iter().flat_map(|it| it.services()).collect()));
            ruleset
        });
        Self {
            reading: Some(reading),
            ruleset: None,
            cluster,
            checks: Throttle::new(10, 4),
            nat: BoundedMap::default(),
            observed: BoundedMap::default(),
        }
    }

    /// Brings the ruleset up to date, unless that was done a moment ago. True if it is new.
    pub(super) fn refresh(&mut self, urgency: Urgency) -> bool {
        let first = self
            .reading
            .take()
            .map(|reading| self.ruleset = reading.join().ok().flatten())
            .is_some();
        let Some(ruleset) = &mut self.ruleset else { return false };
        let changed = self.checks.run_at(urgency, || {
            let changed = ruleset.refresh().unwrap_or_else(|error| {
                log::warn!("cannot read the rules again: {error}");
                true
            });
            if changed {
                self.nat.clear();
                self.observed.clear();
                self.cluster.offer_services(services(ruleset.services()));
            }
            changed
        });
        first || changed == Some(true)
    }

    pub(super) fn cluster_cidrs(&self) -> Vec<IpNet> {
        self.ruleset.iter().flat_map(|it| it.cluster_cidrs()).collect()
    }

    pub(super) fn observed(
        &mut self,
        hit: RuleHit,
        observation: &Observation,
        facts: &Facts,
    ) -> Option<Arc<Explanation>> {
        let Observation { context, headers, .. } = observation;
        let links = [context.in_link, context.link, context.route_link];
        let key = (hit, Tuple { sport: 0, ..headers.wire() }, links, context.mark);
        if let Some(known) = self.observed.get(&key) {
            return Some(known.clone());
        }
        let RuleHit { family, table, base_chain, jumps, handle } = &key.0;
        let (family, packet) = (Family::from_nfproto(*family)?, describe(observation, facts));
        let ruleset = self.ruleset.as_ref()?;
        let rule = Arc::new(ruleset.observed(family, table, base_chain, jumps, *handle, &packet)?);

        if !matches!(rule.trail.action, Action::Drop | Action::Reject) {
            self.observed.insert(key, rule.clone());
        }
        Some(rule)
    }

    pub(super) fn dropped(
        &mut self,
        observation: &Observation,
        facts: &Facts,
        origin: DropOrigin,
    ) -> Option<Explanation> {
        self.ruleset.as_mut()?.explain_drop(
            &describe(observation, facts),
            hooks(observation, facts),
            origin,
        )
    }

    /// How the flow's first packet would fare today.
    pub(super) fn nat(
        &mut self,
        observation: &Observation,
        entry: &CtEntry,
        facts: &Facts,
    ) -> Option<Arc<NatExplanation>> {
        let context = &observation.context;
        let out = context.route_link.or(context.link.filter(|_| context.point == Point::Egress));
        let links = if entry.is_reply { [out, context.in_link] } else { [context.in_link, out] };
        let keeps_port = u16::from(entry.original.sport == entry.reply.dport);
        let key = (
            Tuple { sport: 0, ..entry.original },
            Tuple { dport: keeps_port, ..entry.reply },
            links,
        );
        if let Some(known) = self.nat.get(&key) {
            return Some(known.clone());
        }
        let mut packet = packet(entry.original, links, facts);
        packet.from_node = packet.src_local;
        packet.mark = Some(0);
        packet.tcp_flags = (entry.original.proto == Proto::TCP).then_some(0x02);
        add_entry(&mut packet, entry);
        let explanation = Arc::new(self.ruleset.as_ref()?.explain_nat(&packet));

        self.nat.insert(key, explanation.clone());
        Some(explanation)
    }
}

fn packet(tuple: Tuple, [in_link, out_link]: [Option<IfIndex>; 2], facts: &Facts) -> PacketInfo {
    let name = |link: Option<IfIndex>| link.map(|link| facts.link_name(link).into_owned());
    let routed = |link: Option<IfIndex>| name(link.map(|link| facts.routed_link(link)));
    let port = |link: Option<IfIndex>| name(link.filter(|&link| facts.bridge_of(link).is_some()));
    PacketInfo {
        in_interface: routed(in_link),
        out_interface: routed(out_link),
        physdev_in: port(in_link),
        physdev_out: port(out_link),
        src_local: facts.is_local(tuple.src),
        dst_local: facts.is_local(tuple.dst),
        ..PacketInfo::new(tuple.proto.0, tuple.source().socket(), tuple.destination().socket())
    }
}

fn add_entry(packet: &mut PacketInfo, entry: &CtEntry) {
    let ends = |tuple: Tuple| Some((tuple.source().socket(), tuple.destination().socket()));
    (packet.ct_original, packet.ct_reply) = (ends(entry.original), ends(entry.reply));
}

/// A observed packet as the rules saw it.
fn describe(observation: &Observation, facts: &Facts) -> PacketInfo {
    let Observation { context, headers, .. } = observation;
    // On its way out of a bridge, a packet's device is the port.
    let out_port = context
        .link
        .filter(|&link| context.link != context.in_link && facts.bridge_of(link).is_some());
    let tuple = headers.tunnel.map_or(headers.tuple, |tunnel| tunnel.outer);
    let mut packet = packet(tuple, [context.in_link, out_port.or(context.route_link)], facts);
    packet.from_node = context.in_link.is_none() || (packet.src_local && headers.tunnel.is_some());
    packet.mark = Some(context.mark);
    if headers.tunnel.is_none() {
        packet.tcp_flags = (tuple.proto == Proto::TCP).then_some(headers.transport.tcp_flags().0);
        packet.icmp_type = headers.error().map(|error| error.kind);
        packet.length = Some(headers.length);
    }
    packet.ct_state = Some(match &context.tracking {
        Tracking::None => CtState::Invalid,
        Tracking::Untracked => CtState::Untracked,
        Tracking::Entry(entry) | Tracking::Ovs { entry, .. } => {
            add_entry(&mut packet, entry);
            match entry.state {
                CtEntryState::New => CtState::New,
                CtEntryState::Established => CtState::Established,
                CtEntryState::Related => CtState::Related,
            }
        }
    });
    packet
}

/// Where a packet that netfilter dropped can have been, going by how far routing had got with it.
fn hooks(observation: &Observation, facts: &Facts) -> &'static [NfHook] {
    use NfHook::*;
    let Observation { context, headers, .. } = observation;
    let source = headers.tunnel.map(|tunnel| tunnel.outer.src);
    let from_node =
        context.in_link.is_none() || source.is_some_and(|source| facts.is_local(source));
    let is_port = |link: Option<IfIndex>| link.is_some_and(|link| facts.bridge_of(link).is_some());
    match context.route_link {
        _ if from_node => &[Output, Postrouting],
        // A bridge's own hooks all come before routing.
        None if is_port(context.in_link) => &[Ingress, Prerouting, Input, Forward, Postrouting],
        None => &[Ingress, Prerouting],
        route if facts.link_is(route, |kind| *kind == LinkKind::Loopback) => &[Input],
        route if route != context.link && !is_port(context.link) => &[Forward],
        _ if context.link == context.in_link || is_port(context.link) => &[Forward, Postrouting],
        _ => &[Postrouting],
    }
}
