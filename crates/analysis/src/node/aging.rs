//! Removes idle flows and unused backend rows in watch mode, so that memory stays flat however long it runs.

use std::time::Duration;

use rustc_hash::FxHashSet;
use tracer_model::time::Time;

use super::state::NodeState;

/// A little less than the idle time-out of the probes' flow table, so that no flow is known here with packets
/// missing.
const IDLE: Duration = Duration::from_secs(100);
const SWEEP_EVERY: Duration = Duration::from_secs(10);
/// With more rows than this in the backend table, those that no flow uses any more are dropped.
const ROWS_KEPT: usize = 512;

impl NodeState {
    pub(super) fn age(&mut self, now: Time) {
        if !self.is_watch() || now.since(self.last_sweep) < SWEEP_EVERY {
            return;
        }
        self.last_sweep = now;
        self.tracker.flows.forget_idle(now - IDLE);
        if self.backends.len() > ROWS_KEPT {
            let of_flows =
                self.tracker.flows.iter().filter_map(|flow| flow.progress.attempt.as_ref());
            let of_exchanges = self.exchanges.iter().filter_map(|it| it.attempt.as_ref());
            let used: FxHashSet<_> = of_flows.chain(of_exchanges).map(|it| it.row).collect();
            self.backends.retain(|row| used.contains(row));
        }
    }
}
