//! What passes between a live trace and its caller beside the records.

use std::sync::{
    Arc, Mutex, OnceLock, PoisonError,
    atomic::{AtomicBool, Ordering},
};

use tracer_kube::Cluster;
use tracer_model::{net::Endpoint, record::WatchCounters};

/// Clones share their state.
#[derive(Clone, Default)]
pub struct TraceHandle(Arc<HandleState>);

#[derive(Default)]
struct HandleState {
    tally: Mutex<WatchCounters>,
    wants_summary: AtomicBool,
    cluster: OnceLock<Cluster>,
}

impl TraceHandle {
    /// What a watch has counted in the kernel, as of the last tick.
    pub fn tally(&self) -> WatchCounters {
        *self.0.tally.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether SIGUSR1 has come since the last call.
    pub fn take_summary_request(&self) -> bool {
        self.0.wants_summary.swap(false, Ordering::Relaxed)
    }

    /// Has a watch ask the API server about an address. The answer comes among the records.
    pub fn look_up(&self, at: Endpoint) {
        if let Some(cluster) = self.0.cluster.get() {
            cluster.fetch_about(at.socket(), at.proto.0);
        }
    }

    pub(super) fn set_cluster(&self, cluster: &Cluster) {
        self.0.cluster.get_or_init(|| cluster.clone());
    }

    pub(super) fn set_watch_counters(&self, tally: WatchCounters) {
        *self.0.tally.lock().unwrap_or_else(PoisonError::into_inner) = tally;
    }

    pub(super) fn request_summary(&self) {
        self.0.wants_summary.store(true, Ordering::Relaxed);
    }
}
