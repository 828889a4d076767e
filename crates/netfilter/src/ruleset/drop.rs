//! Works out which rule dropped a packet, where the kernel does not say.

use std::cmp::Reverse;

use tracer_model::rule::{Backend, Explanation, Family};

use super::{
    HookedChain, Rulebook,
    counters::{Counted, Evidence, RECENT},
};
use crate::{
    CtState, NfHook, PacketInfo, abi,
    eval::{ChainDisposition, ChainOutcome, PacketView, Partial, Walk},
};

/// What is known of who dropped a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DropOrigin {
    /// nftables, which includes iptables-nft.
    Nftables,
    /// Netfilter, but not nftables.
    Legacy,
    Netfilter,
    /// It need not have been netfilter, so a rule is named only on evidence of its own.
    Anything,
}

/// A rule or a policy that can have dropped the packet.
struct DropCandidate {
    counted: Counted,
    outcome: ChainOutcome,
    /// An earlier chain of the hook was sure to drop it.
    shadowed: bool,
}

impl Rulebook {
    /// Explains why netfilter dropped a packet in one of `hooks`; `None` if no rule can have.
    ///
    /// `packet` is as it was when it was freed. Reads counters again, at a limited rate.
    pub fn explain_drop(
        &mut self,
        packet: &PacketInfo,
        hooks: &[NfHook],
        origin: DropOrigin,
    ) -> Option<Explanation> {
        let walk = |book: &Self, mark| -> Vec<_> {
            hooks.iter().flat_map(|hook| book.candidates(packet, *hook, mark, origin)).collect()
        };
        let freed_with = Partial::host(packet.mark);
        let Some(mark) = packet.mark.filter(|mark| *mark != 0) else {
            return self.rank(packet, walk(self, freed_with), origin);
        };
        // A rule may set a bit for the next one to drop by, as each of Calico's `Deny` rules does with the same bit.
        // Taken for the mark at the start of the hook, that bit would blame the first such rule for them all.
        let unmarked = walk(self, Partial::host(Some(0)));
        let set_here = unmarked.iter().fold(0, |bits, it| bits | it.outcome.mark.ones());
        let mut marking = match mark & set_here {
            0 => Vec::new(),
            _ => walk(self, Partial::host(Some(mark & !set_here))),
        };
        marking.retain(|candidate| candidate.outcome.mark.may_be(mark));
        self.rank(packet, marking, origin)
            .or_else(|| self.rank(packet, walk(self, freed_with), origin))
            // The mark may have been yet another at the start of the hook, so if these lead nowhere, leave it open.
            .or_else(|| self.rank(packet, walk(self, Partial::UNKNOWN), origin))
    }

    fn candidates(
        &self,
        packet: &PacketInfo,
        hook: NfHook,
        mut mark: Partial,
        origin: DropOrigin,
    ) -> Vec<DropCandidate> {
        let view = PacketView::new(packet, Some(hook));
        let (mut candidates, mut stopped_at) = (Vec::new(), None);
        for hooked in
            self.hooked(hook, packet).into_iter().filter(|hooked| !is_past(hooked, packet))
        {
            let outcomes =
                Walk::run(self.evaluator(hooked.table, &view), hooked.chain, mark, None).outcomes;
            let passed = outcomes
                .iter()
                .filter(|o| o.disposition != ChainDisposition::Drop)
                .map(|o| o.mark)
                .reduce(Partial::join);
            mark = passed.unwrap_or(mark);
            let is_legacy = hooked.table.backend == Backend::IptablesLegacy;
            if origin == if is_legacy { DropOrigin::Nftables } else { DropOrigin::Legacy } {
                continue;
            }
            let shadowed = stopped_at.is_some_and(|priority| priority < hooked.priority());
            if passed.is_none() && hooked.at_ip_layer() {
                stopped_at.get_or_insert(hooked.priority());
            }
            let on_bridge = packet.bridged == Some(true) || packet.physdev_in.is_some();
            for mut outcome in outcomes.into_iter().filter(|o| {
                matches!(o.disposition, ChainDisposition::Drop | ChainDisposition::Queue)
            }) {
                // A queue drops only when nothing serves it or its program says so.
                outcome.doubts += u32::from(outcome.disposition == ChainDisposition::Queue)
                    + u32::from(hooked.table.family == Family::Bridge && !on_bridge);
                let rule = outcome.rule.map(|fired| fired.position);
                let counted = Counted { table_index: hooked.table_index, base: hooked.chain, rule };
                candidates.push(DropCandidate { counted, outcome, shadowed });
            }
        }
        candidates
    }

