//! The qdiscs and policers that limit the rate of the interfaces that traced packets cross.
//!
//! No probe sees a packet wait in a queue. While traced packets cross a rate-limited interface, its qdisc's
//! backlog is read at every tick, and the backlog divided by the rate gives the delay.

mod tc;

use std::time::Duration;

use rustc_hash::FxHashMap;
use tracer_model::{net::IfIndex, record::Observation, time::Time};

use crate::{
    collector::{Collector, RecordSink},
    throttle::TimeBudget,
};

/// An interface with no limiter is read again after this long, if packets still cross it.
const UNLIMITED_FOR: Duration = Duration::from_secs(2);

#[derive(Default)]
struct InterfaceActivity {
    /// A traced packet has crossed it since it was last read.
    has_packets: bool,
    read: Time,
}

#[derive(Default)]
pub(crate) struct Limiters {
    links: FxHashMap<IfIndex, InterfaceActivity>,
    budget: TimeBudget,
}

impl Collector for Limiters {
    fn packet(&mut self, observation: &mut Observation, _: &mut RecordSink) {
        if let Some(link) = observation.context.link {
            self.links.entry(link).or_default().has_packets = true;
        }
    }

    fn tick(&mut self, time: Time, sink: &mut RecordSink) {
        let facts = &sink.facts;
        self.links.retain(|&link, _| facts.link(link).is_some());
        let is_due = |link: IfIndex, activity: &InterfaceActivity| match facts.limiters(link) {
            [] => activity.has_packets && time.since(activity.read) >= UNLIMITED_FOR,
            limiters => activity.has_packets || limiters.iter().any(|it| it.backlog > 0),
        };
        let due = self.links.iter().filter(|(link, it)| is_due(**link, it));
        let mut due: Vec<_> = due.map(|(link, _)| *link).collect();
        let Some(start) = self.budget.begin().filter(|_| !due.is_empty()) else { return };
        due.sort();
        self.links.extend(
            due.iter().map(|&link| (link, InterfaceActivity { has_packets: false, read: time })),
        );
        match tc::read(&due) {
            Ok(all) => sink.extend(time, all),
            Err(error) => log::warn!("cannot read the qdiscs: {error}"),
        }
        self.budget.end(start);
    }
}
