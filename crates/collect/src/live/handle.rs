//! Lets the caller of a live trace read its counters and signals, and request lookups, while it
//! runs.

use std::sync::{
    Arc, Mutex, OnceLock, PoisonError,
    atomic::{AtomicBool, Ordering},
};

use tracer_kube::Cluster;
use tracer_model::{
    net::Endpoint,
    record::{CountedRequests, WatchCounters},
};

/// Clones share their state.
#[derive(Clone, Default)]
pub struct TraceHandle(Arc<HandleState>);

#[derive(Default)]
struct HandleState {
    watch_counters: Mutex<WatchCounters>,
    /// It is emptied at every tick, and the queue of ticks is bounded.
    counted_requests: Mutex<Vec<CountedRequests>>,
    wants_summary: AtomicBool,
    cluster: OnceLock<Cluster>,
}

impl TraceHandle {
    /// The probes' counters in watch mode, as of the last tick.
    pub fn watch_counters(&self) -> WatchCounters {
        *self.0.watch_counters.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The requests that the probes have counted in watch mode since the last call. They are read once a second.
    pub fn take_counted_requests(&self) -> Vec<CountedRequests> {
        std::mem::take(&mut self.0.counted_requests.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Whether SIGUSR1 has come since the last call.
    pub fn take_summary_request(&self) -> bool {
        self.0.wants_summary.swap(false, Ordering::Relaxed)
    }

    /// In watch mode, queries the API server about an address. The result arrives as facts among
    /// the records.
    pub fn look_up(&self, at: Endpoint) {
        if let Some(cluster) = self.0.cluster.get() {
            cluster.fetch_about(at.socket(), at.proto.0);
        }
    }

    pub(super) fn set_cluster(&self, cluster: &Cluster) {
        self.0.cluster.get_or_init(|| cluster.clone());
    }

    pub(super) fn set_watch_counters(&self, counters: WatchCounters) {
        *self.0.watch_counters.lock().unwrap_or_else(PoisonError::into_inner) = counters;
    }

    pub(super) fn add_counted_requests(&self, counted: Vec<CountedRequests>) {
        self.0.counted_requests.lock().unwrap_or_else(PoisonError::into_inner).extend(counted);
    }

    pub(super) fn request_summary(&self) {
        self.0.wants_summary.store(true, Ordering::Relaxed);
    }
}
