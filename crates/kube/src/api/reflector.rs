//! Keeps one scope current with kube's watcher, which lists, and then watches from the list's resourceVersion.
//!
//! After any error the watcher is replaced, so the scope is listed again. Left to itself it would retry a watch that
//! RBAC forbids for ever, and the objects would go stale. This way they are polled.

use std::{collections::HashSet, time::Duration};

use futures_util::TryStreamExt;
use kube::runtime::watcher::Event;
use tokio::time::{Instant, sleep};
use tracer_model::cluster::ObjectName;
use tracer_objects::wire::Object;

use super::{
    kind::WithMeta,
    request::{Api, RequestFailure},
    scope::ListScope,
};
use crate::subscriptions::ListState;

/// For a scope that gets no watch, or whose list or watch is refused.
const POLL_INTERVAL: Duration = Duration::from_secs(60);
pub(super) const MIN_BACKOFF: Duration = Duration::from_secs(1);
pub(super) const MAX_BACKOFF: Duration = Duration::from_secs(30);

pub(super) enum Delta<K> {
    Applied(K),
    Deleted(ObjectName),
    /// The deltas so far add up to a state that the server had.
    Synced,
    ListRefused,
    /// Changes go unseen from now until the next `Synced`.
    Unwatched,
}

impl<K> Delta<K> {
    /// `None` for a change to an object, which leaves the state as it is.
    pub(super) fn state_after(&self, before: ListState) -> Option<ListState> {
        match self {
            Self::Applied(_) | Self::Deleted(_) => None,
            Self::Synced => Some(ListState::Watched),
            Self::ListRefused if !before.has_objects() => Some(ListState::Refused),
            Self::ListRefused | Self::Unwatched => Some(before.min(ListState::Listed)),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Priority {
    /// Always watched.
    High,
    /// Watched if a connection is spare, and otherwise polled.
    Low,
}

/// Never returns. While the server is unreachable nothing is reported, so what is known stays known.
///
/// `report` is a trait object so that this is compiled once for each kind, and not for each caller.
pub(super) async fn reflect<K: Object>(
    api: &Api,
    scope: ListScope,
    priority: Priority,
    report: &mut (dyn FnMut(Delta<K>) + Send),
) {
    let (mut known, mut backoff) = (HashSet::new(), MIN_BACKOFF);
    loop {
        let began = Instant::now();
        let outcome = list_and_watch(api, &scope, priority, &mut known, report).await;
        report(Delta::Unwatched);
        if began.elapsed() > MAX_BACKOFF {
            backoff = MIN_BACKOFF;
        }
        if outcome == Err(RequestFailure::Transient) {
            sleep(backoff).await;
            backoff = (2 * backoff).min(MAX_BACKOFF);
        } else {
            sleep(POLL_INTERVAL).await;
        }
    }
}

/// `known` outlives a watcher, so that the next list shows which objects were deleted in between.
async fn list_and_watch<K: Object>(
    api: &Api,
    scope: &ListScope,
    priority: Priority,
    known: &mut HashSet<ObjectName>,
    report: &mut (dyn FnMut(Delta<K>) + Send),
) -> Result<(), RequestFailure> {
    let mut missing = known.clone();
    let mut each = |object: K| {
        missing.remove(&object.name());
        known.insert(object.name());
        report(Delta::Applied(object));
    };
    let listed = api.list(scope, &mut each).await;
    match listed {
        Err(RequestFailure::Refused) => report(Delta::ListRefused),
        Err(RequestFailure::NoSuchKind) => report(Delta::Synced),
        _ => {}
    }
    let mut watcher = listed?;
    for name in missing {
        known.remove(&name);
        report(Delta::Deleted(name));
    }
    report(Delta::Synced);

    let permit = (priority == Priority::Low).then(|| api.spare_watches.try_acquire());
    if matches!(permit, Some(Err(_))) {
        return Ok(());
    }
    loop {
        match watcher.try_next().await.map_err(|error| api.report(scope, error))? {
            Some(Event::Apply(WithMeta { object, .. })) => {
                known.insert(object.name());
                report(Delta::Applied(object));
            }
            Some(Event::Delete(WithMeta { object, .. })) => {
                known.remove(&object.name());
                report(Delta::Deleted(object.name()));
            }
            // The watcher starts over only after an error, and never ends.
            _ => return Err(RequestFailure::Transient),
        }
        report(Delta::Synced);
    }
}
