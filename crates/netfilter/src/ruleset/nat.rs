//! Works out which rules translated a flow, by replaying its first packet.

use std::{net::SocketAddr, sync::Arc};

use tracer_model::rule::{Explanation, NatExplanation};

use super::{HookedChain, Ruleset};
use crate::{
    CtState, NfHook, PacketInfo, ProxyMode,
    eval::{ChainDisposition, ChainOutcome, FiredRule, NatTarget, PacketView, Partial, Walk},
    model::{Match, NfTable, PacketEnd, PacketField},
};

/// What the chains of one hook may do to a packet.
struct NatAtHook<'a> {
    translations: Vec<(HookedChain<'a>, ChainOutcome)>,
    /// It may leave the NAT chains untranslated.
    passes: bool,
    complete: bool,
    /// The last rule that surely ended a NAT chain because of the packet's addresses.
    exemption: Option<(HookedChain<'a>, Vec<FiredRule>)>,
    /// The mark afterwards.
    mark: Partial,
}

impl Ruleset {
    /// Explains a flow's translation.
    ///
    /// `packet` is its first packet before NAT. Its `ct_original` and `ct_reply` tell what NAT really
    /// did, and so which of the random branches were taken; without them, any is a candidate.
    pub fn explain_nat(&self, packet: &PacketInfo) -> NatExplanation {
        let mut packet = packet.clone();
        packet.ct_state = Some(CtState::New);
        let (src, dst) = (packet.src, packet.dst);
        let (new_dst, new_src) = packet.ct_reply.unzip();

        let entry = if packet.from_node { NfHook::Output } else { NfHook::Prerouting };
        let view = PacketView::new(&packet, Some(entry));
        let first = self.at_hook(&view, entry, Partial::host(packet.mark), new_dst);
        let translated_to = new_dst.filter(|new| *new != dst);
        let mut result = NatExplanation {
            dnat: self.choose(&packet, &first, dst, new_dst).map(Arc::new),
            offered: self.offered(&first, dst),
            shadowed: translated_to.and_then(|new| self.shadowed(&packet, entry, new)),
            ..NatExplanation::default()
        };

        packet.dst = new_dst.unwrap_or(dst);
        let at_hook = |hook, mark| {
            let mut view = PacketView::new(&packet, Some(hook));
            view.rerouted = packet.dst.ip() != dst.ip();
            self.at_hook(&view, hook, mark, new_src)
        };
        let delivered = packet.dst_local && packet.dst.ip() == dst.ip() && !packet.from_node;
        let mark = if packet.from_node || delivered {
            first.mark
        } else {
            at_hook(NfHook::Forward, first.mark).mark
        };
        let last = at_hook(NfHook::Postrouting, mark);
        // IPVS takes a packet for a local address and sends it on, so `delivered` is only a guess.
        let input = || self.choose(&packet, &at_hook(NfHook::Input, first.mark), src, new_src);
        let postrouting = || self.choose(&packet, &last, src, new_src);
        let snat = match delivered {
            true => input().or_else(|| new_src.and_then(|_| postrouting())),
            false => postrouting().or_else(input),
        };
        result.snat = snat.map(Arc::new);
        if result.snat.is_none() && !delivered && new_src.is_none_or(|new| new.ip() == src.ip()) {
            result.snat_skipped = last.exemption.and_then(|(hooked, path)| {
                let (rule, jumps) = path.split_last()?;
                hooked.rule_path(&packet, jumps, Some(*rule))
            });
        }
        result
    }

    /// `actual` is what the end that this hook translates really became.
    fn at_hook(
        &self,
        view: &PacketView<'_>,
        hook: NfHook,
        mark: Partial,
        actual: Option<SocketAddr>,
    ) -> NatAtHook<'_> {
        let (translations, exemption) = Default::default();
        let mut at_hook = NatAtHook { translations, passes: true, complete: true, exemption, mark };
        let is_dnat = matches!(hook, NfHook::Prerouting | NfHook::Output);
        let before = if is_dnat { view.packet.dst } else { view.packet.src };
        let mut ended_at = None;
        for hooked in self.hooked(hook, view.packet).into_iter().filter(HookedChain::at_ip_layer) {
            // The first NAT chain to translate a flow keeps the others from running. Among those of one
            // priority, as both iptables backends' are, that depends on which was made first.
            if hooked.base.nat && ended_at.is_some_and(|priority| priority < hooked.base.priority) {
                continue;
            }
            let walk = hooked.walk(view, at_hook.mark);
            let (complete, Walk { outcomes, returns, .. }) = (walk.complete(), walk);
            let happened = |outcome: &&ChainOutcome| match outcome.disposition {
                ChainDisposition::Nat(_) => yields(outcome, before, actual),
                disposition => disposition != ChainDisposition::Drop,
            };
            // If a translation that fits was possible and the flow was translated, that is the one that it took.
            let translated = actual.is_some_and(|actual| actual != before);
            let marks = |only_nat: bool| {
                let taken = outcomes.iter().filter(happened);
                taken.filter(|o| !only_nat || is_nat(o)).map(|o| o.mark).reduce(Partial::join)
            };
            at_hook.mark = marks(translated).or_else(|| marks(false)).unwrap_or(at_hook.mark);
            if !hooked.base.nat {
                continue;
            }
            at_hook.complete &= complete;
            let untranslated = [ChainDisposition::Accept, ChainDisposition::Queue];
            if !outcomes.iter().any(|outcome| untranslated.contains(&outcome.disposition)) {
                (at_hook.passes, ended_at) = (false, Some(hooked.base.priority));
            }
            let accepts = outcomes
                .iter()
                .filter(|o| o.disposition == ChainDisposition::Accept && o.doubts == 0);
            let accepts = accepts.filter_map(|o| Some([&o.jumps[..], &[o.rule?]].concat()));
            let mut exits = returns.into_iter().chain(accepts);
            if let Some(path) = exits.rfind(|it| tests_addresses(hooked.table, it, view.ipv6)) {
                at_hook.exemption = Some((hooked, path));
            }
            at_hook.translations.extend(outcomes.into_iter().filter(is_nat).map(|it| (hooked, it)));
        }
        at_hook
    }

    /// The translations that turn `before` into `actual`, the least doubtful first.
    fn choose(
        &self,
        packet: &PacketInfo,
        at_hook: &NatAtHook<'_>,
        before: SocketAddr,
        actual: Option<SocketAddr>,
    ) -> Option<Explanation> {
        if actual == Some(before) {
            return None;
        }
        let all = at_hook.translations.iter().map(|(hooked, outcome)| (*hooked, outcome));
        let mut fitting: Vec<_> = all.filter(|(_, it)| yields(it, before, actual)).collect();
        fitting.sort_by_key(|(hooked, outcome)| {
            let unused =
                outcome.rule.is_some_and(|it| hooked.table[it.position].packets == Some(0));
            (outcome.doubts, unused)
        });
        self.inferred(packet, fitting)
    }

    fn offered(&self, at_hook: &NatAtHook<'_>, dst: SocketAddr) -> Option<Vec<SocketAddr>> {
        // IPVS translates what the rules let pass.
        if !at_hook.complete || (at_hook.passes && self.proxy_mode() == Some(ProxyMode::Ipvs)) {
            return None;
        }
        let mut offered = Vec::from_iter(at_hook.passes.then_some(dst));
        for to in at_hook.translations.iter().filter_map(|(_, outcome)| outcome.translation()) {
            let (address, last_address) = to.addresses?;
            let (port, last_port) = to.ports.unwrap_or((dst.port(), dst.port()));
            if (address, port) != (last_address, last_port) {
                return None;
            }
            offered.push(SocketAddr::new(address, port));
        }
        offered.sort_unstable();
        offered.dedup();
        Some(offered)
    }
}

