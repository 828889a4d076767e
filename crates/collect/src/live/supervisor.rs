//! The thread that runs the tokio runtime, waits for the end of the trace, and detaches the probes.
//!
//! The main thread can block for ever on a pipe that nobody reads. Signals are handled here so that
//! the probes are detached even then. If the output stays blocked, or a further signal arrives,
//! this thread exits the process.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::{
    runtime::{Builder, Handle},
    sync::{Notify as AsyncNotify, watch},
};
use tracer_kube::Cluster;
use tracer_model::{
    cluster::{ClusterFact, ResolvedTargets, Unresolved},
    filter::UsageError,
    time::Time,
};

use super::{
    cluster,
    request::TraceRequest,
    shared_tracer::SharedTracer,
    signals::{StopSignals, relay_summary_requests},
};
use crate::{
    clock::{TraceClock, cpu_time},
    collector::Notify,
};

/// After a signal or the end of the duration, the process exits if no output is read for this long.
const DRAIN_LIMIT: Duration = Duration::from_secs(4);
/// A process that is blocked on its output uses less CPU time than this in [`DRAIN_LIMIT`]. One
/// that uses more is only slow, as on an overloaded node, and may finish its summary and its
/// capture.
const BUSY: Duration = Duration::from_millis(200);

/// If detaching takes longer than this, the user is told why.
const QUICK_DETACH: Duration = Duration::from_secs(2);

pub(super) struct Supervisor {
    pub cluster: Cluster,
    runtime: Handle,
    attached: SharedTracer,
    has_names: bool,
    stop: watch::Sender<bool>,
    /// Signalled when the main thread has finished with the records.
    done: Arc<AsyncNotify>,
    ended: Arc<OnceLock<Time>>,
    /// Set whenever the consumer takes a record.
    progressed: Arc<AtomicBool>,
    /// Signalled when the duration is over.
    expired: Arc<AsyncNotify>,
    notify: Notify,
    thread: Option<thread::JoinHandle<()>>,
}

/// A target that does not resolve is a usage error, unless the server failed to answer.
fn unresolved(error: Unresolved) -> anyhow::Error {
    match error {
        Unresolved::Unanswered { .. } => error.into(),
        _ => UsageError(error.to_string()).into(),
    }
}

async fn until_stalled(
    progressed: Arc<AtomicBool>,
    output_read_within: Option<fn(Duration) -> bool>,
) {
    progressed.store(false, Ordering::Relaxed);
    loop {
        let before = cpu_time();
        tokio::time::sleep(DRAIN_LIMIT).await;
        let is_moving = progressed.swap(false, Ordering::Relaxed)
            || output_read_within.is_some_and(|it| it(DRAIN_LIMIT))
            || cpu_time().saturating_sub(before) > BUSY;
        if !is_moving {
            return;
        }
    }
}

impl Supervisor {
    pub(super) fn start(
        request: &TraceRequest,
        node: &str,
        clock: TraceClock,
        attached: SharedTracer,
        notify: Notify,
        on_fact: impl Fn(ClusterFact) + Send + Sync + 'static,
    ) -> Result<Self> {
        let runtime =
            Builder::new_current_thread().enable_all().build().context("cannot start a runtime")?;
        let entered = runtime.enter();
        let mut signals = StopSignals::listen().context("cannot listen for signals")?;
        relay_summary_requests(request.handle.clone()).context("cannot listen for signals")?;
        let cluster = cluster::start(request, node, &attached, &notify, on_fact);
        drop(entered);

        let mut supervisor = Self {
            cluster,
            runtime: runtime.handle().clone(),
            attached: attached.clone(),
            has_names: request.resolves_target_names(),
            stop: watch::Sender::new(false),
            done: Arc::default(),
            ended: Arc::default(),
            progressed: Arc::default(),
            expired: Arc::default(),
            notify: notify.clone(),
            thread: None,
        };
        let (stop, done, ended) =
            (supervisor.stop.clone(), supervisor.done.clone(), supervisor.ended());
        let stalled = until_stalled(supervisor.progressed.clone(), request.output_read_within);
        let expired = supervisor.expired.clone();
        let run = async move {
            let mut stopped = stop.subscribe();
            let is_forced = tokio::select! {
                () = signals.next() => true,
                () = expired.notified() => true,
                _ = stopped.wait_for(|stop| *stop) => false,
            };
            stop.send_replace(true);
            // Detaching takes a while on a large node, and the last output need not wait for it.
            let mut tracer = attached.lock().take();
            let stopped_at = clock.now();
            tracer.take_if(|tracer| tracer.record(false).is_err());
            ended.get_or_init(|| stopped_at);
            if let Some(tracer) = tracer {
                tracer.detach();
            }
            tokio::select! {
                () = done.notified() => return,
                () = signals.next() => {}
                () = stalled, if is_forced => {}
            }
            drop(attached.lock().take());
            notify("Stopped before all output was written.".to_owned());
            std::process::exit(1);
        };
        supervisor.thread = Some(thread::spawn(move || {
            runtime.block_on(run);
            // Do not wait for lookups that are still in progress.
            runtime.shutdown_background();
        }));
        Ok(supervisor)
    }

    /// Resolves the named targets, and writes their addresses to the probes' filter.
    pub(super) fn resolve(&self) -> Result<()> {
        if !self.has_names {
            return Ok(());
        }
        let (cluster, attached, mut stopped) =
            (self.cluster.clone(), self.attached.clone(), self.stop.subscribe());
        // Later updates are applied on the runtime's thread. This one is too, so that it cannot
        // overwrite a newer one.
        let task = self.runtime.spawn(async move {
            let resolved_targets = tokio::select! {
                resolved_targets = cluster.resolve() => resolved_targets.map_err(unresolved)?,
                _ = stopped.wait_for(|stop| *stop) => ResolvedTargets::default(),
            };
            attached.set_resolved_targets(resolved_targets)
        });
        self.runtime.block_on(task)?
    }

    /// Ends the trace after `duration`, counted from now.
    pub(super) fn start_timer(&self, duration: Option<Duration>) {
        if let Some(duration) = duration {
            let expired = self.expired.clone();
            self.runtime.spawn(async move {
                tokio::time::sleep(duration).await;
                expired.notify_one();
            });
        }
    }

    pub(super) fn is_stopping(&self) -> bool {
        *self.stop.borrow()
    }

    /// Notes that the consumer took a record, so that a slow reader does not count as stalled.
    pub(super) fn note_progress(&self) {
        self.progressed.store(true, Ordering::Relaxed);
    }

    pub(super) fn stop(&self) {
        self.stop.send_if_modified(|stop| !std::mem::replace(stop, true));
    }

    /// The time at which the probes stopped reporting. It is unset until then.
    pub(super) fn ended(&self) -> Arc<OnceLock<Time>> {
        self.ended.clone()
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.stop();
        self.done.notify_one();
        if let Some(thread) = self.thread.take() {
            let (joined, has_joined) = mpsc::channel();
            thread::spawn(move || joined.send(thread.join()));
            if has_joined.recv_timeout(QUICK_DETACH).is_err() {
                (self.notify)(
                    "Detaching; the kernel takes a moment for each interface.".to_owned(),
                );
                let _ = has_joined.recv();
            }
        }
        // A signal that came during start-up found nothing to detach.
        drop(self.attached.lock().take());
    }
}
