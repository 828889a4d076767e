//! `nft_do_chain` and `ipt_do_table`, for a packet whose fields are known.

use tracer_model::{
    finding::{Failure, RuleEffect},
    net::{Direction, Tuple},
    ruleset::{Match, NfRule, PacketField, RuleVerdict, SetLookup, Statement},
};
use tracer_netfilter::{
    PacketInfo,
    eval::{Evaluator, PacketView, Partial, Truth},
};

use super::{
    hooks::Hook,
    skb::{CtLink, Skb},
    state::{Simulation, Stop},
    targets::takes_template,
};
use crate::{
    path::{ChainRef, Fork, Obstacle, Read, RuleRef},
    rules::{conditions, names_destination},
};

pub(super) enum ChainEnd {
    Accept,
    Return,
    /// With the packet's tuple as the rule would have it.
    Translate(Tuple),
}

/// A packet on its way through one base chain.
pub(super) struct Traversal<'s> {
    pub hook: Hook,
    is_nat: bool,
    pub skb: &'s mut Skb,
    pub packet: PacketInfo,
}

/// One statement of a rule.
#[derive(Clone, Copy)]
pub(super) struct Site {
    pub rule: RuleRef,
    pub fork: Fork,
    /// This rule or a jump to it names the packet's destination.
    pub is_its_own: bool,
}

/// What follows a statement.
pub(super) enum Next {
    Statement,
    Rule,
    End(ChainEnd),
}

impl<'a> Simulation<'a> {
    pub(super) fn run_base_chain(
        &mut self,
        hook: Hook,
        chain: ChainRef,
        skb: &mut Skb,
    ) -> Result<ChainEnd, Stop> {
        let Some(base) = &self.world.chain(chain).base else { return Ok(ChainEnd::Accept) };
        let mut traversal =
            Traversal { hook, is_nat: base.nat, packet: self.describe(hook, skb), skb };
        match self.run_chain(&mut traversal, chain, false)? {
            ChainEnd::Return if base.policy.only_drops() => {
                Err(self.drop_by(&traversal, RuleRef { chain, index: None }))
            }
            end => Ok(end),
        }
    }

    fn run_chain(
        &mut self,
        traversal: &mut Traversal,
        chain: ChainRef,
        is_its_own: bool,
    ) -> Result<ChainEnd, Stop> {
        let mut end = ChainEnd::Return;
        for (index, rule) in self.world.chain(chain).rules.iter().enumerate() {
            let at = RuleRef { chain, index: Some(index) };
            if let Some(decided) = self.run_rule(traversal, at, rule, is_its_own)? {
                end = decided;
                break;
            }
        }
        if traversal.is_nat && matches!(end, ChainEnd::Return) {
            self.read(Read::Returned {
                chain,
                hook: traversal.hook.point,
                packet: traversal.skb.tuple,
                is_its_own,
            });
        }
        Ok(end)
    }

    fn run_rule(
        &mut self,
        traversal: &mut Traversal,
        at: RuleRef,
        rule: &'a NfRule,
        is_its_own: bool,
    ) -> Result<Option<ChainEnd>, Stop> {
        // A rule that only logs or counts is no reason to fork.
        if rule.meaning().all(is_passive) {
            return Ok(None);
        }
        let mut tests = rule.meaning().take_while(|it| is_passive(it)).filter_map(as_test);
        if tests.any(|test| self.truth(traversal, at, test) == Truth::No) {
            self.note_miss(traversal, at, rule);
            return Ok(None);
        }
        let (dst, fib) = (traversal.skb.tuple.dst, self.fib(at.chain.ns));
        let names_it = || names_destination(rule, dst.is_ipv6(), fib.is_local(dst));
        let is_its_own = is_its_own || (traversal.is_nat && names_it());
        for (position, statement) in rule.meaning().enumerate() {
            let site =
                Site { rule: at, fork: Fork::Rule(at.chain, rule.handle.0, position), is_its_own };
            match self.run_statement(traversal, site, statement)? {
                Next::Statement => {}
                Next::Rule => break,
                Next::End(end) => return Ok(Some(end)),
            }
        }
        Ok(None)
    }

