//! NAT steps: each difference between two tuples of a packet, and who made it.

use std::sync::Arc;

use tracer_model::{
    decision::{Decision, Engine, Verdict},
    net::{Direction, IfIndex, Tuple},
    record::{Namespace, PodSide, Point},
    rule::{Action, Explanation},
    time::Time,
};

use super::{StepBuilder, StepKind};

impl StepBuilder<'_> {
    /// Adds the NAT steps that turn the packet's tuple into `to`. A clone that was made before a rewrite shows the
    /// old value again, which is no step.
    pub(super) fn rewrite(&mut self, to: Tuple, at: usize) {
        let Some((first, now)) = self.cursor.tuples.filter(|(_, now)| *now != to) else { return };
        let (of_destination, of_source) = match self.hop.direction {
            Direction::Original => (StepKind::Dnat, StepKind::Snat),
            Direction::Reply => (StepKind::UndoSnat, StepKind::UndoDnat),
        };
        let mut now = now;
        type Change = fn(Tuple, Tuple) -> Tuple;
        let changes: [(_, Change); 2] =
            [(of_destination, Tuple::with_destination), (of_source, Tuple::with_source)];
        for (kind, change) in changes {
            let (before, after) = (now, change(now, to));
            if after == before || after == change(now, first) {
                continue;
            }
            now = after;
            self.cursor.tuples = Some((first, now));
            let is_by_ovs = self.facts.comes_from_ovs(&self.packet.hits[at].at)
                && self.packet.hits[at].headers.tuple == to;
            let is_by_program = match &self.packet.hits[at].work {
                _ if self.packet.hits[at].headers.tuple != to => false,
                Some(effect) if kind == of_destination => effect.has_rewritten_destination,
                Some(effect) => effect.has_rewritten_source,
                None => false,
            };
            let (seen_at, rule) =
                if is_by_ovs || is_by_program { (None, None) } else { self.nat_rule(kind) };
            let engine = match rule {
                _ if is_by_program => Some(Engine::BpfProgram),
                _ if is_by_ovs => Some(Engine::Ovs),
                Some(_) => Some(Engine::Netfilter),
                None if kind != StepKind::Dnat => None,
                None => self.facts.virtual_service(before.destination()).map(|_| Engine::Ipvs),
            };
            let step = self.push(kind, at);
            step.before = Some(before);
            step.decision =
                engine.map(|engine| Decision { engine, verdict: Verdict::Translate, rule });
            step.tunnel = None;
            step.time = seen_at.unwrap_or(step.time);
        }
    }

    /// A drop inside a pod shows the packet as the pod's own rules have left it.
    pub(super) fn rewrite_in_pod(&mut self, pod: IfIndex, to: Tuple, at: usize) {
        let Some((first, now)) = self.cursor.tuples else { return };
        let called = now.destination();
        if self.hop.direction == Direction::Reply
            || [called, first.destination()].contains(&to.destination())
        {
            return self.rewrite(to, at);
        }
        let redirect = self.facts.redirect(Namespace::Pod(pod), PodSide::Inbound, called);
        self.push_redirect(pod, now.with_destination(to), redirect.map(|it| it.rule.clone()), at);
    }

    /// No probe fires for a packet that a pod accepts, so a REDIRECT there is known from the pod's rules alone.
    pub(super) fn redirect(&mut self, pod: IfIndex, side: PodSide, at: usize) {
        let found = self.facts.redirect(Namespace::Pod(pod), side, self.hop.tuple.destination());
        let Some(redirect) = found.filter(|it| it.is_certain || side == PodSide::Outbound) else {
            return;
        };
        let after = Tuple { dst: redirect.to.ip(), dport: redirect.to.port(), ..self.hop.tuple };
        self.push_redirect(pod, after, Some(redirect.rule.clone()), at);
    }

    fn push_redirect(&mut self, pod: IfIndex, after: Tuple, rule: Option<Explanation>, at: usize) {
        let Some((first, before)) = self.cursor.tuples else { return };
        self.cursor.tuples = Some((first, after));
        let rule = rule.map(Arc::new);
        let decision = Decision { engine: Engine::Netfilter, verdict: Verdict::Translate, rule };
        let step = self.push(StepKind::Dnat, at);
        (step.link, step.tunnel, step.in_pod) = (Some(pod), None, true);
        (step.before, step.decision) = (Some(before), Some(decision));
    }

    /// The rule behind a rewrite, and when a probe saw it match. NAT chains run only for a flow's first packet, so
    /// a rule is given for that one, or for the first that shows the entry.
    fn nat_rule(&self, kind: StepKind) -> (Option<Time>, Option<Arc<Explanation>>) {
        let action = match kind {
            StepKind::Dnat => Action::Dnat,
            StepKind::Snat => Action::Snat,
            _ => return (None, None),
        };
        let hits = &self.packet.hits;
        let seen = hits.iter().find_map(|hit| match &hit.at.point {
            Point::Rule(rule) if rule.rule_path.action == action => {
                Some((hit.at.time, rule.clone()))
            }
            _ => None,
        });
        if let Some((time, rule)) = seen {
            return (Some(time), Some(rule));
        }
        let is_first = self.packet.first().at.time == self.flow.first_seen
            || hits.iter().any(|hit| hit.at.nat.is_some());
        let nat = self.flow.nat.as_ref().filter(|_| is_first);
        let rule =
            nat.and_then(|nat| if kind == StepKind::Dnat { &nat.dnat } else { &nat.snat }.clone());
        (None, rule)
    }
}
