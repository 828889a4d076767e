//! Keeps each attempt in the row of the backend that its packets go to.

use super::{
    matcher::PacketMatcher,
    state::{Exchange, RequestKind},
};
use crate::{
    backends::{BackendPath, BackendStats, RowKey},
    flow::{Disposition, Hop},
};
use tracer_model::{
    facts::Facts,
    net::{Direction, Proto},
    request::{RequestEnd, RequestUpdate},
};

impl PacketMatcher<'_> {
    pub(super) fn row(&self) -> RowKey {
        RowKey::of(self.flow, &self.ends())
    }

    /// The row of the packet's flow, for what is counted besides attempts.
    pub(super) fn backend_stats(&mut self) -> Option<&mut BackendStats> {
        let row = self.row();
        self.backends.row_mut(row).filter(|_| !self.flow.progress.counted_elsewhere)
    }

    /// Counts the answer to a query or a ping.
    pub(super) fn count_answer(&mut self, exchange: &Exchange) {
        let (hop, packet) = (self.hop, self.packet);
        if exchange.request == RequestKind::Handshake {
            return;
        }
        let rcode = packet.dns.as_ref().and_then(|dns| dns.rcode);
        if let (Some(row), Some(rcode)) = (self.backend_stats(), rcode) {
            *row.requests.dns.entry(rcode).or_default() += 1;
        }
        // A query over TCP is counted with its connection's requests.
        if hop.tuple.proto != Proto::TCP {
            let has_failed = rcode.is_some_and(|it| it.is_failure());
            let update = RequestUpdate {
                waited_us: hop
                    .time
                    .since(exchange.sent.time)
                    .as_micros()
                    .try_into()
                    .unwrap_or(u32::MAX),
                new_requests: 0,
                end: if has_failed { RequestEnd::ErrorAnswer } else { RequestEnd::Answered },
            };
            let row = self.row();
            self.backends.count_in(row, self.flow, hop.time, update, Default::default());
        }
    }

    /// Keeps the flow's own attempt in the right row of the backend table.
    pub(super) fn count_flow(&mut self) {
        let (row, hop) = (self.row(), self.hop);
        let progress = &mut self.flow.progress;
        let Some(attempt) = &mut progress.attempt else {
            // A lone reset is no attempt, and does not even tell which end is the server. A later fragment
            // belongs to whatever its first fragment did.
            let is_attempt = !hop.transport.tcp_flags().rst()
                && !self.packet.first().headers.fragment.is_later();
            if is_attempt && !progress.counted_elsewhere {
                let attempt = progress.attempt.insert(self.backends.open(row));
                self.backends.learn_path(attempt, || hop.backend_path(self.facts));
            }
            return;
        };
        let is_retry = hop.direction == Direction::Original && self.packet.is_new_sending();
        if !progress.answered || attempt.row.service.is_none() {
            self.backends.follow(attempt, row, is_retry);
        }
        self.backends.learn_path(attempt, || hop.backend_path(self.facts));
    }
}

impl Hop {
    /// The path by which a request got to its backend.
    pub(super) fn backend_path(&self, facts: &Facts) -> Option<BackendPath> {
        match (&self.disposition, self.tunnel) {
            _ if self.direction == Direction::Reply => None,
            (_, Some(tunnel)) if !facts.is_local(tunnel.outer.dst) => {
                Some(BackendPath::Tunnel { peer: tunnel.outer.dst })
            }
            (Disposition::Left(link), _) if !facts.is_pod_link(*link) => {
                Some(BackendPath::Uplink(*link))
            }
            _ if self.arrived() => Some(BackendPath::OnThisNode),
            _ => None,
        }
    }
}
