//! Compares the nodes' clocks by the packets that pass between them.
//!
//! A packet's arrival time less its departure time is its time in transit plus the clocks' difference.
//! Both directions together give the difference, as in NTP. Each node is brought to the clock of the
//! first node that it is linked to by any chain of such pairs.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use rustc_hash::FxHashMap;
use tracer_model::{
    facts::{Facts, changes_layout},
    record::Record,
    time::Time,
};

use crate::{
    ids::NodeId,
    wire::{WireDirection, WireHash, WireSighting},
};

/// How long and how many of a node's packets wait for their other end.
const KEPT: Duration = Duration::from_secs(120);
const MAX_KEPT: usize = 32_768;
/// Once half as many are kept, only one hash in this many is added: the same ones on each node.
const THINNING: u64 = 61;
/// The median of this many latest samples passes over a retransmission that was taken for the original.
const SAMPLES: usize = 15;
/// With packets one way only, a difference up to this, in nanoseconds, is taken for time in transit.
const MAX_TRANSIT: i64 = 50_000_000;
/// The time in transit that is assumed beyond that.
const SOME_TRANSIT: i64 = 100_000;

#[derive(Default)]
pub struct Skew {
    nodes: Vec<NodeClock>,
    unpaired: FxHashMap<(WireHash, WireDirection), WireSighting>,
    /// The second node's time less the first's.
    samples: BTreeMap<(NodeId, NodeId, SampleDirection), VecDeque<i64>>,
    since_solved: usize,
}

/// The direction of the packets in a series of samples.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum SampleDirection {
    FirstToSecond,
    /// Neither capture has directions. The first node is the one with the lower id.
    Unknown {
        is_from_lower_address: bool,
    },
}

#[derive(Default)]
struct NodeClock {
    /// The interfaces, as far ahead as the records have been read.
    facts: Facts,
    kept: VecDeque<(Time, (WireHash, WireDirection))>,
    /// The node whose clock it is brought to, and by how many nanoseconds it is ahead of that.
    reference: Option<NodeId>,
    lead: i64,
}

impl Skew {
    pub fn lead(&self, id: NodeId) -> i64 {
        self.nodes.get(id.0).map_or(0, |clock| clock.lead)
    }

    pub fn reference(&self, id: NodeId) -> NodeId {
        self.nodes.get(id.0).and_then(|clock| clock.reference).unwrap_or(id)
    }

    pub fn common(&self, id: NodeId, own: Time) -> Time {
        Time(own.0.saturating_add_signed(self.lead(id).saturating_neg()))
    }

    pub fn own(&self, id: NodeId, common: Time) -> Time {
        Time(common.0.saturating_add_signed(self.lead(id)))
    }

    pub fn record(&mut self, id: NodeId, record: &Record) {
        if self.nodes.len() <= id.0 {
            self.nodes.resize_with(id.0 + 1, NodeClock::default);
        }
        let facts = &mut self.nodes[id.0].facts;
        match record {
            Record::Fact(_, fact) if changes_layout(fact) => facts.apply(fact),
            Record::Observation(observation) if WireHash::is_distinctive(&observation.headers) => {
                if let Some(side) = WireDirection::of(&observation.context, facts) {
                    let sighting =
                        WireSighting::new(id, observation.context.time, &observation.headers);
                    self.pair(sighting, WireHash::of(&observation.headers), side);
                }
            }
            _ => {}
        }
    }

