//! Writes Kubernetes Events, which `kubectl describe` shows beside the object that they are about.
//!
//! They are written by a thread of its own, from a short queue. While the API server is slow or down the queue
//! fills, and further Events are counted and dropped.

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    thread,
    time::Duration,
};

use serde_json::{Value, json};
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};
use tracer_model::{
    cluster::ObjectName,
    time::{ClockOffset, Time},
};

use crate::api::{self, ClientError, RequestRate, root_cause};

const QUEUED: usize = 32;
/// One every ten seconds, after a burst of twenty.
const RATE: RequestRate = RequestRate::new(Duration::from_secs(10), 20);
const REQUEST_LIMIT: Duration = Duration::from_secs(15);
/// The waits before an Event is tried again.
const RETRIES: [Duration; 3] =
    [Duration::from_secs(2), Duration::from_secs(10), Duration::from_secs(30)];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum InvolvedObject {
    Service(ObjectName),
    Pod(ObjectName),
    Node,
}

#[derive(Clone, Debug)]
pub struct Event {
    pub about: InvolvedObject,
    pub is_warning: bool,
    /// One word in UpperCamelCase.
    pub reason: String,
    pub message: String,
    pub count: u64,
    pub first_seen: Time,
    pub last_seen: Time,
}

pub struct EventRecorder {
    queue: mpsc::Sender<Event>,
    clock_offset: ClockOffset,
    dropped: Arc<AtomicU64>,
}

impl EventRecorder {
    /// Fails if no API server is configured. It makes no connection yet.
    pub fn start(
        kubeconfig: Option<PathBuf>,
        context: Option<String>,
        node: String,
        notify: impl Fn(String) + Send + 'static,
    ) -> Result<Self, ClientError> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|error| ClientError::Setup(error.to_string()))?;
        let config = runtime.block_on(api::load(kubeconfig.as_deref(), context.as_deref()))?;
        let (queue, queued) = mpsc::channel(QUEUED);
        let dropped = Arc::<AtomicU64>::default();
        let writer = EventWriter { config, client: None, node, dropped: dropped.clone() };
        thread::spawn(move || runtime.block_on(writer.run(queued, notify)));
        Ok(Self { queue, clock_offset: ClockOffset::default(), dropped })
    }

    /// An Event is given with a trace's times, and written with the wall clock's.
    pub fn set_clock_offset(&mut self, offset: ClockOffset) {
        self.clock_offset = offset;
    }

    /// It never waits.
    pub fn write(&self, event: Event) {
        let [first_seen, last_seen] =
            [event.first_seen, event.last_seen].map(|time| self.clock_offset.to_wall(time));
        if self.queue.try_send(Event { first_seen, last_seen, ..event }).is_err() {
            self.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }

    pub fn dropped(&self) -> u64 {
        self.dropped.load(Ordering::Relaxed)
    }
}

struct EventWriter {
    config: kube::Config,
    client: Option<kube::Client>,
    node: String,
    dropped: Arc<AtomicU64>,
}

struct WriteFailure {
    cause: String,
    /// Trying again will not help.
    is_final: bool,
}

impl From<kube::Error> for WriteFailure {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => {
                Self { is_final: matches!(status.code, 400..429), cause: status.message }
            }
            other => Self { cause: root_cause(&other), is_final: false },
        }
    }
}

impl From<http::Error> for WriteFailure {
    fn from(error: http::Error) -> Self {
        Self { cause: error.to_string(), is_final: true }
    }
}

impl EventWriter {
    async fn run(mut self, mut queued: mpsc::Receiver<Event>, notify: impl Fn(String)) {
        let (mut rate, mut has_complained) = (RATE, false);
        while let Some(event) = queued.recv().await {
            sleep(rate.take()).await;
            let mut retries = RETRIES.into_iter();
            loop {
                let silence =
                    || Err(WriteFailure { cause: "no answer".to_owned(), is_final: false });
                let outcome = timeout(REQUEST_LIMIT, self.create(&event)).await;
                let Err(failure) = outcome.unwrap_or_else(|_| silence()) else {
                    has_complained = false;
                    break;
                };
                if !std::mem::replace(&mut has_complained, true) {
                    notify(format!(
                        "Cannot write Events: {}. Check the API server, and that this user may create events.",
                        failure.cause
                    ));
                }
                match retries.next() {
                    Some(wait) if !failure.is_final => sleep(wait).await,
                    _ => {
                        self.dropped.fetch_add(1, Ordering::Relaxed);
                        break;
                    }
                }
            }
        }
    }

    async fn create(&mut self, event: &Event) -> Result<(), WriteFailure> {
        let client = match &self.client {
            Some(client) => client.clone(),
            None => {
                let client = api::connect_with(self.config.clone()).await;
                let client =
                    client.map_err(|it| WriteFailure { cause: it.to_string(), is_final: false })?;
                self.client.insert(client).clone()
            }
        };
        let object = match &event.about {
            InvolvedObject::Service(name) => find(&client, "Service", "services", name).await?,
            InvolvedObject::Pod(name) => find(&client, "Pod", "pods", name).await?,
            InvolvedObject::Node => None,
        };
        // A kubelet gives a node's name as its `uid` too, which is what `kubectl describe` looks for.
        let node =
            || json!({"apiVersion": "v1", "kind": "Node", "name": self.node, "uid": self.node});
        let object = object.unwrap_or_else(node);
        let namespace = object["namespace"].as_str().unwrap_or("default");
        let second = |time: Time| format!("{:.0}", time.timestamp());
        let body = json!({
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"generateName": "viptrace-", "namespace": namespace},
            "involvedObject": object,
            "type": if event.is_warning { "Warning" } else { "Normal" },
            "reason": event.reason,
            "message": event.message,
            "count": event.count.clamp(1, i32::MAX as u64),
            "firstTimestamp": second(event.first_seen),
            "lastTimestamp": second(event.last_seen),
            "source": {"component": "viptrace", "host": self.node},
            "reportingComponent": "viptrace",
            "reportingInstance": self.node,
        });
        let request = http::Request::post(format!("/api/v1/namespaces/{namespace}/events"))
            .header(http::header::CONTENT_TYPE, "application/json")
            .body(body.to_string().into_bytes())?;
        client.request_text(request).await?;
        Ok(())
    }
}

/// A reference to the object, or `None` if there is none by that name. A name may come from a rule's comment.
/// It uses `list` and not `get`, since RBAC must grant viptrace that verb anyway.
async fn find(
    client: &kube::Client,
    kind: &str,
    resource: &str,
    object: &ObjectName,
) -> Result<Option<Value>, WriteFailure> {
    let ObjectName { namespace, name } = object;
    if !object.is_valid() {
        return Ok(None);
    }
    let path =
        format!("/api/v1/namespaces/{namespace}/{resource}?fieldSelector=metadata.name%3D{name}");
    let list: Value = client.request(http::Request::get(path).body(Vec::new())?).await?;
    let uid = list["items"][0]["metadata"]["uid"].as_str();
    Ok(uid.map(|uid| json!({"apiVersion": "v1", "kind": kind, "namespace": namespace, "name": name, "uid": uid})))
}
