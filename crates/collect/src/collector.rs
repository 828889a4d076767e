//! The [`Collector`] trait, which each kernel subsystem's code implements, and the [`RecordSink`] of
//! records that it writes to.
//!
//! For a packet's event the hooks run in this order: `refresh`, `decode`, `amend`,
//! `before_rewrite`, `new_flow`, `explain_drop`, `packet`, `holds_back`. One hook runs on all
//! collectors before the next begins, so a later hook can use the facts that any collector emitted
//! in an earlier one.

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
    /// The event yields no record. The collector may have kept its data for a later event.
    Nothing,
}

/// Decodes the events of one kernel subsystem, and reads the state that explains them.
///
/// The analysis cannot request state, so a collector emits facts ahead of the event that needs
/// them.
pub(crate) trait Collector {
    /// Called once, after the node's initial state has been emitted and before the first event.
    fn begin(&mut self, _time: Time, _stream: &mut RecordSink) {}

    /// `None` if the event comes from another collector's probe.
    fn decode(&mut self, _event: &RawEvent, _facts: &Facts) -> Option<Decoded> {
        None
    }

    /// Adds this subsystem's data from the raw event to the packet, whichever collector decoded it.
    fn amend(&mut self, _event: &RawEvent, _observation: &mut Observation, _facts: &Facts) {}

    /// The same packet at ingress, if it did not match the filter until a BPF program rewrote it.
    /// No probe reported it then, so it is reconstructed and emitted first.
    fn before_rewrite(&mut self, _observation: &Observation) -> Option<Observation> {
        None
    }

    /// Polls for changes that the kernel does not announce, as often as the collector's throttle
    /// allows. Returns true if facts that were emitted for earlier flows may be stale.
    fn refresh(&mut self, _time: Time, _urgency: ReadPriority, _stream: &mut RecordSink) -> bool {
        false
    }

    /// Called on every collector after any `refresh` has returned true.
    fn flows_may_have_changed(&mut self) {}

    /// Called for the first packet of each tuple or conntrack entry, and again after any `refresh`
    /// has returned true.
    fn new_flow(&mut self, _observation: &mut Observation, _stream: &mut RecordSink) {}

    /// Called for every packet, so it has to be quick.
    fn packet(&mut self, _observation: &mut Observation, _stream: &mut RecordSink) {}

    /// Called for each [`Call`]: a `connect()`, or a process's first datagram to an address.
    fn call(&mut self, _call: &Call, _stream: &mut RecordSink) {}

    /// Called for each packet that is dropped in the node's own network namespace.
    fn explain_drop(&mut self, _observation: &mut Observation, _stream: &mut RecordSink) {}

    /// Returns true to keep the packet out of the stream. The collector either discards it, or
    /// emits it later with more detail.
    fn holds_back(&mut self, _observation: &Observation, _stream: &mut RecordSink) -> bool {
        false
    }

    /// Called for each tick, before the tick's own record is emitted.
    fn tick(&mut self, _time: Time, _stream: &mut RecordSink) {}

    /// Called before the last record.
    fn end(&mut self, _time: Time, _stream: &mut RecordSink) {}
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
    /// Emits a fact, unless it repeats what is already known.
    pub(crate) fn fact(&mut self, time: Time, fact: Fact) {
        if !self.facts.knows(&fact) {
            self.facts.apply(&fact);
            self.records.push(Record::Fact(time, fact));
        }
    }
}