fn is_nat(outcome: &ChainOutcome) -> bool {
    outcome.translation().is_some()
}

/// Whether the outcome is a translation that can turn `before` into `after`. Any can, if `after` is not known.
fn yields(outcome: &ChainOutcome, before: SocketAddr, after: Option<SocketAddr>) -> bool {
    let Some(NatTarget { side, addresses, ports }) = outcome.translation() else { return false };
    let Some(after) = after else { return true };
    // A source port that is taken is replaced by any other. ICMP's "port" is an identifier.
    let free = side == PacketEnd::Source || before.port() == after.port();
    addresses.is_none_or(|(low, high)| (low..=high).contains(&after.ip()))
        && ports.map_or(free, |(low, high)| (low..=high).contains(&after.port()))
}

/// Whether the last rule of the path looks at the packet's addresses.
fn tests_addresses(table: &NfTable, path: &[FiredRule], ipv6: bool) -> bool {
    fn is_ipset(test: &Match) -> bool {
        matches!(test, Match::Ipset(_)) || matches!(test, Match::Not(inner) if is_ipset(inner))
    }
    let is_address = |field: PacketField| field.as_address(ipv6).is_some();
    path.last().is_some_and(|fired| {
        table[fired.position].tests().any(|test| is_ipset(test) || test.reads(&is_address))
    })
}
