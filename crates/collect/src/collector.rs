//! The [`Collector`] trait, which each kernel subsystem's code implements, and the [`RecordSink`] of
//! records that it writes to.
//!
//! For a packet's event the hooks run in this order: `refresh`, `decode`, `amend`, `new_flow`,
//! `explain_drop`, `packet`. One hook runs on all collectors before the next begins, so a later
//! hook can use the facts that any collector emitted in an earlier one. A step that only one
//! collector takes is no hook: `Collectors` calls it by name.

use std::sync::Arc;

use tracer_model::{
    facts::Facts,
    record::{Call, Fact, Observation, Point, Record},
    time::Time,
};

use crate::{clock::OffsetHistory, event::RawEvent, throttle::ReadPriority};

/// Shows the user a one-line notice. It may be called from any thread.
pub type Notify = Arc<dyn Fn(String) + Send + Sync>;

/// The result of decoding a ring buffer event.
pub(crate) enum Decoded {
    /// A packet, seen at this point.
    Packet(Point),
    /// A record that is not about a packet, such as a `connect()` call.
    Record(Box<Record>),
}

/// Decodes the events of one kernel subsystem, and reads the state that explains them.
///
/// The analysis cannot request state, so a collector emits facts ahead of the event that needs
/// them.
pub(crate) trait Collector {
    /// `None` if the event comes from another collector's probe, or yields no record. The collector
    /// may then have kept its data for a later event.
    fn decode(&mut self, _event: &RawEvent, _facts: &Facts) -> Option<Decoded> {
        None
    }

    /// Adds this subsystem's data from the raw event to the packet, whichever collector decoded it.
    fn amend(&mut self, _event: &RawEvent, _observation: &mut Observation, _facts: &Facts) {}

    /// Polls for changes that the kernel does not announce, as often as the collector's throttle
    /// allows. Returns true if facts that were emitted for earlier flows may be stale.
    fn refresh(&mut self, _time: Time, _priority: ReadPriority, _sink: &mut RecordSink) -> bool {
        false
    }

    /// Called for the first packet of each tuple or conntrack entry, and again after any `refresh`
    /// has returned true.
    fn new_flow(&mut self, _observation: &mut Observation, _sink: &mut RecordSink) {}

    /// Called for every packet, so it has to be quick.
    fn packet(&mut self, _observation: &mut Observation, _sink: &mut RecordSink) {}

    /// Called for each [`Call`]: a `connect()`, or a process's first datagram to an address.
    fn call(&mut self, _call: &Call, _sink: &mut RecordSink) {}

    /// Called for each packet that is dropped in the node's own network namespace.
    fn explain_drop(&mut self, _observation: &mut Observation, _sink: &mut RecordSink) {}

    /// Called for each tick, before the tick's own record is emitted.
    fn tick(&mut self, _time: Time, _sink: &mut RecordSink) {}
}

/// The collectors' output.
#[derive(Default)]
pub(crate) struct RecordSink {
    /// The node's state according to the facts emitted so far.
    pub facts: Facts,
    /// The records that the consumer has yet to take.
    pub records: Vec<Record>,
    pub clock_offsets: OffsetHistory,
}

impl RecordSink {
    pub(crate) fn extend(&mut self, time: Time, facts: impl IntoIterator<Item = Fact>) {
        facts.into_iter().for_each(|fact| self.fact(time, fact));
    }

    /// Emits a fact, unless it repeats what is already known.
    pub(crate) fn fact(&mut self, time: Time, fact: Fact) {
        if !self.facts.knows(&fact) {
            self.facts.apply(&fact);
            self.records.push(Record::Fact(time, fact));
        }
    }
}
