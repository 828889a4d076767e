//! Passes a TCP connection's segments to its [`RequestTracker`], counts its requests, and makes an exchange of each
//! one that fails.
//!
//! A request that only waits is no harm, as a long poll shows. So it has no exchange until it has ended badly, or
//! is found unread.

use std::time::Duration;

use tracer_model::{
    net::Direction,
    packet::{MessageClass, MessageStart, Transport},
    record::Limiter,
    request::{
        DataSegment, IDLE_MS, Protocol, RequestDetail, RequestEnd, RequestTracker, RequestUpdate,
    },
};

use super::{
    abort::Abort,
    matcher::PacketMatcher,
    state::{Exchange, RequestKind},
    table::{ExchangeEvent, Slot},
};
use crate::{flow::is_before, ids::ExchangeKind};

const PAUSE: Duration = Duration::from_millis(IDLE_MS as u64);
/// What an HTTP server answers to bytes that it cannot parse.
const BAD_REQUEST: MessageStart = MessageStart::new(MessageClass::HttpStatus, 400);

impl PacketMatcher<'_> {
    /// Call it before the segment's flags and numbers are taken into the flow's progress.
    pub(super) fn track_request(&mut self, is_through: bool) {
        let hop = self.hop;
        let Transport::Tcp { seq, ack, flags, window } = hop.transport else { return };
        if !self.packet.is_new_sending() {
            return;
        }
        if hop.is_retransmission
            && let Some(row) = self.backend_stats()
        {
            row.retransmissions += 1;
        }
        let segment = self.new_data(seq, flags.syn());
        let has_known_client = self.flow.has_known_client();
        let progress = &mut self.flow.progress;
        let turns = &mut progress.turns;
        if flags.opens() && !hop.is_retransmission {
            turns.tracker = RequestTracker::from_syn();
        }
        turns.has_asked |= hop.direction == Direction::Original
            && segment.is_some_and(|it| it.message.class == MessageClass::HttpRequest);
        // The request may be the first packet that is seen of an older connection.
        let is_open = progress.answered || !(flags.syn() || flags.rst());
        if !(has_known_client || turns.has_asked) || !is_open || progress.closed {
            return;
        }

        if turns.tracker.is_unused() {
            self.track_greeting(segment, is_through);
        }

        let progress = &mut self.flow.progress;
        let turns = &mut progress.turns;
        let is_two_way = progress.has_passed[Direction::Reply as usize];
        let sent_up_to = progress.streams[Direction::Original as usize].next;
        let acks_request = flags.ack() && matches!(sent_up_to, Some(next) if !is_before(ack, next));
        match hop.direction {
            Direction::Original => {
                segment.into_iter().for_each(|segment| self.client_data(&segment));
                // With asymmetric routing the answer bypasses this node.
                if (flags.fin() || flags.rst()) && is_two_way {
                    self.feed(MessageStart::default(), |it| it.client_leaves(hop.time.0));
                }
            }
            Direction::Reply if flags.rst() => return self.server_reset(acks_request, is_through),
            Direction::Reply => {
                (turns.server_ttl, turns.is_window_closed) = (hop.ttl, window == 0);
                turns.is_acknowledged |= acks_request || window == 0;
                if let Some(segment) = segment {
                    self.forget_unreadable_answers();
                    self.answer_unread();
                    self.feed(segment.message, |it| it.server_data(&segment));
                }
                if flags.fin() && is_through {
                    self.feed(MessageStart::default(), |it| it.server_closes(hop.time.0, false));
                }
            }
        }
        // A server that closes an idle connection does not end its pause.
        let progress = &mut self.flow.progress;
        if !flags.fin() && !progress.stream(Direction::Reply).finished {
            progress.turns.last_packet = Some(hop.time);
        }
    }

    /// The segment's data, unless it has none or has been seen before.
    fn new_data(&mut self, seq: u32, is_syn: bool) -> Option<DataSegment> {
        let (hop, bytes) = (self.hop, self.packet.first().headers.payload);
        let expected = &mut self.flow.progress.turns.expected[hop.direction as usize];
        let end = seq.wrapping_add(bytes).wrapping_add(is_syn.into());
        // A keepalive may carry one byte that has been sent before.
        let is_old = hop.is_retransmission || expected.is_some_and(|next| !is_before(next, end));
        if is_old || (bytes == 0 && !is_syn) {
            return None;
        }
        let is_in_order = expected.replace(end).is_none_or(|next| next == seq);
        let message = if is_in_order { self.packet.message() } else { MessageStart::default() };
        (bytes > 0).then_some(DataSegment { time: hop.time.0, bytes, message })
    }

    fn client_data(&mut self, segment: &DataSegment) {
        let (now, turns) = (self.hop.time, &mut self.flow.progress.turns);
        if !turns.tracker.is_waiting() {
            let idle = turns.last_packet.map(|last| now.since(last));
            (turns.began, turns.pause) = (now, idle.filter(|idle| *idle >= PAUSE));
            turns.is_acknowledged = false;
        }
        turns.last_request = Some(Box::new(self.hop.clone()));
        self.feed(segment.message, |it| it.client_data(segment));
    }

    /// The server has sent data, so it runs.
    fn answer_unread(&mut self) {
        self.flow.progress.turns.last_request = None;
        if self
            .exchanges
            .get(self.flow, Slot::Response)
            .is_some_and(|it| it.unread_since().is_some())
        {
            let exchange = self.exchanges.remove(self.flow, Slot::Response);
            self.exchange_events.extend(exchange.map(ExchangeEvent::Answered));
        }
    }

    /// Gives the tracker a segment that starts with `message`, and acts on what it makes of that.
    fn feed(
        &mut self,
        message: MessageStart,
        step: impl FnOnce(&mut RequestTracker) -> RequestUpdate,
    ) {
        let tracker = &mut self.flow.progress.turns.tracker;
        let before = tracker.request();
        let update = step(tracker);
        // An answer changes what is known of the request, and a client's segment may be the request itself.
        let request = if update.end.is_answer() { before } else { tracker.request() };
        if message.class == MessageClass::ServerHello && request.is_first {
            self.servers.note_accepted(self.flow.ends.backend(), &request);
        }
        if update != RequestUpdate::NONE {
            self.conclude_request(update, request, message);
        }
    }

    /// Counts what a segment that starts with `message` has done, and opens an exchange if a request has failed.
    pub(super) fn conclude_request(
        &mut self,
        mut update: RequestUpdate,
        request: RequestDetail,
        message: MessageStart,
    ) {
        let (hop, backend) = (self.hop, self.flow.ends.backend());
        let server = self.servers.history(backend);
        let abort = Abort::new(update, request, message, &self.flow.progress.turns, server);
        let is_rejected = message == BAD_REQUEST && request.is_first;
        if is_rejected && update.end == RequestEnd::Answered && abort.mismatch(backend).is_some() {
            update.end = RequestEnd::ErrorAnswer;
        }
        let is_of_handshake =
            matches!(update.end, RequestEnd::LeftAtCertificate | RequestEnd::LeftAfterHandshake);
        if is_of_handshake {
            // A client that this server serves has only had no use for one more connection.
            let is_spare = self.servers.has_served(self.flow.ends.original.src, backend);
            let is_check =
                update.end == RequestEnd::LeftAfterHandshake && abort.serves_others(hop.time);
            update.end =
                if is_spare || is_check { RequestEnd::None } else { RequestEnd::LeftAtCertificate };
        }
        self.count_request(update, message);
        match update.end {
            RequestEnd::None => {}
            RequestEnd::Answered => self.answered(&request, is_rejected),
            _ => self.failed(abort),
        }
    }

    fn count_request(&mut self, update: RequestUpdate, message: MessageStart) {
        let queue = self.hop.limiters(self.facts).map(Limiter::delay).max().unwrap_or_default();
        let status = (message.class == MessageClass::HttpStatus).then_some(message.number);
        let status = status.filter(|_| update.end != RequestEnd::None);
        self.backends.count_request(self.flow, self.hop.time, update, status, queue);
    }

    fn answered(&mut self, request: &RequestDetail, is_rejected: bool) {
        let (client, backend) = (self.flow.ends.original.src, self.flow.ends.backend());
        self.servers.note_answer(backend, self.hop.time);
        if request.is_first && !is_rejected {
            self.servers.note_accepted(backend, request);
            if matches!(request.protocol, Protocol::Tls | Protocol::Http2InTls) {
                self.servers.note_served(client, backend);
            }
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

    fn server_reset(&mut self, acks_request: bool, is_through: bool) {
        let hop = self.hop;
        if let Some(row) = self.backend_stats() {
            row.resets += 1;
        }
        // Whoever acknowledged the request still knew the connection. A reset with an unusual TTL is a middlebox's.
        let turns = &mut self.flow.progress.turns;
        let was_forgotten = !turns.is_acknowledged
            && (hop.ttl != turns.server_ttl || (turns.tracker.has_answered() && !acks_request));
        turns.forgotten_after = turns.pause.filter(|_| was_forgotten);
        if is_through {
            self.feed(MessageStart::default(), |it| it.server_closes(hop.time.0, true));
        }
    }

    /// Opens the exchange of a request that has failed, unless another exchange accounts for it.
    fn failed(&mut self, mut abort: Abort) {
        let (hop, turns) = (self.hop, &self.flow.progress.turns);
        let (began, pause) = (turns.began, turns.forgotten_after);
        // A request that the server has not acknowledged is the network's doing, and a query over TCP has its own exchange.
        let is_lost = !turns.is_acknowledged || self.packet.first().headers.is_dns();
        // So has a reset that the node provoked, as by a REJECT or a missed NAT.
        let is_provoked = |exchange: &Exchange| matches!(&exchange.symptoms, Some(symptoms) if symptoms.provoke_reset());
        match abort.end {
            RequestEnd::GivenUp if is_lost || self.is_reply_stalled() => return,
            RequestEnd::GivenUp => {
                abort.same_wait =
                    self.servers.note_given_up(self.flow.ends.backend(), hop.time, abort.waited);
            }
            _ if hop.transport.tcp_flags().rst() && !self.slots_where(is_provoked).is_empty() => {
                return;
            }
            _ => {}
        }
        if let Some(exchange) = self.exchanges.get(self.flow, Slot::Response) {
            if exchange.unread_since().is_some() {
                (exchange.sent, exchange.symptoms) = (hop.clone(), None);
                exchange.symptoms_mut(hop.time).abort = Some(abort);
            }
            return;
        }
        let mut exchange = self.exchanges.make(RequestKind::Response, self.ends(), hop);
        (exchange.opened, exchange.pause) = (began, pause);
        exchange.symptoms_mut(hop.time).abort = Some(abort);
        self.insert(Slot::Response, exchange);
    }

    /// Whether the server's data is being lost, as the full-size segments of its certificate are behind a small MTU.
    fn is_reply_stalled(&mut self) -> bool {
        self.exchanges
            .get(self.flow, Slot::Stream(Direction::Reply))
            .is_some_and(|it| it.repeats > 0 || matches!(it.request, RequestKind::Gap { .. }))
    }
}
