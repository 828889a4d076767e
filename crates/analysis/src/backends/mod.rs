//! The backend table: how the attempts on each backend have fared.
//!
//! An [`Attempt`] is in exactly one row and one state at a time, and only this module moves it. So a row's
//! attempts always equal its answered, failed and open ones together.

mod clients;
mod counted;
mod requests;
mod responses;
mod slowest;
mod waiting;

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use tracer_model::{
    net::{Endpoint, IfIndex},
    request::{RequestCounts, RequestOutcome},
};

pub use clients::ClientStats;
pub(crate) use clients::clients;
pub(crate) use counted::CountedBackends;
pub use responses::{ResponseTimes, Responses};
pub use slowest::SlowRequest;
pub(crate) use slowest::SlowestRequests;
pub use waiting::WaitingRequests;
pub(crate) use waiting::waiting_requests;

use crate::flow::{Flow, FlowEnds};

/// Attempts on further backends are traced and judged, but have no row.
const MAX_ROWS: usize = 4096;

/// How requests get to a backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BackendPath {
    OnThisNode,
    Tunnel { peer: IpAddr },
    Uplink(IfIndex),
}

#[derive(Clone, Debug)]
pub struct BackendStats {
    /// The address that clients called.
    pub service: Endpoint,
    /// It is the same as the service if nothing translated the call.
    pub backend: Endpoint,
    pub answered: u64,
    pub failed: u64,
    pub open: u64,
    pub path: Option<BackendPath>,
    /// Open connections that were reset from the backend's side.
    pub resets: u64,
    pub retransmissions: u64,
    pub responses: Responses,
    pub requests: RequestCounts,
    handshakes: u64,
    handshake_total: Duration,
}

impl BackendStats {
    fn new(RowKey { service, backend }: RowKey) -> Self {
        Self {
            service: service.unwrap_or(backend),
            backend,
            answered: 0,
            failed: 0,
            open: 0,
            path: None,
            resets: 0,
            retransmissions: 0,
            responses: Responses::default(),
            requests: RequestCounts::default(),
            handshakes: 0,
            handshake_total: Duration::ZERO,
        }
    }

    pub fn attempts(&self) -> u64 {
        self.answered + self.failed + self.open
    }

    /// The mean time from a request to its answer, as the node sees them.
    pub fn handshake(&self) -> Option<Duration> {
        let nanos = self.handshake_total.as_nanos().checked_div(self.handshakes.into())?;
        Some(Duration::from_nanos(nanos as u64))
    }

    fn count(&mut self, state: AttemptState) -> &mut u64 {
        match state {
            AttemptState::Open => &mut self.open,
            AttemptState::Answered => &mut self.answered,
            AttemptState::Failed => &mut self.failed,
        }
    }

