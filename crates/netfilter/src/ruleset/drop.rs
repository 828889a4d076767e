//! Works out which rule dropped a packet, where the kernel does not say.

use std::cmp::Reverse;

use tracer_model::rule::{Backend, Explanation, Family};

use super::{
    HookedChain, Ruleset,
    counters::{CounterId, CounterState},
};
use crate::{
    CtState, NfHook, PacketInfo, abi,
    eval::{ChainDisposition, ChainOutcome, PacketView, Partial},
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
struct DropCandidate<'a> {
    hooked: HookedChain<'a>,
    counter: CounterId,
    outcome: ChainOutcome,
    /// An earlier chain of the hook was sure to drop it.
    shadowed: bool,
}

impl Ruleset {
    /// Explains why netfilter dropped a packet in one of `hooks`; `None` if no rule can have.
    ///
    /// `packet` is as it was when it was freed. `read_counters` gives the state of each counter that it is
    /// asked for, in order.
    pub fn explain_drop(
        &self,
        packet: &PacketInfo,
        hooks: &[NfHook],
        origin: DropOrigin,
        mut read_counters: impl FnMut(&[CounterId]) -> Vec<CounterState>,
    ) -> Option<Explanation> {
        let walk = |mark| -> Vec<_> {
            hooks.iter().flat_map(|hook| self.candidates(packet, *hook, mark, origin)).collect()
        };
        let mut explain = |candidates: Vec<DropCandidate<'_>>| {
            let ids: Vec<_> = candidates.iter().map(|candidate| candidate.counter).collect();
            let counted = candidates.into_iter().zip(read_counters(&ids)).collect();
            self.likeliest(packet, counted, origin)
        };
        let freed_with = Partial::host(packet.mark);
        let Some(mark) = packet.mark.filter(|mark| *mark != 0) else {
            return explain(walk(freed_with));
        };
        // A rule may set a bit for the next one to drop by, as each of Calico's `Deny` rules does with the same bit.
        // Taken for the mark at the start of the hook, that bit would blame the first such rule for them all.
        let unmarked = walk(Partial::host(Some(0)));
        let set_here = unmarked.iter().fold(0, |bits, it| bits | it.outcome.mark.ones());
        let mut marking = match mark & set_here {
            0 => Vec::new(),
            _ => walk(Partial::host(Some(mark & !set_here))),
        };
        marking.retain(|candidate| candidate.outcome.mark.may_be(mark));
        explain(marking)
            .or_else(|| explain(walk(freed_with)))
            // The mark may have been yet another at the start of the hook, so if these lead nowhere, leave it open.
            .or_else(|| explain(walk(Partial::UNKNOWN)))
    }

    fn candidates(
        &self,
        packet: &PacketInfo,
        hook: NfHook,
        mut mark: Partial,
        origin: DropOrigin,
    ) -> Vec<DropCandidate<'_>> {
        let view = PacketView::new(packet, Some(hook));
        let (mut candidates, mut stopped_at) = (Vec::new(), None);
        for hooked in self.hooked(hook, packet).into_iter().filter(|it| !is_past(it, packet)) {
            let walk = hooked.walk(&view, mark);
            let passed = walk.passing_mark();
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
            for mut outcome in walk.outcomes.into_iter().filter(|o| {
                matches!(o.disposition, ChainDisposition::Drop | ChainDisposition::Queue)
            }) {
                // A queue drops only when nothing serves it or its program says so.
                outcome.doubts += u32::from(outcome.disposition == ChainDisposition::Queue)
                    + u32::from(hooked.table.family == Family::Bridge && !on_bridge);
                let rule = outcome.rule.map(|fired| fired.position);
                let counter =
                    CounterId { table_index: hooked.table_index, base: hooked.chain, rule };
                candidates.push(DropCandidate { hooked, counter, outcome, shadowed });
            }
        }
        candidates
    }

    /// Ranks the candidates by their counters, and then by how surely the packet matches them.
    fn likeliest(
        &self,
        packet: &PacketInfo,
        mut candidates: Vec<(DropCandidate<'_>, CounterState)>,
        origin: DropOrigin,
    ) -> Option<Explanation> {
        candidates.retain(|(candidate, state)| match state {
            CounterState::Zero => false,
            _ if origin != DropOrigin::Anything => true,
            CounterState::JustMoved => true,
            CounterState::Unknown => candidate.outcome.doubts == 0,
            CounterState::Reset | CounterState::Still | CounterState::Moved => false,
        });
        if candidates.iter().any(|(candidate, _)| !candidate.shadowed) {
            candidates.retain(|(candidate, _)| !candidate.shadowed);
        }
        candidates.sort_by_key(|(candidate, state)| (Reverse(*state), candidate.outcome.doubts));
        if let [(_, CounterState::JustMoved), ..] = candidates[..] {
            candidates.retain(|(_, state)| {
                matches!(state, CounterState::JustMoved | CounterState::Unknown)
            });
        }
        self.inferred(packet, candidates.iter().map(|(it, _)| (it.hooked, &it.outcome)))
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
