//! The attached probes, shared among the threads that reconfigure them.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use tracer_model::cluster::ResolvedTargets;

use crate::{probe::Tracer, sockets};

/// Holds `None` before the probes are attached, and after the trace has ended.
#[derive(Clone, Default)]
pub(super) struct SharedTracer(Arc<Mutex<Option<Tracer>>>);

impl SharedTracer {
    pub(super) fn lock(&self) -> MutexGuard<'_, Option<Tracer>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Does nothing while there are no probes.
    pub(super) fn set_resolved_targets(&self, targets: ResolvedTargets) -> Result<()> {
        self.lock().as_mut().map_or(Ok(()), |it| it.conditions.set_resolved_targets(targets))
    }

    /// Attaches or detaches the FIB lookup tracepoints. It never blocks: if another thread holds
    /// the lock, the next tick tries again.
    pub(super) fn set_route_probes(&self, on: bool) -> Result<()> {
        let Ok(mut attached) = self.0.try_lock() else { return Ok(()) };
        let Some(tracer) = attached.as_mut() else { return Ok(()) };
        // The `sys_exit` probe blames a cgroup hook for a call that failed before any route lookup,
        // so it needs to see those lookups at all times.
        let are_needed =
            tracer.probes.attached.iter().any(|name| name == sockets::CALL_RESULT.name);
        tracer.set_attached(sockets::ROUTE_LOOKUPS, on || are_needed)
    }
}
