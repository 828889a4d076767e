//! What each backend has shown of itself on other connections: what it speaks, and when it last answered.
//!
//! One failed request seldom shows its cause. That the same server answers callers who send a PROXY header, or that
//! its clients all give up after the same wait, does.

use std::{net::IpAddr, time::Duration};

use tracer_model::{
    bounded_map::BoundedMap,
    net::{Direction, Endpoint},
    request::{Protocol, RequestDetail},
    time::Time,
};

/// Clients that leave within this time of each other may be one process that was stopped.
const SAME_MOMENT: Duration = Duration::from_millis(200);
/// Clients that give up further apart than this have nothing to do with each other.
const SAME_INCIDENT: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ServerHistory {
    pub last_answer: Time,
    /// How the connections began whose first message it has accepted.
    pub takes_tls: bool,
    pub takes_plain: bool,
    pub takes_proxy_header: bool,
    pub takes_no_proxy_header: bool,
    /// Which end has sent the first data of a connection.
    pub has_spoken_first: bool,
    pub has_client_spoken_first: bool,
}

/// Three clients in a row have given up after the same wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SameWait {
    /// The backend has answered some request since the first of them began to wait.
    pub serves_others: bool,
}

#[derive(Default)]
pub(crate) struct Servers {
    histories: BoundedMap<Endpoint, ServerHistory, 4096>,
    /// When each of a backend's last two clients gave up, and after how long.
    given_up: BoundedMap<Endpoint, [Option<(Time, Duration)>; 2], 256>,
    /// The clients that have had an answer inside TLS.
    served: BoundedMap<(IpAddr, Endpoint), (), 4096>,
}

impl Servers {
    pub(crate) fn history(&self, backend: Endpoint) -> ServerHistory {
        self.histories.peek(&backend).copied().unwrap_or_default()
    }

    pub(crate) fn note_answer(&mut self, backend: Endpoint, time: Time) {
        self.histories.get_or_insert_mut(backend, Default::default).last_answer = time;
    }

    pub(crate) fn note_first_data(&mut self, backend: Endpoint, direction: Direction) {
        let history = self.histories.get_or_insert_mut(backend, Default::default);
        match direction {
            Direction::Original => history.has_client_spoken_first = true,
            Direction::Reply => history.has_spoken_first = true,
        }
    }

    /// The backend has answered a connection's first message as if it understood it.
    pub(crate) fn note_accepted(&mut self, backend: Endpoint, request: &RequestDetail) {
        let history = self.histories.get_or_insert_mut(backend, Default::default);
        match request.protocol {
            Protocol::Tls | Protocol::Http2InTls => history.takes_tls = true,
            Protocol::Unread if !request.has_proxy_header => return,
            _ => history.takes_plain = true,
        }
        history.takes_proxy_header |= request.has_proxy_header;
        history.takes_no_proxy_header |= !request.has_proxy_header;
    }

    pub(crate) fn note_served(&mut self, client: IpAddr, backend: Endpoint) {
        self.served.insert((client, backend), ());
    }

    pub(crate) fn has_served(&self, client: IpAddr, backend: Endpoint) -> bool {
        self.served.peek(&(client, backend)).is_some()
    }

    /// Notes that a client has given up, and says whether the two before it did so after the same wait.
    pub(crate) fn note_given_up(
        &mut self,
        backend: Endpoint,
        time: Time,
        waited: Duration,
    ) -> Option<SameWait> {
        let last_answer = self.history(backend).last_answer;
        let latest = self.given_up.get_or_insert_mut(backend, Default::default);
        let earlier = std::mem::replace(latest, [latest[1], Some((time, waited))]);
        let [Some((first, one)), Some((_, other))] = earlier else { return None };
        let is_alike = |wait: Duration| wait.abs_diff(waited) <= waited / 10;
        let (span, serves_others) = (time.since(first), last_answer > first - one);
        let is_one_incident = span < SAME_INCIDENT && (span > SAME_MOMENT || !serves_others);
        (is_alike(one) && is_alike(other) && is_one_incident).then_some(SameWait { serves_others })
    }
}
