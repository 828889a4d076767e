//! Works out which rule dropped a packet, where the kernel does not say.

use std::cmp::Reverse;

use tracer_model::rule::{Backend, Explanation, Family};

use super::{
    Hooked, Rulebook,
    counters::{Counted, Evidence, RECENT},
};
use crate::{
    CtState, Hook, Packet,
    eval::{Fate, Outcome, Partial, View, Walk},
};

/// What is known of who dropped a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dropper {
    /// nftables, which includes iptables-nft.
    Nftables,
    /// Netfilter, but not nftables.
    Legacy,
    Netfilter,
    /// It need not have been netfilter, so a rule is named only on evidence of its own.
    Anything,
}

/// A way in which the packet can have been dropped.
struct Suspect {
    counted: Counted,
    outcome: Outcome,
    /// An earlier chain of the hook was sure to drop it.
    shadowed: bool,
}

impl Rulebook {
    /// Explains why netfilter dropped a packet in one of `hooks`; `None` if no rule can have.
    ///
    /// `packet` is as it was when it was freed. Reads counters again, at a limited rate.
    pub fn explain_drop(
        &mut self,
        packet: &Packet,
        hooks: &[Hook],
        dropper: Dropper,
    ) -> Option<Explanation> {
        let walk = |book: &Self, mark| -> Vec<_> {
            hooks.iter().flat_map(|hook| book.suspects(packet, *hook, mark, dropper)).collect()
        };
        let freed_with = Partial::host(packet.mark);
        let Some(mark) = packet.mark.filter(|mark| *mark != 0) else {
            return self.weigh(packet, walk(self, freed_with), dropper);
        };
        // A rule may set a bit for the next one to drop by, as each of Calico's `Deny` rules does with the same bit.
        // Taken for the mark on the way in, that bit would blame the first such rule for them all.
        let unmarked = walk(self, Partial::host(Some(0)));
        let set_here = unmarked.iter().fold(0, |bits, it| bits | it.outcome.mark.ones());
        let mut marking = match mark & set_here {
            0 => Vec::new(),
            _ => walk(self, Partial::host(Some(mark & !set_here))),
        };
        marking.retain(|suspect| suspect.outcome.mark.may_be(mark));
        self.weigh(packet, marking, dropper)
            .or_else(|| self.weigh(packet, walk(self, freed_with), dropper))
            // The mark may have been yet another on the way in, so if these lead nowhere, leave it open.
            .or_else(|| self.weigh(packet, walk(self, Partial::UNKNOWN), dropper))
    }

    fn suspects(
        &self,
        packet: &Packet,
        hook: Hook,
        mut mark: Partial,
        dropper: Dropper,
    ) -> Vec<Suspect> {
        let view = View::new(packet, Some(hook));
        let (mut suspects, mut stopped_at) = (Vec::new(), None);
        for hooked in
            self.hooked(hook, packet).into_iter().filter(|hooked| !is_past(hooked, packet))
        {
            let outcomes =
                Walk::run(self.judge(hooked.table, &view), hooked.chain, mark, None).outcomes;
            let passed = outcomes
                .iter()
                .filter(|o| o.fate != Fate::Drop)
                .map(|o| o.mark)
                .reduce(Partial::join);
            mark = passed.unwrap_or(mark);
            let is_legacy = hooked.table.backend == Backend::IptablesLegacy;
            if dropper == if is_legacy { Dropper::Nftables } else { Dropper::Legacy } {
                continue;
            }
            let shadowed = stopped_at.is_some_and(|priority| priority < hooked.priority());
            if passed.is_none() && hooked.at_ip_layer() {
                stopped_at.get_or_insert(hooked.priority());
            }
            let on_bridge = packet.bridged == Some(true) || packet.physdev_in.is_some();
            for mut outcome in
                outcomes.into_iter().filter(|o| matches!(o.fate, Fate::Drop | Fate::Queue))
            {
                // A queue drops only when nothing serves it or its program says so.
                outcome.doubts += u32::from(outcome.fate == Fate::Queue)
                    + u32::from(hooked.table.family == Family::Bridge && !on_bridge);
                let rule = outcome.rule.map(|hop| hop.place);
                let counted = Counted { table_index: hooked.table_index, base: hooked.chain, rule };
                suspects.push(Suspect { counted, outcome, shadowed });
            }
        }
        suspects
    }

