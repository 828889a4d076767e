//! Finds every way in which a base chain may dispose of a packet.
//!
//! Where a rule may or may not match, both cases are followed. They meet again at the next rule,
//! keeping only the bits of the mark that they agree on, so the work does not double each time.

use std::net::{IpAddr, SocketAddr};

use super::{Judge, Partial, Truth};
use crate::model::*;

/// The kernel's own limit on nested jumps is 16 for nftables, and none for legacy tables.
const MAX_DEPTH: usize = 64;
/// Bounds a walk through chains that call each other in ever more ways.
const MAX_RULES: u32 = 2_000_000;

/// A rule that fired.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hop {
    pub place: RulePosition,
    /// The element of its verdict map.
    pub element: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    Accept,
    Drop,
    Queue,
    /// `addresses` is `None` if the rule does not give them, and `ports` if it keeps the port.
    Nat {
        side: PacketEnd,
        addresses: Option<(IpAddr, IpAddr)>,
        ports: Option<(u16, u16)>,
    },
}

#[derive(Clone, Debug)]
pub(crate) struct Outcome {
    pub jumps: Vec<Hop>,
    /// `None` for the policy.
    pub rule: Option<Hop>,
    pub fate: Fate,
    pub mark: Partial,
    /// How many rules on the way only may have matched.
    pub doubts: u32,
}

/// How the packet stands on entering a chain or a rule.
#[derive(Clone, Copy)]
struct State {
    mark: Partial,
    doubts: u32,
}

pub(crate) struct Walk<'a> {
    judge: Judge<'a>,
    path: Vec<Hop>,
    budget: u32,
    goal: Option<ChainId>,
    /// Rules that are taken not to be there.
    skipped: &'a [RulePosition],
    pub outcomes: Vec<Outcome>,
    /// The RETURN rules that surely fired, each as the last hop of its path.
    pub returns: Vec<Vec<Hop>>,
    /// The ways into the goal, with their doubts.
    pub arrivals: Vec<(Vec<Hop>, u32)>,
}

fn join(a: Option<Partial>, b: Option<Partial>) -> Option<Partial> {
    a.into_iter().chain(b).reduce(Partial::join)
}

impl<'a> Walk<'a> {
    pub(crate) fn run(
        judge: Judge<'a>,
        base: ChainId,
        mark: Partial,
        goal: Option<ChainId>,
    ) -> Self {
        Self::start(judge, base, mark, goal, &[])
    }

    pub(crate) fn run_without(
        judge: Judge<'a>,
        base: ChainId,
        mark: Partial,
        skipped: &'a [RulePosition],
    ) -> Self {
        Self::start(judge, base, mark, None, skipped)
    }

    fn start(
        judge: Judge<'a>,
        base: ChainId,
        mark: Partial,
        goal: Option<ChainId>,
        skipped: &'a [RulePosition],
    ) -> Self {
        let (path, outcomes, returns, arrivals) = Default::default();
        let mut walk =
            Self { judge, path, budget: MAX_RULES, goal, skipped, outcomes, returns, arrivals };
        if let Some(mark) = walk.chain(base, State { mark, doubts: 0 }) {
            let policy = judge.table[base].base.as_ref().map(|base| &*base.policy.statements);
            let drops = policy == Some(&[Statement::Verdict(RuleVerdict::Drop)]);
            walk.end(
                None,
                if drops { Fate::Drop } else { Fate::Accept },
                State { mark, doubts: 0 },
            );
        }
        walk
    }

    /// Whether every rule that the packet may reach was tried.
    pub(crate) fn complete(&self) -> bool {
        self.budget > 0
    }

    fn end(&mut self, rule: Option<Hop>, fate: Fate, State { mark, doubts }: State) {
        self.outcomes.push(Outcome { jumps: self.path.clone(), rule, fate, mark, doubts });
    }

    /// The mark with which the packet may come back from the chain.
    fn chain(&mut self, chain: ChainId, mut state: State) -> Option<Partial> {
        if self.goal == Some(chain) {
            self.arrivals.push((self.path.clone(), state.doubts));
        }
        if self.path.len() > MAX_DEPTH {
            self.budget = 0;
        }
        let mut returned = None;
        for (index, rule) in (0..).zip(&self.judge.table[chain].rules) {
            self.budget = self.budget.checked_sub(1)?;
            match self.rule(RulePosition { chain, index }, rule, state, &mut returned) {
                Some(mark) => state.mark = mark,
                None => return returned,
            }
        }
        join(returned, Some(state.mark))
    }

