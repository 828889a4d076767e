//! Passes the nodes' diagnoses to the table of findings, and new or changed findings to the output.

use super::Driver;
use crate::{
    diagnosis::{ExchangeResult, TrafficEvidence},
    exchange::RequestKind,
    findings::NodeQueries,
    ids::{ExchangeClass, NodeId},
    multi_node::{Skew, TracedNodes},
    output::Output,
    patterns::patterns,
};
use std::{io, net::IpAddr};
use tracer_model::{
    facts::Facts,
    finding::Remark,
    net::Endpoint,
    record::{LossCause, LostEvents},
    time::Time,
};

impl NodeQueries for TracedNodes<'_> {
    fn may_yet_fail(&self, id: NodeId, class: ExchangeClass, before: Time) -> bool {
        self.nodes[id.0].exchanges.iter().any(|exchange| {
            let is_suspect =
                !matches!(exchange.request, RequestKind::Data { .. }) || exchange.repeats > 0;
            is_suspect
                && exchange.class() == class
                && self.skew.common(id, exchange.opened) <= before
        })
    }

    fn is_gone(&self, id: NodeId, client: IpAddr, since: Time) -> bool {
        let node = &self.nodes[id.0];
        node.clients.is_gone(client, since, &node.facts)
    }
}

/// A cluster IP names its service on every port, and so on those that a scan tries.
fn is_service_port(called: Endpoint, facts: &Facts) -> bool {
    let has_port = facts.service_at(called).is_some_and(|service| {
        service.port(called.port, called.proto.0).is_some()
            || service.ports.iter().any(|port| port.node_port == Some(called.port))
    });
    has_port || facts.virtual_service(called).is_some() || facts.load_balancer(called).is_some()
}

impl Driver {
    pub(super) fn judge(
        &mut self,
        id: NodeId,
        tick: Time,
        is_end: bool,
        skew: &Skew,
        out: &mut dyn Output,
    ) -> io::Result<()> {
        self.nodes[id.0].judge(tick, is_end);
        self.collect_results(id, skew);
        self.judge_neighbours(id, tick, is_end, skew);
        self.judge_objects(id, tick, is_end, skew, out)?;
        let now = skew.common(id, tick);

        self.review(Some(now), skew);
        self.announce(out)?;
        let traced = TracedNodes { nodes: &self.nodes, correlator: &self.correlator, skew };
        for finding in self.findings.resolve(now, &traced, &self.counted) {
            out.resolved(&finding, now)?;
        }
        let node = &mut self.nodes[id.0];
        if node.evicted > 0 {
            let count = std::mem::take(&mut node.evicted);
            let lost = LostEvents { time: now, within: None, count, cause: LossCause::FlowTable };
            node.note_loss(&lost);
            out.lost(&lost)?;
        }
        Ok(())
    }

    /// Takes what a node has concluded to the findings, with its times by the common clock.
    pub(super) fn collect_results(&mut self, id: NodeId, skew: &Skew) {
        let mut results = std::mem::take(&mut self.nodes[id.0].results);
        let node = &self.nodes[id.0];
        for mut report in results.drain(..) {
            if let ExchangeResult::Diagnosed(diagnosis) = &mut report {
                super::objects::explain(diagnosis, node);
                diagnosis.first_seen = skew.common(id, diagnosis.first_seen);
                diagnosis.last_seen = skew.common(id, diagnosis.last_seen);
                let called = diagnosis.class.service;
                if is_service_port(called, &node.facts) {
                    self.findings.note_evidence(id, TrafficEvidence::Server(called));
                }
            }
            match report {
                ExchangeResult::Worked(mut success) => {
                    success.time = skew.common(id, success.time);
                    let is_dropped = |backend| node.has_lost_backend(success.flow, backend);
                    let is_local_pod = |client| node.clients.is_local_pod(client);
                    self.findings.note_success(id, &success, is_dropped, is_local_pod);
                }
                _ if self.is_multi_node => {
                    self.cross_check.submit(id, report, skew.common(id, node.now), &self.correlator)
                }
                ExchangeResult::Diagnosed(mut diagnosis) => {
                    diagnosis.flow = node.tracker.shown_as(diagnosis.flow);
                    self.findings.report(id, None, *diagnosis);
                }
                ExchangeResult::Abandoned(exchange) => self.findings.abandon(id, exchange),
            }
        }
        self.nodes[id.0].results = results;
        self.collect_evidence(id, skew);
    }

    /// The same for what its packets show besides, with its flows by their numbers in the whole trace.
    fn collect_evidence(&mut self, id: NodeId, skew: &Skew) {
        for mut evidence in self.nodes[id.0].evidence.drain(..) {
            let flow = match &mut evidence {
                TrafficEvidence::RoundTrip(trip) => {
                    trip.sent = skew.common(id, trip.sent);
                    trip.answered = skew.common(id, trip.answered);
                    Some(&mut trip.flow)
                }
                TrafficEvidence::Answer(request, time) => {
                    *time = skew.common(id, *time);
                    Some(&mut request.flow)
                }
                TrafficEvidence::Request(request) => Some(&mut request.flow),
                TrafficEvidence::Unsampled(_) | TrafficEvidence::Server(_) => None,
            };
            if let Some(flow) = flow.filter(|_| self.is_multi_node) {
                let Some(joined) = self.correlator.flow(id, *flow) else { continue };
                *flow = joined;
            }
            self.findings.note_evidence(id, evidence);
        }
    }

    /// Passes on the diagnoses of several nodes, withdraws disproved causes and announces held findings, as far as
    /// they are due. With `None`, all are.
    pub(super) fn review(&mut self, now: Option<Time>, skew: &Skew) {
        let traced = TracedNodes { nodes: &self.nodes, correlator: &self.correlator, skew };
        self.cross_check.advance(now, traced, &mut self.findings);
        self.findings.review(now, &traced);
        self.findings.search_culprits(traced);
        self.findings.release_held(now);
    }

    /// Announces the findings that are new or have changed, each with what its service's other flows show.
    pub(super) fn announce(&mut self, out: &mut dyn Output) -> io::Result<()> {
        while let Some((id, finding)) = self.findings.next_unannounced() {
            finding.seen_on.clone_from(&self.nodes[id.0].label);
            if let Some(witness) = &finding.witness {
                let node = &self.nodes[id.0];
                let rows = node.backends.of_service(witness.service.at);
                finding.remarks.retain(|remark| !matches!(remark, Remark::Pattern(_)));
                let patterns = patterns(&rows, &node.facts);
                finding.remarks.extend(patterns.into_iter().map(Remark::Pattern));
            }
            out.finding(finding)?;
            finding.withdraws = None;
        }
        Ok(())
    }
}
