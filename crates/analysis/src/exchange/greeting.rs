//! Connections on which the client waits for the server to speak first, as in MySQL and SMTP.
//!
//! One such connection alone looks like a TCP health check, or a spare one of a pool. So it counts as a failed request
//! only if its server has greeted on another.

use std::time::Duration;

use tracer_model::{
    net::Direction,
    packet::{MessageClass, MessageStart},
    request::{DataSegment, IDLE_MS, LONG_WAIT, RequestEnd, RequestUpdate},
};

use super::matcher::PacketMatcher;

const GREETS_WITHIN: Duration = Duration::from_millis(IDLE_MS as u64);

impl PacketMatcher<'_> {
    /// Call it for each segment of a connection that has carried no data yet.
    pub(super) fn track_greeting(&mut self, segment: Option<DataSegment>, is_through: bool) {
        let (hop, backend) = (self.hop, self.flow.ends.backend());
        let (flags, waited) = (hop.transport.tcp_flags(), hop.time.since(self.flow.first_seen));
        let end = match (hop.direction, segment) {
            // What comes later may be a complaint about the client's silence.
            (Direction::Reply, Some(it))
                if it.message.class == MessageClass::Other && waited < GREETS_WITHIN =>
            {
                return self.servers.note_first_data(backend, hop.direction);
            }
            (Direction::Original, Some(_)) => {
                return self.servers.note_first_data(backend, hop.direction);
            }
            (_, Some(_)) => return,
            (Direction::Reply, None) if is_through && flags.rst() => RequestEnd::Reset,
            (Direction::Reply, None) if is_through && flags.fin() => RequestEnd::Closed,
            (Direction::Original, None) if (flags.fin() || flags.rst()) && waited >= LONG_WAIT => {
                RequestEnd::GivenUp
            }
            _ => return,
        };
        // A handshake that had trouble is the network's doing, and has an exchange of its own.
        let progress = &mut self.flow.progress;
        let is_sound = progress.answered && progress.open_exchanges == 0;
        // A server that is full may speak first only to turn a client away.
        let server = self.servers.history(backend);
        if is_sound && server.has_spoken_first && !server.has_client_spoken_first {
            (progress.turns.began, progress.turns.is_acknowledged) = (self.flow.first_seen, true);
            let request = progress.turns.tracker.request();
            let waited_us = waited.as_micros().try_into().unwrap_or(u32::MAX);
            let update = RequestUpdate { waited_us, new_requests: 1, end };
            self.conclude_request(update, request, MessageStart::default());
        }
    }
}