    /// Whether an nftables rule was there, unchanged, before the last change.
    fn survived(&self, counted: &Counted) -> bool {
        let (Some(table), Some(position)) =
            (self.nft_tables.get(counted.table_index), counted.rule)
        else {
            return false;
        };
        let rule = &table[position];
        let mut before = self
            .previous
            .1
            .iter()
            .filter(|old| old.family == table.family && old.name == table.name);
        before.any(|old| {
            old.find(rule.handle)
                .is_some_and(|position| old[position].statements == rule.statements)
        })
    }

    fn rank(
        &mut self,
        packet: &PacketInfo,
        mut candidates: Vec<DropCandidate>,
        origin: DropOrigin,
    ) -> Option<Explanation> {
        let nft = self.nft_tables.iter().map(|table| (table, None));
        let legacy = self.legacy.tables.iter().map(|legacy| (&legacy.table, Some(legacy)));
        for (index, (table, legacy)) in nft.chain(legacy).enumerate() {
            let wanted: Vec<_> =
                candidates.iter().map(|s| s.counted).filter(|c| c.table_index == index).collect();
            if !wanted.is_empty() {
                self.counters.update(&mut self.nft, table, legacy, &wanted);
            }
        }
        let evidence = |candidate: &DropCandidate| self.counters.evidence(&candidate.counted);
        // A rule that was written again after the drop has lost its count.
        let settled = self.rewritten.is_none_or(|at| at.elapsed() > RECENT);
        let kept_count = |candidate: &DropCandidate| settled || self.survived(&candidate.counted);
        candidates
            .retain(|candidate| evidence(candidate) != Evidence::Zero || !kept_count(candidate));
        if origin == DropOrigin::Anything {
            candidates.retain(|candidate| match evidence(candidate) {
                Evidence::JustMoved => true,
                Evidence::Unknown => candidate.outcome.doubts == 0,
                Evidence::Zero | Evidence::Still | Evidence::Moved => false,
            });
        }
        if candidates.iter().any(|candidate| !candidate.shadowed) {
            candidates.retain(|candidate| !candidate.shadowed);
        }
        candidates.sort_by_cached_key(|candidate| {
            (Reverse(evidence(candidate)), candidate.outcome.doubts)
        });
        if candidates.first().map(evidence) == Some(Evidence::JustMoved) {
            candidates.retain(|candidate| {
                matches!(evidence(candidate), Evidence::JustMoved | Evidence::Unknown)
            });
        }
        let outcomes =
            candidates.iter().filter_map(|DropCandidate { counted, outcome, .. }| {
                let table = self.tables().nth(counted.table_index)?;
                let base = table[counted.base].base.as_deref()?;
                Some((
                    HookedChain {
                        table,
                        table_index: counted.table_index,
                        chain: counted.base,
                        base,
                    },
                    outcome,
                ))
            });
        self.inferred(packet, outcomes)
    }
}

/// Whether the state of the packet shows that it got through the chain, or never entered it.
fn is_past(hooked: &HookedChain<'_>, packet: &PacketInfo) -> bool {
    if hooked.base.nat
        && packet.ct_state.is_some_and(|state| !matches!(state, CtState::New | CtState::Related))
    {
        return true;
    }
    let (Some(original), Some(reply)) = (packet.ct_original, packet.ct_reply) else { return false };
    // A looped-back packet brings its entry along.
    let tracked_here = match hooked.base.hook {
        Some(NfHook::Prerouting) => {
            !packet.from_node && packet.in_interface.as_deref() != Some("lo")
        }
        hook => hook == Some(NfHook::Output),
    };
    let translated = original.1 != reply.0 && packet.dst == reply.0;
    let reached = if translated { abi::NF_IP_PRI_NAT_DST } else { abi::NF_IP_PRI_CONNTRACK };
    let before = hooked.priority() < reached || (translated && hooked.base.nat);
    tracked_here && hooked.at_ip_layer() && before
}
