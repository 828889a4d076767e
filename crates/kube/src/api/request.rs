//! Requests to the API server: paced, bounded in time, and with one notice for all that goes wrong.

use std::{collections::HashMap, pin::pin, sync::Mutex, time::Duration};

use futures_util::AsyncBufRead;
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep_until, timeout},
};

use super::{
    config::root_cause,
    scope::{Resource, Scope},
    wire::{List, Object},
};
use crate::lock;

/// Fifty requests a second, as a kubelet allows itself, after a burst of fifty.
const INTERVAL: Duration = Duration::from_millis(20);
const BURST: Duration = Duration::from_secs(1);
const CONCURRENT_LISTS: usize = 4;
/// Each watch is a connection. Targets and whole resources are watched beyond this number.
const WATCHES: usize = 64;
const SLOW: Duration = Duration::from_secs(5);
const GIVE_UP: Duration = Duration::from_secs(25);
const REFUSAL_TTL: Duration = Duration::from_secs(55);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Failure {
    /// Asking again soon will not help.
    Refused,
    Transient,
}

type Notifier = Box<dyn FnOnce(String) + Send>;

pub(crate) struct Api {
    client: kube::Client,
    server: String,
    notifier: Mutex<Option<Notifier>>,
    next_turn: Mutex<Instant>,
    lists: Semaphore,
    refusals: Mutex<HashMap<(Resource, Option<String>), Instant>>,
    pub(super) watches: Semaphore,
}

impl Api {
    pub(super) fn new(client: kube::Client, server: String, notifier: Notifier) -> Self {
        Self {
            client,
            server,
            notifier: Mutex::new(Some(notifier)),
            next_turn: Mutex::new(Instant::now()),
            lists: Semaphore::new(CONCURRENT_LISTS),
            refusals: Mutex::default(),
            watches: Semaphore::new(WATCHES),
        }
    }

    /// Passes each object in `scope` to `each`, a page at a time. Returns where to watch from.
    pub(super) async fn list<T: Object>(
        &self,
        scope: &Scope,
        mut each: impl FnMut(T),
    ) -> Result<String, Failure> {
        let key = (scope.resource, scope.namespace.clone());
        if lock(&self.refusals).get(&key).is_some_and(|at| at.elapsed() < REFUSAL_TTL) {
            return Err(Failure::Refused);
        }
        let mut page = None;
        loop {
            let request = scope.list(page).map_err(|_| Failure::Refused)?;
            let _permit = self.lists.acquire().await;
            let answer = self.call(scope, "list", self.client.request::<List<T>>(request)).await;
            if matches!(answer, Err(Failure::Refused)) {
                lock(&self.refusals).insert(key.clone(), Instant::now());
            }
            let List { metadata, items } = answer?;
            items.into_iter().for_each(&mut each);
            if metadata.next_page.is_empty() {
                return Ok(metadata.resource_version);
            }
            page = Some(metadata.next_page);
        }
    }

    /// Like `list`, but makes do with the context's namespace where the whole cluster is refused.
    pub(super) async fn search<T: Object>(
        &self,
        scope: &Scope,
        mut each: impl FnMut(T),
    ) -> Result<(), Failure> {
        match self.list(scope, &mut each).await {
            Err(Failure::Refused) if scope.namespace.is_none() => {
                let narrower = scope.clone().within(Some(self.client.default_namespace()));
                self.list(&narrower, each).await.map(drop)
            }
            answer => answer.map(drop),
        }
    }

    /// A stream of events, one to a line.
    pub(super) async fn watch(
        &self,
        scope: &Scope,
        version: &str,
        seconds: u32,
    ) -> Result<impl AsyncBufRead + use<>, Failure> {
        let request = scope.watch(version, seconds).map_err(|_| Failure::Refused)?;
        self.call(scope, "watch", self.client.request_stream(request)).await
    }

    async fn call<T>(
        &self,
        scope: &Scope,
        verb: &str,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, Failure> {
        self.take_turn().await;
        let mut request = pin!(request);
        let answer = match timeout(SLOW, &mut request).await {
            Ok(answer) => answer,
            Err(_) => {
                self.notice("is slow to answer; names come from this node until it does");
                timeout(GIVE_UP, request).await.map_err(|_| Failure::Transient)?
            }
        };
        answer.map_err(|error| self.report(scope, verb, &error))
    }

    async fn take_turn(&self) {
        let now = Instant::now();
        let turn = {
            let mut next = lock(&self.next_turn);
            *next = (*next).max(now) + INTERVAL;
            *next
        };
        if turn > now + BURST {
            sleep_until(turn - BURST).await;
        }
    }

    fn report(&self, scope: &Scope, verb: &str, error: &kube::Error) -> Failure {
        let code = match error {
            kube::Error::Api(status) => Some(status.code),
            _ => None,
        };
        match code {
            Some(401) => self.notice(
                "refuses the credentials (401), so names come from this node only; renew them, or \
                 give another --kubeconfig",
            ),
            Some(403) => self.notice(&format!(
                "forbids this user to {verb} {} (403), so some names may be missing; grant list \
                 and watch on pods, services, nodes and endpointslices",
                scope.resource.plural()
            )),
            // A version or a page that has expired: listing again puts it right.
            Some(410) => {}
            _ => self.notice(&format!(
                "is not answering ({}); what is known is kept, and names come from this node \
                 until it is back",
                code.map_or_else(|| root_cause(error), |code| format!("status {code}"))
            )),
        }
        if matches!(code, Some(401 | 403 | 404)) { Failure::Refused } else { Failure::Transient }
    }

    fn notice(&self, problem: &str) {
        let notifier = lock(&self.notifier).take();
        if let Some(notify) = notifier {
            notify(format!("the API server at {} {problem}", self.server));
        }
    }
}
