//! Netfilter rules that fired or nearly did, and chains that should have been entered.

use tracer_model::{
    finding::{Failure, Owner, RuleEffect},
    net::Tuple,
    rule::Family,
    ruleset::{
        ChainId, Match, NatKind, NfHook, NfRule, NfTable, PacketEnd, PacketField, Statement,
    },
};

use super::{Candidates, Change, Rank};
use crate::{
    path::{ChainRef, Read, RuleRef, Verdict},
    rules::{conditions, tests_destination},
    search::{change::RulePurpose, synthesize::RuleBuilder},
};

/// kube-proxy's default range of NodePorts.
const NODE_PORTS: std::ops::RangeInclusive<u16> = 30_000..=32_767;
/// How deep jumps are followed to see what a chain is for.
const MAX_JUMPS: usize = 6;

impl Candidates<'_> {
    pub(super) fn for_rule(&mut self, read: &Read) {
        match *read {
            Read::Fired(at, effect) => self.fired(at, effect),
            Read::Missed(at, position) => self.missed(at, position),
            Read::Returned { chain, hook, packet, is_its_own } => {
                self.lost_jumps(chain, hook, packet, is_its_own)
            }
            _ => {}
        }
    }

    /// What kube-proxy or a CNI has written follows from Kubernetes objects, and would only be written again.
    fn fired(&mut self, at: RuleRef, effect: RuleEffect) {
        let rule = self.world.rule(at);
        let is_random = rule.is_some_and(|it| it.tests().any(|test| *test == Match::Random));
        if !matches!(self.world.owner(at.chain, rule), Some(Owner::KubeProxy | Owner::Cni))
            && !is_random
        {
            // A rule that drops by a mark or a state is often right, and the rule that gave the packet that is wrong.
            let rank = if matches!(effect, RuleEffect::Drops(_) | RuleEffect::Alters) {
                Rank::NearMiss
            } else {
                Rank::Added
            };
            let is_direct = matches!(effect, RuleEffect::Drops(_))
                && self
                    .path
                    .reads
                    .iter()
                    .all(|it| !matches!(it, Read::Fired(_, RuleEffect::Notrack)));
            self.offer(
                if is_direct { Rank::Setting } else { rank },
                Change::DeleteRule(at, effect),
            );
        }
    }

    /// A rule that leads to DNAT is for its destination, so one that misses by that is another service's. kube-proxy
    /// leaves some packets unmarked on purpose, so a miss of its own rules for masquerading is no fault.
    fn missed(&mut self, at: RuleRef, position: usize) {
        let (table, Some(rule)) = (self.world.table(at.chain), self.world.rule(at)) else { return };
        let is_about_destination = conditions(&rule.statements[position])
            .any(|test| tests_destination(test, self.call.tuple.dst.is_ipv6()));
        let is_wanted = match leads_to(table, rule, MAX_JUMPS) {
            Some(PacketEnd::Destination) => !is_about_destination,
            // A rule for what leaves the cluster is not meant for a service's backend.
            Some(PacketEnd::Source) if is_about_destination => {
                matches!(self.path.verdict.failure(), Some(Failure::NotMasqueraded(_)))
            }
            Some(PacketEnd::Source) => self.wants_masquerade(),
            None => false,
        };
        if is_wanted {
            self.offer(Rank::NearMiss, Change::DeleteCondition(at, position));
        }
    }

    /// Whether the failure is one that masquerading is there to prevent.
    fn wants_masquerade(&self) -> bool {
        match self.path.verdict.failure() {
            Some(Failure::NotMasqueraded(_) | Failure::DirectReturn(_) | Failure::OwnPacket(_)) => {
                true
            }
            // The reply has passed by the node that translated the request.
            Some(Failure::WrongReply(_)) => {
                matches!(self.path.verdict, Verdict::Fails(ns, _) if ns.node != self.call.node)
            }
            _ => false,
        }
    }

    /// Jumps from a chain that the packet came back from, to chains that it should have entered.
    fn lost_jumps(&mut self, from: ChainRef, hook: NfHook, packet: Tuple, is_its_own: bool) {
        let (table, chain) = (self.world.table(from), self.world.chain(from));
        let side = if matches!(hook, NfHook::Prerouting | NfHook::Output) {
            PacketEnd::Destination
        } else {
            PacketEnd::Source
        };
        if side == PacketEnd::Source
            && (!self.wants_masquerade() || chain.base.is_none() || hook == NfHook::Input)
        {
            return;
        }
        let is_entered = |id| {
            self.path.reads.iter().any(|it| matches!(it, Read::Returned { chain, .. } if *chain == ChainRef { id, ..from }))
        };
        let targets = |only_from_bases: bool| -> Vec<_> {
            let chains = table.chains.iter().filter(|it| !only_from_bases || it.base.is_some());
            chains.flat_map(|it| &it.rules).flat_map(|rule| table.targets(rule)).collect()
        };
        let (all_targets, from_bases) = (targets(false), targets(true));
        let mut changes = Vec::new();
        for (id, lost) in (0..)
            .map(ChainId)
            .zip(&table.chains)
            .filter(|(id, it)| it.base.is_none() && !is_entered(*id))
        {
            let is_orphan = !all_targets.contains(&id);
            let is_kin = is_its_own
                && service_of(table, from.id).is_some_and(|own| service_of(table, id) == Some(own))
                && !lost.name.starts_with("KUBE-EXT");
            let is_for_side =
                || lost.rules.iter().any(|rule| leads_to(table, rule, MAX_JUMPS) == Some(side));
            let builder = RuleBuilder::new(table, packet);
            let rule = match chain.base {
                // Another hook's chain may still jump to it.
                Some(_) if is_orphan || from_bases.contains(&id) => builder,
                None if is_its_own
                    && (is_kin || (is_orphan && service_of(table, id).is_none())) =>
                {
                    builder
                }
                // A NodePort's chain may still jump to the service's.
                None if (is_orphan || is_cluster_ips(&chain.name, &lost.name))
                    && names_address(table, id, packet) =>
                {
                    builder.destination().port(PacketEnd::Destination)
                }
                None if is_orphan && is_node_ports(&chain.name, &lost.name, packet) => {
                    builder.port(PacketEnd::Destination)
                }
                None if is_orphan && lost.name.contains("NODEPORTS") => builder.local_destination(),
                _ => continue,
            };
            if is_for_side() {
                let position = if chain.base.is_some() { 0 } else { chain.rules.len() };
                changes.push(Change::InsertRule {
                    chain: from,
                    position,
                    rule: rule.jump(id),
                    purpose: RulePurpose::Jump(id),
                });
            }
        }
        changes.into_iter().for_each(|change| self.offer(Rank::Missing, change));
    }

    /// A rule that masquerades this call alone, on the node that translated it or that it leaves.
    pub(super) fn masquerade(&mut self) {
        if !self.wants_masquerade() {
            return;
        }
        for read in &self.path.reads {
            let &Read::Returned { chain, hook: NfHook::Postrouting, packet, .. } = read else {
                continue;
            };
            let (table, is_call) = (
                self.world.table(chain),
                packet.proto == self.call.tuple.proto && packet.src == self.call.tuple.src,
            );
            if chain.ns.is_node() && is_call && self.world.chain(chain).base.is_some() {
                let rule = RuleBuilder::new(table, packet)
                    .source()
                    .destination()
                    .port(PacketEnd::Destination)
                    .masquerade();
                let purpose = RulePurpose::Masquerade { source: packet.src, to: packet.dst };
                return self.offer(
                    Rank::Workaround,
                    Change::InsertRule { chain, position: 0, rule, purpose },
                );
            }
        }
    }
}

