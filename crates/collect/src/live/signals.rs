//! SIGINT, SIGTERM and SIGHUP end a trace. SIGUSR1 requests its summary so far.

use tokio::signal::unix::{Signal, SignalKind, signal};

use super::handle::TraceHandle;

/// Must be called within a tokio runtime.
pub(super) fn relay_summary_requests(handle: TraceHandle) -> std::io::Result<()> {
    let mut requests = signal(SignalKind::user_defined1())?;
    tokio::spawn(async move {
        while requests.recv().await.is_some() {
            handle.request_summary();
        }
    });
    Ok(())
}

pub(super) struct StopSignals([Signal; 3]);

impl StopSignals {
    pub(super) fn listen() -> std::io::Result<Self> {
        Ok(Self([
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
            signal(SignalKind::hangup())?,
        ]))
    }

    pub(super) async fn next(&mut self) {
        let [interrupt, terminate, hangup] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    }
}
