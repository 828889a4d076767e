//! Which sources to read, and for which targets.

use std::path::PathBuf;

use tracer_model::cluster::Target;

/// Where to look, and for what. The default is the usual places and no target.
#[derive(Clone, Debug, Default)]
pub struct ClusterOptions {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    /// Does not contact the API server, even where there is a kubeconfig.
    pub node_only: bool,
    /// Does not read this machine's own pods, because it is not the node that is traced.
    pub api_only: bool,
    /// Asks the API server only about the targets and through `Cluster::fetch_about`. A program that runs on
    /// every node for weeks must not look up all that it sees.
    pub fetches_on_request_only: bool,
    /// The names among these are resolved and followed.
    pub targets: Vec<Target>,
    /// This node's name in the cluster, given to the pods that the node itself reports.
    pub node_name: Option<String>,
    /// Overrides `VIPTRACE_CNI_CACHE` and `/var/lib/cni/results`.
    pub cni_cache: Option<PathBuf>,
    /// Overrides `CONTAINER_RUNTIME_ENDPOINT` and the runtimes' usual sockets.
    pub cri_socket: Option<PathBuf>,
}
