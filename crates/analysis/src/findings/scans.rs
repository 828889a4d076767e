//! Makes one finding of a port or address scan, whichever causes its calls meet.
//!
//! The findings that a client has opened by the time that it is seen to scan are merged. Its calls to a service
//! keep their own findings, and so do those to a destination that it retries far more than the others.

use std::{cmp::Reverse, net::IpAddr, time::Duration};

use tracer_model::{
    finding::{DestinationRank, FindingId, PortScan, Remark},
    time::Time,
};

use super::{
    table::{FindingTable, MAX_NAMED},
    tracked::{FindingKey, Inference, TrackedFinding},
};
use crate::{diagnosis::Diagnosis, ids::NodeId};

/// A client is scanning if it fails on more ports than this, or opens more findings.
const MAX_DESTINATIONS: usize = 12;
/// So many of a client's findings are announced at once. Further ones wait until it has opened none for a while, so
/// that those of a scan never are.
const ANNOUNCED_AT_ONCE: usize = 3;
const HELD_FOR: Duration = Duration::from_secs(2);

impl FindingTable {
    /// What kind of destination was called, and the key of the client's scan if the call is a part of one.
    pub(super) fn classify(
        &mut self,
        diagnosis: &Diagnosis,
        is_new: bool,
        is_inferred: bool,
    ) -> (DestinationRank, Option<FindingKey>) {
        if let Some(callee) = self.clients.evident_callee(diagnosis) {
            return (callee, None);
        }
        let (node, client, called) =
            (diagnosis.node, diagnosis.class.client, diagnosis.class.service);
        let key = FindingKey::Scan(node, client);
        let was_scanning = self.by_key.contains_key(&key);
        let open = self.findings_of(node, client);
        if !was_scanning && open.is_empty() {
            self.clients.forget(node, client);
        }
        let callee = self.clients.note_failure(diagnosis, is_new);
        let is_known = self.of_class(diagnosis).any(|it| !it.is_scan());
        let is_retried =
            self.of_class(diagnosis).any(|it| it.finding.callee > DestinationRank::Unknown);
        let Some(source) = self.clients.get(node, client) else { return (callee, None) };
        let has_many_ports = source.ports > MAX_DESTINATIONS as u64 && open.len() > 1;
        let is_scanning =
            was_scanning || has_many_ports || (open.len() >= MAX_DESTINATIONS && !is_known);
        let is_relied_on = source.stands_out(source.tries(called)) || (was_scanning && is_retried);
        // An inferred cause is one finding for all destinations as it is, and may yet be withdrawn.
        if !is_scanning || is_inferred || is_relied_on {
            return (callee, None);
        }
        if !was_scanning {
            self.merge_into_scan(node, client, open);
        }
        (DestinationRank::Unknown, Some(key))
    }

    /// The open findings that count the client among their callers.
    fn findings_of(&mut self, node: NodeId, client: IpAddr) -> Vec<FindingId> {
        let Some(source) = self.clients.get(node, client) else { return Vec::new() };
        source.findings.retain(|id| self.all.get(id).is_some_and(|it| it.key.is_some()));
        source.findings.clone()
    }

    fn merge_into_scan(&mut self, node: NodeId, client: IpAddr, mut open: Vec<FindingId>) {
        let Some(source) = self.clients.get(node, client) else { return };
        source.findings.clear();
        open.retain(|id| {
            let Some(tracked) = self.all.get_mut(id) else { return false };
            // A full list no longer names them all.
            if tracked.callers.len() < MAX_NAMED {
                tracked.callers.retain(|caller| *caller != client);
            }
            let is_probe = match tracked.finding.callee {
                DestinationRank::Unknown => true,
                DestinationRank::Retried => !source.stands_out(tracked.finding.flow_count),
                DestinationRank::Service => false,
            };
            is_probe
                && tracked.callers.is_empty()
                && !matches!(tracked.inference, Some(Inference::Assumed(_)))
        });
        let rank = |it: &&TrackedFinding| {
            (it.finding.severity, it.is_announced, it.finding.flow_count, Reverse(it.finding.id))
        };
        let kept = open.iter().filter_map(|id| self.all.get(id)).max_by_key(rank);
        let Some(kept) = kept.map(|it| it.finding.id) else { return };
        self.rekey(kept, FindingKey::Scan(node, client));
        if let Some(tracked) = self.all.get_mut(&kept) {
            (tracked.finding.callee, tracked.held_until) = (DestinationRank::Unknown, None);
        }
        self.count_probes(kept, node, client);
        open.into_iter().filter(|id| *id != kept).for_each(|id| self.merge(id, kept));
        self.unannounced.insert(kept);
    }

    /// Notes that a call of the client has gone to this finding.
    pub(super) fn note_caller(
        &mut self,
        id: FindingId,
        diagnosis: &Diagnosis,
        callee: DestinationRank,
    ) {
        let (node, client) = (diagnosis.node, diagnosis.class.client);
        let Some(tracked) = self.all.get_mut(&id) else { return };
        if tracked.is_scan() {
            return self.count_probes(id, node, client);
        }
        if !tracked.callers.contains(&client) && tracked.callers.len() < MAX_NAMED {
            tracked.callers.push(client);
        }
        if callee == DestinationRank::Service {
            if !tracked.awaits_endpoints && tracked.held_until.take().is_some() {
                self.unannounced.insert(id);
            }
            return;
        }
        let Some(source) = self.clients.get(node, client) else { return };
        if source.findings.contains(&id) || source.findings.len() >= MAX_NAMED {
            return;
        }
        source.findings.push(id);
        if source.findings.len() <= ANNOUNCED_AT_ONCE || callee == DestinationRank::Retried {
            return;
        }
        for own in &source.findings {
            if let Some(tracked) = self.all.get_mut(own)
                && (tracked.held_until.is_some() || (*own == id && !tracked.is_announced))
                && tracked.finding.callee < DestinationRank::Service
            {
                tracked.held_until = Some(self.now + HELD_FOR);
            }
        }
    }

    fn count_probes(&mut self, id: FindingId, node: NodeId, client: IpAddr) {
        let Some(tracked) = self.all.get_mut(&id) else { return };
        let Some(failures) = self.clients.get(node, client) else { return };
        let (destinations, addresses) = (failures.destinations, failures.addresses);
        let remarks = &mut tracked.finding.remarks;
        remarks.retain(|remark| !matches!(remark, Remark::PortScan(_)));
        remarks.push(Remark::PortScan(PortScan { source: client, destinations, addresses }));
        tracked.has_new_totals = true;
    }

    /// Queues the held findings whose wait is over for announcement. With `None`, it queues all.
    pub(crate) fn release_held(&mut self, now: Option<Time>) {
        self.now = self.now.max(now.unwrap_or_default());
        for (id, tracked) in &mut self.all {
            if tracked.held_until.take_if(|until| now.is_none_or(|now| now >= *until)).is_some() {
                self.unannounced.insert(*id);
            }
        }
    }
}
