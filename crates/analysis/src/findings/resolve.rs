//! When a finding is over.

use std::{net::IpAddr, time::Duration};

use tracer_model::{
    finding::{Cause, Code, Finding, FindingId},
    net::Endpoint,
    time::Time,
};

use super::{
    recurrence::FailingShare,
    table::{FindingTable, of_any_client},
    tracked::TrackedFinding,
};
use crate::{
    backends::CountedBackends,
    diagnosis::Success,
    exchange::FULL_SIZE,
    ids::{ExchangeClass, NodeId},
};

/// A finding that has had no failure for this long, and is not resolved, is closed with no announcement.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(3600);
/// What was scanned is not expected to answer later. nmap's slowest timing sends a probe every five minutes.
const SCAN_FORGOTTEN_AFTER: Duration = Duration::from_secs(600);

/// What the nodes know, as far as it bears on the end of a finding.
pub(crate) trait NodeQueries {
    /// Whether an exchange of this class from before this time is still open.
    fn may_yet_fail(&self, node: NodeId, class: ExchangeClass, before: Time) -> bool;
    /// Whether the pod that had this address at that time has been deleted.
    fn is_gone(&self, node: NodeId, client: IpAddr, since: Time) -> bool;
}

impl TrackedFinding {
    /// Whether its cause is a state of the server, which every call meets for as long as it holds.
    fn is_about_server(&self) -> bool {
        let backend = self.finding.witness.as_ref().map(|witness| witness.backend.at.address);
        match &self.finding.cause {
            // A reset from another machine may be a firewall's, for one client.
            Cause::PortClosed { found_no_socket, listeners, .. } => {
                *found_no_socket || listeners.is_some()
            }
            Cause::NeighbourSilent { address, .. } => Some(*address) == backend,
            cause => cause.code() == Code::NoEndpoints,
        }
    }

    /// Whether its cause picks no client, so that any client's success speaks for all.
    fn hits_any_client(&self) -> bool {
        let is_overload = matches!(self.finding.cause, Cause::AcceptQueueFull { .. });
        (self.is_about_server() || is_overload) && !self.is_scan()
    }

    /// The first success since its last failure that shows a repair. Once all of its own clients have gone,
    /// another's does.
    pub(super) fn repaired_since(&self, nodes: &impl NodeQueries) -> Option<Time> {
        self.working_since
            .or_else(|| self.serves_others_since.filter(|_| self.has_lost_all_clients(nodes)))
    }

    fn has_lost_all_clients(&self, nodes: &impl NodeQueries) -> bool {
        let is_gone = |node, client| nodes.is_gone(node, client, self.finding.first_seen);
        !self.backend_keys.is_empty()
            && self.backend_keys.iter().all(|(node, class, _)| is_gone(*node, class.client))
    }

    fn failing_share(&self, counted: &CountedBackends) -> FailingShare {
        let mut keys = self.backend_keys.iter();
        if self.is_about_server() {
            FailingShare::All
        } else if keys.any(|(_, class, backend)| counted.fails_rarely(class.service, *backend)) {
            FailingShare::Few
        } else {
            FailingShare::Unknown
        }
    }

    fn is_resolved(&self, now: Time, nodes: &impl NodeQueries, counted: &CountedBackends) -> bool {
        if self.is_scan() && self.has_lost_all_clients(nodes) {
            return true;
        }
        if let Some(quiet) = super::objects::quiet_time(&self.finding) {
            return now.since(self.finding.last_seen) >= quiet;
        }
        // The node is stale until it has caught up, whichever calls work.
        if self.finding.object.as_ref().is_some_and(|it| it.since().is_some()) {
            return false;
        }
        let due = match (self.repaired_since(nodes), self.serves_others_since) {
            (Some(since), _) => since + self.recurrence.wait(self.failing_share(counted)),
            // Nothing reports the end of a process, or of a client outside the cluster.
            (None, Some(since)) if !self.is_scan() => {
                since.max(self.finding.last_seen + self.recurrence.wait_for_clients())
            }
            (None, _) => return false,
        };
        let mut keys = self.backend_keys.iter();
        now >= due && !keys.any(|(node, class, _)| nodes.may_yet_fail(*node, *class, due))
    }
}

impl FindingTable {
    /// `is_dropped` says whether the service no longer has a backend, which then need not work again.
    pub(crate) fn note_success(
        &mut self,
        node: NodeId,
        success: &Success,
        is_dropped: impl Fn(Endpoint) -> bool,
        is_local_pod: impl Fn(IpAddr) -> bool,
    ) {
        self.successes.note(node, success);
        let called = of_any_client(success.class);
        for id in self.by_service.get(&(node, called)).into_iter().flatten() {
            let Some(tracked) = self.all.get_mut(id) else { continue };
            let code = tracked.finding.cause.code();
            let is_too_small = code == Code::MtuExceeded && success.length < FULL_SIZE;
            if success.time <= tracked.finding.last_seen || is_too_small {
                continue;
            }
            let (mut is_own, mut is_alike, mut is_other) = (false, false, false);
            for (on, class, backend) in &tracked.backend_keys {
                let is_same_call = (*on, of_any_client(*class)) == (node, called)
                    && ([success.backend, called.service].contains(backend)
                        || is_dropped(*backend));
                // A Local traffic policy can leave callers from outside with no endpoint, while pods have some.
                let is_served_alike = code != Code::NoEndpoints
                    || (is_local_pod(class.client) && is_local_pod(success.class.client));
                is_own |= is_same_call && class.client == success.class.client;
                is_alike |= is_same_call && is_served_alike;
                is_other |= is_same_call;
            }
            if is_own || (is_alike && tracked.hits_any_client()) {
                tracked.working_since.get_or_insert(success.time);
                tracked.recurrence.note_success(success.time);
            } else if is_other {
                tracked.serves_others_since.get_or_insert(success.time);
            }
        }
    }

    /// Ends the findings that are over, and returns the findings of those that are resolved.
    pub(crate) fn resolve(
        &mut self,
        now: Time,
        nodes: &impl NodeQueries,
        counted: &CountedBackends,
    ) -> Vec<Finding> {
        let mut resolved = Vec::new();
        let mut ended: Vec<FindingId> = Vec::new();
        let is_settled = |it: &&mut TrackedFinding| it.provisional == 0 && it.held_until.is_none();
        for tracked in self.all.values_mut().filter(is_settled) {
            let Some(key) = &tracked.key else { continue };
            let limit = if tracked.is_scan() { SCAN_FORGOTTEN_AFTER } else { FORGOTTEN_AFTER };
            if tracked.is_resolved(now, nodes, counted) {
                tracked.finding.resolved = Some(now);
                resolved.push(tracked.finding.clone());
                ended.push(tracked.finding.id);
                self.past.insert(key.clone(), std::mem::take(&mut tracked.recurrence));
            } else if now.since(tracked.finding.last_seen) >= limit {
                ended.push(tracked.finding.id);
            }
        }
        for id in ended {
            self.end(id);
        }
        resolved
    }
}
