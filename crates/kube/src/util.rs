//! Helpers that several sources use.

use std::{
    net::IpAddr,
    sync::{Mutex, MutexGuard, PoisonError},
};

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

/// Parses those of the texts that are addresses, in order and without duplicates.
pub(crate) fn addresses(texts: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<IpAddr> {
    let mut all = Vec::new();
    for address in texts.into_iter().filter_map(|text| text.as_ref().parse::<IpAddr>().ok()) {
        if !all.contains(&address) {
            all.push(address);
        }
    }
    all
}
