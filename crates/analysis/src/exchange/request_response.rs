//! Follows requests and responses on a TCP connection: bytes from the client, then bytes back.
//!
//! viptrace reads no payload, so it cannot know that some bytes need an answer. A request that waits is therefore
//! no harm in itself, as a long poll shows. It becomes an exchange only when a reset aborts it, or when the client
//! gives up on it.

use std::time::Duration;

use tracer_model::{net::Direction, packet::Transport, record::Limiter};

use super::{
    matcher::PacketMatcher,
    state::{Exchange, RequestKind},
    symptoms::Abort,
    table::Slot,
};
use crate::{
    flow::{OpenRequest, is_before},
    ids::ExchangeKind,
};

/// A client that closes sooner has cancelled its request, and has not timed out.
const GIVE_UP_AFTER: Duration = Duration::from_millis(1950);
/// A connection counts as idle after this long. It is a second, less a delayed ACK.
const PAUSE: Duration = Duration::from_millis(900);

/// Whether a segment has the size of a control message that needs no answer: HTTP/2's acknowledgements and window
/// updates, bare or in TLS, and TLS's own closing alert and last handshake message.
fn is_control_size(bytes: u32) -> bool {
    const HTTP2_FRAMES: [u32; 5] = [9, 13, 17, 26, 30];
    const RECORD_OVERHEADS: [u32; 4] = [0, 21, 22, 29];
    const TLS_MESSAGES: [u32; 10] = [23, 24, 31, 53, 69, 85, 58, 64, 74, 80];
    let is_frame = |overhead: &u32| HTTP2_FRAMES.contains(&bytes.wrapping_sub(*overhead));
    TLS_MESSAGES.contains(&bytes) || RECORD_OVERHEADS.iter().any(is_frame)
}

