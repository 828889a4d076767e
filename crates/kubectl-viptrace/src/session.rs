//! One run: plan, create the pods, trace, and delete the pods whatever happened.

use std::{
    io::{self, Write},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, bail};
use futures_util::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, ResourceExt, api::PostParams};
use tokio::time::sleep;
use tokio_util::io::SyncIoBridge;
use tracer_model::filter::{Filter, UsageError};
use tracer_terminal::{console, top::Top};
use viptrace::cli::{Exit, recorder::Recorder};

use crate::{
    access::{self, ask},
    args::Args,
    binary::Binaries,
    missing::MissingNodes,
    names::ClusterNames,
    plan::{self, TracePlan},
    pod::{self, remote},
    show::{self, NodeStream},
    shutdown::Shutdown,
};

/// How long the nodes get to send their last records.
const DRAIN_LIMIT: Duration = Duration::from_secs(20);

struct Session {
    args: Arc<Args>,
    filter: Filter,
    api: Api<Pod>,
    namespace: String,
    names: ClusterNames,
    missing: MissingNodes,
}

/// A pod that is planned or exists.
struct TracerPod {
    node: String,
    name: String,
    manifest: Pod,
}

pub(crate) async fn run(mut args: Args) -> Result<Exit> {
    // Where no name needs it, `-n` may still be meant as the place for the tracing pods.
    let is_for_pods = args.pods.pod_namespace.is_none() && !args.trace.all;
    let filter =
        if is_for_pods { args.trace.filter.parse()? } else { args.trace.filter.filter()? };
    if args.trace.kernel.btf.is_some() {
        bail!(UsageError(
            "the plugin cannot send --btf to the nodes; run viptrace on the node itself".to_owned()
        ));
    }
    args.trace.all |= args.trace.filter.takes_any_interface();
    if args.is_top && !args.pods.dry_run {
        Top::check_terminal()?;
    }
    args.trace.all |= args.is_top && !filter.selects_flows() && !filter.drops;
    if !(filter.selects_flows() || filter.drops || args.trace.all) {
        bail!(UsageError(
            "say what to trace: a target such as svc/web or pod/db-0, or a filter with --node. \
             `kubectl viptrace --help` lists them."
                .to_owned()
        ));
    }
    // A file that is in the way is found before any pod starts.
    Recorder::new(&args.trace.capture)?;
    let client = access::connect(&args.trace.cluster).await?;
    let session = Session::new(args, &filter, &client);
    let plan = plan::make(&session.args, &filter, &client, &session.names.cluster).await?;
    plan.left_out.iter().for_each(|(node, error)| session.missing.add(node, error));

    let exit = if session.args.pods.dry_run {
        session.print(&plan)?
    } else {
        access::check_permissions(&client, &session.namespace).await?;
        session.trace(&plan).await?
    };
    let Some(verdict) = session.missing.verdict(plan.nodes.len() + plan.left_out.len()) else {
        return Ok(exit);
    };
    console::tell(&format!("error: {verdict}"));
    Ok(if exit == Exit::Finding { exit } else { Exit::Failed })
}

impl Session {
    fn new(args: Args, filter: &Filter, client: &Client) -> Self {
        let namespace = args.pods.pod_namespace.clone().or(args.trace.filter.namespace());
        let namespace = namespace.unwrap_or_else(|| client.default_namespace().to_owned());
        Self {
            api: Api::namespaced(client.clone(), &namespace),
            names: ClusterNames::start(&args.trace.cluster, &filter.subjects()),
            missing: MissingNodes::default(),
            namespace,
            args: Arc::new(args),
            filter: filter.clone(),
        }
    }

    fn tracer_pod(&self, node: &str, plan: &TracePlan) -> Result<TracerPod> {
        let manifest = pod::manifest(&self.args, &self.namespace, node, &plan.arguments)?;
        Ok(TracerPod { node: node.to_owned(), name: manifest.name_any(), manifest })
    }

    fn print(&self, plan: &TracePlan) -> Result<Exit> {
        for node in &plan.nodes {
            let manifest = serde_saphyr::to_string(&self.tracer_pod(&node.name, plan)?.manifest)?;
            write!(io::stdout(), "---\n{manifest}")?;
        }
        Ok(Exit::Finished)
    }

    /// `None`, after telling the user, for a node that failed.
    fn unless_failed<T>(&self, node: &str, outcome: Result<T>) -> Option<T> {
        outcome.inspect_err(|error| self.missing.add(node, error)).ok()
    }

