//! Names a rule that the kernel reported by its handle.

use std::{
    cmp::Reverse,
    collections::{HashMap, VecDeque},
};

use tracer_model::rule::{Action, Basis, Explanation, Family};

use super::Ruleset;
use super::rule_path::{rule_path, verdict_map};
use crate::{
    PacketInfo,
    eval::{Evaluator, FiredRule, PacketView, Partial, Walk},
    model::{ChainId, Handle, RulePosition},
};

/// A verdict that nftables reported, with its rules by their handles.
#[derive(PartialEq, Eq, Hash)]
pub struct TracedVerdict {
    pub family: Family,
    pub table: String,
    pub base_chain: String,
    /// The jump and goto rules that fired, in order, among them those that came back. Some may be missing.
    pub jumps: Vec<Handle>,
    /// `None` for the base chain's policy.
    pub rule: Option<Handle>,
}

pub struct TracedRule {
    pub explanation: Explanation,
    /// The rule can have decided this packet. If not, the handle may be from another version of the ruleset.
    pub fits: bool,
}

impl Ruleset {
    /// Explains the verdict. If some of its jumps are missing, the path that fits `packet` is found.
    pub fn traced_rule(&self, verdict: &TracedVerdict, packet: &PacketInfo) -> Option<TracedRule> {
        let TracedVerdict { family, table, base_chain, jumps, rule } = verdict;
        let table = self.nft_table(*family, table)?;
        let (base, hook) = table.bases().find(|(id, _)| *table[*id].name == **base_chain)?;
        let view = PacketView::new(packet, hook.hook);
        let evaluator = Evaluator { table, ipsets: &self.ipsets, view: &view };
        let (rule_path, fits) = match *rule {
            None => (rule_path(evaluator, base, &[], None)?, true),
            Some(handle) => {
                let position = table.find(handle)?;
                let path = reported_path(evaluator, base, jumps, position.chain)
                    .or_else(|| fitting_path(evaluator, base, jumps, position.chain))
                    .unwrap_or_else(|| any_path(evaluator, base, position.chain));
                let rule_path =
                    rule_path(evaluator, base, &path, Some(fired_rule(evaluator, position, None)))?;
                let fits =
                    evaluator.may_match(&table[position]) && rule_path.action != Action::Other;
                (rule_path, fits)
            }
        };
        let (basis, generation) = (Basis::Observed, self.generation);
        let explanation = Explanation { basis, generation, rule_path, candidates: Vec::new() };
        Some(TracedRule { explanation, fits })
    }
}

/// Finds the element of a verdict map that led into a chain, or with `None` that decided.
fn fired_rule(
    evaluator: Evaluator<'_>,
    position: RulePosition,
    into: Option<ChainId>,
) -> FiredRule {
    let element = verdict_map(&evaluator.table[position]).and_then(|lookup| {
        let elements = &evaluator.table[lookup.set].elements;
        let mut found = evaluator.search(lookup, Partial::UNKNOWN)?.elements;
        found.retain(|&at| elements[at].verdict.is_some_and(|verdict| verdict.chain() == into));
        let verdict = elements[*found.first()?].verdict;
        found.iter().all(|&index| elements[index].verdict == verdict).then(|| found[0])
    });
    FiredRule { position, element }
}

/// Works back from the deciding chain: the last jump into a chain is the one that did not return.
fn reported_path(
    evaluator: Evaluator<'_>,
    base: ChainId,
    jumps: &[Handle],
    mut chain: ChainId,
) -> Option<Vec<FiredRule>> {
    let (table, mut path) = (evaluator.table, Vec::new());
    for position in jumps.iter().rev().filter_map(|handle| table.find(*handle)) {
        if table.targets(&table[position]).any(|target| target == chain) {
            path.insert(0, fired_rule(evaluator, position, Some(chain)));
            chain = position.chain;
        }
    }
    (chain == base).then_some(path)
}

/// Of the paths that the packet can take, the one with most of the reported jumps.
fn fitting_path(
    evaluator: Evaluator<'_>,
    base: ChainId,
    jumps: &[Handle],
    chain: ChainId,
) -> Option<Vec<FiredRule>> {
    let reported = |path: &[FiredRule]| {
        path.iter().filter(|fired| jumps.contains(&evaluator.table[fired.position].handle)).count()
    };
    let arrivals = Walk::run(evaluator, base, Partial::UNKNOWN, Some(chain), &[]).arrivals;
    let best = arrivals.into_iter().min_by_key(|(path, doubts)| (Reverse(reported(path)), *doubts));
    best.map(|(path, _)| path)
}

/// The shortest path, whatever it tests: the description may be of the packet after its rewrite.
fn any_path(evaluator: Evaluator<'_>, base: ChainId, mut chain: ChainId) -> Vec<FiredRule> {
    let (table, mut entered_by, mut queue) =
        (evaluator.table, HashMap::new(), VecDeque::from([base]));
    while let Some(from) = queue.pop_front().filter(|_| !entered_by.contains_key(&chain)) {
        for (index, rule) in (0..).zip(&table[from].rules) {
            for target in table.targets(rule).filter(|target| *target != base) {
                entered_by.entry(target).or_insert_with(|| {
                    queue.push_back(target);
                    RulePosition { chain: from, index }
                });
            }
        }
    }
    let mut path = Vec::new();
    while let Some(&position) = entered_by.get(&chain) {
        path.insert(0, fired_rule(evaluator, position, Some(chain)));
        chain = position.chain;
    }
    path
}
