//! The packet counters of rules and policies. They keep moving after the rules are read, so the caller reads them.

use super::Ruleset;
use crate::model::{ChainId, Handle, NfTable, RulePosition};

/// What a counter says about whether its rule dropped a packet, from the least to the most telling.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CounterState {
    /// No packet has ever matched.
    Zero,
    /// It is zero, but the rule may have been written again after the drop, which loses the count.
    Reset,
    /// It has matched, but not since the rules were read.
    Still,
    /// The rule has no counter, or it could not be read.
    Unknown,
    Moved,
    /// It moved recently enough to account for the drop.
    JustMoved,
}

/// A rule, or a base chain's policy. It holds only until the ruleset's tables change.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct CounterId {
    pub(super) table_index: usize,
    pub(super) base: ChainId,
    pub(super) rule: Option<RulePosition>,
}

/// What it takes to ask the kernel for a counter.
pub struct Counter<'a> {
    pub table: &'a NfTable,
    pub chain: &'a str,
    /// nftables keeps a policy's counter in its chain. In a legacy table the policy is an entry like any other.
    pub is_policy: bool,
    pub handle: Handle,
    /// The count when the rules were read.
    pub packets: u64,
}

impl Ruleset {
    /// `None` if the rule counts nothing.
    pub fn counter(&self, id: CounterId) -> Option<Counter<'_>> {
        let table = self.tables().nth(id.table_index)?;
        let (chain, rule) = match id.rule {
            Some(position) => (position.chain, &table[position]),
            None => (id.base, &table[id.base].base.as_ref()?.policy),
        };
        Some(Counter {
            table,
            chain: &table[chain].name,
            is_policy: id.rule.is_none(),
            handle: rule.handle,
            packets: rule.packets?,
        })
    }

    /// Whether an nftables rule was already there, unchanged, in `previous`. Its counter has then kept its count.
    pub fn kept_rule(&self, id: CounterId, previous: &Self) -> bool {
        let (Some(table), Some(position)) = (self.nft_tables.get(id.table_index), id.rule) else {
            return false;
        };
        let rule = &table[position];
        let Some(old) = previous.nft_table(table.family, &table.name) else { return false };
        old.find(rule.handle).is_some_and(|position| old[position].statements == rule.statements)
    }
}
