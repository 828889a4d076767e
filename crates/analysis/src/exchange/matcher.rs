//! Matches each packet to the exchange that it opens, repeats, answers or shows a symptom of.

use tracer_model::{
    facts::Facts,
    net::{Direction, Proto},
    packet::{Fragment, Transport},
    record::CtEntryState,
};

use super::{
    state::{Exchange, RequestKind},
    symptoms::{PacketSymptoms, is_multicast_or_ndp, may_be_flooded_clone},
    table::{ExchangeEvent, Exchanges, Slot, slots_of},
};
use crate::{
    backends::{AttemptState, Backends},
    flow::{Disposition, Flow, FlowEnds, Hop, Packet},
    ids::{ExchangeClass, ExchangeKind},
    servers::Servers,
};

/// One packet affects at most this many of its flow's exchanges.
const MAX_TOUCHED: usize = 64;

/// Matches one packet to a node's exchanges. A packet that was queued in the node is emitted, and so matched,
/// twice.
pub(crate) struct PacketMatcher<'a> {
    pub exchanges: &'a mut Exchanges,
    pub backends: &'a mut Backends,
    pub servers: &'a mut Servers,
    pub exchange_events: &'a mut Vec<ExchangeEvent>,
    pub facts: &'a Facts,
    pub flow: &'a mut Flow,
    pub packet: &'a Packet,
    pub hop: &'a Hop,
}

