//! Tells which frames of an ordinary capture are one packet at successive points of its path through the node.
//!
//! A pcap file does not identify skbs, so a packet is recognised by the header fields that NAT, routing and
//! tunnels leave alone, and is given a made-up skb id.

use std::time::Duration;

use tracer_model::{
    bounded_map::BoundedMap,
    net::{IfIndex, Tuple},
    packet::{Fingerprint, Headers, Transport},
    record::SkbId,
    time::Time,
};

use super::link::FrameDirection::{self, In, Out};

/// A packet crosses a node in less time, and TCP sends one again after more.
const MAX_CROSSING: Duration = Duration::from_millis(50);
/// One that has come in can wait this long for a neighbour's address, or in a queue.
const MAX_QUEUED: Duration = Duration::from_secs(3);
const REMEMBERED: usize = 8192;
/// No packet's path has more.
const MAX_POINTS: usize = 64;

/// Where a frame was captured.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct CapturePoint {
    pub link: IfIndex,
    pub direction: FrameDirection,
    /// The capture is `tcpdump -i any`'s in the older cooked form, so this one index stands for every
    /// interface.
    pub is_any: bool,
    /// The frame is `PACKET_OTHERHOST`.
    pub is_for_other: bool,
}

/// The bytes are the start of the payload, for a UDP packet with no IP identifier.
type PacketKey = (Fingerprint, [u8; 16]);

struct ImportedPath {
    skb: SkbId,
    time: Time,
    points: Vec<CapturePoint>,
    /// As it was first and last seen.
    tuples: [Tuple; 2],
}

#[derive(Default)]
pub(super) struct PathMatcher {
    paths: BoundedMap<PacketKey, ImportedPath, REMEMBERED>,
    /// The latest TCP packet with data, by its acknowledgement: its time, first number and length.
    data: BoundedMap<u32, (Time, u32, u32), REMEMBERED>,
    count: u64,
}

impl PathMatcher {
    /// The frame's packet, and the interface that it last came in by. `None` for a copy of a packet, or a piece of one
    /// that has been seen whole.
    pub(super) fn identify(
        &mut self,
        time: Time,
        point: CapturePoint,
        headers: &Headers,
        bytes: &[u8],
    ) -> Option<(SkbId, Option<IfIndex>)> {
        let key = (headers.fingerprint(), start_of_payload(headers, bytes));
        let known = self.paths.peek(&key);
        if known.is_some_and(|path| path.is_copied_up(time, point, headers.tuple)) {
            return None;
        }
        if !known.is_some_and(|path| path.continues_at(time, point, headers.tuple)) {
            if self.is_segment(time, point, headers) {
                return None;
            }
            self.count += 1;
            let (skb, tuples) = (SkbId(self.count), [headers.tuple; 2]);
            self.paths.insert(key, ImportedPath { skb, time, points: Vec::new(), tuples });
        }
        let path = self.paths.get(&key)?;
        (path.time, path.tuples[1]) = (time, headers.tuple);
        path.points.push(point);
        let came_in = path.points.iter().rfind(|point| point.direction == In);
        Some((path.skb, came_in.map(|point| point.link)))
    }

    /// A large TCP packet is cut into segments just before an interface that cannot take it whole. Each would pass for
    /// a retransmission.
    fn is_segment(&mut self, time: Time, point: CapturePoint, headers: &Headers) -> bool {
        let (Transport::Tcp { seq, ack, .. }, 1..) = (headers.transport, headers.payload) else {
            return false;
        };
        let is_inside = matches!(
            self.data.peek(&ack),
            Some(&(seen, first, length)) if time.since(seen) < MAX_CROSSING && (1..length).contains(&seq.wrapping_sub(first))
        );
        if is_inside && point.direction == Out {
            return true;
        }
        self.data.insert(ack, (time, seq, headers.payload));
        false
    }
}

impl ImportedPath {
    /// A promiscuous bridge hands the node a copy of each frame that it has switched, and the node ignores it.
    fn is_copied_up(&self, time: Time, point: CapturePoint, tuple: Tuple) -> bool {
        let has_just_left = matches!(self.points.last(), Some(last) if last.direction == Out);
        let is_elsewhere =
            point.is_any || self.points.iter().all(|earlier| earlier.link != point.link);
        point.is_for_other
            && has_just_left
            && is_elsewhere
            && tuple == self.tuples[1]
            && time.since(self.time) <= MAX_CROSSING
    }

    /// Whether a frame with the same key is this packet further on, and not a retransmission or a reply.
    fn continues_at(&self, time: Time, point: CapturePoint, tuple: Tuple) -> bool {
        let has_left = self.points.iter().any(|point| point.direction == Out);
        let limit = if point.direction == Out && !has_left { MAX_QUEUED } else { MAX_CROSSING };
        let comes_anew = point.direction == In && has_left;
        let is_here_again = !point.is_any && self.points.contains(&point);
        // An echo server's answer looks just like the request.
        let is_answer = self.tuples.contains(&tuple.reversed()) && tuple != tuple.reversed();
        time.since(self.time) <= limit
            && !comes_anew
            && !is_here_again
            && !is_answer
            && self.points.len() < MAX_POINTS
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
