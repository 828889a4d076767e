//! What can be told of a netfilter rule without a packet: where it is, what it asks for, and who wrote it.

use std::net::IpAddr;

use tracer_model::{
    finding::{Owner, QuotedRule},
    rule::{Backend, Family},
    ruleset::{
        Chain, ChainId, Expr, Ipsets, Match, NfHook, NfRule, NfTable, Op, PacketEnd, PacketField,
        RuleVerdict, Statement,
    },
};
use tracer_netfilter::print;

use crate::{
    path::{ChainRef, RuleRef},
    world::{NetnsId, World},
};

static NO_IPSETS: Ipsets = Ipsets::new();

impl World {
    pub(crate) fn tables(&self, ns: NetnsId) -> &[NfTable] {
        self[ns].netfilter.get().map_or(&[], |rules| &rules.tables)
    }

    pub(crate) fn ipsets(&self, ns: NetnsId) -> &Ipsets {
        self[ns].netfilter.get().map_or(&NO_IPSETS, |rules| &rules.ipsets)
    }

    pub(crate) fn table(&self, chain: ChainRef) -> &NfTable {
        &self.tables(chain.ns)[chain.table]
    }

    pub(crate) fn chain(&self, chain: ChainRef) -> &Chain {
        &self.table(chain)[chain.id]
    }

    /// `None` for a policy.
    pub(crate) fn rule(&self, at: RuleRef) -> Option<&NfRule> {
        self.chain(at.chain).rules.get(at.index?)
    }

    /// Whether one of kube-proxy's chains for a single service tests for this destination. That shows an address to be a
    /// service's though the jump to the chain is lost.
    pub fn has_service_chain_for(&self, address: IpAddr) -> bool {
        let names_it = |test: &Match| {
            test.as_network(address.is_ipv6())
                == Some((PacketEnd::Destination, Op::Eq, address.into()))
        };
        let chains = self.roots().flat_map(|ns| self.tables(ns)).flat_map(|table| &table.chains);
        chains
            .filter(|chain| {
                ["KUBE-SVC-", "KUBE-SVL-", "service-"].iter().any(|it| chain.name.starts_with(it))
            })
            .any(|chain| chain.rules.iter().flat_map(NfRule::tests).any(names_it))
    }

    pub(crate) fn is_nfqueue(&self, at: RuleRef) -> bool {
        let queue = Statement::Verdict(RuleVerdict::Queue);
        self.rule(at).is_some_and(|rule| rule.meaning().any(|it| *it == queue))
    }

    /// With no rule, the chain's policy or else only its name.
    pub(crate) fn quote(&self, chain: ChainRef, rule: Option<&NfRule>) -> QuotedRule {
        let (table, own) = (self.table(chain), self.chain(chain));
        let text = match (rule, &own.base) {
            (Some(rule), _) => print::rule(table, chain.id, rule).text,
            (None, Some(base)) => print::policy(table, chain.id, &base.policy).text,
            (None, None) => String::new(),
        };
        let owner = self.owner(chain, rule);
        QuotedRule {
            backend: table.backend,
            table: table.name.clone(),
            chain: own.name.to_string(),
            text,
            owner,
        }
    }

    /// By the names that each program gives its tables and chains. A rule in a built-in chain belongs to whoever has the
    /// chain that it jumps to.
    pub(crate) fn owner(&self, chain: ChainRef, rule: Option<&NfRule>) -> Option<Owner> {
        let (table, own) = (self.table(chain), self.chain(chain));
        if is_firewallds(table, own) {
            return Some(Owner::Firewalld);
        }
        let by_name = [&table.name, &*own.name].into_iter().find_map(owner_by_name);
        let Some(rule) = rule else { return by_name.or_else(|| owner_of_policy(table, own)) };
        let is_calicos = rule.comments().any(|it| it.starts_with("cali:"));
        by_name
            .or_else(|| owner_by_name(&table[table.targets(rule).next()?].name))
            .or(is_calicos.then_some(Owner::Cni))
    }
}

/// With its iptables backend, firewalld has no table of its own.
fn is_firewallds(table: &NfTable, chain: &Chain) -> bool {
    let has_zones = || table.chains.iter().any(|it| it.name.ends_with("_ZONES"));
    let is_named_so =
        ["IN_", "OUT_", "FWD_", "PRE_", "POST_"].iter().any(|it| chain.name.starts_with(it));
    match table.backend {
        Backend::Nftables => matches!(&*table.name, "firewalld" | "firewalld_policy_drop"),
        _ => is_named_so && has_zones(),
    }
}

