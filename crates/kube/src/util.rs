//! Helpers that several sources use.

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    time::SystemTime,
};

use tracer_model::time::Time;

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Like `spawn_blocking`, but a runtime that shuts down does not wait for this thread.
pub(crate) async fn detached<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let (sender, receiver) = tokio::sync::oneshot::channel();
    let runtime = tokio::runtime::Handle::current();
    let thread = std::thread::Builder::new().name("kube-source".into()).spawn(move || {
        let _runtime = runtime.enter();
        // The caller may have stopped waiting.
        let _ = sender.send(work());
    });
    thread.ok()?;
    receiver.await.ok()
}

pub(crate) fn wall_clock() -> Time {
    Time::default() + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
