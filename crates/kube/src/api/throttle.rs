//! Limits the rate, concurrency and duration of requests to the API server.
//!
//! kube's watcher makes its requests out of its caller's sight, so the limits are a layer under its client.

use std::{collections::HashSet, pin::pin, sync::Mutex, time::Duration};

use http::{Request, Response, Uri};
use kube::client::Body;
use tokio::{
    sync::{Semaphore, mpsc::UnboundedSender},
    time::{Instant, sleep, timeout},
};
use tower::BoxError;
use tracer_model::bounded_map::BoundedMap;

use super::kind::Topic;
use crate::{state::Update, util::lock};

/// Fifty requests a second, as a kubelet allows itself, after a burst of fifty.
const RATE: RequestRate = RequestRate::new(Duration::from_millis(20), 50);
const CONCURRENT_LISTS: usize = 4;
/// The watcher reopens a watch as soon as it ends, and a proxy may end every watch at once.
const REWATCH_INTERVAL: Duration = Duration::from_secs(1);
const NOTICE_AFTER: Duration = Duration::from_secs(5);
const TIMEOUT_AFTER_NOTICE: Duration = Duration::from_secs(25);

/// A token bucket.
pub(crate) struct RequestRate {
    interval: Duration,
    burst: u32,
    full_at: Option<Instant>,
}

impl RequestRate {
    pub(crate) const fn new(interval: Duration, burst: u32) -> Self {
        Self { interval, burst, full_at: None }
    }

    /// Reserves a token, and returns how long to wait for it.
    pub(crate) fn take(&mut self) -> Duration {
        let now = Instant::now();
        let full_at = self.full_at.insert(self.full_at.unwrap_or(now).max(now) + self.interval);
        (*full_at - now).saturating_sub(self.interval * self.burst)
    }
}

pub(super) struct RequestLimiter {
    client: kube::Client,
    server: String,
    notices: UnboundedSender<Update>,
    /// So that a server in trouble costs the user one line for each.
    told: Mutex<HashSet<Topic>>,
    rate: Mutex<RequestRate>,
    lists: Semaphore,
    watch_rates: Mutex<BoundedMap<String, RequestRate, 128>>,
}

impl RequestLimiter {
    pub(super) fn new(client: kube::Client, server: String, to: UnboundedSender<Update>) -> Self {
        let (lists, (told, watch_rates)) = (Semaphore::new(CONCURRENT_LISTS), Default::default());
        Self { client, server, notices: to, told, lists, rate: RATE.into(), watch_rates }
    }

    pub(super) async fn send(&self, request: Request<Body>) -> Result<Response<Body>, BoxError> {
        // kube tags each request with its verb.
        let is_watch = request.extensions().get() == Some(&"watch");
        let _permit = if is_watch {
            let new = || RequestRate::new(REWATCH_INTERVAL, 1);
            let wait = lock(&self.watch_rates).get_or_insert_mut(scope(request.uri()), new).take();
            sleep(wait).await;
            None
        } else {
            Some(self.lists.acquire().await?)
        };
        let wait = lock(&self.rate).take();
        sleep(wait).await;
        let mut response = pin!(async {
            let (head, body) = self.client.send(request).await?.into_parts();
            // A list's page is read here, so that the permit and the time-out cover it.
            let body = if is_watch { body } else { body.collect_bytes().await?.into() };
            Ok(Response::from_parts(head, body))
        });
        if let Ok(response) = timeout(NOTICE_AFTER, &mut response).await {
            return response;
        }
        self.notice("is slow to answer; names come from this node until it does");
        timeout(TIMEOUT_AFTER_NOTICE, response).await?
    }

    pub(super) fn notice(&self, problem: &str) {
        self.notice_on(Topic::Names, problem);
    }

    pub(super) fn notice_on(&self, topic: Topic, problem: &str) {
        if lock(&self.told).insert(topic) {
            let line = format!("the API server at {} {problem}", self.server);
            // The receiver is dropped only when the sources stop.
            let _ = self.notices.send(Update::Notice(line));
        }
    }
}

/// What a watch is of: its URI without the resourceVersion, which moves on with every event and bookmark.
fn scope(uri: &Uri) -> String {
    let parameters = uri.query().unwrap_or_default().split('&');
    parameters.filter(|it| !it.starts_with("resourceVersion=")).chain([uri.path()]).collect()
}
