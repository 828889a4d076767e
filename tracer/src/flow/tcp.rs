//! Follows TCP's sequence numbers far enough to tell a stalled connection from a quiet one.

use std::time::Duration;

use tracer_model::packet::Transport;

use super::{Awaited, Direction, Packet, Progress, Trip};

/// A gap in the sequence numbers within these sizes is full-size segments that went missing.
const HOLE: std::ops::Range<u32> = 1200..1 << 20;
/// Data that has neither been acknowledged nor sent again for this long no longer hides newer data.
const UNPROVEN: Duration = Duration::from_secs(1);

/// One direction of a connection.
#[derive(Debug, Default)]
pub(super) struct Stream {
    /// Just past the highest sequence number seen.
    next: Option<u32>,
    pub longest_acknowledged: u32,
    /// The longest packet since the last one that is being waited for.
    longest_sent: u32,
    finished: bool,
}

fn is_before(a: u32, b: u32) -> bool {
    (a.wrapping_sub(b) as i32) < 0
}

impl Progress {
    pub(super) fn advance_tcp(&mut self, packet: &Packet, trip: &Trip, through: bool) {
        let Transport::Tcp { seq, ack, flags } = trip.transport else { return };
        if flags.rst() {
            return self.reset(trip);
        }
        if flags.ack() {
            // Only a client that was answered acknowledges, even if the answer took another way.
            if trip.direction == Direction::Original && self.awaits_answer() {
                self.waits[Direction::Original as usize] = None;
                self.answered = true;
            }
            if through {
                self.acknowledge(trip.direction.opposite(), ack, trip);
            }
        }
        let length = packet.first().headers.payload + u32::from(flags.syn());
        if length > 0 && !flags.opens() && !self.closed {
            self.send(seq, seq.wrapping_add(length), trip, !packet.is_resumed());
        }
        self.streams[trip.direction as usize].finished |= flags.fin();
        self.closed |= self.streams.iter().all(|stream| stream.finished);
    }

    fn reset(&mut self, trip: &Trip) {
        let was_open = self.answered && !self.closed;
        if let Some(trouble) = self.trouble.as_mut().filter(|_| was_open) {
            trouble.reset |= trouble.provokes_reset();
        }
        // An end that gives up on a stall does not undo the stall.
        for wait in &mut self.waits {
            wait.take_if(|wait| {
                wait.awaited != Awaited::Answer && trip.time.since(wait.since) < UNPROVEN
            });
        }
        self.closed = true;
    }

    fn acknowledge(&mut self, direction: Direction, ack: u32, trip: &Trip) {
        let stream = &mut self.streams[direction as usize];
        let slot = &mut self.waits[direction as usize];
        if stream.next.is_some_and(|next| !is_before(ack, next)) {
            stream.longest_acknowledged = stream.longest_acknowledged.max(stream.longest_sent);
        }
        let Some(wait) = slot else { return };
        let (Awaited::Ack { start, end } | Awaited::Hole { start, end }) = &mut wait.awaited else {
            return;
        };
        if is_before(*start, ack) {
            stream.longest_acknowledged = stream.longest_acknowledged.max(wait.trip.length);
            (*start, wait.since, wait.repeats) = (ack, trip.time, 0);
            if !is_before(ack, *end) {
                *slot = None;
            }
        }
    }

    fn send(&mut self, start: u32, end: u32, trip: &Trip, is_new_packet: bool) {
        let two_way = self.heard(trip.direction.opposite()).is_some();
        let stream = &mut self.streams[trip.direction as usize];
        let expected = stream.next;
        stream.longest_sent = stream.longest_sent.max(trip.length);
        if expected.is_none_or(|next| is_before(next, end)) {
            stream.next = Some(end);
        }
        let slot = &mut self.waits[trip.direction as usize];
        let covers = |at: u32| !is_before(at, start) && is_before(at, end);
        match slot.as_deref().map(|wait| (wait.awaited, wait)) {
            Some((Awaited::Ack { start: first, .. }, _)) if covers(first) => {}
            Some((Awaited::Hole { start: first, .. }, _)) if covers(first) => *slot = None,
            Some((Awaited::Ack { .. }, wait))
                if !two_way || (wait.repeats == 0 && trip.time.since(wait.since) > UNPROVEN) =>
            {
                *slot = None;
            }
            Some(_) => return,
            None => {}
        }
        let awaited = match expected {
            Some(next) if two_way && HOLE.contains(&start.wrapping_sub(next)) => {
                Awaited::Hole { start: next, end: start }
            }
            _ => Awaited::Ack { start, end },
        };
        self.wait_for(awaited, trip, is_new_packet);
    }
}
