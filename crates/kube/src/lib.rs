//! Gathers the names of pods, services and nodes from the CNI result cache, the container runtime and the API server.
//!
//! Each source runs as a task and writes into one [`ClusterState`]. The tracer only ever takes that
//! state's lock, which nobody holds across I/O, so no source can delay it.
//!
//! The crate is internal to viptrace, and its Rust interface may change at any time.

mod api;
mod events;
mod local;
mod options;
mod resolve;
mod shared;
mod state;
mod subscriptions;
mod util;

use std::{
    collections::HashSet,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use api::ApiCell;
pub use api::{ClientError, client};
pub use events::{Event, EventRecorder, InvolvedObject};
use futures_util::future::BoxFuture;
pub use options::ClusterOptions;
use shared::SharedState;
use state::ClusterState;
pub use state::Update;
use tokio::{
    sync::{Notify, mpsc, watch},
    task::JoinSet,
    time::timeout,
};
use tracer_model::bounded_map::BoundedMap;
use tracer_model::cluster::{
    ClusterFact, Directory, Group, Members, Origin, ResolvedTargets, Service, Target, Unresolved,
};
use util::lock;

const TCP: u8 = 6;
const UDP: u8 = 17;

/// A handle on the sources. They stop when the last clone is dropped.
#[derive(Clone)]
pub struct Cluster {
    shared: Arc<SharedState>,
    api: ApiCell,
    /// The ids for which the runtime has been asked again. Each is worth one such request.
    unlisted_containers: Arc<Mutex<BoundedMap<String, (), 1024>>>,
    _tasks: Arc<JoinSet<()>>,
}

impl Cluster {
    /// Starts the sources on the current tokio runtime, and returns at once.
    ///
    /// `updates` is called in order from one of the runtime's tasks. It may call this handle.
    pub fn start(
        options: ClusterOptions,
        updates: impl Fn(Update) + Send + Sync + 'static,
    ) -> Self {
        Self::spawn(options, Box::new(updates))
    }

    /// Not generic, so that the client's futures are compiled once, here, and not in each calling crate.
    fn spawn(options: ClusterOptions, updates: Box<dyn Fn(Update) + Send + Sync>) -> Self {
        let (outbox, mut inbox) = mpsc::unbounded_channel();
        let mut state = ClusterState::new(outbox);
        state.subscriptions.may_fetch = !options.fetches_on_request_only;
        state.keeps_labels = options
            .targets
            .iter()
            .any(|it| matches!(it, Target::Group(Group { members: Members::Labelled(_), .. })));
        let shared = Arc::new(SharedState {
            targets: options.targets.iter().filter(|it| it.is_name()).cloned().collect(),
            state: Mutex::new(state),
            progress: watch::Sender::default(),
            links_changed: Notify::new(),
            containers: Mutex::default(),
        });
        let mut tasks = JoinSet::new();
        tasks.spawn(async move {
            while let Some(update) = inbox.recv().await {
                updates(update);
            }
        });
        tasks.spawn(prefetch_targets(Arc::clone(&shared), options.targets.clone()));
        if options.api_only {
            shared.progress.send_modify(|progress| progress.pods_read = true);
        } else {
            tasks.spawn(local::run(Arc::clone(&shared), options.clone()));
        }
        let api = ApiCell::default();
        tasks.spawn(api::run(Arc::clone(&shared), Arc::clone(&api), options));
        Self { shared, api, unlisted_containers: Arc::default(), _tasks: Arc::new(tasks) }
    }

    /// Replaces the services known from kube-proxy's rules. Call it even with none, since `resolve` waits for it.
    pub fn offer_services(&self, services: impl IntoIterator<Item = Service>) {
        let mut gone: HashSet<_> =
            self.shared.state().directory.services().map(|it| it.name.clone()).collect();
        let mut any = false;
        for service in services {
            gone.remove(&service.name);
            any = true;
            let service = Service { origin: Origin::Rules, ..service };
            self.shared.state().apply(ClusterFact::Service(service));
        }
        self.shared.apply(gone.into_iter().map(|it| ClusterFact::ServiceGone(it, Origin::Rules)));
        self.shared.state().rules_name_services = any;
        self.shared.progress.send_modify(|progress| progress.rules_offered = true);
    }

    /// What the name targets select now. From then on, changes arrive as [`Update::ResolvedTargets`].
    pub fn resolve(&self) -> BoxFuture<'_, Result<ResolvedTargets, Unresolved>> {
        // Boxed for the same reason as in `spawn`.
        Box::pin(resolve::resolve(&self.shared, &self.api))
    }

    /// Waits until every source has been read once, and the API server has said whose the addresses among `targets` are. Many are
    /// nobody's, and a server may be down, so neither is waited for long.
    pub async fn settle(&self, targets: &[Target]) {
        const SOURCES_LIMIT: Duration = Duration::from_secs(5);
        const LOOKUP_LIMIT: Duration = Duration::from_secs(1);
        let has_api = || self.api.get().is_some();
        let read = self
            .shared
            .wait_until(|it| it.pods_read && it.api_searched && (it.nodes_listed || !has_api()));
        if timeout(SOURCES_LIMIT, read).await.is_err() || !has_api() {
            return;
        }
        let is_owned = |target: &Target| {
            let Target::Address(address, port) = *target else { return true };
            let address = &SocketAddr::new(address, port.unwrap_or(0));
            let directory = &self.shared.state().directory;
            directory.pod_at(address.ip()).is_some()
                || directory.node_at(address.ip()).is_some()
                || [TCP, UDP]
                    .into_iter()
                    .any(|proto| directory.service_at(*address, proto).is_some())
        };
        let _ =
            timeout(LOOKUP_LIMIT, self.shared.wait_until(|_| targets.iter().all(is_owned))).await;
    }

    /// What is known now about an address. What is learnt later arrives as [`Update::Fact`].
    pub fn facts_about(&self, address: SocketAddr, proto: u8) -> Vec<ClusterFact> {
        self.shared.state().ask(address, proto)
    }

    /// Looks an address up on the API server, even with [`ClusterOptions::fetches_on_request_only`].
    pub fn fetch_about(&self, address: SocketAddr, proto: u8) {
        let mut state = self.shared.state();
        let facts = state.fetching(|state| state.ask(address, proto));
        state.send_facts(facts);
    }

    /// Whether nothing can name services: no API server is configured, and no rule names any.
    /// It waits for kube-proxy's rules and the search for the targets, which a server that hangs delays.
    pub async fn lacks_service_names(&self) -> bool {
        self.shared.wait_until(|progress| progress.rules_offered && progress.api_searched).await;
        self.api.get().is_none() && !self.shared.state().rules_name_services
    }

    /// A copy of all that is known now.
    pub fn directory(&self) -> Directory {
        self.shared.state().directory.clone()
    }

    /// Says that a veth came or went, so that the node's pods are read again soon.
    pub fn links_changed(&self) {
        self.shared.links_changed.notify_one();
    }

    /// The name that the container runtime has for this id. An unknown id has the containers listed again.
    pub fn container_name(&self, id: &str) -> Option<String> {
        let name = lock(&self.shared.containers).get(id).cloned();
        if name.is_none() && lock(&self.unlisted_containers).put(id.to_owned(), ()).is_none() {
            self.shared.links_changed.notify_one();
        }
        name
    }
}

/// Looks up the targets that are addresses, so that their first packets and findings have names.
async fn prefetch_targets(shared: Arc<SharedState>, targets: Vec<Target>) {
    // What the node can answer need not be searched for on the API server.
    shared.wait_until(|progress| progress.rules_offered && progress.pods_read).await;
    let mut state = shared.state();
    for target in targets {
        let Target::Address(address, port) = target else { continue };
        for proto in [TCP, UDP] {
            let facts = state.fetching(|it| it.ask((address, port.unwrap_or(0)).into(), proto));
            state.send_facts(facts);
        }
    }
}
