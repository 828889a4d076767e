//! Who calls: each client's connections and requests, gathered by workload.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use rustc_hash::FxHashSet;
use tracer_model::{
    bounded_map::BoundedMap,
    cluster::ObjectName,
    facts::Facts,
    net::{Endpoint, Proto, Tuple},
    request::{RequestOutcome, RequestUpdate},
};

use crate::node::NodeState;

/// An open connection is idle once it has had no packet for this long, unless a request on it is waiting.
const IDLE: Duration = Duration::from_secs(2);
/// A client lists no more than this many of the things that it called.
const MAX_CALLED: usize = 16;

#[derive(Clone, Debug, Default)]
pub struct ClientStats {
    /// A client that is no known pod has a row for its address alone.
    pub workload: Option<ObjectName>,
    pub addresses: BTreeSet<IpAddr>,
    pub called: BTreeSet<Endpoint>,
    pub requests: u64,
    pub failed_requests: u64,
    /// Its TCP connections that are open, and how many of those are idle.
    pub open: u64,
    pub idle: u64,
}

#[derive(Default)]
pub(crate) struct ClientCounts(BoundedMap<(IpAddr, Endpoint), [u64; 2], 4096>);

impl ClientCounts {
    pub(super) fn count(&mut self, client: IpAddr, called: Endpoint, update: RequestUpdate) {
        let [requests, failed] = self.0.get_or_insert_mut((client, called), Default::default);
        *requests += u64::from(update.new_requests);
        *failed += u64::from(update.end.outcome().is_some_and(|it| it != RequestOutcome::Answered));
    }
}

struct ClientRows<'a> {
    facts: &'a Facts,
    rows: BTreeMap<Result<ObjectName, IpAddr>, ClientStats>,
}

impl ClientRows<'_> {
    fn of(&mut self, client: IpAddr, called: Endpoint) -> &mut ClientStats {
        let workload = self.facts.cluster.workload_at(client);
        let row = self.rows.entry(workload.clone().ok_or(client)).or_default();
        row.workload = workload;
        row.addresses.insert(client);
        if row.called.len() < MAX_CALLED {
            row.called.insert(called);
        }
        row
    }
}

/// Those with the most failures come first, and then the busiest.
pub(crate) fn clients(nodes: &[NodeState], facts: &Facts) -> Vec<ClientStats> {
    let mut rows = ClientRows { facts, rows: BTreeMap::new() };
    // Both ends of a connection may be on traced nodes, and its client has the same address and port at both.
    let mut seen = FxHashSet::default();
    for node in nodes {
        for (&(client, called), [requests, failed]) in node.backends.clients.0.iter() {
            let row = rows.of(client, called);
            row.requests += requests;
            row.failed_requests += failed;
        }
        // A watch does not see the end of a flow that it has stopped sampling, so there only the sockets count.
        for flow in node.tracker.flows.iter().filter(|_| !node.is_watch()) {
            let (progress, request) = (&flow.progress, flow.ends.original);
            if request.proto != Proto::TCP || !(flow.has_known_client() || progress.turns.has_asked)
            {
                continue;
            }
            seen.extend([request.source(), flow.ends.translated.source()]);
            let is_ending = progress.closed || progress.streams.iter().any(|it| it.finished);
            if progress.answered && !is_ending && !progress.counted_elsewhere {
                let row = rows.of(request.src, flow.ends.service());
                let is_quiet = node.now.since(flow.last_seen) >= IDLE;
                row.open += 1;
                row.idle += u64::from(is_quiet && !progress.turns.tracker.is_waiting());
            }
        }
    }
    for node in nodes {
        let is_new = |it: &&Tuple| {
            node.selection.wants_connection(**it, &node.facts) && seen.insert(it.source())
        };
        for connection in node.facts.connections().iter().filter(is_new) {
            // Its packets alone may not have told which end is the client.
            let flow = node.tracker.flows.with_tuple(*connection).filter(|_| !node.is_watch());
            if flow.is_some_and(|it| it.progress.closed) {
                continue;
            }
            let row = rows.of(connection.src, connection.destination());
            row.open += 1;
            let is_quiet = flow.is_none_or(|it| node.now.since(it.last_seen) >= IDLE);
            row.idle += u64::from(is_quiet && !node.is_watch());
        }
    }
    let mut rows = Vec::from_iter(rows.rows.into_values());
    rows.sort_by_key(|it| std::cmp::Reverse((it.failed_requests, it.requests, it.open)));
    rows
}
