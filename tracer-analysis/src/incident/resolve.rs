//! When an incident is over.

use super::Incidents;
use crate::{
    exchange::Path,
    judgement::{NodeId, Success},
};
use std::time::Duration;
use tracer_model::{
    finding::{Code, Finding},
    net::Endpoint,
    time::Time,
};

const RESOLVED_AFTER: Duration = Duration::from_secs(5);
/// An incident that has neither failed nor been resolved for this long is closed without a word.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(3600);
/// A shorter packet does not show that a problem with the MTU is over.
const FULL_SIZE: u32 = 1200;

impl Incidents {
    /// `is_gone` says whether the service no longer has a backend, which then need not work again.
    pub(crate) fn note_success(
        &mut self,
        node: NodeId,
        success: &Success,
        is_gone: impl Fn(Endpoint) -> bool,
    ) {
        for id in self.by_path.get(&(node, success.path)).into_iter().flatten() {
            let Some(incident) = self.all.get_mut(id) else { continue };
            let is_too_small =
                incident.finding.cause.code() == Code::MtuExceeded && success.length < FULL_SIZE;
            if incident.working_since.is_some()
                || success.time <= incident.finding.last_seen
                || is_too_small
            {
                continue;
            }
            let failed =
                incident.paths.iter().filter(|(on, path, _)| (*on, *path) == (node, success.path));
            let mut backends = failed.map(|(.., backend)| *backend);
            if backends.any(|it| it == success.backend || it == success.path.service || is_gone(it))
            {
                incident.working_since = Some(success.time);
            }
        }
    }

    /// Ends the incidents that are over, and returns the findings of those that are resolved.
    /// `may_yet_fail` says whether a path has an exchange from before a time that is still open.
    pub(crate) fn resolve(
        &mut self,
        now: Time,
        may_yet_fail: impl Fn(NodeId, Path, Time) -> bool,
    ) -> Vec<Finding> {
        let mut resolved = Vec::new();
        let mut ended = Vec::new();
        for incident in self.all.values_mut().filter(|it| it.key.is_some() && it.provisional == 0) {
            if let Some(due) = incident.working_since.map(|since| since + RESOLVED_AFTER)
                && now >= due
                && !incident.paths.iter().any(|(node, path, _)| may_yet_fail(*node, *path, due))
            {
                incident.finding.resolved = Some(now);
                resolved.push(incident.finding.clone());
                ended.push(incident.finding.id);
            } else if now.since(incident.finding.last_seen) >= FORGOTTEN_AFTER {
                ended.push(incident.finding.id);
            }
        }
        for id in ended {
            self.end(id);
        }
        resolved
    }
}
