//! What a source of records has to do, and the stream that it writes to.

use std::sync::Arc;

use tracer_model::{
    facts::Facts,
    record::{Call, Fact, Observation, Point, Record},
    time::Time,
};

use crate::{clock::OffsetHistory, event::RawEvent, throttle::Urgency};

/// Takes a line for the user, from any thread.
pub type Notify = Arc<dyn Fn(String) + Send + Sync>;

/// What an event turns out to be.
pub(crate) enum Decoded {
    /// A packet, seen at this point.
    Packet(Point),
    Record(Box<Record>),
    /// It is of no interest, or has been noted for a later event.
    Nothing,
}

/// One source. Facts that it puts in the stream go ahead of the event that needs them.
pub(crate) trait Collector {
    /// Called once the stream has the facts that describe the node as the trace begins.
    fn begin(&mut self, _time: Time, _stream: &mut Stream) {}

    /// `None` if the event is not this source's.
    fn decode(&mut self, _event: &RawEvent, _facts: &Facts) -> Option<Decoded> {
        None
    }

    /// Adds to any source's packet what its event means to this one. It comes before all that follows.
    fn amend(&mut self, _event: &RawEvent, _observation: &mut Observation, _facts: &Facts) {}

    /// The same packet at an earlier point, which no probe reported at the time.
    fn before_rewrite(&mut self, _observation: &Observation) -> Option<Observation> {
        None
    }

    /// Looks for the changes that the kernel does not announce, as often as it can afford to. True if
    /// what it has said of earlier flows may no longer hold.
    fn refresh(&mut self, _time: Time, _urgency: Urgency, _stream: &mut Stream) -> bool {
        false
    }

    /// Called on every source when one has found such a change.
    fn flows_may_have_changed(&mut self) {}

    /// Called for the first packet with a tuple or a conntrack entry, and again after such a change.
    fn new_flow(&mut self, _observation: &mut Observation, _stream: &mut Stream) {}

    /// Called for every packet, so it has to be quick.
    fn packet(&mut self, _observation: &mut Observation, _stream: &mut Stream) {}

    /// Called for each call of a program.
    fn call(&mut self, _call: &Call, _stream: &mut Stream) {}

    /// Called for each packet that the node itself drops.
    fn explain_drop(&mut self, _observation: &mut Observation, _stream: &mut Stream) {}

    /// Whether this source takes the packet out of the stream, for good or until it knows more of it.
    fn holds_back(&mut self, _observation: &Observation, _stream: &mut Stream) -> bool {
        false
    }

    /// Called with each tick, before it goes into the stream.
    fn tick(&mut self, _time: Time, _stream: &mut Stream) {}

    /// Called before the last record.
    fn end(&mut self, _time: Time, _stream: &mut Stream) {}
}

#[derive(Default)]
pub(crate) struct Stream {
    /// What the records so far say.
    pub facts: Facts,
    /// The records that are yet to be passed on.
    pub records: Vec<Record>,
    pub clock_offsets: OffsetHistory,
}

impl Stream {
    /// Passes a fact on, if it is news.
    pub(crate) fn fact(&mut self, time: Time, fact: Fact) {
        if !self.facts.knows(&fact) {
            self.facts.apply(&fact);
            self.records.push(Record::Fact(time, fact));
        }
    }
}
