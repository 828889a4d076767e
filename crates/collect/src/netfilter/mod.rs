//! Netfilter: the rules behind drops and rewrites, and what conntrack makes of packets.

mod conntrack;
mod decode;
mod probes;
mod reader;
mod routable;
mod rules;
mod services;

use std::sync::Arc;

use decode::Jumps;
pub(crate) use probes::{KPROBES, TABLE_FULL};
pub use reader::{LiveRuleset, NftraceKey, RulesetError};
use routable::Routable;
pub(crate) use rules::Rules;
use tracer_common::{CtInvalidSection, EventHeader, EventSource};
use tracer_model::{
    bounded_map::BoundedMap,
    decision::Engine,
    facts::Facts,
    net::Tuple,
    record::{Fact, Observation, Point, Record, SkbId},
    rule::Action,
    time::Time,
};
use tracer_netfilter::DropOrigin;

use crate::{
    collector::{Collector, Decoded, Stream},
    event::{RawEvent, text},
    probe::{Abilities, Modules},
    throttle::{Throttle, Urgency},
};

const MAX_CONDEMNED: usize = 16_384;

pub(crate) struct Netfilter {
    rules: Rules,
    /// A probe reports each nftables rule that drops a packet.
    sees_rules: bool,
    has_rule_spells: bool,
    /// The kernel gives netfilter's drops a reason, so a drop without one is not netfilter's.
    has_reasons: bool,
    jumps: Jumps,
    /// Buffers that a rule was seen to drop, and that are yet to be freed.
    condemned: BoundedMap<SkbId, (), MAX_CONDEMNED>,
    /// The ports that were last found taken, and the reply tuple that they are for.
    ports_taken: Option<(Tuple, Option<Vec<u16>>)>,
    port_counts: Throttle,
    routable: Routable,
    modules: Modules,
}

impl Netfilter {
    pub(crate) fn new(rules: Rules, abilities: &Abilities) -> Self {
        Self {
            rules,
            sees_rules: abilities.sees_rules,
            has_rule_spells: abilities.has_rule_spells,
            has_reasons: abilities.drop_reasons.values().any(|reason| reason == "NETFILTER_DROP"),
            jumps: Jumps::default(),
            condemned: BoundedMap::default(),
            ports_taken: None,
            port_counts: Throttle::new(200, 20),
            routable: Routable::new(),
            modules: abilities.modules.clone(),
        }
    }

    /// None for a rule that is of no interest, such as one that accepts.
    fn verdict(&mut self, event: &RawEvent, facts: &Facts) -> Option<Point> {
        // The probe may have been attached since the start.
        self.sees_rules = !self.has_rule_spells;
        let hit = self.jumps.verdict(event.header.skb, &event.section()?);
        if event.has(EventHeader::ENCRYPTED) {
            return None;
        }
        let packet = event.observation(Point::Ingress)?;
        let rule = self.rules.observed(hit, &packet, facts)?;
        match rule.trail.action {
            Action::Drop | Action::Reject => {
                self.condemned.insert(packet.context.skb, ());
            }
            Action::Dnat | Action::Snat if packet.headers.tunnel.is_none() => {}
            _ => return None,
        }
        Some(Point::Rule(rule))
    }

    fn ports_taken(&mut self, reply: Tuple) -> Option<&[u16]> {
        let reply = Tuple { dport: 0, ..reply };
        self.port_counts
            .run(|| self.ports_taken = Some((reply, conntrack::ports_taken(&self.modules, reply))));
        self.ports_taken.as_ref().filter(|(counted, _)| *counted == reply)?.1.as_deref()
    }
}

impl Collector for Netfilter {
    fn decode(&mut self, event: &RawEvent, facts: &Facts) -> Option<Decoded> {
        let point = match event.source {
            EventSource::Jump => {
                self.jumps.note(event.header.skb, event.section()?);
                None
            }
            EventSource::Verdict => self.verdict(event, facts),
            EventSource::InvalidPacket | EventSource::InvalidState => {
                let CtInvalidSection { format, argument } = event.section()?;
                decode::ct_invalid(&text(&format), &text(&argument))
                    .map(|it| Point::CtInvalid(it.into()))
            }
            EventSource::Clash => Some(Point::Clash),
            EventSource::NatSetup => {
                return Some(Decoded::Record(Record::NatChoice(decode::nat_choice(event)?).into()));
            }
            _ => return None,
        };
        Some(point.map_or(Decoded::Nothing, Decoded::Packet))
    }

    fn refresh(&mut self, time: Time, urgency: Urgency, stream: &mut Stream) -> bool {
        let has_changed = self.rules.refresh(urgency);
        if has_changed {
            stream.fact(time, Fact::ClusterCidrs(self.rules.cluster_cidrs()));
        }
        has_changed
    }

    fn new_flow(&mut self, observation: &mut Observation, stream: &mut Stream) {
        if let Some(entry) = observation.flow_entry().copied() {
            observation.context.nat = self.rules.nat(observation, &entry, &stream.facts);
        }
    }

    fn packet(&mut self, observation: &mut Observation, stream: &mut Stream) {
        if let Some(fact) = self.routable.look(observation, &stream.facts, &self.modules) {
            stream.fact(observation.context.time, fact);
        }
    }

    fn explain_drop(&mut self, observation: &mut Observation, stream: &mut Stream) {
        let Point::Drop(dropped) = &observation.context.point else { return };
        let is_encrypted = observation.context.esp.is_some();
        let origin = match dropped.engine() {
            _ if self.condemned.remove(&observation.context.skb).is_some() => return,
            Engine::Netfilter if dropped.freed_in(&["nft_do_chain"]) => DropOrigin::Nftables,
            // The rule probe reports nftables' drops, but not what it queues, nor those of encrypted packets.
            Engine::Netfilter if self.sees_rules && !dropped.by_queue() && !is_encrypted => {
                DropOrigin::Legacy
            }
            Engine::Netfilter => DropOrigin::Netfilter,
            Engine::Unknown if dropped.is_anonymous() && !self.has_reasons => DropOrigin::Anything,
            _ => return,
        };
        let mut rule = self.rules.dropped(observation, &stream.facts, origin);
        // A queue is no more than a suspect, and yields to another entry that holds the packet's tuple.
        let is_settled = matches!(&rule, Some(rule) if rule.trail.action != Action::Queue);
        let mut ports_taken = None;
        if let Some(entry) = observation.context.tracking.entry()
            && !is_settled
            && origin != DropOrigin::Anything
        {
            let taken = self.ports_taken(entry.reply);
            ports_taken = taken.map(|ports| ports.len() as u32);
            if !entry.confirmed && taken.unwrap_or_default().contains(&entry.reply.dport) {
                rule = None;
            }
        }
        if let Point::Drop(dropped) = &mut observation.context.point {
            let dropped = Arc::make_mut(dropped);
            dropped.rule = rule;
            dropped.ports_taken = ports_taken;
        }
    }
}
