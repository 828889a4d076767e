//! What a later file of a trace has to repeat, to be readable alone: the start, the facts that still hold, and
//! the NAT explanations of flows.

use std::{collections::HashSet, sync::Arc};

use tracer_model::{
    bounded_map::BoundedMap,
    facts::Facts,
    net::Tuple,
    record::{Context, Fact, Record, Start},
    rule::NatExplanation,
    time::Time,
};

#[derive(Default)]
pub(crate) struct TraceState {
    pub now: Time,
    pub start: Option<Start>,
    facts: Facts,
    /// The facts in their order, some of them outdated, and how many there were when none was.
    log: Vec<Fact>,
    current: usize,
    /// By a flow's original tuple: its explanation, and the number of the last file that has it.
    nats: BoundedMap<Tuple, (Arc<NatExplanation>, u64), 32_768>,
}

impl TraceState {
    /// Takes in a record for this file. For an observation, gives its flow's explanation if only an earlier
    /// file has that.
    pub(crate) fn update(&mut self, record: &Record, file: u64) -> Option<Arc<NatExplanation>> {
        if !matches!(record, Record::Lost(_)) {
            self.now = self.now.max(record.time());
        }
        match record {
            Record::Start(start) => self.start = Some(start.clone()),
            Record::Fact(_, fact) => self.learn(fact),
            Record::Observation(observation) => {
                let flow = observation.context.tracking.entry()?.original;
                if let Some(nat) = &observation.context.nat {
                    self.nats.insert(flow, (nat.clone(), file));
                }
                let (nat, last) = self.nats.get(&flow)?;
                return (std::mem::replace(last, file) != file).then(|| nat.clone());
            }
            _ => {}
        }
        None
    }

    /// The explanation that [`Self::update`] would give.
    pub(crate) fn unwritten_nat(&self, at: &Context, file: u64) -> Option<&Arc<NatExplanation>> {
        let (nat, last) = self.nats.peek(&at.tracking.entry()?.original)?;
        (*last != file).then_some(nat)
    }

    /// The records that a new file begins with.
    pub(crate) fn opening(&mut self) -> impl Iterator<Item = Record> {
        self.forget_outdated();
        let facts = self.log.iter().map(|fact| Record::Fact(self.now, fact.clone()));
        facts.chain(self.start.clone().map(Record::Start))
    }

    /// The facts in their order. Some may be outdated by later ones.
    pub(crate) fn facts(&self) -> &[Fact] {
        &self.log
    }

    /// The facts that still hold, in their order.
    pub(crate) fn current_facts(&mut self) -> &[Fact] {
        self.forget_outdated();
        &self.log
    }

    pub(crate) fn knows(&self, fact: &Fact) -> bool {
        self.facts.knows(fact)
    }

    pub(crate) fn learn(&mut self, fact: &Fact) {
        self.facts.apply(fact);
        self.log.push(fact.clone());
        if self.log.len() > 2 * self.current + 1024 {
            self.forget_outdated();
        }
    }

    fn forget_outdated(&mut self) {
        let mut seen = HashSet::new();
        self.log.reverse();
        self.log.retain(|fact| {
            !fact.is_removal()
                && self.facts.knows(fact)
                && seen.insert(serde_json::to_vec(fact).ok())
        });
        self.log.reverse();
        self.current = self.log.len();
    }
}