    /// The mark with which the packet may go on to the next rule.
    fn rule(
        &mut self,
        place: RulePosition,
        rule: &NfRule,
        mut state: State,
        returned: &mut Option<Partial>,
    ) -> Option<Partial> {
        let hop = Hop { place, element: None };
        let mut missed = None;
        let mut doubt = |state: &mut State| {
            state.doubts += u32::from(missed.is_none());
            missed = join(missed, Some(state.mark));
        };
        let mut onward = None;
        let mut decided = false;
        for statement in rule.meaning() {
            match statement {
                Statement::Match(test) => match self.judge.test(test, state.mark) {
                    Truth::No => break,
                    Truth::Maybe => doubt(&mut state),
                    Truth::Yes => {}
                },
                Statement::Assign(PacketField::MARK, value) => {
                    match self.judge.value(value, state.mark) {
                        Some(mark) => state.mark = mark,
                        None => break,
                    }
                }
                Statement::ClobberMark(bits) => {
                    state.mark = state.mark.forget(Word::host(*bits).bits())
                }
                Statement::Verdict(verdict) => {
                    (onward, decided) = (self.verdict(hop, *verdict, state, returned), true);
                    break;
                }
                Statement::VerdictMap(lookup) => {
                    let Some(found) = self.judge.search(lookup, state.mark) else { break };
                    decided = found.any == Truth::Yes;
                    let doubts = state.doubts + u32::from(!decided || found.elements.len() > 1);
                    for index in found.elements {
                        let verdict = self.judge.table[lookup.set].elements[index].verdict;
                        let hop = Hop { place, element: Some(index) };
                        let verdict = verdict.unwrap_or(RuleVerdict::Continue);
                        onward = join(
                            onward,
                            self.verdict(hop, verdict, State { doubts, ..state }, returned),
                        );
                    }
                    break;
                }
                Statement::Nat(_) if self.skipped.contains(&place) => break,
                Statement::Nat(nat) => {
                    decided = self.nat(hop, nat, state);
                    break;
                }
                Statement::Preformatted(_)
                | Statement::Comment(_)
                | Statement::Assign(..)
                | Statement::Notrack => {}
            }
        }
        if missed.is_none() && onward.is_none() {
            return (!decided).then_some(state.mark);
        }
        join(join(missed, onward), (!decided).then_some(state.mark))
    }

    fn verdict(
        &mut self,
        hop: Hop,
        verdict: RuleVerdict,
        state: State,
        returned: &mut Option<Partial>,
    ) -> Option<Partial> {
        match verdict {
            RuleVerdict::Continue => return Some(state.mark),
            RuleVerdict::Accept => self.end(Some(hop), Fate::Accept, state),
            RuleVerdict::Drop | RuleVerdict::Reject => self.end(Some(hop), Fate::Drop, state),
            RuleVerdict::Queue => self.end(Some(hop), Fate::Queue, state),
            RuleVerdict::Return => {
                if state.doubts == 0 {
                    self.returns.push([&self.path[..], &[hop]].concat());
                }
                *returned = join(*returned, Some(state.mark));
            }
            RuleVerdict::Jump(chain) | RuleVerdict::Goto(chain) => {
                self.path.push(hop);
                let back = self.chain(chain, state);
                self.path.pop();
                if matches!(verdict, RuleVerdict::Jump(_)) {
                    return back;
                }
                *returned = join(*returned, back);
            }
        }
        None
    }

    /// Whether the translation is sure to apply.
    fn nat(&mut self, hop: Hop, nat: &Nat, state: State) -> bool {
        let (side, view) = (nat.kind.side(), self.judge.view);
        if matches!(nat.kind, NatKind::Dnat | NatKind::Snat) && nat.ipv6 != view.ipv6 {
            return false;
        }
        // With no address, these two leave it alone; the other two take one of the node's.
        let end = if side == PacketEnd::Source { view.packet.src } else { view.packet.dst };
        let kept = matches!(nat.kind, NatKind::Dnat | NatKind::Snat) && nat.computed.is_none();
        let addresses = nat.addresses.or(kept.then_some((end.ip(), end.ip())));
        let Some(Expr::Mapped(lookup)) = nat.computed.as_ref().filter(|_| addresses.is_none())
        else {
            let ports = nat.ports.or(nat.computed.as_ref().map(|_| (0, u16::MAX)));
            self.end(Some(hop), Fate::Nat { side, addresses, ports }, state);
            return true;
        };
        let Some(found) = self.judge.search(lookup, state.mark) else { return false };
        let set = &self.judge.table[lookup.set];
        if set.volatile {
            self.end(Some(hop), Fate::Nat { side, addresses, ports: Some((0, u16::MAX)) }, state);
        }
        for to in
            found.elements.iter().filter_map(|&index| set.elements[index].endpoint(nat.ipv6, 0))
        {
            let port = |to: SocketAddr| (to.port() != 0).then_some((to.port(), to.port()));
            let fate = Fate::Nat {
                side,
                addresses: Some((to.ip(), to.ip())),
                ports: port(to).or(nat.ports),
            };
            self.end(Some(hop), fate, state);
        }
        found.any == Truth::Yes
    }
}
