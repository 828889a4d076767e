//! What other connections to the same address say about full-size data that is not acknowledged.
//!
//! A path MTU black hole and an outage both swallow such data. Only the black hole lets smaller packets through.

use std::{net::IpAddr, time::Duration};

use tracer_model::{bounded_map::BoundedMap, time::Time};

use crate::{
    exchange::{Exchange, FULL_SIZE, RequestKind},
    flow::Flow,
};

/// A sender that writes as soon as its handshake is done takes less than this, and few outages begin within it.
const AT_ONCE: Duration = Duration::from_millis(5);
/// An outage does catch some of a busy peer's connections in that moment, but those before them carried full-size
/// data this recently.
const LATELY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Peers {
    last_handshake: BoundedMap<IpAddr, Time, 1024>,
    last_full_size_ack: BoundedMap<IpAddr, Time, 1024>,
}

impl Peers {
    pub(super) fn note_answer(&mut self, exchange: &Exchange, time: Time) {
        let sent = &exchange.sent;
        if sent.transport.tcp_flags().syn() {
            self.last_handshake.insert(sent.tuple.dst, time);
        } else if is_full_size_data(exchange) {
            self.last_full_size_ack.insert(sent.tuple.dst, time);
        }
    }

    /// Notes on the exchange's stream the first answer to a smaller packet that counts.
    pub(super) fn compare(&self, exchange: &Exchange, flow: &mut Flow) {
        if !is_full_size_data(exchange) {
            return;
        }
        let (peer, opened) = (exchange.sent.tuple.dst, exchange.opened);
        let carried_lately =
            self.last_full_size_ack.peek(&peer).is_some_and(|&time| time + LATELY > opened);
        let since = if carried_lately { opened } else { opened - AT_ONCE };
        let direction = exchange.sent.direction;
        let own = flow.progress.heard[direction.opposite() as usize].filter(|&time| time > since);
        // After a pause, a firewall that has forgotten the connection still takes new ones.
        let other = self.last_handshake.peek(&peer).copied();
        let other = other.filter(|&time| time > opened && exchange.pause.is_none());
        let noted = &mut flow.progress.stream(direction).smaller_answered;
        *noted = noted.or(own).or(other);
    }
}

fn is_full_size_data(exchange: &Exchange) -> bool {
    matches!(exchange.request, RequestKind::Data { .. }) && exchange.sent.length >= FULL_SIZE
}
