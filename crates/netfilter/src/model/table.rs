//! Tables, chains and rules.

use std::ops::Index;

use tracer_model::rule::{Backend, Family};

use super::{Match, Nat, RuleVerdict, Set, SetId, Statement};
use crate::NfHook;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ChainId(pub(crate) u32);

/// Identifies a rule in its table: the nftables handle, or the offset in a legacy blob.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Handle(pub u64);

/// Where a rule stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RulePosition {
    pub chain: ChainId,
    pub index: u32,
}

/// A rule.
#[derive(Clone, Debug)]
pub(crate) struct NfRule {
    pub handle: Handle,
    pub statements: Box<[Statement]>,
    /// Its counter when it was read, if it has one.
    pub packets: Option<u64>,
}

impl NfRule {
    /// Its statements, with each preformatted one replaced by what it means.
    pub(crate) fn meaning(&self) -> impl Iterator<Item = &Statement> {
        self.statements.iter().flat_map(|statement| match statement {
            Statement::Preformatted(preformatted) => &preformatted.meaning[..],
            statement => std::slice::from_ref(statement),
        })
    }

    pub(crate) fn tests(&self) -> impl Iterator<Item = &Match> {
        self.meaning().filter_map(|statement| {
            if let Statement::Match(test) = statement { Some(test) } else { None }
        })
    }

    pub(crate) fn comments(&self) -> impl Iterator<Item = &str> {
        self.statements
            .iter()
            .filter_map(|s| if let Statement::Comment(text) = s { Some(&**text) } else { None })
    }

    /// Whether it does nothing but drop, as a DROP policy does.
    pub(crate) fn only_drops(&self) -> bool {
        *self.statements == [Statement::Verdict(RuleVerdict::Drop)]
    }

    pub(crate) fn nat(&self) -> Option<&Nat> {
        self.statements.iter().find_map(|statement| {
            if let Statement::Nat(nat) = statement { Some(&**nat) } else { None }
        })
    }
}

/// What makes a chain a base chain.
#[derive(Clone, Debug)]
pub(crate) struct Base {
    /// `None` for the hooks that are not evaluated: netdev egress and ARP's.
    pub hook: Option<NfHook>,
    pub priority: i32,
    pub nat: bool,
    /// The interfaces of an ingress chain.
    pub devices: Vec<String>,
    /// The policy, as a last rule that matches everything.
    pub policy: NfRule,
}

#[derive(Clone, Debug)]
pub struct Chain {
    pub name: Box<str>,
    pub(crate) base: Option<Box<Base>>,
    pub(crate) rules: Vec<NfRule>,
}

#[derive(Clone, Debug)]
pub struct NfTable {
    pub backend: Backend,
    pub family: Family,
    pub name: String,
    pub(crate) chains: Vec<Chain>,
    pub(crate) sets: Vec<Set>,
    bases: Vec<ChainId>,
    by_handle: Vec<RulePosition>,
}

impl NfTable {
    pub(crate) fn new(
        backend: Backend,
        family: Family,
        name: String,
        mut chains: Vec<Chain>,
        sets: Vec<Set>,
    ) -> Self {
        chains.shrink_to_fit();
        let mut bases = Vec::new();
        let mut places = Vec::new();
        for (id, chain) in (0..).map(ChainId).zip(&mut chains) {
            chain.rules.shrink_to_fit();
            bases.extend(chain.base.as_ref().map(|_| id));
            for (index, rule) in (0..).zip(&chain.rules) {
                places.push((rule.handle, RulePosition { chain: id, index }));
            }
        }
        places.sort_unstable_by_key(|(handle, _)| *handle);
        let by_handle = places.iter().map(|(_, place)| *place).collect();
        Self { backend, family, name, chains, sets, bases, by_handle }
    }

    pub(crate) fn rule_count(&self) -> usize {
        self.by_handle.len()
    }

    pub(crate) fn bases(&self) -> impl Iterator<Item = (ChainId, &Base)> {
        self.bases.iter().filter_map(|&id| Some((id, self[id].base.as_deref()?)))
    }

    pub(crate) fn chain(&self, name: &str) -> Option<&Chain> {
        self.chains.iter().find(|chain| &*chain.name == name)
    }

    pub(crate) fn set(&self, name: &str) -> Option<&Set> {
        self.sets.iter().find(|set| set.name == name)
    }

    pub(crate) fn find(&self, handle: Handle) -> Option<RulePosition> {
        let at = self.by_handle.binary_search_by_key(&handle, |&place| self[place].handle).ok()?;
        Some(self.by_handle[at])
    }

    /// Every chain that a rule can jump or go to.
    pub(crate) fn targets<'a>(&'a self, rule: &'a NfRule) -> impl Iterator<Item = ChainId> + 'a {
        let verdicts = rule.statements.iter().flat_map(|statement| {
            let (direct, mapped) = match statement {
                Statement::Verdict(verdict) => (Some(*verdict), &[][..]),
                Statement::VerdictMap(lookup) => (None, &self[lookup.set].elements[..]),
                _ => (None, &[][..]),
            };
            direct.into_iter().chain(mapped.iter().filter_map(|element| element.verdict))
        });
        verdicts.filter_map(RuleVerdict::chain)
    }
}

// Ids come only from the decoders, which take them from the table that they are building.

impl Index<ChainId> for NfTable {
    type Output = Chain;
    fn index(&self, id: ChainId) -> &Chain {
        &self.chains[id.0 as usize]
    }
}

impl Index<RulePosition> for NfTable {
    type Output = NfRule;
    fn index(&self, place: RulePosition) -> &NfRule {
        &self[place.chain].rules[place.index as usize]
    }
}

impl Index<SetId> for NfTable {
    type Output = Set;
    fn index(&self, id: SetId) -> &Set {
        &self.sets[id.0 as usize]
    }
}
