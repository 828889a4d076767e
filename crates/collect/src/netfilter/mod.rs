//! Netfilter: the rules behind drops and NAT, and conntrack's verdicts on packets.
//!
//! A rule is named in one of two ways. The kprobe on `__nft_trace_packet` reports the handle of the nftables rule that
//! decided, and the rule is then *observed*. Legacy iptables has no such call, and some kernels allow no kprobes, so
//! otherwise the packet is evaluated against a copy of the ruleset, and the rule is *inferred*.

mod conntrack;
mod decode;
mod probes;
mod reader;
mod routability;
mod rules;
pub(crate) mod services;
mod translated;

use std::{net::IpAddr, sync::Arc};

use decode::JumpOverflow;
pub(crate) use probes::{KPROBES, TABLE_FULL};
pub use reader::{LiveRuleset, NftraceKey, RulesetError};
use routability::PodRoutability;
pub(crate) use rules::RuleExplainer;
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
use tracer_netfilter::{DropOrigin, Ruleset};

use crate::{
    collector::{Collector, Decoded, RecordSink},
    event::{RawEvent, text},
    probe::{KernelSupport, Modules},
    throttle::{ReadPriority, Throttle},
};

const MAX_DROPPED_BY_RULE: usize = 16_384;

pub(crate) struct Netfilter {
    rules: RuleExplainer,
    /// The `__nft_trace_packet` probe is attached for good, so a drop that it did not report is not nftables'.
    sees_rules: bool,
    /// Watch mode attaches that probe only for short periods, so its silence proves nothing.
    rule_probe_is_intermittent: bool,
    /// The kernel has `SKB_DROP_REASON_NETFILTER_DROP`, so a drop without a reason is not netfilter's.
    has_reasons: bool,
    jumps: JumpOverflow,
    /// The skbs whose drop the rule probe has reported. Their `kfree_skb` event needs no rule to be inferred.
    dropped_by_rule: BoundedMap<SkbId, (), MAX_DROPPED_BY_RULE>,
    /// The last search of conntrack's table for SNAT ports in use: its reply tuple, and the ports that it found.
    ports_taken: Option<(Tuple, Option<Vec<u16>>)>,
    port_counts: Throttle<200, 20>,
    routability: PodRoutability,
    modules: Modules,
}

impl Netfilter {
    pub(crate) fn new(rules: RuleExplainer, support: &KernelSupport) -> Self {
        Self {
            rules,
            sees_rules: support.sees_rules,
            rule_probe_is_intermittent: support.attaches_rules_on_demand,
            has_reasons: support.drop_reasons.values().any(|reason| reason == "NETFILTER_DROP"),
            jumps: JumpOverflow::default(),
            dropped_by_rule: BoundedMap::default(),
            ports_taken: None,
            port_counts: Throttle::default(),
            routability: PodRoutability::default(),
            modules: support.modules.clone(),
        }
    }

    /// The node's rules as they were last read, if they could be.
    pub(crate) fn ruleset(&self) -> Option<&Ruleset> {
        self.rules.ruleset()
    }

    pub(crate) fn translates(&self, address: IpAddr) -> bool {
        self.ruleset().is_some_and(|ruleset| translated::translates(ruleset, address))
    }

    /// `None` unless the rule drops, rejects or translates.
    fn verdict(&mut self, event: &RawEvent, facts: &Facts) -> Option<Point> {
        // The probe may have been attached after the start, once nf_tables was loaded. This event shows that it is.
        self.sees_rules = !self.rule_probe_is_intermittent;
        let verdict = self.jumps.verdict(event.header.skb, &event.section()?)?;
        if event.has(EventHeader::ENCRYPTED) {
            return None;
        }
        let packet = event.observation(Point::Ingress)?;
        let rule = self.rules.observed(verdict, &packet, facts)?;
        match rule.rule_path.action {
            Action::Drop | Action::Reject => {
                self.dropped_by_rule.insert(packet.context.skb, ());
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
        point.map(Decoded::Packet)
    }

    fn refresh(&mut self, time: Time, priority: ReadPriority, sink: &mut RecordSink) -> bool {
        let has_changed = self.rules.refresh(priority);
        if has_changed {
            sink.fact(time, Fact::ClusterCidrs(self.rules.cluster_cidrs()));
        }
        has_changed
    }

    fn new_flow(&mut self, observation: &mut Observation, sink: &mut RecordSink) {
        if let Some(entry) = observation.flow_entry().copied() {
            observation.context.nat = self.rules.nat(observation, &entry, &sink.facts);
        }
    }

    fn packet(&mut self, observation: &mut Observation, sink: &mut RecordSink) {
        if let Some(fact) = self.routability.check(observation, &sink.facts, &self.modules) {
            sink.fact(observation.context.time, fact);
        }
    }

    fn explain_drop(&mut self, observation: &mut Observation, sink: &mut RecordSink) {
        let Point::Drop(dropped) = &observation.context.point else { return };
        let is_encrypted = observation.context.esp.is_some();
        // The rule probe reports nftables' drops, but not those after an NFQUEUE, nor those of encrypted packets.
        let probe_would_have_seen = self.sees_rules && !dropped.by_queue() && !is_encrypted;
        let origin = match dropped.engine() {
            _ if self.dropped_by_rule.remove(&observation.context.skb).is_some() => return,
            Engine::Netfilter if dropped.freed_in(&["nft_do_chain"]) => DropOrigin::Nftables,
            Engine::Netfilter if probe_would_have_seen => DropOrigin::Legacy,
            Engine::Netfilter => DropOrigin::Netfilter,
            Engine::Unknown if dropped.is_anonymous() && !self.has_reasons => DropOrigin::Anything,
            _ => return,
        };
        let mut rule = self.rules.dropped(observation, &sink.facts, origin);
        // With no rule to blame, the drop may be conntrack's: `__nf_conntrack_confirm` drops a packet whose reply
        // tuple another entry holds. That outranks an NFQUEUE rule, whose program may well have accepted the packet.
        let has_dropping_rule =
            matches!(&rule, Some(rule) if rule.rule_path.action != Action::Queue);
        let mut ports_taken = None;
        if let Some(entry) = observation.context.tracking.entry()
            && !has_dropping_rule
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
