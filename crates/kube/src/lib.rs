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
mod policy_store;
mod resolve;
mod settle;
mod shared;
mod slice_index;
mod state;
mod subscriptions;
mod util;

use std::{
    collections::HashSet,
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use api::ApiCell;
pub use api::{ClientError, client};
pub use events::{Event, EventRecorder, InvolvedObject};
use futures_util::future::BoxFuture;
pub use options::ClusterOptions;
use shared::SharedState;
use state::ClusterState;
pub use state::Update;
use subscriptions::{ListState, ObjectKey};
use tokio::{
    sync::{Notify, mpsc, watch},
    task::JoinSet,
};
use tracer_intent::dns::{ServiceQuery, cluster_dns_names};
use tracer_model::bounded_map::BoundedMap;
use tracer_model::cluster::{
    ClusterFact, Directory, Group, Members, ObjectName, Origin, ResolvedTargets, Service, Target,
    Unresolved,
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

    /// Waits until every source has been read once, and the API server has answered all that it has been asked and all that
    /// followed from that. A server that is down is not waited for long.
    pub fn settle(&self) -> BoxFuture<'_, ()> {
        Box::pin(settle::settle(&self.shared, &self.api))
    }

    /// Whether an API server is configured. It is known once [`Self::settle`] has returned.
    pub fn has_api(&self) -> bool {
        self.api.get().is_some()
    }

    /// Whether it has answered a list, if only with a refusal.
    pub fn is_answering(&self) -> bool {
        self.shared.progress.borrow().nodes_listed
    }

    /// Has the service with this NodePort followed. Call it once the Nodes are known.
    pub fn follow_node_port(&self, port: u16) {
        let any_node =
            self.shared.state().directory.nodes().find_map(|it| it.addresses.first().copied());
        any_node.into_iter().for_each(|it| {
            [TCP, UDP].into_iter().for_each(|proto| self.fetch_about((it, port).into(), proto))
        });
    }

    /// Reads all the pods and policies of a namespace, once.
    pub async fn fetch_namespace(&self, namespace: &str) {
        let Some(api) = self.api.get() else { return };
        self.shared.state().want_policies(Some(namespace));
        api::pods_of(api, namespace, None, &mut |pod| {
            self.shared.state().apply(ClusterFact::Pod(pod))
        })
        .await;
    }

    /// Keeps the pods of a node current, and reports those of its proxy and its CNI's agent.
    pub fn follow_pods_on(&self, node: &str) {
        self.shared.state().subscriptions.follow_target(ObjectKey::PodsOn(node.to_owned()));
    }

    /// Reports a service from now on, as the API server has it.
    pub fn follow_service(&self, name: &ObjectName) {
        self.shared.state().fetching(|state| state.follow(&ObjectKey::Service(name.clone())));
    }

    /// Reports the cluster's DNS service, under whichever of its usual names it has.
    pub fn follow_cluster_dns(&self) {
        let mut state = self.shared.state();
        let (known, unknown): (Vec<_>, Vec<_>) =
            cluster_dns_names().into_iter().partition(|it| state.directory.service(it).is_some());
        match known.into_iter().next() {
            Some(name) => state.follow(&ObjectKey::Service(name)),
            None if state.rules_name_services => {}
            None => unknown
                .into_iter()
                .for_each(|it| state.fetching(|state| state.follow(&ObjectKey::Service(it)))),
        }
    }

    /// Reports the service that a DNS name which was not found may have meant.
    pub fn follow_service_like(&self, query: ServiceQuery) {
        self.shared.state().ask_name(query);
    }

    /// From now on, [`Self::each_declared_service`] covers the whole cluster.
    pub fn index_all_services(&self) {
        let subscriptions = &mut self.shared.state().subscriptions;
        subscriptions.want_service_index();
        subscriptions.want_slice_index();
    }

    /// Passes on each service whose watch is open, with its endpoints. One that is only polled may be older than the node's
    /// rules. Returns whether those were all of the cluster's.
    pub fn each_declared_service(&self, each: &mut dyn FnMut(&Service)) -> bool {
        let state = self.shared.state();
        let subscriptions = &state.subscriptions;
        if [subscriptions.service_index, subscriptions.slice_index] == [Some(ListState::Watched); 2]
        {
            state.service_index.services().for_each(|it| each(&state.slice_index.complete(it)));
            return true;
        }
        for key in subscriptions.watched().collect::<HashSet<_>>() {
            if let (ObjectKey::Service(name), Some(ListState::Watched)) =
                (key, subscriptions.state(key))
            {
                state.directory.declared_service(name).into_iter().for_each(&mut *each);
            }
        }
        false
    }

    /// Each service as it was last [offered](Self::offer_services).
    pub fn each_service_in_rules(&self, each: &mut dyn FnMut(&Service)) {
        let directory = &self.shared.state().directory;
        let versions = directory.services().flat_map(|it| directory.service_versions(&it.name));
        versions.filter(|it| it.origin == Origin::Rules).for_each(each);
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
    drop(state);
    shared.progress.send_modify(|progress| progress.targets_asked = true);
}
