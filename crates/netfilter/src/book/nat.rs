//! Works out which rules translated a flow, by replaying its first packet.

use std::{net::SocketAddr, sync::Arc};

use tracer_model::rule::{Explanation, NatExplanation, Trail};

use super::{Hooked, Rulebook, trail::trail};
use crate::{
    CtState, Hook, Packet, ProxyMode,
    eval::{Fate, Hop, Outcome, Partial, View, Walk},
    model::{Match, NfTable, PacketEnd, PacketField},
};

/// What the chains of one hook may do to a packet.
struct Stage<'a> {
    translations: Vec<(Hooked<'a>, Outcome)>,
    /// It may leave the NAT chains untranslated.
    passes: bool,
    complete: bool,
    /// The last rule that surely ended a NAT chain because of the packet's addresses.
    exemption: Option<(Hooked<'a>, Vec<Hop>)>,
    /// The mark afterwards.
    mark: Partial,
}

impl Rulebook {
    /// Explains a flow's translation.
    ///
    /// `packet` is its first packet before NAT. Its `ct_original` and `ct_reply` tell what NAT really
    /// did, and so which of the random branches were taken; without them, any is a candidate.
    pub fn explain_nat(&self, packet: &Packet) -> NatExplanation {
        let mut packet = packet.clone();
        packet.ct_state = Some(CtState::New);
        let (src, dst) = (packet.src, packet.dst);
        let (new_dst, new_src) = packet.ct_reply.unzip();

        let entry = if packet.from_node { Hook::Output } else { Hook::Prerouting };
        let first = self.stage(
            &View::new(&packet, Some(entry)),
            entry,
            Partial::host(packet.mark),
            new_dst,
        );
        let mut result = NatExplanation {
            dnat: self.choose(&packet, &first, dst, new_dst).map(Arc::new),
            offered: self.offered(&first, dst),
            shadowed: new_dst
                .filter(|new| *new != dst)
                .and_then(|new| self.shadowed(&packet, entry, new)),
            ..NatExplanation::default()
        };

        packet.dst = new_dst.unwrap_or(dst);
        let stage = |hook, mark| {
            let mut view = View::new(&packet, Some(hook));
            view.rerouted = packet.dst.ip() != dst.ip();
            self.stage(&view, hook, mark, new_src)
        };
        let delivered = packet.dst_local && packet.dst.ip() == dst.ip() && !packet.from_node;
        let mark = if packet.from_node || delivered {
            first.mark
        } else {
            stage(Hook::Forward, first.mark).mark
        };
        let last = stage(Hook::Postrouting, mark);
        // IPVS takes a packet for a local address and sends it on, so `delivered` is only a guess.
        let input = || self.choose(&packet, &stage(Hook::Input, first.mark), src, new_src);
        let snat = match delivered {
            true => {
                input().or_else(|| new_src.and_then(|_| self.choose(&packet, &last, src, new_src)))
            }
            false => self.choose(&packet, &last, src, new_src).or_else(input),
        };
        result.snat = snat.map(Arc::new);
        if result.snat.is_none() && !delivered && new_src.is_none_or(|new| new.ip() == src.ip()) {
            result.snat_skipped =
                last.exemption.and_then(|(hooked, path)| self.exemption(hooked, &path, &packet));
        }
        result
    }

    /// `actual` is what the end that this hook translates really became.
    fn stage<'a>(
        &'a self,
        view: &View<'_>,
        hook: Hook,
        mark: Partial,
        actual: Option<SocketAddr>,
    ) -> Stage<'a> {
        let mut stage =
            Stage { translations: Vec::new(), passes: true, complete: true, exemption: None, mark };
        let before = if matches!(hook, Hook::Prerouting | Hook::Output) {
            view.packet.dst
        } else {
            view.packet.src
        };
        let mut ended_at = None;
        for hooked in self.hooked(hook, view.packet).into_iter().filter(Hooked::at_ip_layer) {
            // The first NAT chain to translate a flow keeps the others from running. Among those of one
            // priority, as both iptables backends' are, that depends on which was made first.
            if hooked.base.nat && ended_at.is_some_and(|priority| priority < hooked.base.priority) {
                continue;
            }
            let walk = Walk::run(self.judge(hooked.table, view), hooked.chain, stage.mark, None);
            let (complete, Walk { outcomes, returns, .. }) = (walk.complete(), walk);
            let happened = |outcome: &&Outcome| match outcome.fate {
                Fate::Nat { .. } => {
                    actual.is_none_or(|actual| yields(outcome.fate, before, actual))
                }
                fate => fate != Fate::Drop,
            };
            // If a translation that fits was possible and the flow was translated, that is its way.
            let translated = actual.is_some_and(|actual| actual != before);
            let marks = |only_nat: bool| {
                let taken = outcomes.iter().filter(happened);
                taken.filter(|o| !only_nat || is_nat(o)).map(|o| o.mark).reduce(Partial::join)
            };
            stage.mark = marks(translated).or_else(|| marks(false)).unwrap_or(stage.mark);
            if !hooked.base.nat {
                continue;
            }
            stage.complete &= complete;
            if !outcomes.iter().any(|outcome| matches!(outcome.fate, Fate::Accept | Fate::Queue)) {
                (stage.passes, ended_at) = (false, Some(hooked.base.priority));
            }
            let accepts = outcomes.iter().filter(|o| o.fate == Fate::Accept && o.doubts == 0);
            let accepts = accepts.filter_map(|o| Some([&o.jumps[..], &[o.rule?]].concat()));
            let exits = returns.into_iter().chain(accepts);
            if let Some(path) =
                exits.rev().find(|path| tests_addresses(hooked.table, path, view.ipv6))
            {
                stage.exemption = Some((hooked, path));
            }
            stage
                .translations
                .extend(outcomes.into_iter().filter(is_nat).map(|outcome| (hooked, outcome)));
        }
        stage
    }

    /// The translations that turn `before` into `actual`, the least doubtful first.
    fn choose(
        &self,
        packet: &Packet,
        stage: &Stage<'_>,
        before: SocketAddr,
        actual: Option<SocketAddr>,
    ) -> Option<Explanation> {
        if actual == Some(before) {
            return None;
        }
        let fits = |(_, outcome): &&(_, Outcome)| {
            actual.is_none_or(|actual| yields(outcome.fate, before, actual))
        };
        let mut fitting: Vec<_> =
            stage.translations.iter().filter(fits).map(|(hooked, o)| (*hooked, o)).collect();
        fitting.sort_by_key(|(hooked, outcome)| {
            (
                outcome.doubts,
                outcome.rule.is_some_and(|hop| hooked.table[hop.place].packets == Some(0)),
            )
        });
        self.inferred(packet, fitting)
    }

    fn exemption(&self, hooked: Hooked<'_>, path: &[Hop], packet: &Packet) -> Option<Trail> {
        let (rule, jumps) = path.split_last()?;
        let view = View::new(packet, hooked.base.hook);
        trail(self.judge(hooked.table, &view), hooked.chain, jumps, Some(*rule))
    }

    fn offered(&self, stage: &Stage<'_>, dst: SocketAddr) -> Option<Vec<SocketAddr>> {
        // IPVS translates what the rules let pass.
        if !stage.complete || (stage.passes && self.proxy_mode == Some(ProxyMode::Ipvs)) {
            return None;
        }
        let mut offered = Vec::from_iter(stage.passes.then_some(dst));
        for (_, outcome) in &stage.translations {
            let Fate::Nat { addresses, ports, .. } = outcome.fate else { continue };
            let (address, last_address) = addresses?;
            let (port, last_port) = ports.unwrap_or((dst.port(), dst.port()));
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

fn is_nat(outcome: &Outcome) -> bool {
    matches!(outcome.fate, Fate::Nat { .. })
}

/// Whether a translation can turn `before` into `after`.
fn yields(fate: Fate, before: SocketAddr, after: SocketAddr) -> bool {
    let Fate::Nat { side, addresses, ports } = fate else { return false };
    // A source port that is taken gives way to any other. ICMP's "port" is an identifier.
    let free = side == PacketEnd::Source || before.port() == after.port();
    addresses.is_none_or(|(low, high)| (low..=high).contains(&after.ip()))
        && ports.map_or(free, |(low, high)| (low..=high).contains(&after.port()))
}

/// Whether the last rule of the path looks at the packet's addresses.
fn tests_addresses(table: &NfTable, path: &[Hop], ipv6: bool) -> bool {
    fn is_ipset(test: &Match) -> bool {
        matches!(test, Match::Ipset(_)) || matches!(test, Match::Not(inner) if is_ipset(inner))
    }
    let is_address = |field: PacketField| field.as_address(ipv6).is_some();
    path.last().is_some_and(|hop| {
        table[hop.place].tests().any(|test| is_ipset(test) || test.reads(&is_address))
    })
}
