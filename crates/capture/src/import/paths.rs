//! Tells which frames of an ordinary capture are one packet on its way through the node.
//!
//! The capture says nothing of buffers, so a packet is known again by what NAT, routing and tunnels leave alone.

use std::time::Duration;

use tracer_model::{
    bounded_map::BoundedMap,
    net::{IfIndex, Tuple},
    packet::{Fingerprint, Headers, Transport},
    record::SkbId,
    time::Time,
};

use super::link::Heading;

/// A packet crosses a node in less time, and TCP sends one again after more.
const CROSSING: Duration = Duration::from_millis(50);
/// One that has come in can wait this long for a neighbour's address, or in a queue.
const WAITING: Duration = Duration::from_secs(3);
const REMEMBERED: usize = 8192;
/// No way is longer.
const MAX_PLACES: usize = 64;

/// Where a frame was captured.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Place {
    pub link: IfIndex,
    pub heading: Heading,
    /// The capture has all of the node's links under this one.
    pub is_any: bool,
    pub is_for_other: bool,
}

/// With the start of the payload, for a packet that has no number of its own.
type Key = (Fingerprint, [u8; 16]);

struct Way {
    skb: SkbId,
    time: Time,
    places: Vec<Place>,
    /// As it was first and last seen.
    tuples: [Tuple; 2],
}

#[derive(Default)]
pub(super) struct Ways {
    ways: BoundedMap<Key, Way, REMEMBERED>,
    /// The latest TCP packet with data, by its acknowledgement: its time, first number and length.
    data: BoundedMap<u32, (Time, u32, u32), REMEMBERED>,
    count: u64,
}

impl Ways {
    /// The frame's packet, and the link that it last came in by. `None` for a copy of a packet, or a piece of one
    /// that has been seen whole.
    pub(super) fn identify(
        &mut self,
        time: Time,
        place: Place,
        headers: &Headers,
        bytes: &[u8],
    ) -> Option<(SkbId, Option<IfIndex>)> {
        let key = (headers.fingerprint(), start_of_payload(headers, bytes));
        let known = self.ways.peek(&key);
        if known.is_some_and(|way| way.is_copied_up(time, place, headers.tuple)) {
            return None;
        }
        if !known.is_some_and(|way| way.goes_on(time, place, headers.tuple)) {
            if self.is_segment(time, place, headers) {
                return None;
            }
            self.count += 1;
            self.ways.insert(
                key,
                Way {
                    skb: SkbId(self.count),
                    time,
                    places: Vec::new(),
                    tuples: [headers.tuple; 2],
                },
            );
        }
        let way = self.ways.get(&key)?;
        (way.time, way.tuples[1]) = (time, headers.tuple);
        way.places.push(place);
        let came_in = way.places.iter().rfind(|place| place.heading == Heading::In);
        Some((way.skb, came_in.map(|place| place.link)))
    }

    /// A large TCP packet is cut into segments just before a link that cannot take it whole. Each would pass for
    /// a retransmission.
    fn is_segment(&mut self, time: Time, place: Place, headers: &Headers) -> bool {
        let (Transport::Tcp { seq, ack, .. }, 1..) = (headers.transport, headers.payload) else {
            return false;
        };
        let is_inside = matches!(
            self.data.peek(&ack),
            Some(&(seen, first, length)) if time.since(seen) < CROSSING && (1..length).contains(&seq.wrapping_sub(first))
        );
        if is_inside && place.heading == Heading::Out {
            return true;
        }
        self.data.insert(ack, (time, seq, headers.payload));
        false
    }
}

impl Way {
    /// A promiscuous bridge hands the node a copy of each frame that it has switched, and the node ignores it.
    fn is_copied_up(&self, time: Time, place: Place, tuple: Tuple) -> bool {
        let has_just_left =
            matches!(self.places.last(), Some(last) if last.heading == Heading::Out);
        let is_elsewhere =
            place.is_any || self.places.iter().all(|earlier| earlier.link != place.link);
        place.is_for_other
            && has_just_left
            && is_elsewhere
            && tuple == self.tuples[1]
            && time.since(self.time) <= CROSSING
    }

    fn goes_on(&self, time: Time, place: Place, tuple: Tuple) -> bool {
        let has_left = self.places.iter().any(|place| place.heading == Heading::Out);
        let limit = if place.heading == Heading::Out && !has_left { WAITING } else { CROSSING };
        let comes_anew = place.heading == Heading::In && has_left;
        let is_here_again = !place.is_any && self.places.contains(&place);
        // An echo server's answer looks just like the request.
        let is_answer = self.tuples.contains(&tuple.reversed()) && tuple != tuple.reversed();
        time.since(self.time) <= limit
            && !comes_anew
            && !is_here_again
            && !is_answer
            && self.places.len() < MAX_PLACES
    }
}

fn start_of_payload(headers: &Headers, bytes: &[u8]) -> [u8; 16] {
    let mut start = [0; 16];
    if headers.id == 0 && matches!(headers.transport, Transport::Udp { .. }) {
        let payload = bytes.iter().skip(headers.end.into()).take(headers.payload as usize);
        start.iter_mut().zip(payload).for_each(|(kept, byte)| *kept = *byte);
    }
    start
}
