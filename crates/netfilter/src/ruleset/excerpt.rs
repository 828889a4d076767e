//! Cuts a ruleset down to what some packets can meet, so that a snapshot of a node with thousands of services is small.
//!
//! A rule is left out only if it asks for one particular address, port or pod interface, and that is not among those
//! wanted. Chains that only such rules lead to go with them.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use ipnet::IpNet;
use tracer_model::rule::Family;

use super::Ruleset;
use crate::{model::*, print::iptables::interface};

/// Tables and sets up to these sizes are kept whole.
const WHOLE_TABLE: usize = 300;
const WHOLE_SET: usize = 64;
/// Of the chains that nothing jumps to, this many are kept. A lost jump leaves one, and kube-proxy may leave thousands.
const MAX_ORPHANS: usize = 16;
/// DNAT adds its targets to the scope, and rules about those may translate again.
const ROUNDS: usize = 3;

impl Ruleset {
    /// `scope` grows by where the rules may translate its packets to. `other_pods` names the interfaces that
    /// those packets do not cross.
    pub fn excerpt(
        &self,
        scope: &mut PacketScope,
        other_pods: &BTreeSet<String>,
    ) -> RulesetExcerpt {
        excerpt(self.tables(), &self.ipsets, scope, other_pods)
    }

    /// All of it, in the form that a snapshot holds.
    pub fn into_whole(mut self) -> RulesetExcerpt {
        self.nft_tables.append(&mut self.legacy_tables);
        RulesetExcerpt {
            tables: self.nft_tables,
            ipsets: Arc::unwrap_or_clone(self.ipsets),
            scope: None,
        }
    }
}

/// [`Ruleset::excerpt`], for the tables of a whole snapshot.
pub fn excerpt<'a>(
    all: impl Iterator<Item = &'a NfTable> + Clone,
    all_ipsets: &Ipsets,
    scope: &mut PacketScope,
    other_pods: &BTreeSet<String>,
) -> RulesetExcerpt {
    let surveys: Vec<_> = all.clone().map(TableSurvey::of).collect();
    for _ in 0..ROUNDS {
        let before = scope.clone();
        let selector = Selector { scope: &before, other_pods };
        for survey in &surveys {
            // The backends of another service's orphan are none of these packets'.
            let orphans = selector.orphans(survey).filter(|(rank, _)| *rank != Rank::Unrelated);
            add_nat_targets(&selector.table(survey, orphans), scope);
        }
        if *scope == before {
            break;
        }
    }
    let selector = Selector { scope, other_pods };
    let tables: Vec<_> =
        surveys.iter().map(|it| selector.table(it, selector.orphans(it))).collect();
    let ipsets = selector.ipsets(all_ipsets, &tables);
    let is_whole = tables.iter().map(size).eq(all.clone().map(size))
        && ipsets.iter().all(|(name, set)| all_ipsets.get(name) == Some(set));
    let recorded = || PacketScope { other_pods: other_pods.clone(), ..scope.clone() };
    RulesetExcerpt { tables, ipsets, scope: (!is_whole).then(recorded) }
}

fn size(table: &NfTable) -> usize {
    let elements: usize = table.sets.iter().map(|set| set.elements.len()).sum();
    table.chains.len() + table.rule_count() + elements
}

fn rules(table: &NfTable) -> impl Iterator<Item = &NfRule> {
    table.chains.iter().flat_map(|chain| &chain.rules)
}

fn add_nat_targets(table: &NfTable, scope: &mut PacketScope) {
    for nat in rules(table).filter_map(NfRule::nat) {
        scope.addresses.extend(nat.addresses.map(|(first, _)| first));
        scope.ports.extend(nat.ports.map(|(first, _)| first));
        let Some(Expr::Mapped(lookup)) = &nat.computed else { continue };
        for element in &table[lookup.set].elements {
            if let Some(to) = element.endpoint(nat.ipv6, 0) {
                scope.addresses.insert(to.ip());
                scope.ports.extend(Some(to.port()).filter(|port| *port != 0));
            } else if let Some(port) = &element.data {
                scope.ports.insert(Word::new(port).as_port());
            }
        }
    }
}

/// Whether a rule is for IPv6 or for IPv4. If it is for neither alone, no offset is known to be an address.
fn is_ipv6(table: &NfTable, rule: &NfRule) -> Option<bool> {
    let selected = rule.tests().filter_map(|test| match test {
        Match::Compare(Expr::Field(field), Op::Eq, word) => field.selects_family(word),
        _ => None,
    });
    let mut families = [table.family].into_iter().chain(selected);
    families.find(|it| matches!(it, Family::Ip | Family::Ip6)).map(|it| it == Family::Ip6)
}

/// The key that a set is searched for, and whether that is in IPv6.
type Search<'a> = (&'a [Expr], Option<bool>);

