//! Replaces the removal of a rule by exceptions for the one call, where that cures it just as well.
//!
//! A firewall's rule or a VPN's ip rule is usually meant, and only reaches too far.

use std::{collections::BTreeSet, net::IpAddr};

use tracer_model::{
    finding::{Flaw, Owner, RuleEffect},
    net::Tuple,
    record::{IpRule, IpRuleAction, Route, RouteKind, RouteTable},
    ruleset::{Match, NfHook, NfRule, PacketEnd},
};

use super::{
    Search, Trial,
    change::{Change, RulePurpose},
    flaw::lookups,
    synthesize::RuleBuilder,
};
use crate::{
    call::Call,
    path::{ChainRef, Path, Read, RuleRef, StepKind},
    rules::{chain_named, ufw_user_chain},
    simulate::simulate,
    world::{NetnsId, World},
};

/// One for each direction, inside a tunnel and outside it.
const MAX_EXCEPTIONS: usize = 4;

const WIDE_PREFIX: u8 = 8;

#[derive(Clone, Copy, PartialEq)]
enum Width {
    OneBackend,
    AnyBackend,
}

impl Search<'_> {
    pub(super) fn narrow(&mut self, cure: &Trial) -> Trial {
        self.with_exceptions_for(cure)
            .or_else(|| self.with_host_route(cure))
            .unwrap_or_else(|| cure.clone())
    }

    /// A route that covers a large part of the address space is a VPN's, and without it all that traffic would go in the
    /// clear. So the one address is routed as it would be with the route removed.
    fn with_host_route(&mut self, cure: &Trial) -> Option<Trial> {
        let [(Change::DeleteRoute(ns, index), before, path)] = &cure.changes[..] else {
            return None;
        };
        let wide = before[*ns].routes.known().get(*index).filter(|it| {
            it.kind == RouteKind::Unicast && (1..=WIDE_PREFIX).contains(&it.to.prefix_len())
        })?;
        let (to, _) = lookups(path, *ns).find(|(_, found)| found.route == Some(*index))?;
        let (_, found) = lookups(&cure.path, *ns).find(|(own, _)| *own == to)?;
        let route = Route {
            to: to.into(),
            table: wide.table,
            is_connected: false,
            ..found.route_in(&cure.world[*ns])?.clone()
        };
        self.trials_left = 1;
        self.attempt(&self.baseline.clone(), Change::AddRoute(*ns, route))
            .filter(|it| it.path.verdict == cure.path.verdict)
    }

    /// The cure for a call that a rule drops, where no removal is one. Behind a firewall's rule there is often another
    /// that would drop the same packet, such as a zone's last rule and then the hook's.
    pub(super) fn past_every_drop(&mut self, flaw: &Flaw) -> Option<Trial> {
        if !matches!(flaw, Flaw::Rule { effect: RuleEffect::Drops(_), .. }) {
            return None;
        }
        let (call, start) = (self.call, self.baseline.clone());
        // Of two that work for as many backends, the last is taken.
        [Width::AnyBackend, Width::OneBackend]
            .into_iter()
            .filter_map(|width| self.add_exceptions(&start, &[], width))
            .max_by_key(|trial| working_backends(call, &trial.world))
    }

    fn with_exceptions_for(&mut self, cure: &Trial) -> Option<Trial> {
        let (mut start, mut ip_rules) = (self.baseline.clone(), Vec::new());
        let mut has_removed_rule = false;
        self.trials_left = u32::try_from(cure.changes.len()).ok()?;
        for (change, before, _) in &cure.changes {
            match change {
                Change::DeleteRule(_, RuleEffect::Drops(_)) => has_removed_rule = true,
                Change::DeleteIpRule(ns, index) => {
                    ip_rules.push((*ns, before[*ns].ip_rules.known().get(*index)?))
                }
                // These give a rule by its position, which counts on that removal.
                Change::DeleteRule(..)
                | Change::DeleteCondition(..)
                | Change::InsertRule { .. }
                    if has_removed_rule =>
                {
                    return None;
                }
                other => start = self.attempt(&start, other.clone())?,
            }
        }
        if !has_removed_rule && ip_rules.is_empty() {
            return None;
        }
        // The next call may be given another backend, and has to work wherever it would with the rule removed.
        let wanted = working_backends(self.call, &cure.world);
        [Width::OneBackend, Width::AnyBackend].into_iter().find_map(|width| {
            let narrow = self.add_exceptions(&start, &ip_rules, width)?;
            let has_same_effect = narrow.path.verdict == cure.path.verdict
                && working_backends(self.call, &narrow.world) >= wanted;
            has_same_effect.then_some(narrow)
        })
    }

    /// Adds one after another until the call works: to rules that drop it, and to these ip rules.
    fn add_exceptions(
        &mut self,
        start: &Trial,
        ip_rules: &[(NetnsId, &IpRule)],
        width: Width,
    ) -> Option<Trial> {
        self.trials_left = MAX_EXCEPTIONS as u32;
        let mut trial = self.attempt(start, exception(start, ip_rules, width)?)?;
        // A tunnel's own packet may still be sent astray by the ip rule, to a gateway that the model takes to answer.
        while !trial.path.verdict.is_good() || takes_any(&trial, ip_rules) {
            trial = self.attempt(&trial, exception(&trial, ip_rules, width)?)?;
        }
        Some(trial)
    }
}

