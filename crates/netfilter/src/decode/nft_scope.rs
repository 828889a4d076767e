//! What the rules and set elements of one nftables table can refer to.

use std::collections::HashMap;

use tracer_model::rule::{Backend, Family};

use super::nft_attr as attr;
use crate::{
    abi,
    attrs::Attrs,
    model::{ChainId, RuleVerdict, Set, SetId},
};

/// Netlink messages refer to chains and sets by name. This turns the names into ids.
pub(super) struct TableScope {
    pub family: Family,
    pub backend: Backend,
    pub sets: Vec<Set>,
    pub set_ids: HashMap<String, SetId>,
    pub chain_ids: HashMap<Box<str>, ChainId>,
}

impl TableScope {
    pub(super) fn new(family: Family) -> Self {
        let (sets, set_ids, chain_ids) = Default::default();
        Self { family, backend: Backend::Nftables, sets, set_ids, chain_ids }
    }

    pub(super) fn chain_id(&self, name: &str) -> Option<ChainId> {
        self.chain_ids.get(name).copied()
    }

    /// The verdict in an `NFTA_DATA` attribute.
    pub(super) fn verdict(&self, data: Attrs<'_>) -> Option<RuleVerdict> {
        let verdict = Attrs(data.get(attr::DATA_VERDICT)?);
        let chain = || self.chain_id(&verdict.text(attr::VERDICT_CHAIN)?);
        Some(match verdict.be32(attr::VERDICT_CODE)?.cast_signed() {
            abi::NF_DROP => RuleVerdict::Drop,
            abi::NF_ACCEPT => RuleVerdict::Accept,
            abi::NFT_JUMP => RuleVerdict::Jump(chain()?),
            abi::NFT_GOTO => RuleVerdict::Goto(chain()?),
            abi::NFT_RETURN => RuleVerdict::Return,
            code if code & abi::NF_VERDICT_MASK == abi::NF_QUEUE => RuleVerdict::Queue,
            _ => RuleVerdict::Continue,
        })
    }
}
