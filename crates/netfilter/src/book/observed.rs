//! Names a rule that the kernel reported by its handle.

use std::{
    cmp::Reverse,
    collections::{HashMap, VecDeque},
};

use tracer_model::rule::{Action, Basis, Explanation, Family, Generation};

use super::{
    Rulebook,
    trail::{trail, verdict_map},
};
use crate::{
    Packet,
    eval::{Hop, Judge, Partial, View, Walk},
    model::{ChainId, Handle, NfTable, RulePosition},
};

impl Rulebook {
    /// Explains a verdict that nftables reported.
    ///
    /// `jumps` has the handles of the jump and goto rules that fired, in order, those that came back
    /// among them; if some are missing, the way that fits `packet` is found. `rule` is the deciding
    /// rule's handle, or `None` for the base chain's policy.
    pub fn observed(
        &self,
        family: Family,
        table: &str,
        base_chain: &str,
        jumps: &[u64],
        rule: Option<u64>,
        packet: &Packet,
    ) -> Option<Explanation> {
        let jumps: Vec<_> = jumps.iter().copied().map(Handle).collect();
        let resolve = |generation, tables: &[NfTable]| {
            let table =
                tables.iter().find(|found| found.family == family && found.name == table)?;
            self.resolve(generation, table, base_chain, &jumps, rule.map(Handle), packet)
        };
        // A table that is made anew uses its handles again, for other rules.
        match resolve(self.generation, &self.nft_tables) {
            Some((explanation, true)) => Some(explanation),
            current => match resolve(self.previous.0, &self.previous.1) {
                Some((explanation, true)) => Some(explanation),
                previous => current.or(previous).map(|(explanation, _)| explanation),
            },
        }
    }

    /// Also says whether the rule can have decided this packet.
    fn resolve(
        &self,
        generation: Generation,
        table: &NfTable,
        base_chain: &str,
        jumps: &[Handle],
        rule: Option<Handle>,
        packet: &Packet,
    ) -> Option<(Explanation, bool)> {
        let (base, hook) = table.bases().find(|(id, _)| *table[*id].name == *base_chain)?;
        let view = View::new(packet, hook.hook);
        let judge = self.judge(table, &view);
        let (trail, fits) = match rule {
            None => (trail(judge, base, &[], None)?, true),
            Some(handle) => {
                let place = table.find(handle)?;
                let path = reported_path(judge, base, jumps, place.chain)
                    .or_else(|| fitting_path(judge, base, jumps, place.chain))
                    .unwrap_or_else(|| any_path(judge, base, place.chain));
                let trail = trail(judge, base, &path, Some(hop(judge, place, None)))?;
                let fits = judge.may_match(&table[place]) && trail.action != Action::Other;
                (trail, fits)
            }
        };
        Some((
            Explanation { basis: Basis::Observed, generation, trail, candidates: Vec::new() },
            fits,
        ))
    }
}

/// Finds the element of a verdict map that led into a chain, or with `None` that decided.
fn hop(judge: Judge<'_>, place: RulePosition, into: Option<ChainId>) -> Hop {
    let element = verdict_map(&judge.table[place]).and_then(|lookup| {
        let elements = &judge.table[lookup.set].elements;
        let mut found = judge.search(lookup, Partial::UNKNOWN)?.elements;
        found.retain(|&index| {
            elements[index].verdict.is_some_and(|verdict| verdict.chain() == into)
        });
        let verdict = elements[*found.first()?].verdict;
        found.iter().all(|&index| elements[index].verdict == verdict).then(|| found[0])
    });
    Hop { place, element }
}

/// Works back from the deciding chain: the last jump into a chain is the one that did not return.
fn reported_path(
    judge: Judge<'_>,
    base: ChainId,
    jumps: &[Handle],
    mut chain: ChainId,
) -> Option<Vec<Hop>> {
    let (table, mut path) = (judge.table, Vec::new());
    for place in jumps.iter().rev().filter_map(|handle| table.find(*handle)) {
        if table.targets(&table[place]).any(|target| target == chain) {
            path.insert(0, hop(judge, place, Some(chain)));
            chain = place.chain;
        }
    }
    (chain == base).then_some(path)
}

/// Of the ways that the packet can take, the one with most of the reported jumps.
fn fitting_path(
    judge: Judge<'_>,
    base: ChainId,
    jumps: &[Handle],
    chain: ChainId,
) -> Option<Vec<Hop>> {
    let reported = |path: &[Hop]| {
        path.iter().filter(|hop| jumps.contains(&judge.table[hop.place].handle)).count()
    };
    let arrivals = Walk::run(judge, base, Partial::UNKNOWN, Some(chain)).arrivals;
    let best = arrivals.into_iter().min_by_key(|(path, doubts)| (Reverse(reported(path)), *doubts));
    best.map(|(path, _)| path)
}

/// The shortest way, whatever it tests: the description may be of the packet after its rewrite.
fn any_path(judge: Judge<'_>, base: ChainId, mut chain: ChainId) -> Vec<Hop> {
    let (table, mut entered_by, mut queue) = (judge.table, HashMap::new(), VecDeque::from([base]));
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
    while let Some(&place) = entered_by.get(&chain) {
        path.insert(0, hop(judge, place, Some(chain)));
        chain = place.chain;
    }
    path
}