/// ufw and Docker both set a policy to DROP. `ufw disable` leaves the jumps to ufw's chains, but not those for its user.
fn owner_of_policy(table: &NfTable, chain: &Chain) -> Option<Owner> {
    let jumps_to = |owner| {
        let mut targets = chain.rules.iter().flat_map(|rule| table.targets(rule));
        targets.any(|id| owner_by_name(&table[id].name) == Some(owner))
    };
    let hook = chain.base.as_ref()?.hook?;
    if jumps_to(Owner::Ufw) && ufw_user_chain(table, hook).is_some() {
        return Some(Owner::Ufw);
    }
    (hook == NfHook::Forward && jumps_to(Owner::Docker)).then_some(Owner::Docker)
}

/// The chain that `ufw allow` and `ufw route allow` add to.
pub(crate) fn ufw_user_chain(table: &NfTable, hook: NfHook) -> Option<ChainId> {
    let start = if table.family == Family::Ip6 { "ufw6" } else { "ufw" };
    let end = match hook {
        NfHook::Input => "input",
        NfHook::Forward => "forward",
        NfHook::Output => "output",
        _ => return None,
    };
    chain_named(table, &format!("{start}-user-{end}"))
}

pub(crate) fn chain_named(table: &NfTable, name: &str) -> Option<ChainId> {
    let mut chains = (0..).map(ChainId).zip(&table.chains);
    chains.find(|(_, chain)| &*chain.name == name).map(|(id, _)| id)
}

fn owner_by_name(name: &str) -> Option<Owner> {
    const STARTS: [(&str, Owner); 5] = [
        (
            "KUBE-ROUTER KUBE-POD-FW KUBE-NWPLCY kube-router kube-network-policies kindnet",
            Owner::Cni,
        ),
        (
            "cali FLANNEL flannel CNI- cni_ CILIUM WEAVE ANTREA AWS-SNAT AWS-CONNMARK IP-MASQ",
            Owner::Cni,
        ),
        ("KUBE- kube-proxy", Owner::KubeProxy),
        ("ufw- ufw6-", Owner::Ufw),
        ("DOCKER", Owner::Docker),
    ];
    STARTS
        .into_iter()
        .find(|(starts, _)| starts.split(' ').any(|it| name.starts_with(it)))
        .map(|(_, owner)| owner)
}

/// The tests in one statement, which for an iptables match can be several.
pub(crate) fn conditions(statement: &Statement) -> impl Iterator<Item = &Match> {
    let all = match statement {
        Statement::Preformatted(preformatted) => &preformatted.meaning[..],
        other => std::slice::from_ref(other),
    };
    all.iter().filter_map(|it| if let Statement::Match(test) = it { Some(test) } else { None })
}

/// Whether a test says where a packet is going, and so what its rule is for.
pub(crate) fn tests_destination(test: &Match, ipv6: bool) -> bool {
    let is_destination = |field: PacketField| {
        field.as_address(ipv6) == Some(PacketEnd::Destination)
            || matches!(field, PacketField::Fib(..))
            || [
                PacketField::port(PacketEnd::Destination),
                PacketField::L4PROTO,
                PacketField::protocol(ipv6),
            ]
            .contains(&field)
    };
    match test {
        Match::Ipset(set) => set.sides.contains(&PacketEnd::Destination),
        Match::Not(test) => tests_destination(test, ipv6),
        test => test.reads(&is_destination),
    }
}

/// Whether a rule that matched asks for one destination address or, on the namespace's own address, for one port.
pub(crate) fn names_destination(rule: &NfRule, ipv6: bool, is_local: bool) -> bool {
    let is_destination = |value: &Expr| {
        *value == Expr::Field(PacketField::address(PacketEnd::Destination, ipv6))
            || (is_local && *value == Expr::Field(PacketField::port(PacketEnd::Destination)))
    };
    rule.meaning().any(|statement| match statement {
        Statement::Match(Match::Compare(value, Op::Eq, _)) => is_destination(value),
        Statement::Match(Match::Member { lookup, invert: false })
        | Statement::VerdictMap(lookup) => lookup.key.iter().any(is_destination),
        _ => false,
    })
}
