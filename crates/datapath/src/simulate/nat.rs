//! The NAT core: it runs the NAT chains for a flow's first packet, and translates every packet by its conntrack entry.

use std::mem;

use tracer_model::{
    finding::Failure,
    net::Tuple,
    ruleset::{Base, Match, NfHook, NfRule, PacketField, Statement},
};

use super::{
    chain::ChainEnd,
    hooks::Hook,
    skb::Skb,
    state::{Simulation, Stop},
};
use crate::{
    path::{ChainRef, Fork, StepKind},
    world::NetnsId,
};

/// Stands for a source port that NAT picks by chance. It is above the usual range of ephemeral ports.
pub(super) const RANDOM_PORT: u16 = 63_917;

impl Simulation<'_> {
    /// `nf_nat_inet_fn`
    pub(super) fn translate(
        &mut self,
        hook: Hook,
        chains: &[(ChainRef, &Base)],
        index: usize,
        is_reply: bool,
        skb: &mut Skb,
    ) -> Result<(), Stop> {
        let (is_source, before) = (hook.is_source_nat(), skb.tuple);
        let entry = &mut self.entries[index];
        let is_new = !is_reply && !entry.is_confirmed;
        if is_new && !mem::replace(&mut entry.is_nat_done[usize::from(is_source)], true) {
            self.set_up_nat(hook, chains, index, skb)?;
        }
        let entry = &self.entries[index];
        // `nf_nat_oif_changed`
        let has_moved = entry.masqueraded_on.is_some_and(|link| Some(link) != hook.out_link);
        if has_moved && hook.point == NfHook::Postrouting && !is_reply {
            return Err(Stop::Fails(hook.ns, Failure::RuleDrop));
        }
        // `nf_nat_packet`. A reply's source is the original's destination.
        let (from, to) = entry.ends(is_reply);
        if entry.is_translated[usize::from(is_source != is_reply)] {
            skb.tuple = with_end(skb.tuple, to, is_source);
        }
        if skb.tuple != before {
            self.step(hook.ns, if is_source { StepKind::Snat } else { StepKind::Dnat }, skb);
        }
        // `nf_nat_ipv4_local_fn`
        if hook.point == NfHook::Output && from.dst != to.dst {
            self.reroute(hook.ns, skb)?;
        }
        Ok(())
    }

    /// `nf_nat_setup_info`
    fn set_up_nat(
        &mut self,
        hook: Hook,
        chains: &[(ChainRef, &Base)],
        index: usize,
        skb: &mut Skb,
    ) -> Result<(), Stop> {
        if !self.has_conntrack(hook, skb) {
            return Ok(());
        }
        let (is_source, before) = (hook.is_source_nat(), self.entries[index].translated);
        let acting: Vec<_> = chains.iter().filter(|(chain, _)| self.can_act(*chain)).collect();
        let has_tie = acting.windows(2).any(|pair| pair[0].1.priority == pair[1].1.priority);
        let mut chains = chains.to_vec();
        let in_order: Vec<_> = chains.iter().map(|(chain, _)| *chain).collect();
        chains.reverse();
        chains.sort_by_key(|(_, base)| base.priority);
        let reversed: Vec<_> = chains.iter().map(|(chain, _)| *chain).collect();
        let run = |this: &mut Self, skb: &mut Skb, is_reversed| {
            this.run_nat_chains(hook, if is_reversed { &reversed } else { &in_order }, index, skb)
        };
        match has_tie {
            true => self.either_way(Fork::NatOrder(hook.ns), skb, run)?,
            false => run(self, skb, false)?,
        }
        // `get_unique_tuple` finds another source port for a flow whose reply would be another's.
        let (zone, translated) = (self.entries[index].zone, self.entries[index].translated);
        if is_source && self.find_entry(hook.ns, zone, translated.reversed()).is_some() {
            self.entries[index].translated.sport = RANDOM_PORT - 1 - (index % 256) as u16;
        }
        let entry = &mut self.entries[index];
        entry.is_translated[usize::from(is_source)] = entry.translated != before;
        Ok(())
    }

    /// The first chain that translates the packet decides.
    fn run_nat_chains(
        &mut self,
        hook: Hook,
        chains: &[ChainRef],
        index: usize,
        skb: &mut Skb,
    ) -> Result<(), Stop> {
        let (is_source, forks) = (hook.is_source_nat(), self.forks.count());
        for &chain in chains {
            let ChainEnd::Translate(mut to) = self.run_base_chain(hook, chain, skb)? else {
                continue;
            };
            let picks_backend = !is_source && hook.ns == NetnsId::of_node(self.call.node);
            if let Some(backend) = self.call.intent.stand_in.filter(|_| picks_backend) {
                (to.dst, to.dport) = (backend.address, backend.port);
            }
            let entry = &mut self.entries[index];
            entry.translated = with_end(entry.translated, to, is_source);
            let is_by_chance = self.forks.count() > forks;
            let is_other = self.call.backend.is_some_and(|known| known != to.destination());
            return if picks_backend && is_by_chance && is_other {
                Err(Stop::OtherBackend)
            } else {
                Ok(())
            };
        }
        Ok(())
    }

    /// `nf_ct_netns_get`: a namespace tracks a family only once a rule needs that, and NAT chains see nothing until then.
    fn has_conntrack(&self, hook: Hook, skb: &Skb) -> bool {
        let Some(rules) = self.world[hook.ns].netfilter.get() else { return true };
        let tables = rules.tables.iter().filter(|table| hook.sees(table.family, skb));
        let mut all = tables.flat_map(|table| &table.chains).flat_map(|chain| &chain.rules);
        rules.scope.is_some() || all.any(may_need_conntrack)
    }
}

fn with_end(tuple: Tuple, from: Tuple, is_source: bool) -> Tuple {
    if is_source { tuple.with_source(from) } else { tuple.with_destination(from) }
}

fn may_need_conntrack(rule: &NfRule) -> bool {
    let is_conntracks = |field| matches!(field, PacketField::Ct(..));
    rule.meaning().any(|statement| match statement {
        Statement::Nat(_) | Statement::CopyMark { .. } | Statement::Unmodelled => true,
        Statement::Match(test) => *test == Match::Unknown || test.reads(&is_conntracks),
        Statement::VerdictMap(lookup) => {
            lookup.key.iter().filter_map(|it| it.field()).any(is_conntracks)
        }
        Statement::Assign(field, value) => {
            is_conntracks(*field) || value.field().is_some_and(is_conntracks)
        }
        _ => false,
    })
}
