//! What the API server says of the cluster, gathered here and added to each node's records.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};

use tokio::sync::Notify;
use tracer_kube::{Cluster, ClusterOptions, Update};
use tracer_model::{
    bounded_map::BoundedMap,
    cluster::{ClusterFact, Directory, Target, Unresolved},
    net::Endpoint,
    record::{Fact, Observation, Record},
    time::Time,
};
use tracer_terminal::console;
use viptrace::cli::args::ClusterArgs;

/// How many addresses a node's feed remembers having asked about.
const MAX_ASKED: usize = 1 << 16;

#[derive(Clone)]
pub(crate) struct ClusterNames {
    pub cluster: Cluster,
    /// Signalled whenever more is known.
    pub changed: Arc<Notify>,
    state: Arc<Mutex<NamesState>>,
}

#[derive(Default)]
struct NamesState {
    directory: Directory,
    feeds: Vec<mpsc::Sender<ClusterFact>>,
}

fn lock(state: &Mutex<NamesState>) -> MutexGuard<'_, NamesState> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

impl ClusterNames {
    pub(crate) fn start(args: &ClusterArgs, targets: &[Target]) -> Self {
        let options = ClusterOptions {
            kubeconfig: args.kubeconfig.clone(),
            context: args.context.clone(),
            targets: targets.to_vec(),
            api_only: true,
            ..ClusterOptions::default()
        };
        let state = Arc::<Mutex<NamesState>>::default();
        let changed = Arc::<Notify>::default();
        let (shared, signal) = (Arc::clone(&state), Arc::clone(&changed));
        let cluster = Cluster::start(options, move |update| match update {
            Update::Fact(fact) => {
                let mut state = lock(&shared);
                state.directory.apply(&fact);
                state.feeds.retain(|feed| feed.send(fact.clone()).is_ok());
                signal.notify_one();
            }
            Update::Notice(line) => console::tell(&line),
            Update::ResolvedTargets(_) => signal.notify_one(),
        });
        cluster.offer_services(Vec::new());
        Self { cluster, changed, state }
    }

    /// All that is known once the server has answered about `targets`, and why one of their names was not found.
    pub(crate) async fn settled(&self, targets: &[Target]) -> (Directory, Option<Unresolved>) {
        let unresolved = if targets.iter().any(Target::is_name) {
            self.cluster.resolve().await.err()
        } else {
            None
        };
        self.cluster.settle().await;
        (self.cluster.directory(), unresolved)
    }

    /// Starts with what is known now.
    pub(crate) fn feed(&self) -> FactFeed {
        let (sender, updates) = mpsc::channel();
        let mut state = lock(&self.state);
        // The receiver is right here.
        let _ = state.directory.facts().try_for_each(|fact| sender.send(fact).map_err(drop));
        state.feeds.push(sender);
        let (asked, told) = Default::default();
        FactFeed { cluster: self.cluster.clone(), updates, asked, told }
    }
}

/// The facts for one node's records.
pub(crate) struct FactFeed {
    cluster: Cluster,
    updates: mpsc::Receiver<ClusterFact>,
    asked: BoundedMap<Endpoint, (), MAX_ASKED>,
    told: Directory,
}

impl FactFeed {
    /// The facts that belong before `record`, timed by the node's clock.
    pub(crate) fn before(&mut self, record: &Record) -> Vec<Record> {
        let (time, observation): (Time, _) = match record {
            Record::Start(start) => (start.time, None),
            Record::Tick(time) => (*time, None),
            Record::Observation(observation) => (observation.context.time, Some(observation)),
            _ => return Vec::new(),
        };
        let mut facts: Vec<_> = self.updates.try_iter().collect();
        let is_new = |end: &Endpoint| self.asked.insert_if_new(*end, ());
        for end in observation.into_iter().flat_map(ends).filter(is_new) {
            facts.append(&mut self.cluster.facts_about(end.socket(), end.proto.0));
        }
        let is_news =
            |fact: &ClusterFact| self.told.is_news(fact).then(|| self.told.apply(fact)).is_some();
        facts.into_iter().filter(is_news).map(|it| Record::Fact(time, Fact::Cluster(it))).collect()
    }
}

/// Both ends of the packet, before and after NAT.
fn ends(observation: &Observation) -> impl Iterator<Item = Endpoint> {
    let entry = observation.context.tracking.entry().into_iter();
    let tuples =
        entry.flat_map(|entry| [entry.original, entry.reply]).chain([observation.headers.flow()]);
    tuples.flat_map(|tuple| [tuple.source(), tuple.destination()])
}
