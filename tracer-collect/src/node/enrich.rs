//! Fetches the facts that an event needs, and puts them in the stream ahead of it.

use std::{sync::Arc, time::Duration};

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_kube::Cluster;
use tracer_model::{
    decision::Engine,
    facts::Facts,
    net::{Endpoint, Tuple},
    record::{BufferId, Fact, Observation, Point, Record, VirtualService},
    rule::Action,
    time::Time,
};

use super::{
    Rules, conntrack, global_settings, link_settings, throttle::Throttle, virtual_services,
};
use crate::probe::{Decoded, RuleHit};

/// Beyond this many, the tuples seen are forgotten, and each is looked up once more.
const MAX_SEEN: usize = 16_384;
/// New flows share the names of an address for this long. A service's facts can be large.
const NAMED_FOR: Duration = Duration::from_millis(50);

pub struct Enricher {
    facts: Facts,
    rules: Rules,
    cluster: Cluster,
    sees_rules: bool,
    /// Hashes of the tuples and entries that have been looked up in today's ruleset.
    seen: FxHashSet<u64>,
    /// The addresses that have been named lately, and since when.
    named: (FxHashSet<Endpoint>, Time),
    /// Buffers that a rule was seen to drop, and that are yet to be freed.
    condemned: FxHashSet<BufferId>,
    virtual_services: FxHashMap<Endpoint, VirtualService>,
    /// The last count of ports, and the reply tuple that it is for.
    ports_taken: Option<(Tuple, Option<u32>)>,
    /// When the node was last checked for changes that it does not announce.
    checked: Time,
    ipvs_reads: Throttle,
    setting_reads: Throttle,
    drop_reads: Throttle,
    port_counts: Throttle,
}

impl Enricher {
    /// `sees_rules` is whether a probe reports each nftables rule that drops a packet.
    pub fn new(rules: Rules, cluster: Cluster, sees_rules: bool) -> Self {
        Self {
            facts: Facts::default(),
            rules,
            cluster,
            sees_rules,
            seen: FxHashSet::default(),
            named: Default::default(),
            condemned: FxHashSet::default(),
            virtual_services: FxHashMap::default(),
            ports_taken: None,
            checked: Time::default(),
            ipvs_reads: Throttle::new(20, 20),
            setting_reads: Throttle::new(250, 20),
            drop_reads: Throttle::new(20, 20),
            port_counts: Throttle::new(200, 20),
        }
    }

    /// Passes a fact on, if it is news.
    pub fn fact(&mut self, time: Time, fact: Fact, out: &mut Vec<Record>) {
        if !self.facts.knows(&fact) {
            self.facts.apply(&fact);
            out.push(Record::Fact(time, fact));
        }
    }

    pub fn event(&mut self, event: Decoded, out: &mut Vec<Record>) {
        let (mut observation, hit) = match event {
            Decoded::NatChoice(choice) => return out.push(Record::NatChoice(choice)),
            Decoded::Observation(observation) => (observation, None),
            Decoded::Rule(both) => (both.0, Some(both.1)),
        };
        let time = observation.context.time;
        let is_routine =
            hit.is_none() && matches!(observation.context.point, Point::Ingress | Point::Egress);
        if !is_routine || time.since(self.checked).as_millis() >= 20 {
            self.check(time, out);
        }
        match hit {
            Some(hit) if !self.name_rule(&mut observation, &hit) => return,
            Some(_) => {}
            None => self.look_up_flow(&mut observation, out),
        }
        self.explain_drop(&mut observation, out);
        out.push(Record::Observation(observation));
    }

    /// Looks for the changes that the kernel does not announce, as far as the throttles allow.
    pub fn check(&mut self, time: Time, out: &mut Vec<Record>) {
        self.checked = time;
        let mut changed = self.rules.refresh();
        if changed {
            self.fact(time, Fact::ClusterCidrs(self.rules.cluster_cidrs()), out);
        }
        if let Some(services) = self.ipvs_reads.run(virtual_services) {
            let services = services.into_iter().map(|service| (service.address, service)).collect();
            changed |=
                std::mem::replace(&mut self.virtual_services, services) != self.virtual_services;
        }
        let settings = self.setting_reads.run(|| global_settings().collect::<Vec<_>>());
        // The count moves all the time, and matters at a drop only.
        let is_count =
            |fact: &Fact| matches!(fact, Fact::Setting { name, .. } if name.ends_with("_count"));
        for setting in settings.into_iter().flatten().filter(|fact| !is_count(fact)) {
            self.fact(time, setting, out);
        }
        if changed {
            self.seen.clear();
            self.named.0.clear();
        }
    }

