//! What the trace amounts to, at its end or so far.

use std::io;

use tracer_model::{
    finding::Finding,
    record::{CountedRequests, End, WatchCounters},
    request::RequestOutcome,
};

use super::Driver;
use crate::{
    backends::{Backends, SlowestRequests, clients, waiting_requests},
    output::{Output, Summary},
    patterns::{patterns, slow_backends},
};

impl Driver {
    /// The findings that have neither been resolved nor forgotten, in no order.
    pub fn open_findings(&self) -> impl Iterator<Item = &Finding> {
        self.findings.open_findings()
    }

    /// Sets the counters of watch mode's probes, for the summaries.
    pub fn set_watch_counters(&mut self, watch_counters: WatchCounters) {
        self.watch_counters = Some(watch_counters);
    }

    /// Takes in the requests that watch mode's probes have counted. Returns false if the filter leaves them out.
    pub fn add_counted_requests(&mut self, counted: &CountedRequests) -> bool {
        let Some(node) = self.nodes.first_mut() else { return false };
        if counted.requests.of(RequestOutcome::Answered) > 0 {
            node.servers.note_answer(counted.backend, node.now);
        }
        let is_wanted =
            node.selection.wants_calls_to([counted.service, counted.backend], &node.facts);
        if is_wanted {
            self.counted.add(counted);
        }
        is_wanted
    }

    /// Gives the summary without timing any exchange out early, so that it changes nothing that follows.
    pub fn summary_so_far(&self, out: &mut dyn Output) -> io::Result<()> {
        self.summarize(true, out)
    }

    pub(super) fn summarize(&self, is_running: bool, out: &mut dyn Output) -> io::Result<()> {
        let Some(first) = self.nodes.iter().find(|node| node.start.is_some()) else {
            return Ok(());
        };
        let facts = if self.is_multi_node { &self.names } else { &first.facts };
        let backends =
            self.counted.complete(Backends::rows(self.nodes.iter().map(|node| &node.backends)));
        let mut end = End::default();
        for node in &self.nodes {
            match &node.end {
                Some(own) => end.add(own),
                None => end.time = end.time.max(node.now),
            }
        }
        let summary = Summary {
            counts: self.status().counts,
            patterns: patterns(&backends, facts),
            slow: slow_backends(&backends, facts),
            waiting: waiting_requests(&self.nodes, facts),
            backends,
            clients: clients(&self.nodes, facts),
            slowest: SlowestRequests::merged(
                self.nodes.iter().map(|it| &it.backends.slowest),
                self.options.slowest,
            ),
            findings: self.findings.findings().collect(),
            end,
            is_running,
            watch_counters: self.watch_counters,
        };
        out.summary(&summary, facts)
    }
}