    async fn trace(&self, plan: &TracePlan) -> Result<Exit> {
        let binaries = Binaries::load(&self.args.pods.binary)?;
        let able = plan.nodes.iter().filter(|node| {
            let fitting = node.architecture.as_deref().map(|it| binaries.for_architecture(it));
            self.unless_failed(&node.name, fitting.transpose()).is_some()
        });
        let pods =
            able.map(|node| self.tracer_pod(&node.name, plan)).collect::<Result<Vec<_>>>()?;

        // From here on there is something to clean up. No creation is abandoned half-way, or its pod
        // could appear after its deletion.
        let shutdown = Shutdown::on_signals()?;
        let (created, ()) =
            tokio::join!(join_all(pods.iter().map(|it| self.create(it))), pod::sweep(&self.api));
        let created = created.into_iter().flatten();
        let prepared = join_all(created.map(|pod| self.prepare(pod, &binaries)));
        let ready = shutdown.wanted.run_until_cancelled(prepared).await.unwrap_or_default();
        let ready: Vec<_> = ready.into_iter().flatten().collect();
        let shown = self.stream(ready.iter().map(|(pod, _)| *pod), plan, &shutdown).await;

        let names: Vec<_> = pods.iter().map(|pod| pod.name.clone()).collect();
        let left = shutdown.at_once.run_until_cancelled(pod::delete(&self.api, &names)).await;
        drop(ready);
        let left = left.unwrap_or(names).join(" ");
        let given_up = async {
            shutdown.urgent.cancelled().await;
            sleep(Duration::from_secs(1)).await;
        };
        let exit = match shown {
            None => Ok(Exit::Finished),
            Some(shown) => tokio::select! {
                exit = shown => exit?,
                () = given_up => Err(anyhow!("stopped before all output was written")),
            },
        };
        if !left.is_empty() {
            bail!(
                "not every pod could be deleted. They end by themselves; to remove them, run:\n  \
                 kubectl delete pod -n {} --ignore-not-found {left}",
                self.namespace
            );
        }
        exit
    }

    async fn create<'a>(&self, pod: &'a TracerPod) -> Option<&'a TracerPod> {
        let created = ask(self.api.create(&PostParams::default(), &pod.manifest)).await;
        let created = created.map_err(|error| access::explain_creation(&error, &self.namespace));
        self.unless_failed(&pod.node, created)?;
        console::tell(&format!("{}: created pod {}/{}", pod.node, self.namespace, pod.name));
        Some(pod)
    }

    async fn prepare<'a>(
        &self,
        pod: &'a TracerPod,
        binaries: &Binaries,
    ) -> Option<(&'a TracerPod, remote::PodKeepalive)> {
        let report = |step| console::tell(&format!("{}: {step}", pod.node));
        let prepared = pod::prepare(&self.api, &pod.name, &self.args.pods, binaries, report).await;
        let hold = self.unless_failed(&pod.node, prepared);
        if hold.is_none() {
            // It might yet start while the others trace. A failure is met again at the end.
            pod::delete(&self.api, std::slice::from_ref(&pod.name)).await;
        }
        Some((pod, hold?))
    }

    /// Starts the tracers together, so that they see the same packets, and returns when all have ended.
    /// The output may still be under way then.
    async fn stream(
        &self,
        pods: impl Iterator<Item = &TracerPod>,
        plan: &TracePlan,
        shutdown: &Shutdown,
    ) -> Option<tokio::task::JoinHandle<Result<Exit>>> {
        let began = Instant::now();
        let (resolved_targets, _following) = plan.follow(&self.names);
        let resolved_targets = &resolved_targets;
        let started = join_all(pods.map(|TracerPod { node, name, .. }| async move {
            let notify = move |line: &str| console::tell(&format!("{node}: {line}"));
            let started = remote::trace(
                &self.api,
                name,
                &plan.arguments,
                resolved_targets.clone(),
                shutdown.wanted.cancelled(),
                notify,
            );
            Some((node, self.unless_failed(node, started.await)?))
        }));
        let (mut sources, mut tracers) = (Vec::new(), Vec::new());
        for (node, (output, running)) in started.await.into_iter().flatten() {
            let capture = Box::new(SyncIoBridge::new(output));
            sources.push(NodeStream { node: node.clone(), capture, feed: self.names.feed() });
            tracers.push(async move {
                let outcome = tokio::select! {
                    outcome = running => outcome,
                    () = self.drain_deadline(shutdown) => Err(anyhow!("its last records did not arrive")),
                };
                // A tracer ends in good order also when its pod is taken from it.
                let is_due = shutdown.wanted.is_cancelled() || began.elapsed() >= self.args.duration();
                let early =
                    anyhow!("its pod was deleted, or lost touch with this program; start again");
                self.unless_failed(node, outcome.and(is_due.then_some(()).ok_or(early)));
            });
        }
        if sources.is_empty() {
            return None;
        }
        let (absent, shutdown) = (self.missing.as_probes(), shutdown.clone());
        let (args, filter) = (Arc::clone(&self.args), self.filter.clone());
        let shown = tokio::task::spawn_blocking(move || {
            // Success means that the tracers have ended, and must not make that look wanted.
            let on_failure = shutdown.wanted.clone().drop_guard();
            let exit = show::run(&args, &filter, sources, &absent, &shutdown)?;
            on_failure.disarm();
            Ok(exit)
        });
        join_all(tracers).await;
        Some(shown)
    }

    /// Ends when a tracer that should have ended is given up on.
    async fn drain_deadline(&self, shutdown: &Shutdown) {
        let overdue = self.args.duration().saturating_add(self.args.pods.start_timeout);
        shutdown.wanted.run_until_cancelled(sleep(overdue)).await;
        shutdown.urgent.run_until_cancelled(sleep(DRAIN_LIMIT)).await;
    }
}