fn takes_any(trial: &Trial, ip_rules: &[(NetnsId, &IpRule)]) -> bool {
    trial.path.steps.iter().any(|step| match step.kind {
        StepKind::Route(_, found) => {
            found.rule_in(&trial.world[step.ns]).is_some_and(|it| ip_rules.contains(&(step.ns, it)))
        }
        _ => false,
    })
}

fn working_backends(call: &Call, world: &World) -> usize {
    let paths = simulate(world, &Call { backend: None, ..call.clone() });
    let backend = |path: &Path| {
        let dnat = path.steps.iter().find(|step| step.kind == StepKind::Dnat)?;
        Some(dnat.tuple.destination().socket())
    };
    paths.iter().filter(|it| it.verdict.is_good()).map(backend).collect::<BTreeSet<_>>().len()
}

/// An exception to what stops the trial's packet.
fn exception(trial: &Trial, ip_rules: &[(NetnsId, &IpRule)], width: Width) -> Option<Change> {
    let world = &trial.world;
    trial.path.reads.iter().rev().find_map(|read| match *read {
        Read::Dropped { rule, hook, packet, is_reply } if takes_exceptions(world, rule) => {
            let (chain, position) = place_for_exception(world, rule, hook);
            let purpose = RulePurpose::Accept { past: rule, hook, packet, is_reply };
            let rule = accept(world, chain, packet, is_reply, width);
            Some(Change::InsertRule { chain, position, rule, purpose })
        }
        Read::Lookup { ns, to, result } if width == Width::OneBackend => {
            let rule = result.rule_in(&world[ns]).filter(|it| ip_rules.contains(&(ns, it)))?;
            let rules = vec![lookup_in_main(rule, to)?];
            Some(Change::AddIpRules { ns, rules, like: Vec::new() })
        }
        _ => None,
    })
}

/// kube-proxy and a CNI's agent would write their chains again without it.
fn takes_exceptions(world: &World, at: RuleRef) -> bool {
    let rule = world.rule(at);
    let is_random = rule.is_some_and(|it| it.tests().any(|test| *test == Match::Random));
    !is_random && !matches!(world.owner(at.chain, rule), Some(Owner::KubeProxy | Owner::Cni))
}

fn accept(world: &World, chain: ChainRef, packet: Tuple, is_reply: bool, width: Width) -> NfRule {
    let builder = RuleBuilder::new(world.table(chain), packet);
    let builder = match (width, is_reply) {
        (Width::OneBackend, _) => builder.source().destination(),
        (Width::AnyBackend, false) => builder.source(),
        (Width::AnyBackend, true) => builder.destination(),
    };
    builder.port(if is_reply { PacketEnd::Source } else { PacketEnd::Destination }).accept()
}

/// An ip rule for one destination, just ahead of `rule`. One that names an address is as narrow as that would be.
fn lookup_in_main(rule: &IpRule, to: IpAddr) -> Option<IpRule> {
    let mut networks = [rule.from, rule.to].into_iter().flatten();
    let is_narrow = networks.any(|net| net.prefix_len() == net.max_prefix_len());
    if is_narrow || !matches!(rule.action, IpRuleAction::Lookup(_)) {
        return None;
    }
    let priority = rule.priority.checked_sub(1).filter(|it| *it > 0)?;
    Some(IpRule { to: Some(to.into()), ..IpRule::lookup(to.is_ipv6(), priority, RouteTable::MAIN) })
}

/// Just ahead of the rule, or at the head of the chain that Docker or ufw has for its user's rules.
fn place_for_exception(world: &World, rule: RuleRef, hook: NfHook) -> (ChainRef, usize) {
    let table = world.table(rule.chain);
    let users_chain = match world.owner(rule.chain, world.rule(rule)) {
        Some(Owner::Docker) if hook == NfHook::Forward => chain_named(table, "DOCKER-USER"),
        Some(Owner::Ufw) => ufw_user_chain(table, hook),
        _ => None,
    };
    match users_chain {
        Some(id) => (ChainRef { id, ..rule.chain }, 0),
        None => (rule.chain, rule.index.unwrap_or(world.chain(rule.chain).rules.len())),
    }
}