/// What is known of a table whatever the scope is.
struct TableSurvey<'a> {
    table: &'a NfTable,
    orphans: Vec<ChainId>,
    /// For each set.
    searches: Vec<Vec<Search<'a>>>,
}

impl<'a> TableSurvey<'a> {
    fn of(table: &'a NfTable) -> Self {
        let mut is_entered: Vec<_> = table.chains.iter().map(|it| it.base.is_some()).collect();
        let mut searches = vec![Vec::new(); table.sets.len()];
        let mut lookups = Vec::new();
        for rule in rules(table) {
            table.targets(rule).for_each(|target| is_entered[target.0 as usize] = true);
            lookups.extend(rule.meaning().filter_map(statement_lookup));
            while let Some(SetLookup { key, set }) = lookups.pop() {
                lookups.extend(key.iter().filter_map(value_lookup));
                let (known, search) =
                    (&mut searches[set.0 as usize], (&key[..], is_ipv6(table, rule)));
                if !known.contains(&search) {
                    known.push(search);
                }
            }
        }
        let all = (0..).map(ChainId).zip(is_entered);
        let orphans = all.filter(|(_, is_entered)| !is_entered).map(|(id, _)| id).collect();
        Self { table, orphans, searches }
    }
}

fn statement_lookup(statement: &Statement) -> Option<&SetLookup> {
    match statement {
        Statement::Match(Match::Member { lookup, .. }) | Statement::VerdictMap(lookup) => {
            Some(lookup)
        }
        Statement::Match(Match::Compare(value, ..) | Match::Range { value, .. })
        | Statement::Assign(_, value) => value_lookup(value),
        Statement::Nat(nat) => value_lookup(nat.computed.as_ref()?),
        _ => None,
    }
}

fn value_lookup(value: &Expr) -> Option<&SetLookup> {
    match value {
        Expr::Mapped(lookup) => Some(lookup),
        Expr::Bitwise(bitwise) => value_lookup(&bitwise.value),
        Expr::Swapped(value) => value_lookup(value),
        Expr::Field(_) | Expr::Const(_) | Expr::Opaque(_) => None,
    }
}

/// The chains or sets that are kept. Each gets the next id when the first reference to it is met.
#[derive(Default)]
struct Renumbering {
    old: Vec<u32>,
    new: HashMap<u32, u32>,
}

impl Renumbering {
    fn keep(&mut self, id: u32) -> u32 {
        *self.new.entry(id).or_insert_with(|| {
            self.old.push(id);
            self.old.len() as u32 - 1
        })
    }
}

/// Which of the scope's addresses an orphan names. A service's chain tests the destination, and a backend's the source.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Destination,
    Source,
    Unrelated,
}

struct Selector<'a> {
    scope: &'a PacketScope,
    other_pods: &'a BTreeSet<String>,
}

