//! Moves flows from one incident to another, once they turn out to belong there.

use tracer_model::finding::{Finding, FindingId, FlowId};

use super::{Incident, Incidents, Warned};

impl Incidents {
    /// Takes an exchange off the incident that its warning guessed, now that it has another.
    pub(super) fn move_warning(&mut self, warned: Warned, to: FindingId) {
        let is_moved = warned.is_guess && warned.incident != to;
        if is_moved && self.uncount(warned.incident, warned.flow) == Some(0) {
            self.replace(warned.incident, to);
        }
    }

    /// If that was the flow's last exchange there, returns how many flows the incident has left.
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

    /// Ends an incident that has nothing left. It is announced once more as the same as the other, if it ever was.
    fn replace(&mut self, id: FindingId, to: FindingId) {
        let Some(other) = self.all.get(&to).map(|it| it.finding.clone()) else { return };
        self.end(id);
        match self.all.get_mut(&id) {
            Some(Incident { finding, is_announced: true, .. }) => {
                let withdraws = finding.withdraws;
                *finding = Finding { id, same_as: Some(to), withdraws, ..other };
                self.news.insert(id);
            }
            _ => drop(self.all.remove(&id)),
        }
    }
}
