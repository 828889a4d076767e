//! Gathers Kubernetes' names from the CNI's cache, the container runtime and the API server.
//!
//! Each source runs as a task and writes into one [`State`]. The tracer only ever takes that
//! state's lock, which nobody holds across I/O, so no source can delay it.
//!
//! The crate is internal to viptrace, and its Rust interface may change at any time.

mod api;
mod events;
mod interest;
mod local;
mod resolve;
mod state;

use std::collections::HashMap;
use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

pub use api::{ClientError, client};
pub use events::{About, Event, Events};
use resolve::Progress;
use state::State;
use tokio::{
    sync::{Notify, mpsc, watch},
    task::JoinSet,
};
use tracer_model::cluster::{
    ClusterFact, Directory, Group, Members, Origin, ResolvedTargets, Service, Target, Unresolved,
};

const TCP: u8 = 6;
const UDP: u8 = 17;

/// Where to look, and for what. The default is the usual places and no target.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    /// Leaves the API server alone even where there is a kubeconfig.
    pub node_only: bool,
    /// Leaves this machine's own pods alone, where it is not the node that is traced.
    pub api_only: bool,
    /// Asks the API server only about the targets and through [`Cluster::fetch_about`]. A program that runs on
    /// every node for weeks must not look up all that it sees.
    pub is_frugal: bool,
    /// The names among these are resolved and followed.
    pub targets: Vec<Target>,
    /// This node's name in the cluster, given to the pods that the node itself reports.
    pub node_name: Option<String>,
    /// Overrides `VIPTRACE_CNI_CACHE` and `/var/lib/cni/results`.
    pub cni_cache: Option<PathBuf>,
    /// Overrides `CONTAINER_RUNTIME_ENDPOINT` and the runtimes' usual sockets.
    pub cri_socket: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Update {
    Fact(ClusterFact),
    /// What all name targets now stand for, after [`Cluster::resolve`] has given the first.
    /// One that has no address stands for nothing.
    ResolvedTargets(ResolvedTargets),
    /// One line for the user, at most once for each source.
    Notice(String),
}

/// A handle on the sources. They stop when the last clone is dropped.
#[derive(Clone)]
pub struct Cluster {
    shared: Arc<Shared>,
    _tasks: Arc<JoinSet<()>>,
}

impl Cluster {
    /// Starts the sources on the current tokio runtime, and returns at once.
    ///
    /// `updates` is called in order from one of the runtime's tasks. It may call this handle.
    pub fn start(options: Options, updates: impl Fn(Update) + Send + Sync + 'static) -> Self {
        let (outbox, mut inbox) = mpsc::unbounded_channel();
        let mut state = State::new(outbox);
        state.interest.may_fetch = !options.is_frugal;
        state.keeps_labels = options
            .targets
            .iter()
            .any(|it| matches!(it, Target::Group(Group { members: Members::Labelled(_), .. })));
        let shared = Arc::new(Shared {
            targets: options.targets.iter().filter(|it| it.is_name()).cloned().collect(),
            state: Mutex::new(state),
            progress: watch::Sender::default(),
            links_changed: Notify::new(),
            containers: Mutex::default(),
            api: OnceLock::new(),
        });
        let mut tasks = JoinSet::new();
        tasks.spawn(async move {
            while let Some(update) = inbox.recv().await {
                updates(update);
            }
        });
        tasks.spawn(ask_ahead(Arc::clone(&shared), options.targets.clone()));
        if options.api_only {
            shared.progress.send_modify(|progress| progress.pods_read = true);
        } else {
            tasks.spawn(local::run(Arc::clone(&shared), options.clone()));
        }
        tasks.spawn(api::run(Arc::clone(&shared), options));
        Self { shared, _tasks: Arc::new(tasks) }
    }

    /// Replaces the services known from kube-proxy's rules. Call it once even with none.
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
    pub async fn resolve(&self) -> Result<ResolvedTargets, Unresolved> {
        resolve::resolve(&self.shared).await
    }

    /// What is known now about an address. What is learnt later arrives as [`Update::Fact`].
    pub fn facts_about(&self, address: SocketAddr, proto: u8) -> Vec<ClusterFact> {
        self.shared.state().ask(address, proto)
    }

    /// Has the API server asked about an address, even by sources that are frugal.
    pub fn fetch_about(&self, address: SocketAddr, proto: u8) {
        let mut state = self.shared.state();
        for fact in state.fetching(|state| state.ask(address, proto)) {
            state.send(Update::Fact(fact));
        }
    }

    /// Whether nothing can name services: no API server is configured, and no rule names any.
    /// It answers once the sources have had their say, which a server that hangs puts off.
    pub async fn lacks_service_names(&self) -> bool {
        self.shared.wait_until(|progress| progress.rules_offered && progress.api_searched).await;
        self.shared.api.get().is_none() && !self.shared.state().rules_name_services
    }

    /// A copy of all that is known now.
    pub fn directory(&self) -> Directory {
        self.shared.state().directory.clone()
    }

    /// Says that a veth came or went, so that the node's pods are read again soon.
    pub fn links_changed(&self) {
        self.shared.links_changed.notify_one();
    }

    /// The name that the container runtime has for this id. For one that it lacks, it is asked again.
    pub fn container_name(&self, id: &str) -> Option<String> {
        let mut containers = lock(&self.shared.containers);
        if let Some(known) = containers.get(id) {
            return known.clone();
        }
        containers.insert(id.to_owned(), None);
        self.shared.links_changed.notify_one();
        None
    }
}

struct Shared {
    targets: Vec<Target>,
    state: Mutex<State>,
    progress: watch::Sender<Progress>,
    links_changed: Notify,
    /// By their ids. One that has been asked for, and that the runtime did not list, has no name.
    containers: Mutex<HashMap<String, Option<String>>>,
    api: OnceLock<Arc<api::Api>>,
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    async fn wait_until(&self, reached: impl FnMut(&Progress) -> bool) {
        // The sender is `self`'s own, so the channel cannot close.
        let _ = self.progress.subscribe().wait_for(reached).await;
    }

    /// Takes the lock for one fact at a time, so that a large batch holds nobody up.
    fn apply(&self, facts: impl IntoIterator<Item = ClusterFact>) {
        for fact in facts {
            self.state().apply(fact);
        }
        self.state().refresh_resolved_targets();
        self.progress.send_modify(|_| ());
    }
}

/// Looks up the targets that are addresses, so that their first packets and findings have names.
async fn ask_ahead(shared: Arc<Shared>, targets: Vec<Target>) {
    // What the node can answer need not be searched for on the API server.
    shared.wait_until(|progress| progress.rules_offered && progress.pods_read).await;
    let mut state = shared.state();
    for target in targets {
        let Target::Address(address, port) = target else { continue };
        for proto in [TCP, UDP] {
            let facts = state.fetching(|it| it.ask((address, port.unwrap_or(0)).into(), proto));
            facts.into_iter().for_each(|fact| state.send(Update::Fact(fact)));
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs blocking work on a thread that, unlike tokio's own, cannot hold up the program's exit.
async fn detached<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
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

/// The texts that are addresses, each once and in their order.
fn addresses(texts: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<IpAddr> {
    let mut all = Vec::new();
    for address in texts.into_iter().filter_map(|text| text.as_ref().parse::<IpAddr>().ok()) {
        if !all.contains(&address) {
            all.push(address);
        }
    }
    all
}