impl PacketMatcher<'_> {
    pub(crate) fn run(&mut self) {
        let hop = self.hop;
        if let Disposition::Unsent(state) = hop.disposition {
            return self.unsent(state);
        }
        if is_multicast_or_ndp(self.packet, self.facts) {
            if matches!(hop.packet_drop(), Some(drop) if drop.decision.rule.is_some()) {
                let mut exchange = self.exchanges.make(RequestKind::Single, self.ends(), hop);
                exchange.symptoms_mut(hop.time).drop = Some(hop.clone());
                self.exchange_events.push(ExchangeEvent::MulticastDrop(exchange));
            }
            return;
        }
        if may_be_flooded_clone(self.packet, hop) {
            return;
        }
        if let Some(error) = self.packet.first().headers.error() {
            return self.icmp_error(*error);
        }

        let seen = PacketSymptoms::by(self.packet, hop, self.flow, self.facts);
        let is_through = hop.arrived() && !seen.stray;
        self.note_progress(is_through);
        let (slot, request) = self.classify();
        if !self.has_own_attempt(slot) {
            self.count_flow();
        }
        match (slot, request) {
            (Some(slot), Some(request)) => self.ask(slot, request),
            _ if is_through && hop.direction == Direction::Reply => self.answer(slot),
            _ => {}
        }
        if let Transport::Tcp { .. } = hop.transport {
            self.tcp_segment(is_through);
        } else if is_through && !seen.any() {
            self.datagram_got_through(slot.is_none());
        }
        let error = self.take_early_error(seen);
        self.attach(seen, slot);
        if let Some(error) = error {
            self.hold_against_exchanges(error, Direction::Original);
        }
    }

    pub(super) fn ends(&self) -> FlowEnds {
        self.flow.ends_of(self.hop)
    }

    fn note_progress(&mut self, is_through: bool) {
        let (progress, hop) = (&mut self.flow.progress, self.hop);
        let state = hop.tracking.entry().map(|entry| entry.state);
        progress.established |= state == Some(CtEntryState::Established);
        if hop.direction == Direction::Original {
            progress.highest_ttl = progress.highest_ttl.max(hop.ttl);
        }
        progress.has_passed[hop.direction as usize] |= is_through;
        // TCP sends a SYN or data again whether or not anything reaches it.
        let has_data = self.packet.first().headers.payload > 0;
        let may_be_repeat =
            matches!(hop.transport, Transport::Tcp { flags, .. } if flags.opens() || has_data);
        if is_through && !may_be_repeat {
            progress.heard[hop.direction as usize] = Some(hop.time);
        }
    }

    /// The slot of the request that the packet is or would answer, and the request if it is one.
    fn classify(&self) -> (Option<Slot>, Option<RequestKind>) {
        let (is_reply, is_repeat) =
            (self.hop.direction == Direction::Reply, self.hop.is_retransmission);
        match (self.hop.transport, self.packet.dns.as_deref()) {
            (Transport::Echo { request, seq }, _) => {
                (Some(Slot::Ping(seq)), request.then_some(RequestKind::Ping))
            }
            (Transport::Udp { .. } | Transport::Tcp { .. }, Some(dns))
                if is_reply || (dns.is_query() && !is_repeat) =>
            {
                (Some(Slot::Query(dns.id)), (!is_reply).then_some(RequestKind::Query))
            }
            // An answer that cannot be read, such as one with no question, is taken for any query's.
            (Transport::Udp { .. }, None) if is_reply && self.flow.progress.open_exchanges > 0 => {
                let queries =
                    (self.flow.id, Slot::Query(0))..=(self.flow.id, Slot::Query(u16::MAX));
                (self.exchanges.open.range(queries).next().map(|((_, slot), _)| *slot), None)
            }
            // A client that repeats its SYN after the answer has missed the SYN-ACK, which then waits for its ACK
            // as data does.
            (Transport::Tcp { flags, .. }, _) if flags.opens() && !self.flow.progress.answered => {
                (Some(Slot::Handshake), Some(RequestKind::Handshake))
            }
            (Transport::SCTP_INIT, _) => (Some(Slot::Handshake), Some(RequestKind::Handshake)),
            (Transport::Tcp { .. } | Transport::Sctp { .. }, _) if is_reply => {
                (Some(Slot::Handshake), None)
            }
            _ => (None, None),
        }
    }

    /// Each ping and each query over UDP is an attempt. Anything else is a part of its flow's.
    fn has_own_attempt(&self, slot: Option<Slot>) -> bool {
        matches!(slot, Some(Slot::Query(_) | Slot::Ping(_))) && self.hop.tuple.proto != Proto::TCP
    }

    /// Opens an exchange, or notes that its request has been seen again.
    pub(super) fn ask(&mut self, slot: Slot, request: RequestKind) {
        let (ends, row, hop) = (self.ends(), self.row(), self.hop);
        let is_new_packet = self.packet.is_new_sending();
        if let Some(exchange) = self.exchanges.get(self.flow, slot) {
            exchange.repeats += u32::from(is_new_packet);
            exchange.sendings_since_drop += u32::from(is_new_packet);
            exchange.has_looped |= !is_new_packet && !self.packet.is_resumed();
            exchange.sent = hop.clone();
            exchange.ends = ends;
            exchange.before_change = None;
            if let Some(attempt) = &mut exchange.attempt {
                self.backends.follow(attempt, row, is_new_packet);
                self.backends.learn_path(attempt, || hop.backend_path(self.facts));
            }
        } else if is_new_packet {
            let mut exchange = self.exchanges.make(request, ends, hop);
            exchange.question = self.packet.dns.clone().filter(|_| request == RequestKind::Query);
            if self.has_own_attempt(Some(slot)) && !self.flow.progress.counted_elsewhere {
                let attempt = exchange.attempt.insert(self.backends.open_request(row, &ends));
                self.backends.learn_path(attempt, || hop.backend_path(self.facts));
            }
            self.insert(slot, exchange);
        }
    }

    pub(super) fn insert(&mut self, slot: Slot, exchange: Box<Exchange>) {
        if !self.exchanges.insert(self.flow, slot, exchange) {
            self.exchange_events.push(ExchangeEvent::Unjudged);
        }
    }

    /// A packet from the server has reached the client.
    pub(super) fn answer(&mut self, slot: Option<Slot>) {
        let hop = self.hop;
        if hop.transport.tcp_flags().rst() || hop.transport == Transport::SCTP_ABORT {
            if let Some(handshake) = self.exchanges.get(self.flow, Slot::Handshake) {
                handshake.symptoms_mut(hop.time).refused = true;
            }
            return;
        }
        let row = self.row();
        let was_answered = std::mem::replace(&mut self.flow.progress.answered, true);
        let mut exchange = slot.and_then(|slot| self.exchanges.remove(self.flow, slot));
        // The time is that of the last sending, since an earlier one may have gone to another backend.
        let took = exchange.as_ref().map(|exchange| hop.time.since(exchange.sent.time));
        let own_attempt = exchange.as_mut().and_then(|exchange| exchange.attempt.as_mut());
        let flow_attempt = self.flow.progress.attempt.as_mut().filter(|_| !was_answered);
        if let Some(attempt) = own_attempt.or(flow_attempt) {
            // An attempt that has been reported as failed stays so, and what follows is another.
            if attempt.state == AttemptState::Failed {
                *attempt = self.backends.open(row);
            }
            self.backends.relocate(attempt, row);
            self.backends.answer(attempt, took);
        }
        if let Some(exchange) = exchange {
            self.count_answer(&exchange);
            self.exchange_events.push(ExchangeEvent::Answered(exchange));
        }
    }

    pub(super) fn worked(&mut self, kind: ExchangeKind) {
        let (class, length) = (ExchangeClass::new(&self.flow.ends, kind), self.hop.length);
        self.exchange_events.push(ExchangeEvent::Worked { class, length });
    }

    /// Closes an exchange that there is nothing more to say about.
    pub(super) fn abandon(&mut self, slot: Slot) {
        if let Some(exchange) = self.exchanges.remove(self.flow, slot)
            && exchange.warning.is_some()
        {
            self.exchange_events.push(ExchangeEvent::Abandoned(exchange.id));
        }
    }

    /// A packet that gets through shows that its sender has recovered from what came before it.
    fn datagram_got_through(&mut self, expects_nothing: bool) {
        let hop = self.hop;
        if expects_nothing && hop.copies <= 1 {
            self.worked(ExchangeKind::Transfer(hop.direction));
        }
        if self.flow.progress.open_exchanges == 0 {
            return;
        }
        let is_fragment = self.packet.first().headers.fragment != Fragment::Whole;
        let is_made_up_for = |exchange: &Exchange| {
            let has_adapted = is_fragment || hop.length < exchange.sent.length;
            let is_single_stray = exchange.request == RequestKind::Single
                && matches!(&exchange.symptoms, Some(it) if it.stray.is_some() && it.drop.is_none());
            let has_recovered =
                exchange.sender_may_recover() && (has_adapted || hop.tuple.proto == Proto::SCTP);
            exchange.sent.direction == hop.direction && (has_recovered || is_single_stray)
        };
        for slot in self.slots_where(is_made_up_for) {
            self.abandon(slot);
        }
    }

    pub(super) fn slots_where(&self, test: impl Fn(&Exchange) -> bool) -> Vec<Slot> {
        let exchanges = self.exchanges.open.range(slots_of(self.flow.id)).take(MAX_TOUCHED);
        exchanges.filter(|(_, exchange)| test(exchange)).map(|((_, slot), _)| *slot).collect()
    }

    /// Puts a packet's symptoms on the exchanges that it is a part of, or else on one of its own.
    fn attach(&mut self, seen: PacketSymptoms, slot: Option<Slot>) {
        let (hop, progress) = (self.hop, &self.flow.progress);
        // Once a connection is ending, conntrack and the two ends drop what they no longer need.
        let is_reset = hop.transport.tcp_flags().rst();
        if (progress.closed && progress.answered) || (is_reset && !seen.stray) {
            return;
        }
        if hop.copies > 1 {
            self.open_single(Slot::Duplicate, hop);
        }
        if !seen.any() {
            return;
        }
        if let Some(exchange) = slot.and_then(|slot| self.exchanges.get(self.flow, slot)) {
            return exchange.add_symptoms(seen, hop);
        }
        // A TCP segment carries one stream's data and the other's acknowledgement.
        for direction in [Direction::Original, Direction::Reply] {
            if let Some(stream) = self.exchanges.get(self.flow, Slot::Stream(direction)) {
                stream.add_symptoms(seen, hop);
            }
        }
        let engine = hop.packet_drop().filter(|_| seen.drop).map(|drop| drop.decision.engine);
        if let Some(single) = self.single(Slot::Single(hop.direction, engine), hop) {
            single.add_symptoms(seen, hop);
        }
    }

    fn open_single(&mut self, slot: Slot, sent: &Hop) {
        if self.exchanges.get(self.flow, slot).is_none() {
            let exchange = self.exchanges.make(RequestKind::Single, self.ends(), sent);
            self.insert(slot, exchange);
        }
    }

    /// The exchange of a packet that expects no answer, which is opened if need be.
    pub(super) fn single(&mut self, slot: Slot, sent: &Hop) -> Option<&mut Exchange> {
        self.open_single(slot, sent);
        let ends = self.ends();
        let single = self.exchanges.get(self.flow, slot)?;
        single.sent = sent.clone();
        single.ends = ends;
        Some(single)
    }
}