    fn note_miss(&mut self, traversal: &Traversal, at: RuleRef, rule: &NfRule) {
        if traversal.is_nat {
            let mut failed = rule.statements.iter().enumerate().filter(|(_, it)| {
                conditions(it).any(|test| self.truth(traversal, at, test) == Truth::No)
            });
            if let (Some((only, _)), None) = (failed.next(), failed.next()) {
                self.read(Read::Missed(at, only));
            }
        }
    }

    pub(super) fn evaluate<T>(
        &self,
        traversal: &Traversal,
        at: RuleRef,
        work: impl FnOnce(Evaluator, Partial) -> T,
    ) -> T {
        let Traversal { hook, skb, packet, .. } = traversal;
        let fields = |field| self.field(*hook, skb, field);
        let mut view = PacketView::new(packet, Some(hook.point));
        view.fields = Some(&fields);
        let (table, ipsets) = (self.world.table(at.chain), self.world.ipsets(hook.ns));
        work(Evaluator { table, ipsets, view: &view }, Partial::host(Some(skb.state.mark)))
    }

    fn truth(&self, traversal: &Traversal, at: RuleRef, test: &Match) -> Truth {
        self.evaluate(traversal, at, |evaluator, mark| evaluator.test(test, mark))
    }

    fn searches_volatile_set(&self, at: RuleRef, test: &Match) -> bool {
        matches!(test, Match::Member { lookup, .. } if self.world.table(at.chain)[lookup.set].volatile)
    }

    fn run_statement(
        &mut self,
        traversal: &mut Traversal,
        site: Site,
        statement: &Statement,
    ) -> Result<Next, Stop> {
        let rule = site.rule;
        match statement {
            Statement::Match(test) => {
                let is_random = *test == Match::Random
                    || test.reads(&|field| matches!(field, PacketField::Pick { .. }));
                let holds = match self.truth(traversal, rule, test) {
                    // The elements of a set that packets or time change are not in a snapshot.
                    Truth::Maybe
                        if self.searches_volatile_set(rule, test)
                            && self.forks.guess(site.fork) =>
                    {
                        return Err(self.cannot_follow(site.rule));
                    }
                    Truth::Maybe if is_random => self.forks.chance(site.fork, 2) == 0,
                    Truth::Maybe => self.forks.guess(site.fork),
                    sure => sure == Truth::Yes,
                };
                return Ok(if holds { Next::Statement } else { Next::Rule });
            }
            Statement::Verdict(verdict) => return self.run_verdict(traversal, site, *verdict),
            Statement::VerdictMap(lookup) => {
                let Some(element) = self.search(traversal, site, lookup)? else {
                    return Ok(Next::Rule);
                };
                let verdict = self.world.table(rule.chain)[lookup.set].elements[element].verdict;
                return self.run_verdict(traversal, site, verdict.unwrap_or(RuleVerdict::Continue));
            }
            Statement::Nat(nat) => return self.run_nat(traversal, site, nat),
            Statement::Assign(field, value) => return self.assign(traversal, rule, *field, value),
            &Statement::CopyMark { to_conntrack, cleared, copied } => {
                if let CtLink::Entry { index, .. } = traversal.skb.state.ct {
                    let (own, entry) =
                        (&mut traversal.skb.state.mark, &mut self.entries[index].mark);
                    let (to, from) = if to_conntrack { (entry, *own) } else { (own, *entry) };
                    *to = (*to & !cleared) ^ (from & copied);
                }
            }
            Statement::Notrack if takes_template(traversal.skb) => {
                traversal.skb.state.ct = CtLink::Untracked;
                traversal.packet = self.describe(traversal.hook, traversal.skb);
                self.read(Read::Fired(rule, RuleEffect::Notrack));
            }
            &Statement::Tproxy(port) => return self.run_tproxy(traversal, rule, port),
            Statement::ClobberMark(_) | Statement::Unmodelled => {
                return Err(self.cannot_follow(site.rule));
            }
            Statement::Notrack | Statement::Comment(_) | Statement::Preformatted(_) => {}
        }
        Ok(Next::Statement)
    }

