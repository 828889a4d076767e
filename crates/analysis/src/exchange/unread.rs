//! Requests that their server has left in its receive queue, and whose clients still wait.
//!
//! No packet ends such a request, and packets alone cannot tell it from a long poll. The server's socket can.

use tracer_model::{
    facts::Facts,
    packet::MessageStart,
    record::Sockets,
    request::{LONG_WAIT, Protocol, RequestUpdate},
    time::Time,
};

use super::{
    abort::Abort,
    state::{Exchange, RequestKind},
    table::{Exchanges, Slot},
};
use crate::{flow::Flow, servers::Servers};

impl Exchanges {
    /// Opens an exchange for the flow's request, if `sockets`, just read, show it to be unread at a server that has
    /// answered nobody since it came.
    pub(crate) fn open_if_unread(
        &mut self,
        flow: &mut Flow,
        sockets: &Sockets,
        (facts, servers): (&Facts, &Servers),
        now: Time,
    ) {
        let (backend, turns) = (flow.ends.backend(), &flow.progress.turns);
        let (Some(hop), Some(listener)) = (&turns.last_request, sockets.listener(backend)) else {
            return;
        };
        let (request, server) = (turns.tracker.request(), servers.history(backend));
        let is_unread = listener.stalled_ports.contains(&flow.ends.translated.sport)
            && hop.receiver(facts) == Some(sockets.namespace)
            && turns.tracker.is_waiting()
            && turns.is_acknowledged
            && !(flow.progress.closed || flow.progress.is_unsampled);
        // The receiver of a one-way stream may read in batches.
        let needs_answer = !matches!(request.protocol, Protocol::Other | Protocol::Unread)
            || turns.tracker.has_answered()
            || listener.queued > 0;
        let answers_nobody = server.last_answer + LONG_WAIT < now;
        if !(is_unread && needs_answer && answers_nobody)
            || self.get(flow, Slot::Response).is_some()
        {
            return;
        }
        let mut exchange = self.make(RequestKind::Response, flow.ends, hop);
        exchange.opened = turns.began;
        exchange.symptoms_mut(now).abort =
            Some(Abort::new(RequestUpdate::NONE, request, MessageStart::default(), turns, server));
        self.insert(flow, Slot::Response, exchange);
    }
}

impl Exchange {
    /// When its request was found unread, if its client still waits.
    pub(crate) fn unread_since(&self) -> Option<Time> {
        let symptoms = self.symptoms.as_ref()?;
        symptoms.abort?.is_waiting().then_some(symptoms.since)
    }
}
