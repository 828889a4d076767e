//! Follows TCP's sequence numbers far enough to tell a stalled connection from a quiet one.
//!
//! Each direction has one exchange at a time, for the oldest data that has not been acknowledged.

use std::{ops::Range, time::Duration};

use tracer_model::{decision::Engine, net::Direction, packet::Transport};

use super::{
    matcher::PacketMatcher,
    state::{Exchange, RequestKind},
    table::{ExchangeEvent, Slot},
};
use crate::flow::{Disposition, Hop, is_before};

/// A gap in the sequence numbers within these sizes is full-size segments that went missing.
const GAP: Range<u32> = 1200..1 << 20;
/// Data that has been neither acknowledged nor retransmitted for this long gives its slot to newer data.
const UNPROVEN: Duration = Duration::from_secs(1);
/// A pod on the same node answers a segment that it cannot take within this time.
const PROMPT_ANSWER: Duration = Duration::from_millis(50);

impl PacketMatcher<'_> {
    pub(super) fn tcp_segment(&mut self, is_through: bool) {
        let Transport::Tcp { seq, ack, flags, window } = self.hop.transport else { return };
        self.track_request(is_through);
        if flags.rst() {
            return self.reset();
        }
        let direction = self.hop.direction;
        let is_opening = self.exchanges.get(self.flow, Slot::Handshake).is_some();
        // Only a client that got the SYN-ACK sends an ACK, even if the SYN-ACK bypassed this node.
        if is_opening && flags.ack() && direction == Direction::Original {
            self.answer(Some(Slot::Handshake));
        }
        if is_through && flags.ack() {
            self.acknowledge(direction.opposite(), ack);
            if window == 0 || self.declines_retransmission() {
                // The receiver is alive and its window is closed, so the sender is waiting and not stalled.
                self.abandon(Slot::Stream(direction.opposite()));
            }
        }
        // A SYN-ACK that does not get through is the handshake's trouble, and not the stream's.
        let length = self.packet.first().headers.payload + u32::from(flags.syn());
        let is_handshake = flags.opens() || (flags.syn() && is_opening);
        if matches!(self.hop.packet_drop(), Some(it) if it.dropped.is_for_lack_of_window()) {
            self.abandon(Slot::Stream(direction));
        } else if length > 0 && !is_handshake && !self.flow.progress.closed {
            self.send(seq, seq.wrapping_add(length));
        }
        let progress = &mut self.flow.progress;
        progress.stream(direction).finished |= flags.fin();
        progress.closed |= progress.streams.iter().all(|stream| stream.finished);
    }

    /// Whether a pod on this node answers a retransmission that reached it, without taking it. Before
    /// Linux 6.6, that is how a receiver that is short of memory behaves in place of closing its window.
    fn declines_retransmission(&mut self) -> bool {
        let slot = Slot::Stream(self.hop.direction.opposite());
        let Some(exchange) = self.exchanges.get(self.flow, slot) else { return false };
        let has_arrived = match &exchange.sent.disposition {
            Disposition::Left(link) => self.facts.is_pod_link(*link),
            Disposition::Dropped(drop) => drop.at_receiver,
            Disposition::Local | Disposition::Inside | Disposition::Unsent(_) => false,
        };
        let is_prompt = self.hop.time.since(exchange.sent.time) < PROMPT_ANSWER;
        has_arrived && is_prompt && exchange.repeats > 0 && self.packet.first().headers.payload == 0
    }

    fn reset(&mut self) {
        let was_open = self.flow.progress.answered && !self.flow.progress.closed;
        self.flow.progress.closed = true;
        for slot in self.slots_where(|_| true) {
            let Some(exchange) = self.exchanges.get(self.flow, slot) else { continue };
            // A reset ends the young exchanges. An older one had stalled already, and the reset is its consequence.
            let is_young = self.hop.time.since(exchange.opened) < UNPROVEN;
            match (slot, &mut exchange.symptoms) {
                (Slot::Stream(_) | Slot::Query(_), _) if is_young => self.abandon(slot),
                (Slot::Single(..), Some(symptoms)) if was_open => {
                    symptoms.reset |= symptoms.provoke_reset()
                }
                _ => {}
            }
        }
    }

    fn acknowledge(&mut self, direction: Direction, ack: u32) {
        let slot = Slot::Stream(direction);
        let stream = self.flow.progress.stream(direction);
        if matches!(stream.next, Some(next) if !is_before(ack, next)) {
            stream.smaller_answered = None;
            stream.longest_acknowledged = stream.longest_acknowledged.max(stream.longest_sent);
        }
        let Some(exchange) = self.exchanges.get(self.flow, slot) else { return };
        let rest = match exchange.request {
            RequestKind::Data { start, end } if is_before(start, ack) => {
                RequestKind::Data { start: ack, end }
            }
            RequestKind::Gap { start, end } if is_before(start, ack) => {
                RequestKind::Gap { start: ack, end }
            }
            _ => return,
        };
        let Some(exchange) = self.exchanges.remove(self.flow, slot) else { return };
        let stream = self.flow.progress.stream(direction);
        stream.longest_acknowledged = stream.longest_acknowledged.max(exchange.sent.length);
        if let Some((dropped, seq)) =
            dropped_by_queue(&exchange).filter(|(_, seq)| !is_before(*seq, ack))
        {
            // Only a stream's oldest data is timed, so what a queue dropped behind that takes its turn now.
            let rest = RequestKind::Data { start: ack, end: seq.wrapping_add(1) };
            let mut remainder = self.exchanges.make(rest, exchange.ends, dropped);
            remainder.opened = self.hop.time;
            remainder.symptoms_mut(self.hop.time).drop = Some(dropped.clone());
            self.exchanges.insert(self.flow, slot, remainder);
        } else if let RequestKind::Data { end, .. } | RequestKind::Gap { end, .. } = rest
            && is_before(ack, end)
        {
            let mut remainder = self.exchanges.make(rest, exchange.ends, &exchange.sent);
            remainder.opened = self.hop.time;
            remainder.first_sent = exchange.first_sent;
            remainder.queue.clone_from(&exchange.queue);
            self.exchanges.insert(self.flow, slot, remainder);
        }
        self.exchange_events.push(ExchangeEvent::Answered(exchange));
    }

    fn send(&mut self, start: u32, end: u32) {
        let hop = self.hop;
        let slot = Slot::Stream(hop.direction);
        let is_two_way = self.flow.progress.has_passed[hop.direction.opposite() as usize];
        let stream = self.flow.progress.stream(hop.direction);
        let expected = stream.next;
        stream.longest_sent = stream.longest_sent.max(hop.length);
        if !matches!(expected, Some(next) if !is_before(next, end)) {
            stream.next = Some(end);
        }
        if let Some(open) = self.exchanges.get(self.flow, slot) {
            let covers = |at: u32| !is_before(at, start) && is_before(at, end);
            let is_unproven = open.repeats == 0 && hop.time.since(open.opened) > UNPROVEN;
            match open.request {
                // This is a retransmission.
                RequestKind::Data { start: oldest, .. } if covers(oldest) => {}
                RequestKind::Gap { start: oldest, .. } if covers(oldest) => self.abandon(slot),
                RequestKind::Data { .. } if !is_two_way || is_unproven => self.abandon(slot),
                _ => return,
            }
        }
        let request = match expected {
            Some(next) if is_two_way && GAP.contains(&start.wrapping_sub(next)) => {
                RequestKind::Gap { start: next, end: start }
            }
            _ => RequestKind::Data { start, end },
        };
        self.ask(slot, request);
        let turns = &self.flow.progress.turns;
        let (pause, begins_request) = (turns.pause, turns.began == hop.time);
        if hop.direction == Direction::Original
            && begins_request
            && let Some(exchange) = self.exchanges.get(self.flow, slot)
        {
            exchange.pause = pause;
        }
    }
}

/// The segment of the exchange's stream that a qdisc or a policer has dropped, with its sequence number.
fn dropped_by_queue(exchange: &Exchange) -> Option<(&Hop, u32)> {
    let dropped = exchange.symptoms.as_ref()?.drop.as_ref()?;
    let is_by_queue = dropped.packet_drop()?.decision.engine == Engine::TrafficControl;
    let Transport::Tcp { seq, .. } = dropped.transport else { return None };
    (is_by_queue && dropped.direction == exchange.sent.direction).then_some((dropped, seq))
}