    fn run_verdict(
        &mut self,
        traversal: &mut Traversal,
        site: Site,
        verdict: RuleVerdict,
    ) -> Result<Next, Stop> {
        let Site { rule, is_its_own, .. } = site;
        if traversal.is_nat
            && matches!(verdict, RuleVerdict::Accept | RuleVerdict::Return | RuleVerdict::Goto(_))
        {
            self.read(Read::Fired(rule, RuleEffect::EndsChain));
        }
        Ok(match verdict {
            RuleVerdict::Continue => Next::Rule,
            RuleVerdict::Return => Next::End(ChainEnd::Return),
            RuleVerdict::Accept => Next::End(ChainEnd::Accept),
            // The program behind an NFQUEUE may accept it or drop it.
            RuleVerdict::Queue if !self.forks.guess(site.fork) => Next::End(ChainEnd::Accept),
            RuleVerdict::Drop | RuleVerdict::Reject | RuleVerdict::Queue => {
                return Err(self.drop_by(traversal, rule));
            }
            RuleVerdict::Jump(id) | RuleVerdict::Goto(id) => {
                let chain = ChainRef { id, ..rule.chain };
                match self.nested(chain.ns, |this| this.run_chain(traversal, chain, is_its_own))? {
                    ChainEnd::Return if verdict == RuleVerdict::Jump(id) => Next::Rule,
                    end => Next::End(end),
                }
            }
        })
    }

    pub(super) fn drop_by(&mut self, traversal: &Traversal, rule: RuleRef) -> Stop {
        let skb = &traversal.skb;
        self.read(Read::Fired(rule, RuleEffect::Drops(self.direction)));
        if self.solicitations.is_empty() {
            let is_reply = self.direction == Direction::Reply && skb.encapsulated().is_none();
            self.read(Read::Dropped {
                rule,
                hook: traversal.hook.point,
                packet: skb.tuple,
                is_reply,
            });
        }
        Stop::Fails(rule.chain.ns, Failure::RuleDrop)
    }

    pub(super) fn cannot_follow(&self, rule: RuleRef) -> Stop {
        let quoted = self.world.quote(rule.chain, self.world.rule(rule));
        Stop::Unknown(rule.chain.ns, Obstacle::Rule(Box::new(quoted)))
    }

    /// The position of the element that a map gives.
    pub(super) fn search(
        &mut self,
        traversal: &Traversal,
        site: Site,
        lookup: &SetLookup,
    ) -> Result<Option<usize>, Stop> {
        let Some(found) =
            self.evaluate(traversal, site.rule, |evaluator, mark| evaluator.search(lookup, mark))
        else {
            return Ok(None);
        };
        let is_read = !self.world.table(site.rule.chain)[lookup.set].volatile;
        let is_random = is_read
            && lookup.key.iter().any(|it| matches!(it.field(), Some(PacketField::Pick { .. })));
        match found.any {
            Truth::No => Ok(None),
            Truth::Yes if found.elements.len() == 1 => Ok(found.elements.first().copied()),
            any if is_random => {
                let branches = found.elements.len() + usize::from(any == Truth::Maybe);
                Ok(found.elements.get(self.forks.chance(site.fork, branches)).copied())
            }
            _ => Err(self.cannot_follow(site.rule)),
        }
    }
}

fn is_passive(statement: &Statement) -> bool {
    matches!(statement, Statement::Match(_) | Statement::Comment(_))
}

fn as_test(statement: &Statement) -> Option<&Match> {
    if let Statement::Match(test) = statement { Some(test) } else { None }
}