    /// Whether an nftables rule was there, unchanged, before the last change.
    fn survived(&self, counted: &Counted) -> bool {
        let (Some(table), Some(place)) = (self.nft_tables.get(counted.table_index), counted.rule)
        else {
            return false;
        };
        let rule = &table[place];
        let mut before = self
            .previous
            .1
            .iter()
            .filter(|old| old.family == table.family && old.name == table.name);
        before.any(|old| {
            old.find(rule.handle).is_some_and(|place| old[place].statements == rule.statements)
        })
    }

    fn weigh(
        &mut self,
        packet: &Packet,
        mut suspects: Vec<Suspect>,
        dropper: Dropper,
    ) -> Option<Explanation> {
        let nft = self.nft_tables.iter().map(|table| (table, None));
        let legacy = self.legacy.tables.iter().map(|legacy| (&legacy.table, Some(legacy)));
        for (index, (table, legacy)) in nft.chain(legacy).enumerate() {
            let wanted: Vec<_> =
                suspects.iter().map(|s| s.counted).filter(|c| c.table_index == index).collect();
            if !wanted.is_empty() {
                self.counters.update(&mut self.nft, table, legacy, &wanted);
            }
        }
        let evidence = |suspect: &Suspect| self.counters.evidence(&suspect.counted);
        // A rule that was written again after the drop has lost its count.
        let settled = self.rewritten.is_none_or(|at| at.elapsed() > RECENT);
        let kept_count = |suspect: &Suspect| settled || self.survived(&suspect.counted);
        suspects.retain(|suspect| evidence(suspect) != Evidence::Zero || !kept_count(suspect));
        if dropper == Dropper::Anything {
            suspects.retain(|suspect| match evidence(suspect) {
                Evidence::JustMoved => true,
                Evidence::Unknown => suspect.outcome.doubts == 0,
                Evidence::Zero | Evidence::Still | Evidence::Moved => false,
            });
        }
        if suspects.iter().any(|suspect| !suspect.shadowed) {
            suspects.retain(|suspect| !suspect.shadowed);
        }
        suspects.sort_by_cached_key(|suspect| (Reverse(evidence(suspect)), suspect.outcome.doubts));
        if suspects.first().map(evidence) == Some(Evidence::JustMoved) {
            suspects.retain(|suspect| {
                matches!(evidence(suspect), Evidence::JustMoved | Evidence::Unknown)
            });
        }
        let outcomes = suspects.iter().filter_map(|Suspect { counted, outcome, .. }| {
            let table = self.tables().nth(counted.table_index)?;
            let base = table[counted.base].base.as_deref()?;
            Some((
                Hooked { table, table_index: counted.table_index, chain: counted.base, base },
                outcome,
            ))
        });
        self.inferred(packet, outcomes)
    }
}

/// Whether the state of the packet shows that it got through the chain, or never entered it.
fn is_past(hooked: &Hooked<'_>, packet: &Packet) -> bool {
    if hooked.base.nat
        && packet.ct_state.is_some_and(|state| !matches!(state, CtState::New | CtState::Related))
    {
        return true;
    }
    let (Some(original), Some(reply)) = (packet.ct_original, packet.ct_reply) else { return false };
    // A looped-back packet brings its entry along.
    let tracked_here = match hooked.base.hook {
        Some(Hook::Prerouting) => !packet.from_node && packet.in_interface.as_deref() != Some("lo"),
        hook => hook == Some(Hook::Output),
    };
    let translated = original.1 != reply.0 && packet.dst == reply.0;
    let reached = if translated { libc::NF_IP_PRI_NAT_DST } else { libc::NF_IP_PRI_CONNTRACK };
    let before = hooked.priority() < reached || (translated && hooked.base.nat);
    tracked_here && hooked.at_ip_layer() && before
}
