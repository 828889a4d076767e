//! The stages of ending a trace, and the signals that ask for them.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

#[derive(Clone, Default)]
pub(crate) struct Shutdown {
    /// End in good order. The first signal asks for this.
    pub wanted: CancellationToken,
    /// Wait no longer for the nodes' last records. The second signal asks for this.
    pub urgent: CancellationToken,
    /// Do not even wait for the pods' deletion.
    pub at_once: CancellationToken,
    /// Go on, and show the summary so far. SIGUSR1 asks for this.
    pub wants_summary: Arc<AtomicBool>,
}

impl Shutdown {
    pub(crate) fn on_signals() -> io::Result<Self> {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut hangup = signal(SignalKind::hangup())?;
        let this = Self::default();
        let Self { wanted, urgent, at_once, wants_summary } = this.clone();
        let mut requests = signal(SignalKind::user_defined1())?;
        tokio::spawn(async move {
            while requests.recv().await.is_some() {
                wants_summary.store(true, Ordering::Relaxed);
            }
        });
        tokio::spawn(async move {
            for token in [wanted, urgent, at_once] {
                tokio::select! {
                    _ = interrupt.recv() => {}
                    _ = terminate.recv() => {}
                    _ = hangup.recv() => {}
                }
                token.cancel();
            }
        });
        Ok(this)
    }
}