    /// False for a rule that is of no interest, such as one that accepts.
    fn name_rule(&mut self, observation: &mut Observation, hit: &RuleHit) -> bool {
        let Some(rule) = self.rules.observed(hit, observation, &self.facts) else { return false };
        match rule.trail.action {
            Action::Drop | Action::Reject => {
                if self.condemned.len() >= MAX_SEEN {
                    self.condemned.clear();
                }
                self.condemned.insert(observation.context.buffer);
            }
            Action::Dnat | Action::Snat if observation.headers.tunnel.is_none() => {}
            _ => return false,
        }
        observation.context.point = Point::Rule(Arc::new(rule));
        true
    }

    fn is_new(&mut self, what: impl std::hash::Hash) -> bool {
        if self.seen.len() >= MAX_SEEN {
            self.seen.clear();
        }
        self.seen.insert(std::hash::BuildHasher::hash_one(&rustc_hash::FxBuildHasher, what))
    }

    /// Names a flow's addresses, and asks the ruleset about its NAT.
    fn look_up_flow(&mut self, observation: &mut Observation, out: &mut Vec<Record>) {
        let (time, headers) = (observation.context.time, &observation.headers);
        let of_tunnel = headers.tunnel.is_some() || headers.error().is_some();
        let entry = observation.context.tracking.entry().copied().filter(|_| !of_tunnel);
        let tuples = entry.map_or([headers.flow(); 2], |entry| [entry.original, entry.reply]);
        if !self.is_new((tuples, entry.is_some())) {
            return;
        }
        let ends = tuples.into_iter().take(1 + usize::from(entry.is_some()));
        for end in ends.flat_map(|tuple| [tuple.source(), tuple.destination()]) {
            self.name(time, end, out);
        }
        if let Some(entry) = entry {
            observation.context.nat = self.rules.nat(observation, &entry, &self.facts);
        }
    }

    fn name(&mut self, time: Time, end: Endpoint, out: &mut Vec<Record>) {
        let (named, since) = &mut self.named;
        if time.since(*since) >= NAMED_FOR || named.len() >= MAX_SEEN {
            named.clear();
            *since = time;
        }
        if !named.insert(end) {
            return;
        }
        for fact in self.cluster.facts_about(end.socket(), end.proto.0) {
            self.fact(time, Fact::Cluster(fact), out);
        }
        if let Some(service) = self.virtual_services.get(&end) {
            self.fact(time, Fact::VirtualService(service.clone()), out);
        }
    }

    fn explain_drop(&mut self, observation: &mut Observation, out: &mut Vec<Record>) {
        let context = &observation.context;
        let Point::Drop(dropped) = &context.point else { return };
        if dropped.in_pod || dropped.is_misaddressed() {
            return;
        }
        let in_link = context
            .in_link
            .map(|link| self.facts.link_name(self.facts.routed_link(link)).into_owned());
        let is_unread = |link: &&String| {
            self.facts
                .setting(&tracer_model::facts::link_setting(false, link, "forwarding"))
                .is_none()
        };
        let mut settings: Vec<_> =
            in_link.iter().filter(is_unread).flat_map(|link| link_settings(link)).collect();
        self.drop_reads.run(|| {
            settings.extend(
                global_settings().chain(in_link.iter().flat_map(|link| link_settings(link))),
            )
        });
        for setting in settings {
            self.fact(context.time, setting, out);
        }
        if self.condemned.remove(&context.buffer) || dropped.engine() != Engine::Netfilter {
            return;
        }
        // The rule probe reports nftables' drops, but not what it queues.
        let is_cleared = self.sees_rules && !dropped.by_queue();
        let by_nftables =
            dropped.freed_in(&["nft_do_chain"]).then_some(true).or(is_cleared.then_some(false));
        let mut rule = self.rules.dropped(observation, &self.facts, by_nftables);
        // A queue is no more than a suspect, and yields to another entry that holds the packet's tuple.
        let is_open = rule.as_ref().is_none_or(|rule| rule.trail.action == Action::Queue);
        let entry = context.tracking.entry().filter(|_| is_open);
        let ports_taken = entry.and_then(|entry| self.count_ports(entry.reply));
        if entry.is_some_and(|entry| !entry.confirmed) && ports_taken > Some(0) {
            rule = None;
        }
        if let Point::Drop(dropped) = &mut observation.context.point {
            let dropped = Arc::make_mut(dropped);
            (dropped.rule, dropped.ports_taken) = (rule, ports_taken);
        }
    }

    fn count_ports(&mut self, reply: Tuple) -> Option<u32> {
        let reply = Tuple { dport: 0, ..reply };
        self.port_counts.run(|| self.ports_taken = Some((reply, conntrack::ports_taken(reply))));
        self.ports_taken.filter(|(counted, _)| *counted == reply)?.1
    }
}