    fn pair(&mut self, sighting: WireSighting, hash: WireHash, side: WireDirection) {
        let (id, time) = (sighting.node, sighting.time);
        for &other_side in side.counterparts() {
            let key = (hash, other_side);
            let Some(end) = self.unpaired.get_mut(&key).filter(|end| end.fits(&sighting)) else {
                continue;
            };
            let (other, then) = (end.node, end.time);
            end.is_paired = true;
            // The capture of a single interface may be one of many along the packet's path.
            if end.fits_exactly(&sighting) && other_side != WireDirection::Undirected {
                self.unpaired.remove(&key);
            }
            let later = time.0.wrapping_sub(then.0) as i64;
            let unknown = SampleDirection::Unknown {
                is_from_lower_address: sighting.is_from_lower_address(),
            };
            let is_arrival =
                side == WireDirection::Arriving || other_side == WireDirection::Leaving;
            let (direction, is_second) = match (side, other_side) {
                (WireDirection::Undirected, WireDirection::Undirected) => (unknown, id > other),
                _ => (SampleDirection::FirstToSecond, is_arrival),
            };
            return match is_second {
                true => self.sample((other, id, direction), later),
                false => self.sample((id, other, direction), later.saturating_neg()),
            };
        }
        let kept = &mut self.nodes[id.0].kept;
        let mut count = kept.len();
        while let Some((_, key)) =
            kept.pop_front_if(|(then, _)| count >= MAX_KEPT || time.since(*then) > KEPT)
        {
            self.unpaired.remove(&key);
            count -= 1;
        }
        if count < MAX_KEPT / 2 || hash.0.is_multiple_of(THINNING) {
            kept.push_back((time, (hash, side)));
            let waiting = self.unpaired.entry((hash, side)).or_insert(sighting);
            if waiting.is_paired && waiting.node == id {
                *waiting = sighting;
            }
        }
    }

    fn sample(&mut self, series: (NodeId, NodeId, SampleDirection), difference: i64) {
        let samples = self.samples.entry(series).or_default();
        samples.push_front(difference);
        self.since_solved += 1;
        if samples.len() <= SAMPLES || self.since_solved >= 16 * SAMPLES {
            self.solve();
        }
        self.samples.entry(series).or_default().truncate(SAMPLES);
    }

    /// By how much the second node's clock is ahead of the first's.
    fn difference(&self, first: NodeId, second: NodeId) -> Option<i64> {
        let median = |from, to| self.median((from, to, SampleDirection::FirstToSecond));
        let one_way = |sample: i64| match sample {
            0..=MAX_TRANSIT => 0,
            _ => sample.saturating_sub(SOME_TRANSIT),
        };
        match (median(first, second), median(second, first)) {
            (Some(0..=MAX_TRANSIT), Some(0..=MAX_TRANSIT)) => Some(0),
            (Some(there), Some(back)) => Some(there / 2 - back / 2),
            (Some(there), None) => Some(one_way(there)),
            (None, Some(back)) => Some(one_way(back).saturating_neg()),
            (None, None) if first < second => self.undirected_difference(first, second),
            (None, None) => self.undirected_difference(second, first).map(i64::saturating_neg),
        }
    }

    /// The time in transit adds to the samples of one direction, and is taken from those of the other.
    fn undirected_difference(&self, first: NodeId, second: NodeId) -> Option<i64> {
        let medians = [false, true].map(|is_from_lower_address| {
            self.median((first, second, SampleDirection::Unknown { is_from_lower_address }))
        });
        Some(match medians {
            [Some(one), Some(other)] if one.signum() != other.signum() => 0,
            [Some(one), Some(other)] => one / 2 + other / 2,
            [one, other] => match one.or(other)? {
                only if only.saturating_abs() <= MAX_TRANSIT => 0,
                only => only,
            },
        })
    }

    fn median(&self, series: (NodeId, NodeId, SampleDirection)) -> Option<i64> {
        let mut samples = Vec::from(self.samples.get(&series)?.clone());
        samples.sort_unstable();
        samples.get(samples.len().checked_sub(1)? / 2).copied()
    }

    fn solve(&mut self) {
        self.since_solved = 0;
        self.nodes.iter_mut().for_each(|clock| (clock.reference, clock.lead) = (None, 0));
        let all: Vec<_> = (0..self.nodes.len()).map(NodeId).collect();
        for &root in &all {
            if self.nodes[root.0].reference.is_some() {
                continue;
            }
            self.nodes[root.0].reference = Some(root);
            let mut reached = VecDeque::from([root]);
            while let Some(known) = reached.pop_front() {
                for &next in &all {
                    if self.nodes[next.0].reference.is_none()
                        && let Some(difference) = self.difference(known, next)
                    {
                        self.nodes[next.0].lead = self.lead(known).saturating_add(difference);
                        self.nodes[next.0].reference = Some(root);
                        reached.push_back(next);
                    }
                }
            }
        }
    }
}