impl PacketMatcher<'_> {
    /// Call it before the segment's flags and numbers are taken into the flow's progress.
    pub(super) fn track_request(&mut self, is_through: bool) {
        let hop = self.hop;
        let Transport::Tcp { ack, flags, window, .. } = hop.transport else { return };
        if !self.packet.is_new_sending() {
            return;
        }
        if hop.is_retransmission
            && let Some(row) = self.backend_stats()
        {
            row.retransmissions += 1;
        }
        let progress = &self.flow.progress;
        if !self.flow.has_known_client() || !progress.answered || progress.closed {
            return;
        }
        let new_bytes = if hop.is_retransmission { 0 } else { self.packet.first().headers.payload };
        let sent_up_to = progress.streams[Direction::Original as usize].next;
        let acks_request = flags.ack() && matches!(sent_up_to, Some(next) if !is_before(ack, next));
        match hop.direction {
            Direction::Original => {
                if new_bytes > 0 {
                    self.client_data(new_bytes);
                }
                if flags.fin() || flags.rst() {
                    self.client_leaves();
                }
            }
            Direction::Reply if flags.rst() => return self.server_reset(acks_request, is_through),
            Direction::Reply => {
                if new_bytes > 0 {
                    self.server_data();
                } else if flags.fin() {
                    self.server_closes();
                }
                let turns = &mut self.flow.progress.turns;
                (turns.server_ttl, turns.is_window_closed) = (hop.ttl, window == 0);
                if let Some(request) = &mut turns.request {
                    request.is_acknowledged |= acks_request || window == 0;
                }
            }
        }
        // A server that closes an idle connection does not end its pause.
        let progress = &mut self.flow.progress;
        if !flags.fin() && !progress.stream(Direction::Reply).finished {
            progress.turns.last_packet = Some(hop.time);
        }
    }

    /// How long the connection had been idle before this packet, if that was long enough to count.
    fn pause(&self) -> Option<Duration> {
        let idle = self.hop.time.since(self.flow.progress.turns.last_packet?);
        Some(idle).filter(|idle| *idle >= PAUSE)
    }

    fn client_data(&mut self, bytes: u32) {
        let (now, pause) = (self.hop.time, self.pause());
        let turns = &mut self.flow.progress.turns;
        let is_control = turns.has_responded && is_control_size(bytes);
        match &mut turns.request {
            // A client that times out may send a control message, such as TLS's closing alert, before its FIN.
            Some(request)
                if request.expects_answer
                    && now.since(request.last) >= PAUSE
                    && is_control_size(bytes) => {}
            Some(request) if request.expects_answer || is_control || !turns.has_responded => {
                // A client that goes on writing after a while is not waiting for anything.
                request.expects_answer &= now.since(request.last) < PAUSE
                    || turns.is_window_closed
                    || !request.is_acknowledged;
                request.bytes = request.bytes.saturating_add(bytes);
                request.last = now;
            }
            _ => {
                let is_answer = std::mem::take(&mut turns.is_server_asking) && pause.is_none();
                let expects_answer = !is_answer && !is_control;
                turns.request = Some(OpenRequest {
                    first: now,
                    last: now,
                    bytes,
                    expects_answer,
                    pause,
                    is_acknowledged: false,
                });
            }
        }
    }

    fn server_data(&mut self) {
        self.abandon(Slot::Response);
        self.forget_unreadable_answers();
        let (hop, pause) = (self.hop, self.pause());
        let turns = &mut self.flow.progress.turns;
        let Some(request) = turns.request.take().filter(|request| request.expects_answer) else {
            turns.is_server_asking |= turns.has_responded && pause.is_some();
            return;
        };
        turns.has_responded = true;
        turns.is_server_asking = false;
        let queue = hop.limiters(self.facts).map(Limiter::delay).max().unwrap_or_default();
        if let Some(row) = self.backend_stats() {
            row.responses.record(hop.time.since(request.last), queue);
        }
        self.worked(ExchangeKind::Response);
    }

    /// Only a segment's first DNS message is read, so the others may answer any open query.
    fn forget_unreadable_answers(&mut self) {
        let headers = &self.packet.first().headers;
        let has_more = match &self.packet.dns {
            Some(dns) => dns.has_sequel,
            // Two bytes are the length of the message to come.
            None => headers.is_dns() && headers.payload > 2,
        };
        if has_more {
            for slot in self.slots_where(|exchange| exchange.request == RequestKind::Query) {
                self.abandon(slot);
            }
        }
    }

    fn client_leaves(&mut self) {
        let progress = &self.flow.progress;
        let Some(request) = progress.turns.request else { return };
        let waited = self.hop.time.since(request.last);
        let has_server_left = progress.streams.iter().any(|stream| stream.finished);
        // A query over TCP is an exchange of its own.
        let is_query = self.packet.first().headers.is_dns();
        let has_waited_in_vain =
            request.expects_answer && request.is_acknowledged && waited >= GIVE_UP_AFTER;
        if has_waited_in_vain && !has_server_left && !is_query {
            let window_closed = progress.turns.is_window_closed;
            let abort = Abort::GivenUp { waited, bytes: request.bytes, window_closed };
            self.note_abort(request, abort, None);
        }
    }

    /// A server that never responds, such as a log sink, sends its FIN as soon as the client has. That is no
    /// failure.
    fn server_closes(&mut self) {
        if !self.backends.has_responded(self.flow.ends.service()) {
            self.abandon(Slot::Response);
        }
    }

    fn server_reset(&mut self, acks_request: bool, is_through: bool) {
        if let Some(row) = self.backend_stats() {
            row.resets += 1;
        }
        let progress = &self.flow.progress;
        let (Some(request), usual_ttl) = (progress.turns.request, progress.turns.server_ttl) else {
            return;
        };
        let has_client_left = progress.streams[Direction::Original as usize].finished;
        // A reset that the node provoked, as by a REJECT or a missed NAT, has an exchange already.
        let is_provoked = |exchange: &Exchange| matches!(&exchange.symptoms, Some(symptoms) if symptoms.provoke_reset());
        let is_client_waiting = request.expects_answer && !has_client_left;
        if !is_client_waiting || !is_through || !self.slots_where(is_provoked).is_empty() {
            return;
        }
        // Whoever acknowledged the request still knew the connection. A reset with an unusual TTL is a middlebox's.
        let is_from_middlebox = self.hop.ttl != usual_ttl;
        let was_forgotten = !request.is_acknowledged
            && (is_from_middlebox || (progress.turns.has_responded && !acks_request));
        let pause = request.pause.filter(|_| was_forgotten);
        self.note_abort(request, Abort::Reset { usual_ttl }, pause);
    }

    fn note_abort(&mut self, request: OpenRequest, abort: Abort, pause: Option<Duration>) {
        if self.exchanges.get(self.flow, Slot::Response).is_some() {
            return;
        }
        let mut exchange = self.exchanges.make(RequestKind::Response, self.ends(), self.hop);
        (exchange.opened, exchange.pause) = (request.first, pause);
        exchange.symptoms_mut(self.hop.time).abort = Some(abort);
        self.insert(Slot::Response, exchange);
    }
}
