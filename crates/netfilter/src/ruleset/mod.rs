//! The rules of one network namespace, and the questions that they answer.

mod audit;
mod counters;
mod drop;
#[cfg(feature = "fuzzing")]
mod fuzzing;
mod nat;
mod observed;
mod redirect;
mod shadow;
mod trail;

pub use self::{drop::DropOrigin, redirect::LikelyDnat};
use std::time::Instant;

use ipnet::IpNet;
use tracer_model::rule::{Backend, Family, Generation, Rule};

use self::counters::Counters;
use crate::{
    NfHook, PacketInfo, ProxyMode, ServiceFrontend, abi, cni,
    decode::xt::Extensions,
    eval::{Evaluator, PacketView},
    kernel::{Error, IpsetReader, KernelIndexNames, LegacyReader, NftReader},
    kube,
    model::{Base, ChainId, Match, NfTable},
    print,
};

/// A copy of the netfilter rules of the calling thread's network namespace.
///
/// It may move between threads that share that namespace.
pub struct Rulebook {
    nft: NftReader,
    legacy: LegacyReader,
    ipsets: IpsetReader,
    nft_tables: Vec<NfTable>,
    /// The nftables tables before their last change, for events that were under way.
    previous: (Generation, Vec<NfTable>),
    generation: Generation,
    /// When the rules were last found changed, which restarts their counters.
    rewritten: Option<Instant>,
    counters: Counters,
    proxy_mode: Option<ProxyMode>,
}

/// A base chain, with its table.
#[derive(Clone, Copy)]
struct HookedChain<'a> {
    table: &'a NfTable,
    /// The table's position in [`Rulebook::tables`].
    table_index: usize,
    chain: ChainId,
    base: &'a Base,
}

impl Rulebook {
    /// A kernel with no rules, or no netfilter, gives an empty book.
    pub fn read() -> Result<Self, Error> {
        Self::empty(NftReader::default()).first_read()
    }

    /// The same, after `glance` has had what [`Self::services`] will give, perhaps without endpoints, in a fraction of
    /// the time. It is not called if there are only legacy tables, which cannot be read in part.
    pub fn read_after_glance(glance: impl FnOnce(Vec<ServiceFrontend>)) -> Result<Self, Error> {
        let mut nft = NftReader::default();
        nft.only_chains = Some(&kube::DISPATCHERS);
        let mut book = Self::empty(nft).first_read()?;
        if !book.nft_tables.is_empty() {
            glance(book.services());
        }
        (book.nft, book.nft_tables) = Default::default();
        book.first_read()
    }

    fn empty(nft: NftReader) -> Self {
        Self {
            nft,
            legacy: LegacyReader::default(),
            ipsets: IpsetReader::default(),
            nft_tables: Vec::new(),
            previous: (Generation(0), Vec::new()),
            generation: Generation(0),
            rewritten: None,
            counters: Counters::default(),
            proxy_mode: None,
        }
    }

    fn first_read(mut self) -> Result<Self, Error> {
        self.refresh()?;
        (self.generation, self.rewritten) = (Generation(1), None);
        Ok(self)
    }

    /// Catches up with the kernel, and says whether anything changed. Cheap if nothing did.
    pub fn refresh(&mut self) -> Result<bool, Error> {
        let rules = self.refresh_rules();
        // A read that failed half way may have changed the book too.
        if !matches!(rules, Ok(false)) {
            self.generation.0 += 1;
            self.rewritten = Some(Instant::now());
            self.counters.forget();
            self.proxy_mode = kube::proxy_mode(self.tables());
            let rules =
                self.tables().flat_map(|table| &table.chains).flat_map(|chain| &chain.rules);
            let tested = rules.flat_map(|rule| rule.tests()).filter_map(ipset_name);
            self.ipsets.want(tested.chain(self.tables().flat_map(cni::target_sets)).collect());
        }
        let (rules, members) = (rules?, self.ipsets.refresh()?);
        self.generation.0 += u64::from(members && !rules);
        Ok(rules || members)
    }

    fn refresh_rules(&mut self) -> Result<bool, Error> {
        let mut names = KernelIndexNames;
        let mut extensions = Extensions::new(&mut names);
        let changed = self.nft.changed()?;
        if changed {
            // Never hold three copies.
            self.previous.1.clear();
            let tables = self.nft.read(&self.nft_tables, &mut extensions)?;
            self.previous = (self.generation, std::mem::replace(&mut self.nft_tables, tables));
        }
        Ok(self.legacy.refresh(&mut extensions)? || changed)
    }

    pub fn generation(&self) -> Generation {
        self.generation
    }

    /// Each backend that has a table, with its number of rules.
    pub fn backends(&self) -> Vec<(Backend, usize)> {
        let count = |backend| {
            let tables = self.tables().filter(|table| table.backend == backend);
            Some((backend, tables.map(NfTable::rule_count).reduce(|a, b| a + b)?))
        };
        [Backend::IptablesNft, Backend::IptablesLegacy, Backend::Nftables]
            .into_iter()
            .filter_map(count)
            .collect()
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
        self.proxy_mode
    }

    fn tables(&self) -> impl Iterator<Item = &NfTable> + Clone {
        self.nft_tables.iter().chain(self.legacy.tables.iter().map(|legacy| &legacy.table))
    }

    fn evaluator<'a>(&'a self, table: &'a NfTable, view: &'a PacketView<'a>) -> Evaluator<'a> {
        Evaluator { table, ipsets: &self.ipsets.sets, view }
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
        let mut chains = Vec::new();
        for (table_index, table) in self.tables().enumerate().filter(|(_, table)| sees(table)) {
            let bases = table
                .bases()
                .filter(|(_, base)| base.hook == Some(hook) && arrived_on(&base.devices));
            chains.extend(bases.map(|(chain, base)| HookedChain {
                table,
                table_index,
                chain,
                base,
            }));
        }
        chains.sort_by_key(|hooked| (hooked.priority(), hooked.base.priority));
        chains
    }
}

impl HookedChain<'_> {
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
