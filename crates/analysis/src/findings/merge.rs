//! Moves flows from one finding to another, once they turn out to belong there.

use tracer_model::finding::{Finding, FindingId, FlowId, Severity};

use super::{
    table::{FindingTable, MAX_NAMED, OpenWarning, of_any_client, unlist},
    tracked::TrackedFinding,
};
use crate::diagnosis::Diagnosis;

impl FindingTable {
    /// Takes an exchange off the finding that its warning guessed, now that it has another.
    pub(super) fn move_warning(&mut self, warned: OpenWarning, to: FindingId) {
        let is_moved = warned.is_guess && warned.tracked != to;
        if is_moved && self.uncount(warned.tracked, warned.flow) == Some(0) {
            self.replace(warned.tracked, to);
        }
    }

    /// Takes back a final diagnosis, which is about to be counted elsewhere.
    pub(super) fn discount(&mut self, id: FindingId, diagnosis: &Diagnosis) {
        self.uncount(id, diagnosis.flow);
        let Some(tracked) = self.all.get_mut(&id) else { return };
        let is_error = diagnosis.severity == Severity::Error;
        tracked.errors = tracked.errors.saturating_sub(u64::from(is_error));
        let (keys, backend_key) =
            (std::mem::take(&mut tracked.backend_keys), diagnosis.backend_key());
        unlist(&mut self.by_service, (diagnosis.node, of_any_client(diagnosis.class)), id);
        for other in keys.into_iter().filter(|other| *other != backend_key) {
            self.add_backend_key(id, other);
        }
    }

    /// If that was the flow's last exchange there, returns how many flows the finding has left.
    fn uncount(&mut self, id: FindingId, flow: FlowId) -> Option<u64> {
        let exchanges = self.counted.get(&(id, flow))?;
        *exchanges -= 1;
        if *exchanges > 0 {
            return None;
        }
        self.counted.remove(&(id, flow));
        let finding = &mut self.all.get_mut(&id)?.finding;
        finding.flow_count = finding.flow_count.saturating_sub(1);
        finding.flows.retain(|other| *other != flow);
        Some(finding.flow_count)
    }

    /// Gives all that one open finding has to another.
    pub(super) fn merge(&mut self, from: FindingId, to: FindingId) {
        let Some(source) = self.all.get_mut(&from) else { return };
        let (part, backend_keys, errors) =
            (source.finding.clone(), source.backend_keys.clone(), source.errors);
        let provisional = std::mem::take(&mut source.provisional);
        let Some(tracked) = self.all.get_mut(&to) else { return };
        let finding = &mut tracked.finding;
        finding.flow_count += part.flow_count;
        for flow in part.flows {
            let exchanges = self.counted.peek(&(from, flow)).copied().unwrap_or(1);
            if let Some(known) = self.counted.get(&(to, flow)) {
                *known = known.saturating_add(exchanges);
                finding.flow_count = finding.flow_count.saturating_sub(1);
                continue;
            }
            self.counted.insert((to, flow), exchanges);
            if finding.flows.len() < MAX_NAMED {
                finding.flows.push(flow);
            }
        }
        finding.first_seen = finding.first_seen.min(part.first_seen);
        finding.last_seen = finding.last_seen.max(part.last_seen);
        if part.severity > finding.severity {
            (finding.severity, finding.outcome) = (part.severity, part.outcome);
            self.unannounced.insert(to);
        }
        tracked.errors += errors;
        tracked.provisional += provisional;
        if provisional > 0 {
            let moved = self.warned.values_mut().filter(|warned| warned.tracked == from);
            moved.for_each(|warned| warned.tracked = to);
        }
        backend_keys.into_iter().for_each(|backend_key| self.add_backend_key(to, backend_key));
        self.replace(from, to);
    }

    /// Ends a finding that has nothing left. It is announced once more as the same as the other, if it ever was.
    fn replace(&mut self, id: FindingId, to: FindingId) {
        let Some(other) = self.all.get(&to).map(|it| it.finding.clone()) else { return };
        self.end(id);
        match self.all.get_mut(&id) {
            Some(TrackedFinding { finding, is_announced: true, .. }) => {
                let withdraws = finding.withdraws;
                *finding = Finding { id, same_as: Some(to), withdraws, ..other };
                self.unannounced.insert(id);
            }
            _ => drop(self.all.remove(&id)),
        }
    }
}
