//! Counts requests and their outcomes in the rows of the backend table.

use std::time::Duration;

use tracer_model::{
    net::Proto,
    request::{RequestEnd, RequestOutcome, RequestUpdate},
    time::Time,
};

use super::{Attempt, AttemptState, Backends, RowKey, SlowRequest};
use crate::{
    exchange::{Exchange, RequestKind},
    flow::{Flow, FlowEnds},
};

const UNDELIVERED: RequestUpdate =
    RequestUpdate { waited_us: 0, new_requests: 1, end: RequestEnd::Undelivered };

impl Backends {
    /// For a DNS query or a ping, which is both an attempt and a request.
    pub(crate) fn open_request(&mut self, row: RowKey, ends: &FlowEnds) -> Attempt {
        let begun = RequestUpdate { new_requests: 1, ..RequestUpdate::NONE };
        self.clients.count(ends.original.src, ends.service(), begun);
        let mut attempt = Attempt { is_request: true, ..Attempt::uncounted(row) };
        self.update(&mut attempt, row, AttemptState::Open);
        attempt
    }

    /// Counts what a segment has done to the requests of its connection. `queued` is its wait in the node's qdiscs.
    pub(crate) fn count_request(
        &mut self,
        flow: &mut Flow,
        time: Time,
        update: RequestUpdate,
        status: Option<u16>,
        queued: Duration,
    ) {
        let Some(row) = flow.progress.attempt.as_ref().map(|it| it.row) else { return };
        flow.progress.turns.has_counted_failure |=
            update.end.outcome().is_some() && !update.end.is_answer();
        self.count_in(row, flow, time, update, (status, queued));
    }

    pub(crate) fn count_in(
        &mut self,
        key: RowKey,
        flow: &Flow,
        time: Time,
        update: RequestUpdate,
        (status, queued): (Option<u16>, Duration),
    ) {
        let is_counted = !flow.progress.counted_elsewhere && update != RequestUpdate::NONE;
        let Some(row) = self.rows.get_mut(&key).filter(|_| is_counted) else { return };
        let (client, took) =
            (flow.ends.original.source(), Duration::from_micros(update.waited_us.into()));
        row.requests.count(update);
        if let Some(status) = status {
            *row.requests.http.entry(status).or_default() += 1;
        }
        if update.end.is_answer() {
            row.responses.record(took, queued);
        }
        self.clients.count(client.address, row.service, update);
        if let Some(outcome) = update.end.outcome() {
            let (service, backend) = (row.service, row.backend);
            self.slowest.offer(|| SlowRequest {
                took,
                sent: time - took,
                client,
                service,
                backend,
                outcome,
                status,
            });
        }
    }

    /// Fails the attempt of an exchange that has come to harm, and the request that it stood for or held up.
    pub(crate) fn count_harm(&mut self, flow: &mut Flow, exchange: &mut Exchange, time: Time) {
        if let Some(attempt) = &mut exchange.attempt {
            self.fail(attempt);
            let update = RequestUpdate { new_requests: 0, ..UNDELIVERED };
            return self.count_in(attempt.row, flow, time, update, Default::default());
        }
        let Some(attempt) = &mut flow.progress.attempt else { return };
        self.fail(attempt);
        let (row, turns) = (attempt.row, &mut flow.progress.turns);
        let has_ended =
            exchange.request == RequestKind::Response && exchange.unread_since().is_none();
        if has_ended || turns.has_counted_failure {
            return;
        }
        let mut update = turns.tracker.fail(time.0);
        if update == RequestUpdate::NONE {
            update = UNDELIVERED;
            // It is the rest of an answer that has not arrived.
            if turns.tracker.has_answered()
                && row.backend.proto == Proto::TCP
                && let Some(row) = self.rows.get_mut(&row)
                && let answered @ 1.. =
                    &mut row.requests.outcomes[RequestOutcome::Answered as usize]
            {
                *answered -= 1;
                update.new_requests = 0;
            }
        }
        self.count_request(flow, time, update, None, Duration::ZERO);
    }
}
