//! Keeping one scope current: list, then watch, and list again when the watch is lost.

use std::{collections::HashSet, pin::pin, time::Duration};

use futures_util::{AsyncBufReadExt, TryStreamExt};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracer_model::cluster::ObjectName;

use super::{
    request::{Api, Failure},
    scope::Scope,
    wire::{Event, Object},
};

const WATCH_SECONDS: u32 = 240;
/// A watch that outlasts its own time limit by this much has lost its connection.
const WATCH_LIMIT: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 20);
/// For scopes that get no watch, and those that were refused.
const POLL: Duration = Duration::from_secs(60);
pub(super) const FIRST_RETRY: Duration = Duration::from_secs(1);
pub(super) const LAST_RETRY: Duration = Duration::from_secs(30);

pub(super) enum Change<T> {
    Put(T),
    Gone(ObjectName),
    /// The changes so far add up to a state that the server had.
    Settled,
    Refused,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Priority {
    /// Always watched.
    High,
    /// Watched if a connection is to spare, and otherwise polled.
    Low,
}

/// Never returns. While the server is away nothing is reported, so what is known stays known.
pub(super) async fn mirror<T: Object>(
    api: &Api,
    scope: Scope,
    priority: Priority,
    report: impl FnMut(Change<T>),
) {
    let mut mirror = Mirror { api, scope, names: HashSet::new(), report };
    let mut retry = FIRST_RETRY;
    loop {
        let began = Instant::now();
        let outcome = mirror.cycle(priority).await;
        if began.elapsed() > LAST_RETRY {
            retry = FIRST_RETRY;
        }
        if outcome == Err(Failure::Transient) {
            sleep(retry).await;
            retry = (2 * retry).min(LAST_RETRY);
        } else {
            sleep(POLL).await;
        }
    }
}

struct Mirror<'a, F> {
    api: &'a Api,
    scope: Scope,
    names: HashSet<ObjectName>,
    report: F,
}

impl<F> Mirror<'_, F> {
    async fn cycle<T: Object>(&mut self, priority: Priority) -> Result<(), Failure>
    where
        F: FnMut(Change<T>),
    {
        let mut version = self.list().await?;
        let permit = (priority == Priority::Low).then(|| self.api.watches.try_acquire());
        if matches!(permit, Some(Err(_))) {
            return Ok(());
        }
        loop {
            // A proxy that ends every watch at once must not be asked in a tight loop.
            let earliest = Instant::now() + FIRST_RETRY;
            timeout(WATCH_LIMIT, self.watch(&mut version))
                .await
                .map_err(|_| Failure::Transient)??;
            sleep_until(earliest).await;
        }
    }

    async fn list<T: Object>(&mut self) -> Result<String, Failure>
    where
        F: FnMut(Change<T>),
    {
        let mut missing = self.names.clone();
        let listed = self.api.list(&self.scope, |object: T| {
            let name = object.name();
            missing.remove(&name);
            self.names.insert(name);
            (self.report)(Change::Put(object));
        });
        let listed = listed.await;
        match listed {
            Ok(_) => {
                for name in missing {
                    self.names.remove(&name);
                    (self.report)(Change::Gone(name));
                }
                (self.report)(Change::Settled);
            }
            Err(Failure::Refused) => (self.report)(Change::Refused),
            Err(Failure::Transient) => {}
        }
        listed
    }

    async fn watch<T: Object>(&mut self, version: &mut String) -> Result<(), Failure>
    where
        F: FnMut(Change<T>),
    {
        let mut lines = pin!(self.api.watch(&self.scope, version, WATCH_SECONDS).await?.lines());
        while let Some(line) = lines.try_next().await.map_err(|_| Failure::Transient)? {
            let change = match serde_json::from_str::<Event<T>>(&line) {
                Ok(Event::Added(object) | Event::Modified(object)) => {
                    version.clone_from(&object.metadata().resource_version);
                    self.names.insert(object.name());
                    Change::Put(object)
                }
                Ok(Event::Deleted(object)) => {
                    version.clone_from(&object.metadata().resource_version);
                    self.names.remove(&object.name());
                    Change::Gone(object.name())
                }
                Ok(Event::Bookmark(mark)) => {
                    version.clone_from(&mark.metadata().resource_version);
                    continue;
                }
                Ok(Event::Error(_)) | Err(_) => return Err(Failure::Transient),
            };
            (self.report)(change);
            (self.report)(Change::Settled);
        }
        Ok(())
    }
}
