//! A ruleset from bytes, for the fuzz target.
//!
//! The bytes are a list of netlink attributes, each holding what one of the kernel's answers would.

use tracer_model::rule::Family;

use super::Ruleset;
use crate::{
    attrs::Attrs,
    decode::{
        Extensions, IndexNames, IpsetBuilder, LegacyInfo, TableBuilder, legacy_table,
        nft_attr as attr,
    },
    model::{Ipsets, NfTable},
};

// The types of the attributes.
const FAMILY: u16 = 1;
const TABLE: u16 = 2;
const CHAIN: u16 = 3;
const SET: u16 = 4;
const ELEMENTS: u16 = 5;
const RULE: u16 = 6;
/// `struct ipt_getinfo`, and then the entries.
const LEGACY: u16 = 7;
const IPSET: u16 = 8;

/// What every ipset and interface is called.
const NAME: &str = "known";

struct FixedNames;

impl IndexNames for FixedNames {
    fn ipset(&mut self, _: u16) -> Option<String> {
        Some(NAME.to_owned())
    }

    fn interface(&mut self, index: u32) -> Option<String> {
        (index == 1).then(|| NAME.to_owned())
    }
}

impl Ruleset {
    pub fn from_fuzz_input(bytes: &[u8]) -> Option<Self> {
        let (mut ruleset, mut names) = (Self::default(), FixedNames);
        let extensions = &mut Extensions::new(&mut names);
        let family = Family::from_nfproto(Attrs(bytes).u8(FAMILY)?)?;
        ruleset.nft_tables.extend(nft_table(bytes, family, extensions));
        for (info, blob) in
            all(bytes, LEGACY).filter_map(|it| it.0.split_at_checked(LegacyInfo::LEN))
        {
            let info = LegacyInfo::decode(info, family == Family::Ip6);
            ruleset.legacy_tables.push(legacy_table(&info, blob.to_vec(), extensions));
        }
        let mut ipset = IpsetBuilder::default();
        all(bytes, IPSET).for_each(|message| ipset.add(message));
        ruleset.ipsets = Ipsets::from([(NAME.to_owned(), ipset.finish())]).into();
        Some(ruleset)
    }
}

fn all(bytes: &[u8], kind: u16) -> impl Iterator<Item = Attrs<'_>> {
    Attrs(bytes).iter().filter(move |(own, _)| *own == kind).map(|(_, message)| Attrs(message))
}

fn nft_table(bytes: &[u8], family: Family, extensions: &mut Extensions<'_>) -> Option<NfTable> {
    let mut table = TableBuilder::new(family, all(bytes, TABLE).next()?)?;
    all(bytes, CHAIN).for_each(|chain| table.add_chain(chain));
    table.end_chains();
    all(bytes, SET).for_each(|set| table.add_set(set));
    let filled = table.fill_sets::<()>(None, |set, each| {
        let is_own = |it: &Attrs<'_>| it.text(attr::SET_NAME).is_some_and(|name| name == set.name);
        all(bytes, ELEMENTS).filter(is_own).for_each(each);
        Ok(())
    });
    filled.ok()?;
    for rule in all(bytes, RULE) {
        let name = rule.text(attr::RULE_CHAIN).unwrap_or_default();
        if let Some(chain) = table.chain_ids().find(|&chain| table.chain_name(chain) == name) {
            table.add_rule(chain, rule, extensions);
        }
    }
    Some(table.finish())
}
