//! Lists objects, and sorts the API server's errors into those that are worth a retry and those that are not.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures_util::TryStreamExt;
use kube::runtime::watcher::{Error, Event};
use tokio::sync::Semaphore;
use tracer_model::bounded_map::BoundedMap;
use tracer_objects::wire::Object;

use super::{
    config::root_cause,
    kind::{ApiKind, Topic},
    scope::{ListScope, WatcherStream},
    throttle::RequestLimiter,
};
use crate::util::lock;

/// Each watch is an HTTP/1 connection. Those of `Priority::High` are not counted.
const SPARE_WATCHES: usize = 64;
/// Just under the polling interval, so that a poll asks the server again.
const REFUSAL_TTL: Duration = Duration::from_secs(55);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RequestFailure {
    /// 401, 403 or 404: asking again soon will not help.
    Refused,
    /// The server has a policy kind's API group, and not that kind.
    NoSuchKind,
    Transient,
}

/// What RBAC grants a list on: a kind, in one namespace or in all.
type RbacScope = (ApiKind, Option<String>);

pub(crate) struct Api {
    client: kube::Client,
    throttle: Arc<RequestLimiter>,
    refused_at: Mutex<BoundedMap<RbacScope, Instant, 1024>>,
    pub(super) spare_watches: Semaphore,
}

impl Api {
    pub(super) fn new(throttle: RequestLimiter, default_namespace: String) -> Self {
        let throttle = Arc::new(throttle);
        let layer = Arc::clone(&throttle);
        let service = tower::service_fn(move |request| {
            let layer = Arc::clone(&layer);
            async move { layer.send(request).await }
        });
        let client = kube::Client::new(service, default_namespace);
        let spare_watches = Semaphore::new(SPARE_WATCHES);
        Self { client, throttle, refused_at: Mutex::default(), spare_watches }
    }

    pub(super) fn default_namespace(&self) -> &str {
        self.client.default_namespace()
    }

    /// Whether a list of the kind across the cluster has been refused, so that a search has not seen all.
    pub(super) fn is_refused(&self, kind: ApiKind) -> bool {
        lock(&self.refused_at).contains(&(kind, None))
    }

    /// Each as `group/version`. `None` if the server did not say.
    pub(super) async fn group_versions(&self) -> Option<Vec<String>> {
        let groups = self.client.list_api_groups().await.ok()?.groups;
        Some(groups.into_iter().flat_map(|it| it.versions).map(|it| it.group_version).collect())
    }

    /// Passes each object in `scope` to `each`, a page at a time. The watcher that it returns opens its watch only if
    /// it is polled.
    pub(super) async fn list<K: Object>(
        &self,
        scope: &ListScope,
        each: &mut (dyn FnMut(K) + Send),
    ) -> Result<WatcherStream<K>, RequestFailure> {
        let key = (scope.kind, scope.namespace.clone());
        if lock(&self.refused_at).peek(&key).is_some_and(|at| at.elapsed() < REFUSAL_TTL) {
            return Err(RequestFailure::Refused);
        }
        let mut watcher = scope.watcher(self.client.clone());
        loop {
            match watcher.try_next().await.map_err(|error| self.report(scope, error)) {
                Ok(Some(Event::Init)) => {}
                Ok(Some(Event::InitApply(object))) => each(object.object),
                Ok(_) => return Ok(watcher),
                Err(RequestFailure::Refused) => {
                    lock(&self.refused_at).insert(key, Instant::now());
                    return Err(RequestFailure::Refused);
                }
                Err(other) => return Err(other),
            }
        }
    }

    /// Like `list`, but falls back to the context's namespace if a cluster-wide list is refused.
    pub(super) async fn search<K: Object>(
        &self,
        scope: &ListScope,
        each: &mut (dyn FnMut(K) + Send),
    ) -> Result<(), RequestFailure> {
        match self.list(scope, each).await.map(drop) {
            Err(RequestFailure::Refused) if scope.namespace.is_none() => {
                let narrower = scope.clone().within(Some(self.default_namespace()));
                self.list(&narrower, each).await.map(drop)
            }
            outcome => outcome,
        }
    }

    /// Tells the user of a request that failed. A watch that breaks off is routine, and is not told.
    pub(super) fn report(&self, scope: &ListScope, error: Error) -> RequestFailure {
        let (verb, error) = match error {
            Error::InitialListFailed(error) => ("list", error),
            Error::WatchStartFailed(error) => ("watch", error),
            _ => return RequestFailure::Transient,
        };
        let code = if let kube::Error::Api(status) = &error { Some(status.code) } else { None };
        match code {
            Some(404) if scope.kind.topic == Topic::Policies => return RequestFailure::NoSuchKind,
            Some(403) if scope.kind.topic == Topic::Policies => {
                let ApiKind { plural, group, .. } = scope.kind;
                let resource = format!("{plural}.{group}");
                let problem = format!(
                    "forbids this user to {verb} {} (403), so network policies may go unchecked; grant list \
                     and watch on it, as viptrace's own ClusterRole does",
                    resource.trim_end_matches('.')
                );
                self.throttle.notice_on(Topic::Policies, &problem);
            }
            Some(401) => self.throttle.notice(
                "refuses the credentials (401), so names come from this node only; renew them, or \
                 give another --kubeconfig",
            ),
            Some(403) => self.throttle.notice(&format!(
                "forbids this user to {verb} {} (403), so some names may be missing, and the node is not held against those objects; grant list \
                 and watch on pods, services, nodes and endpointslices",
                scope.kind.plural
            )),
            // 410 Gone: a resourceVersion or a continue token has expired, and a new list puts that right.
            Some(410) => {}
            _ => self.throttle.notice(&format!(
                "is not answering ({}); what is known is kept, and names come from this node \
                 until it is back",
                code.map_or_else(|| root_cause(&error), |code| format!("status {code}"))
            )),
        }
        if matches!(code, Some(401 | 403 | 404)) {
            RequestFailure::Refused
        } else {
            RequestFailure::Transient
        }
    }
}