    fn add(&mut self, other: &Self) {
        self.answered += other.answered;
        self.failed += other.failed;
        self.open += other.open;
        self.path = self.path.or(other.path);
        self.resets += other.resets;
        self.retransmissions += other.retransmissions;
        self.responses.add(&other.responses);
        self.requests.add(&other.requests);
        self.handshakes += other.handshakes;
        self.handshake_total = self.handshake_total.saturating_add(other.handshake_total);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RowKey {
    /// It is not known for a flow that was seen only inside a pod, after any translation.
    pub service: Option<Endpoint>,
    pub backend: Endpoint,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttemptState {
    Open,
    Answered,
    Failed,
}

/// One connection, DNS query, ping or other flow, on one backend.
#[derive(Debug)]
pub struct Attempt {
    pub row: RowKey,
    pub state: AttemptState,
    /// The table had room for its row.
    is_counted: bool,
    has_path: bool,
    /// It is a DNS query or a ping, and so moves between rows with its count as a request.
    is_request: bool,
}

impl Attempt {
    fn uncounted(row: RowKey) -> Self {
        Self {
            row,
            state: AttemptState::Open,
            is_counted: false,
            has_path: false,
            is_request: false,
        }
    }
}

impl RowKey {
    pub(crate) fn of(flow: &Flow, ends: &FlowEnds) -> Self {
        // A sidecar may call one of a service's endpoints itself.
        let service = flow.proxied.as_ref().map_or(ends.service(), |it| it.called);
        Self { service: flow.was_seen_on_node.then_some(service), backend: ends.backend() }
    }
}

#[derive(Default)]
pub(crate) struct Backends {
    rows: BTreeMap<RowKey, BackendStats>,
    clients: clients::ClientCounts,
    pub slowest: SlowestRequests,
}

impl Backends {
    pub(crate) fn open(&mut self, row: RowKey) -> Attempt {
        let mut attempt = Attempt::uncounted(row);
        self.update(&mut attempt, row, AttemptState::Open);
        attempt
    }

    /// Moves an attempt whose service or backend has been learnt late.
    pub(crate) fn relocate(&mut self, attempt: &mut Attempt, row: RowKey) {
        if attempt.row != row {
            attempt.has_path = false;
            self.update(attempt, row, attempt.state);
        }
    }

    /// Follows an unanswered attempt to the row that its latest packet shows. A retry that is given
    /// another backend is a new attempt, and the one before it has failed.
    pub(crate) fn follow(&mut self, attempt: &mut Attempt, row: RowKey, is_retry: bool) {
        let before = attempt.row;
        let had_backend = matches!(before.service, Some(service) if service != before.backend);
        if is_retry && had_backend && before.backend != row.backend {
            self.fail(attempt);
            *attempt = Attempt { is_request: attempt.is_request, ..Attempt::uncounted(row) };
            self.update(attempt, row, AttemptState::Open);
            if let Some(left) = self.rows.get_mut(&before).filter(|_| attempt.is_request) {
                left.requests.outcomes[RequestOutcome::Undelivered as usize] += 1;
            }
        } else {
            self.relocate(attempt, row);
        }
    }

    pub(crate) fn answer(&mut self, attempt: &mut Attempt, took: Option<Duration>) {
        if let (Some(row), Some(took)) =
            (self.update(attempt, attempt.row, AttemptState::Answered), took)
        {
            row.handshakes += 1;
            row.handshake_total = row.handshake_total.saturating_add(took);
        }
    }

    /// A connection that was answered and fails later counts as failed from then on.
    pub(crate) fn fail(&mut self, attempt: &mut Attempt) {
        self.update(attempt, attempt.row, AttemptState::Failed);
    }

    /// Notes the path to an attempt's backend. `find` is called until it has given one.
    pub(crate) fn learn_path(
        &mut self,
        attempt: &mut Attempt,
        find: impl FnOnce() -> Option<BackendPath>,
    ) {
        if !attempt.has_path
            && let Some(path) = find()
            && let Some(row) = self.rows.get_mut(&attempt.row)
        {
            row.path = Some(path);
            attempt.has_path = true;
        }
    }

    fn update(
        &mut self,
        attempt: &mut Attempt,
        key: RowKey,
        state: AttemptState,
    ) -> Option<&mut BackendStats> {
        if attempt.is_counted
            && let Some(row) = self.rows.get_mut(&attempt.row)
        {
            *row.count(attempt.state) -= 1;
            row.requests.total -= u64::from(attempt.is_request);
            if row.attempts() == 0 && key != attempt.row {
                self.rows.remove(&attempt.row);
            }
        }
        attempt.row = key;
        attempt.state = state;
        attempt.is_counted = self.rows.len() < MAX_ROWS || self.rows.contains_key(&key);
        if !attempt.is_counted {
            return None;
        }
        let row = self.rows.entry(key).or_insert_with(|| BackendStats::new(key));
        *row.count(state) += 1;
        row.requests.total += u64::from(attempt.is_request);
        Some(row)
    }

    pub(crate) fn len(&self) -> usize {
        self.rows.len()
    }

    /// No attempt may be left in a row that is dropped.
    pub(crate) fn retain(&mut self, keep: impl Fn(&RowKey) -> bool) {
        self.rows.retain(|key, _| keep(key));
    }

    /// Whether any attempt has called an address that passes the test.
    pub(crate) fn has_called(&self, test: impl Fn(Endpoint) -> bool) -> bool {
        self.rows.keys().filter_map(|key| key.service).any(test)
    }

    pub(crate) fn row_mut(&mut self, key: RowKey) -> Option<&mut BackendStats> {
        self.rows.get_mut(&key)
    }

    pub(crate) fn of_service(&self, service: Endpoint) -> Vec<BackendStats> {
        self.rows.values().filter(|row| row.service == service).cloned().collect()
    }

    /// The rows of one table or of several nodes' tables, by service and then by backend. Attempts whose
    /// service was not seen join their backend's row, if it has just one.
    pub(crate) fn rows<'a>(tables: impl Iterator<Item = &'a Self> + Clone) -> Vec<BackendStats> {
        let all = || tables.clone().flat_map(|table| &table.rows);
        let mut rows = BTreeMap::new();
        for (key, row) in all() {
            let mut key = *key;
            if key.service.is_none() {
                let same = all().filter(|(other, _)| other.backend == key.backend);
                let mut services = same.filter_map(|(other, _)| other.service);
                let first = services.next().filter(|&first| services.all(|other| other == first));
                key.service = first.or(Some(key.backend));
            }
            rows.entry(key).or_insert_with(|| BackendStats::new(key)).add(row);
        }
        rows.into_values().collect()
    }
}
