//! The rules of one network namespace, and the questions that they answer.

mod counters;
mod drop;
mod excerpt;
#[cfg(feature = "fuzzing")]
mod fuzzing;
mod nat;
mod observed;
mod redirect;
mod rule_path;
mod shadow;

use std::{collections::BTreeSet, sync::Arc};

use ipnet::IpNet;
use tracer_model::rule::{Backend, Family, Generation, Rule};

pub use self::{
    counters::{Counter, CounterId, CounterState},
    drop::DropOrigin,
    excerpt::excerpt,
    observed::{TracedRule, TracedVerdict},
    redirect::LikelyDnat,
};
use crate::{
    NfHook, PacketInfo, ProxyMode, ServiceFrontend, abi, cni,
    eval::{Evaluator, PacketView, Partial, Walk},
    kube,
    model::{Base, ChainId, Ipsets, Match, NfTable},
    print, summary,
};

/// The netfilter rules of one network namespace at one moment, as plain data.
#[derive(Clone, Debug)]
pub struct Ruleset {
    /// Explanations carry it, to tell which version of the rules they are about.
    pub generation: Generation,
    /// The tables of nf_tables, which include those of iptables-nft.
    pub nft_tables: Vec<NfTable>,
    pub legacy_tables: Vec<NfTable>,
    /// Those that [`Self::ipset_names`] lists. A rule that tests one that is missing may or may not match.
    pub ipsets: Arc<Ipsets>,
}

impl Default for Ruleset {
    fn default() -> Self {
        let (nft_tables, legacy_tables, ipsets) = Default::default();
        Self { generation: Generation(0), nft_tables, legacy_tables, ipsets }
    }
}

/// A base chain, with its table.
#[derive(Clone, Copy)]
struct HookedChain<'a> {
    table: &'a NfTable,
    /// The table's position in [`Ruleset::tables`].
    table_index: usize,
    chain: ChainId,
    base: &'a Base,
    ipsets: &'a Ipsets,
}

impl Ruleset {
    /// The ipsets that rules test, and those that show the direction of kube-router's policies.
    pub fn ipset_names(&self) -> BTreeSet<String> {
        let rules = self.tables().flat_map(|table| &table.chains).flat_map(|chain| &chain.rules);
        let tested = rules.flat_map(|rule| rule.tests()).filter_map(ipset_name);
        tested.chain(self.tables().flat_map(cni::target_sets)).collect()
    }

    /// Each backend that has a table, with its number of rules.
    pub fn backends(&self) -> Vec<(Backend, usize)> {
        summary::rule_counts(self.tables())
    }

    /// Every rule of a backend, in print.
    pub fn rules(&self, backend: Backend) -> impl Iterator<Item = Rule> {
        self.tables().filter(move |table| table.backend == backend).flat_map(|table| {
            (0..).map(ChainId).zip(&table.chains).flat_map(move |(id, chain)| {
                chain.rules.iter().map(move |rule| print::rule(table, id, rule))
            })
        })
    }

    /// The services in kube-proxy's rules, those with no endpoints too. IPVS mode names none.
    pub fn services(&self) -> Vec<ServiceFrontend> {
        kube::services(self.tables())
    }

    /// kube-proxy's `--cluster-cidr`, where its rules reveal it.
    pub fn cluster_cidrs(&self) -> Vec<IpNet> {
        kube::cluster_cidrs(self.tables())
    }

    pub fn proxy_mode(&self) -> Option<ProxyMode> {
        kube::proxy_mode(self.tables())
    }

    fn tables(&self) -> impl Iterator<Item = &NfTable> + Clone {
        self.nft_tables.iter().chain(&self.legacy_tables)
    }

    fn nft_table(&self, family: Family, name: &str) -> Option<&NfTable> {
        self.nft_tables.iter().find(|table| table.family == family && table.name == name)
    }

    /// The base chains that may see the packet at a hook, in the order that they run.
    fn hooked(&self, hook: NfHook, packet: &PacketInfo) -> Vec<HookedChain<'_>> {
        let sees = |table: &NfTable| match table.family {
            Family::Ip => packet.dst.is_ipv4(),
            Family::Ip6 => packet.dst.is_ipv6(),
            Family::Inet | Family::Netdev => true,
            Family::Bridge => hook != NfHook::Forward || packet.bridged != Some(false),
            Family::Arp => false,
        };
        let arrived_on = |devices: &[String]| {
            let mut known =
                [&packet.in_interface, &packet.physdev_in].into_iter().flatten().peekable();
            hook != NfHook::Ingress
                || known.peek().is_none()
                || known.any(|name| devices.contains(name))
        };
        let (mut chains, ipsets) = (Vec::new(), &*self.ipsets);
        for (table_index, table) in self.tables().enumerate().filter(|(_, table)| sees(table)) {
            for (chain, base) in table.bases() {
                if base.hook == Some(hook) && arrived_on(&base.devices) {
                    chains.push(HookedChain { table, table_index, chain, base, ipsets });
                }
            }
        }
        chains.sort_by_key(|hooked| (hooked.priority(), hooked.base.priority));
        chains
    }
}

impl HookedChain<'_> {
    fn evaluator<'a>(&'a self, view: &'a PacketView<'a>) -> Evaluator<'a> {
        Evaluator { table: self.table, ipsets: self.ipsets, view }
    }

    fn walk<'a>(&'a self, view: &'a PacketView<'a>, mark: Partial) -> Walk<'a> {
        Walk::run(self.evaluator(view), self.chain, mark, None, &[])
    }

    /// NAT chains all run from the NAT core's own hook; their priorities only order them there.
    fn priority(&self) -> i32 {
        match self.base.hook {
            _ if !self.base.nat => self.base.priority,
            Some(NfHook::Prerouting | NfHook::Output) => abi::NF_IP_PRI_NAT_DST,
            _ => abi::NF_IP_PRI_NAT_SRC,
        }
    }

    fn at_ip_layer(&self) -> bool {
        matches!(self.table.family, Family::Ip | Family::Ip6 | Family::Inet)
    }
}

fn ipset_name(test: &Match) -> Option<String> {
    match test {
        Match::Ipset(wanted) => Some(wanted.name.clone()),
        Match::Not(test) => ipset_name(test),
        _ => None,
    }
}