/// The end of a packet that a rule, or a chain that it leads to, translates.
pub(in crate::search) fn leads_to(
    table: &NfTable,
    rule: &NfRule,
    depth: usize,
) -> Option<PacketEnd> {
    let below = || {
        let depth = depth.checked_sub(1)?;
        table
            .targets(rule)
            .take(8)
            .flat_map(|id| &table[id].rules)
            .take(64)
            .find_map(|rule| leads_to(table, rule, depth))
    };
    rule.nat().map(|nat| NatKind::side(nat.kind)).or_else(below)
}

/// The service that one of kube-proxy's chains is for, from its rules' comments, or from the hash that its `KUBE-EXT`
/// and `KUBE-SVC` chains share.
fn service_of(table: &NfTable, id: ChainId) -> Option<&str> {
    let named = |id: ChainId| {
        let mut words =
            table[id].rules.iter().flat_map(NfRule::comments).flat_map(|it| it.split(' '));
        words.find(|word| word.contains('/'))
    };
    let hash = ["KUBE-EXT-", "KUBE-SVC-", "KUBE-FW-", "KUBE-SEP-"]
        .iter()
        .find_map(|start| table[id].name.strip_prefix(start))?;
    let twin = (0..)
        .map(ChainId)
        .zip(&table.chains)
        .find(|(_, it)| it.name.strip_prefix("KUBE-SVC-") == Some(hash));
    named(twin.map_or(id, |(twin, _)| twin)).or(Some(hash).filter(|_| twin.is_some()))
}

/// Whether one of a chain's rules is for this very destination.
fn names_address(table: &NfTable, id: ChainId, packet: Tuple) -> bool {
    let wanted =
        RuleBuilder::new(table, packet).destination().port(PacketEnd::Destination).jump(id);
    let ipv6 = table.family == Family::Ip6;
    let is_same = |one: &Match, other: &Match| {
        one == other || !tests_destination(one, ipv6) || one.reads(&|it| it == PacketField::L4PROTO)
    };
    let has_test = |rule: &NfRule, test: &Statement| {
        conditions(test).all(|test| rule.tests().any(|own| is_same(test, own)))
    };
    table[id].rules.iter().any(|rule| wanted.statements.iter().all(|test| has_test(rule, test)))
}

fn is_cluster_ips(from: &str, lost: &str) -> bool {
    from == "KUBE-SERVICES" && lost.starts_with("KUBE-SVC-")
}

/// Nothing but the rule that is lost says which NodePort a `KUBE-EXT` chain is for.
fn is_node_ports(from: &str, lost: &str, packet: Tuple) -> bool {
    from == "KUBE-NODEPORTS" && lost.starts_with("KUBE-EXT-") && NODE_PORTS.contains(&packet.dport)
}
