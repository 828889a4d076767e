//! Requests that a watch's probes have seen fail, on flows that were not being sampled.
//!
//! The packet that shows the failure is then the first that the analysis has of its flow. A [`FailedRequest`] comes just
//! before it, with what the earlier packets would have told.

use std::time::Duration;

use tracer_model::{
    net::{Direction, Proto},
    record::FailedRequest,
    request::{IDLE_MS, RequestEnd, RequestUpdate},
};

use super::{matcher::PacketMatcher, state::RequestKind, table::Slot};

/// The record and its packet come from one run of one probe.
const SAME_RUN: Duration = Duration::from_millis(1);

impl PacketMatcher<'_> {
    pub(crate) fn run_with_failure(&mut self, failure: &FailedRequest) {
        let (hop, asked) = (self.hop, failure.time - failure.waited);
        let is_first_packet = self.flow.first_seen + SAME_RUN >= failure.time;
        // A client that gave up on a flow with a symptom of its own may have given up on the network.
        let has_seen_request = self.flow.first_seen <= asked + SAME_RUN;
        let is_known = !is_first_packet && (has_seen_request || failure.end == RequestEnd::GivenUp);
        let ends = &mut self.flow.ends;
        if is_known || ![ends.original, ends.translated].contains(&failure.tuple) {
            return self.run();
        }
        if !ends.has_dnat() {
            (ends.translated.dst, ends.translated.dport) =
                (failure.backend.address, failure.backend.port);
        }
        if hop.tuple.proto == Proto::TCP {
            return self.fail_request(failure);
        }
        // An answer repeats its question, so it can stand for the query.
        if let Some(answer) =
            self.packet.dns.as_deref().filter(|_| hop.direction == Direction::Reply)
        {
            self.ask(Slot::Query(answer.id), RequestKind::Query);
        }
        self.run();
    }

    fn fail_request(&mut self, failure: &FailedRequest) {
        let FailedRequest { end, waited, request, .. } = *failure;
        let (hop, row) = (self.hop, self.row());
        self.flow.progress.attempt.get_or_insert_with(|| self.backends.open(row));
        self.flow.progress.answered = true;
        self.run();
        if self.exchanges.get(self.flow, Slot::Response).is_some() {
            return;
        }

        let turns = &mut self.flow.progress.turns;
        turns.server_ttl = failure.server_ttl.unwrap_or(hop.ttl);
        (turns.began, turns.is_acknowledged) = (failure.time - waited, true);
        // A host that no longer knows a connection resets it with no ACK, and a middlebox with another TTL.
        let flags = hop.transport.tcp_flags();
        let was_forgotten = flags.rst() && (!flags.ack() || hop.ttl != turns.server_ttl);
        turns.forgotten_after = (was_forgotten && request.idle_ms >= IDLE_MS)
            .then(|| Duration::from_millis(request.idle_ms.into()));
        let waited_us = waited.as_micros().try_into().unwrap_or(u32::MAX);
        let update = RequestUpdate { waited_us, new_requests: 1, end };
        self.conclude_request(update, request, self.packet.message());
    }
}
