//! Turns the rules that fired into the rule path that users read.

use std::net::{Ipv4Addr, SocketAddr};

use tracer_model::rule::{Action, Basis, Explanation, RulePath};

use super::{HookedChain, Ruleset};
use crate::{
    CtState, PacketInfo, cni,
    eval::{ChainOutcome, Evaluator, FiredRule, PacketView, Partial, Truth},
    kube,
    model::*,
    print,
};

const MAX_CANDIDATES: usize = 4;

/// `rule` is `None` for the policy of `base`.
pub(super) fn rule_path(
    evaluator: Evaluator<'_>,
    base: ChainId,
    jumps: &[FiredRule],
    rule: Option<FiredRule>,
) -> Option<RulePath> {
    let table = evaluator.table;
    let print =
        |fired: &FiredRule| print::rule(table, fired.position.chain, &table[fired.position]);
    let entry = match rule {
        Some(fired) => &table[fired.position],
        None => &table[base].base.as_ref()?.policy,
    };
    let mapped = rule.and_then(|fired| element(table, fired)?.1.verdict);
    let action = mapped.map_or_else(|| action(entry), verdict_action);
    let nat = entry.nat();
    let path: Vec<_> = jumps.iter().chain(&rule).copied().collect();
    let refused = matches!(action, Action::Drop | Action::Reject);
    let no_endpoints =
        |&fired: &FiredRule| kube::no_endpoints(&table[fired.position], element(table, fired));
    Some(RulePath {
        backend: table.backend,
        family: table.family,
        table: table.name.clone(),
        jumps: jumps.iter().map(print).collect(),
        rule: rule.as_ref().map_or_else(|| print::policy(table, base, entry), print),
        policy: rule.is_none(),
        action,
        on_invalid: path.iter().any(|&fired| on_invalid(table, fired)),
        snat_ports: nat.filter(|_| action == Action::Snat).and_then(|nat| nat.ports),
        random_fully: nat.is_some_and(|nat| nat.flags.has(NatFlags::RANDOM_FULLY)),
        no_endpoints: path.iter().filter(|_| refused).find_map(no_endpoints),
        purpose: rule.and_then(|_| cni::purpose(evaluator, &path, action)),
    })
}

impl HookedChain<'_> {
    /// The path to one of this chain's rules, or with `None` to its policy.
    pub(super) fn rule_path(
        &self,
        packet: &PacketInfo,
        jumps: &[FiredRule],
        rule: Option<FiredRule>,
    ) -> Option<RulePath> {
        rule_path(self.evaluator(&PacketView::new(packet, self.base.hook)), self.chain, jumps, rule)
    }
}

impl Ruleset {
    /// Explains with the first of the outcomes, and offers the other rules as candidates.
    pub(super) fn inferred<'a>(
        &self,
        packet: &PacketInfo,
        outcomes: impl IntoIterator<Item = (HookedChain<'a>, &'a ChainOutcome)>,
    ) -> Option<Explanation> {
        let (mut seen, mut trails) = (Vec::new(), Vec::new());
        for (hooked, outcome) in outcomes {
            let key =
                (hooked.table_index, outcome.rule.map(|fired| fired.position).ok_or(hooked.chain));
            if !seen.contains(&key) && seen.len() <= MAX_CANDIDATES {
                seen.push(key);
                trails.extend(hooked.rule_path(packet, &outcome.jumps, outcome.rule));
            }
        }
        let (basis, generation, mut trails) =
            (Basis::Inferred, self.generation, trails.into_iter());
        Some(Explanation {
            basis,
            generation,
            rule_path: trails.next()?,
            candidates: trails.collect(),
        })
    }
}

pub(super) fn verdict_map(rule: &NfRule) -> Option<&SetLookup> {
    rule.statements.iter().find_map(|statement| {
        if let Statement::VerdictMap(lookup) = statement { Some(&**lookup) } else { None }
    })
}

fn element(table: &NfTable, fired: FiredRule) -> Option<(&Set, &Element)> {
    let set = &table[verdict_map(&table[fired.position])?.set];
    Some((set, set.elements.get(fired.element?)?))
}

fn verdict_action(verdict: RuleVerdict) -> Action {
    match verdict {
        RuleVerdict::Accept => Action::Accept,
        RuleVerdict::Drop => Action::Drop,
        RuleVerdict::Reject => Action::Reject,
        RuleVerdict::Queue => Action::Queue,
        _ => Action::Other,
    }
}

fn action(rule: &NfRule) -> Action {
    let action = |statement: &Statement| match statement {
        Statement::Verdict(verdict) => Some(verdict_action(*verdict)),
        Statement::Nat(nat) if nat.kind.side() == PacketEnd::Source => Some(Action::Snat),
        Statement::Nat(_) => Some(Action::Dnat),
        Statement::Notrack => Some(Action::Notrack),
        _ => None,
    };
    rule.meaning().filter_map(action).last().unwrap_or(Action::Other)
}

/// Whether the rule's tests of the conntrack state let INVALID through and not NEW.
fn on_invalid(table: &NfTable, fired: FiredRule) -> bool {
    let rule = &table[fired.position];
    if let Some((_, element)) = element(table, fired)
        && verdict_map(rule).is_some_and(|it| it.key == [Expr::Field(PacketField::CT_STATE)])
    {
        return *element.key == *Word::host(ct_bits::INVALID).bytes();
    }
    let admits = |state| {
        let nowhere = SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0));
        let packet = PacketInfo { ct_state: Some(state), ..PacketInfo::new(0, nowhere, nowhere) };
        let evaluator =
            Evaluator { table, ipsets: &Ipsets::new(), view: &PacketView::new(&packet, None) };
        let mut tests =
            rule.tests().filter(|test| test.reads(&|field| field == PacketField::CT_STATE));
        tests.all(|test| evaluator.test(test, Partial::UNKNOWN) != Truth::No)
    };
    !admits(CtState::New) && admits(CtState::Invalid)
}