impl Selector<'_> {
    fn table(
        &self,
        survey: &TableSurvey<'_>,
        orphans: impl Iterator<Item = (Rank, ChainId)>,
    ) -> NfTable {
        let table = survey.table;
        if size(table) <= WHOLE_TABLE {
            return table.clone();
        }
        let (mut chain_ids, mut set_ids) = (Renumbering::default(), Renumbering::default());
        for root in table.bases().map(|(id, _)| id).chain(orphans.map(|(_, id)| id)) {
            chain_ids.keep(root.0);
        }
        let (mut chains, mut sets) = (Vec::new(), Vec::new());
        while chains.len() < chain_ids.old.len() || sets.len() < set_ids.old.len() {
            let (done_chains, done_sets) = (chains.len(), sets.len());
            let chain = |&id| self.chain(table, ChainId(id));
            chains.extend(chain_ids.old[done_chains..].iter().map(chain));
            let set = |&id| self.set(&table[SetId(id)], &survey.searches[id as usize]);
            sets.extend(set_ids.old[done_sets..].iter().map(set));
            renumber(
                &mut chains[done_chains..],
                &mut sets[done_sets..],
                &mut |id| id.0 = chain_ids.keep(id.0),
                &mut |id| id.0 = set_ids.keep(id.0),
            );
        }
        NfTable::new(table.backend, table.family, table.name.clone(), chains, sets)
    }

    fn orphans(&self, survey: &TableSurvey<'_>) -> impl Iterator<Item = (Rank, ChainId)> {
        let table = survey.table;
        let rank = |rule: &NfRule| {
            let ipv6 = is_ipv6(table, rule)?;
            let networks = rule.tests().filter_map(|test| test.as_network(ipv6));
            let named = networks.filter(|(_, _, net)| {
                net.prefix_len() == net.max_prefix_len()
                    && self.scope.addresses.contains(&net.addr())
            });
            let rank =
                |end| if end == PacketEnd::Source { Rank::Source } else { Rank::Destination };
            named.map(|(end, ..)| rank(end)).min()
        };
        let ranked = |&id: &ChainId| {
            (table[id].rules.iter().filter_map(rank).min().unwrap_or(Rank::Unrelated), id)
        };
        let mut orphans: Vec<_> = survey.orphans.iter().map(ranked).collect();
        orphans.sort_by_key(|(rank, _)| *rank);
        orphans.into_iter().take(MAX_ORPHANS)
    }

    fn chain(&self, table: &NfTable, id: ChainId) -> Chain {
        let Chain { name, base, rules } = &table[id];
        let rules = rules.iter().filter(|rule| self.may_act(rule, is_ipv6(table, rule)));
        Chain { name: name.clone(), base: base.clone(), rules: rules.cloned().collect() }
    }

    /// nft runs a rule from left to right, so a test cannot undo what stands before it.
    fn may_act(&self, rule: &NfRule, ipv6: Option<bool>) -> bool {
        let is_passive =
            |it: &&Statement| matches!(it, Statement::Match(_) | Statement::Comment(_));
        rule.meaning().take_while(is_passive).all(|statement| match statement {
            Statement::Match(Match::Compare(value, Op::Eq, word)) => {
                // A shorter word is a prefix, unless it is a name with its NUL.
                let is_name = matches!(value, Expr::Field(PacketField::Meta(_)));
                let is_prefix = word.len() != value.width(ipv6 == Some(true)) && !is_name;
                is_prefix || self.may_be_within(value, *word, *word, ipv6)
            }
            _ => true,
        })
    }

    /// Whether a packet in the scope can have a value in this range.
    fn may_be_within(&self, value: &Expr, low: Word, high: Word, ipv6: Option<bool>) -> bool {
        let Expr::Field(field) = *value else { return true };
        let is_at = |end| ipv6.is_some_and(|ipv6| field == PacketField::address(end, ipv6));
        match field {
            _ if is_at(PacketEnd::Source) || is_at(PacketEnd::Destination) => {
                let first = self.scope.addresses.range(low.as_ip()..).next();
                first.is_some_and(|first| *first <= high.as_ip())
            }
            _ if field == PacketField::port(PacketEnd::Destination) => {
                self.scope.has_port_within(low.as_port(), high.as_port())
            }
            PacketField::Meta(Meta::IIFNAME | Meta::OIFNAME) => {
                low != high || !self.other_pods.contains(&interface(&low))
            }
            _ => true,
        }
    }

    fn set(&self, set: &Set, searches: &[Search<'_>]) -> Set {
        // Each jump brings its chains and their backends along, so even a short map of services is cut. An inline one is
        // part of its rule's text.
        let jumps = |element: &Element| element.verdict.and_then(RuleVerdict::chain).is_some();
        let is_whole =
            set.elements.len() <= WHOLE_SET && (set.anonymous || !set.elements.iter().any(jumps));
        let is_kept = |element: &&Element| {
            is_whole
                || element.key.is_empty()
                || searches.iter().any(|it| self.may_find(*it, element))
        };
        let elements = set.elements.iter().filter(is_kept).cloned().collect();
        Set { name: set.name.clone(), elements, ..*set }
    }

    fn may_find(&self, (key, ipv6): Search<'_>, element: &Element) -> bool {
        let mut at = 0;
        key.iter().all(|value| {
            let len = value.width(ipv6 == Some(true));
            let (low, high) = element.bounds(at, len);
            at += len.next_multiple_of(4);
            self.may_be_within(value, low, high, ipv6)
        })
    }

    /// Those that the tables test.
    fn ipsets(&self, all: &Ipsets, tables: &[NfTable]) -> Ipsets {
        let mut tested = BTreeMap::new();
        for mut test in tables.iter().flat_map(rules).flat_map(NfRule::tests) {
            while let Match::Not(inner) = test {
                test = inner;
            }
            if let Match::Ipset(wanted) = test {
                *tested.entry(&wanted.name).or_insert(true) &=
                    wanted.sides == [PacketEnd::Destination];
            }
        }
        let cut = |(name, is_destination): (&String, bool)| {
            Some((name.clone(), self.ipset(all.get(name)?, is_destination)))
        };
        tested.into_iter().filter_map(cut).collect()
    }

    /// `is_destination` says that rules search it only for the destination, as for kube-proxy's node ports.
    fn ipset(&self, Ipset { dimensions, members }: &Ipset, is_destination: bool) -> Ipset {
        let may_match = |member: &&IpsetMember| match (member.networks[0], member.port) {
            _ if members.len() <= WHOLE_SET => true,
            (Some((address, length)), _) => IpNet::new(address, length).ok().is_none_or(|net| {
                let first = self.scope.addresses.range(net.network()..).next();
                first.is_some_and(|first| net.contains(first))
            }),
            (None, Some(port)) if is_destination => self.scope.has_port_within(port, port),
            (None, _) => true,
        };
        let members = members.iter().filter(may_match).cloned().collect();
        Ipset { dimensions: dimensions.clone(), members }
    }
}
