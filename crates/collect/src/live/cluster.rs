//! Starts the clients for Kubernetes state (the API server, the container runtime and the CNI
//! cache), and routes their updates: facts to the records, the targets' addresses to the probes'
//! filter, and notices to the user.

use tracer_kube::{Cluster, ClusterOptions, Update};
use tracer_model::cluster::ClusterFact;

use super::{request::TraceRequest, shared_tracer::SharedTracer};
use crate::{collector::Notify, ipvs::has_virtual_services};

const NO_SERVICE_NAMES: &str =
    "IPVS mode keeps no service names on the node. To see them, give --kubeconfig.";

/// Must be called within a tokio runtime, on which the clients then run.
pub(super) fn start(
    request: &TraceRequest,
    node: &str,
    attached: &SharedTracer,
    notify: &Notify,
    on_fact: impl Fn(ClusterFact) + Send + Sync + 'static,
) -> Cluster {
    let has_file = request.resolved_targets_file.is_some();
    let options = ClusterOptions {
        kubeconfig: request.kubeconfig.clone(),
        context: request.context.clone(),
        targets: if has_file { Vec::new() } else { request.filter.subjects() },
        fetches_on_request_only: request.probes.is_watch,
        node_name: Some(node.to_owned()),
        ..ClusterOptions::default()
    };
    let (probes, tell) = (attached.clone(), notify.clone());
    let cluster = Cluster::start(options, move |update| match update {
        Update::Fact(fact) => on_fact(fact),
        Update::Notice(line) => tell(sentence(line)),
        Update::ResolvedTargets(resolved_targets) => {
            if let Err(error) = probes.set_resolved_targets(resolved_targets) {
                tell(format!("The filter no longer follows its targets: {error:#}"));
            }
        }
    });
    let (sources, tell) = (cluster.clone(), notify.clone());
    tokio::spawn(async move {
        if sources.lacks_service_names().await && has_virtual_services() {
            tell(NO_SERVICE_NAMES.to_owned());
        }
    });
    cluster
}

pub(crate) fn sentence(mut clause: String) -> String {
    if let Some(initial) = clause.get_mut(..1) {
        initial.make_ascii_uppercase();
    }
    clause + "."
}
