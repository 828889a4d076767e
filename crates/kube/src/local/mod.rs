//! The node's own pods, with no credentials: from the CNI result cache and the container runtime.

mod cni;
mod cri;
mod grpc;

use std::{collections::HashSet, io::ErrorKind, path::PathBuf, sync::Arc, time::Duration};

use tokio::time::timeout;
use tracer_model::cluster::{ClusterFact, ObjectName, Origin, Pod};

use crate::{
    options::ClusterOptions,
    shared::SharedState,
    state::Update,
    util::{detached, lock},
};

/// The second is cri-dockerd's.
const CNI_CACHES: [&str; 2] = ["/var/lib/cni/results", "/var/lib/cni/cache/results"];
const CRI_SOCKETS: [&str; 6] = [
    "/run/containerd/containerd.sock",
    "/var/run/crio/crio.sock",
    "/run/k3s/containerd/containerd.sock",
    "/run/k0s/containerd.sock",
    "/var/snap/microk8s/common/run/containerd.sock",
    "/var/run/cri-dockerd.sock",
];
const CRI_LIMIT: Duration = Duration::from_secs(3);
/// A veth appears before its result is cached, and that before its sandbox is ready. So after an
/// interface changes the pause between reads starts short, and doubles.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LAST_PAUSE: Duration = Duration::from_secs(15);

pub(super) async fn run(shared: Arc<SharedState>, options: ClusterOptions) {
    let mut reader = LocalPodReader::new(&shared, options);
    let mut pause = LAST_PAUSE;
    loop {
        // The cache goes first, so that a runtime that hangs does not hold it up.
        reader.read_cache().await;
        if reader.read_runtime().await {
            reader.read_cache().await;
        }
        reader.read_containers().await;
        shared.progress.send_modify(|progress| progress.pods_read = true);
        tokio::time::sleep(FIRST_PAUSE).await;
        pause = match timeout(pause, shared.links_changed.notified()).await {
            Ok(()) => FIRST_PAUSE,
            Err(_) => (2 * pause).min(LAST_PAUSE),
        };
    }
}

/// A path that the user chose is worth a notice when it is missing; a usual one is not.
struct LocalPodReader<'a> {
    shared: &'a SharedState,
    node_name: Option<String>,
    chosen_cache: Option<PathBuf>,
    chosen_socket: Option<PathBuf>,
    /// The usual socket that turned out to have sandboxes.
    found_socket: Option<PathBuf>,
    sandboxes: cri::Sandboxes,
    published: HashSet<(Origin, ObjectName)>,
    noticed: HashSet<Origin>,
}

impl<'a> LocalPodReader<'a> {
    fn new(shared: &'a SharedState, options: ClusterOptions) -> Self {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let endpoint = variable("CONTAINER_RUNTIME_ENDPOINT")
            .map(|value| PathBuf::from(value.strip_prefix("unix://").unwrap_or(&value)));
        Self {
            shared,
            node_name: options.node_name,
            chosen_cache: options.cni_cache.or(variable("VIPTRACE_CNI_CACHE").map(PathBuf::from)),
            chosen_socket: options.cri_socket.or(endpoint),
            found_socket: None,
            sandboxes: cri::Sandboxes::default(),
            published: HashSet::new(),
            noticed: HashSet::new(),
        }
    }

    async fn read_cache(&mut self) {
        let directories = match &self.chosen_cache {
            Some(chosen) => vec![chosen.clone()],
            None => CNI_CACHES.map(PathBuf::from).into(),
        };
        let mut attachments = Vec::new();
        for directory in directories {
            let path = directory.clone();
            let read = detached(move || {
                cni::read(&path)
                    .map(|all| Vec::from_iter(all.into_iter().map(|it| (it.looks_alive(), it))))
            });
            match read.await {
                Some(Ok(found)) => attachments.extend(found),
                Some(Err(error))
                    if error.kind() != ErrorKind::NotFound || self.chosen_cache.is_some() =>
                {
                    let line = format!(
                        "cannot read the CNI cache {} ({error}), so pods' veths have no names; point \
                         VIPTRACE_CNI_CACHE at it",
                        directory.display()
                    );
                    self.notice(Origin::Cni, line);
                }
                Some(Err(_)) => {}
                None => return,
            }
        }
        let running = self.sandboxes.pods();
        let reused = |it: &cni::CniAttachment| {
            let mut others = running.iter().filter(|pod| pod.name != it.pod);
            others.any(|pod| pod.addresses.iter().any(|own| it.addresses.contains(own)))
        };
        let alive = attachments.into_iter().filter(|(looks_alive, it)| {
            self.sandboxes.contains(&it.sandbox_id) || (*looks_alive && !reused(it))
        });
        let pods = cni::pods(alive.map(|(_, attachment)| attachment).collect());
        self.publish(Origin::Cni, pods);
    }

    /// It gives no notice of a runtime that does not answer, since `read_runtime` has.
    async fn read_containers(&self) {
        let Some(socket) = &self.found_socket else { return };
        let Ok(Ok(listed)) = timeout(CRI_LIMIT, cri::containers(socket)).await else { return };
        *lock(&self.shared.containers) = listed;
    }

    /// Whether the sandboxes changed. A node may run a second runtime that has none, or no CRI.
    async fn read_runtime(&mut self) -> bool {
        let before = self.sandboxes.pods();
        let sockets = match self.chosen_socket.as_ref().or(self.found_socket.as_ref()) {
            Some(socket) => vec![socket.clone()],
            None => CRI_SOCKETS.iter().map(PathBuf::from).filter(|it| it.exists()).collect(),
        };
        for socket in sockets {
            let refreshed = timeout(CRI_LIMIT, self.sandboxes.refresh(&socket)).await;
            match refreshed.unwrap_or(Err(grpc::Error::Timeout)) {
                Ok(()) if self.sandboxes.pods().is_empty() => {}
                Ok(()) => {
                    self.found_socket = Some(socket);
                    break;
                }
                Err(error)
                    if self.chosen_socket.is_some() || matches!(error, grpc::Error::Timeout) =>
                {
                    let line = format!(
                        "cannot ask the container runtime at {} ({error}), so some pods may have \
                         no names; check it, and CONTAINER_RUNTIME_ENDPOINT",
                        socket.display()
                    );
                    self.notice(Origin::Cri, line);
                }
                Err(_) => {}
            }
        }
        let pods = self.sandboxes.pods();
        let changed = pods != before;
        self.publish(Origin::Cri, pods);
        changed
    }

    /// Replaces the pods known from `origin`.
    fn publish(&mut self, origin: Origin, pods: Vec<Pod>) {
        let now: HashSet<_> = pods.iter().map(|pod| (origin, pod.name.clone())).collect();
        let gone = self.published.extract_if(|old| old.0 == origin && !now.contains(old));
        let gone: Vec<_> = gone.map(|(_, name)| ClusterFact::PodGone(name, origin)).collect();
        self.published.extend(now);
        let pods = pods.into_iter().map(|pod| Pod { node: self.node_name.clone(), ..pod });
        self.shared.apply(gone.into_iter().chain(pods.map(ClusterFact::Pod)));
    }

    fn notice(&mut self, origin: Origin, line: String) {
        if self.noticed.insert(origin) {
            self.shared.state().send(Update::Notice(line));
        }
    }
}
