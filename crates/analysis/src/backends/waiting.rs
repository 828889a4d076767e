//! The backends whose clients still wait. No packet ends such a request, so it has no outcome and no finding.

use std::{collections::BTreeMap, time::Duration};

use tracer_model::{facts::Facts, named::NamedEndpoint, request::LONG_WAIT, time::Time};

use crate::node::NodeState;

/// A backend that has taken requests, and soon afterwards stopped answering anybody.
#[derive(Clone, Debug)]
pub struct WaitingRequests {
    pub backend: NamedEndpoint,
    pub count: u64,
    pub longest: Duration,
}

pub(crate) fn waiting_requests(nodes: &[NodeState], facts: &Facts) -> Vec<WaitingRequests> {
    let mut backends = BTreeMap::<_, (u64, Duration)>::new();
    // A watch does not see the answer on a flow that it has stopped sampling.
    for node in nodes.iter().filter(|node| !node.is_watch()) {
        for flow in node.tracker.flows.iter() {
            let (progress, backend) = (&flow.progress, flow.ends.backend());
            let sent = Time(progress.turns.tracker.sent());
            let is_waiting = progress.turns.tracker.is_waiting()
                && progress.turns.is_acknowledged
                && !(progress.closed || progress.counted_elsewhere)
                && node.now.since(sent) >= LONG_WAIT;
            if is_waiting && node.servers.history(backend).last_answer < sent + LONG_WAIT {
                let (count, longest) = backends.entry(backend).or_default();
                (*count, *longest) = (*count + 1, node.now.since(sent).max(*longest));
            }
        }
    }
    let named =
        |(at, (count, longest))| WaitingRequests { backend: facts.named(at), count, longest };
    backends.into_iter().map(named).collect()
}
