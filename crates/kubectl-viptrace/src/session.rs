//! One run: plan, create the pods, trace, and delete the pods whatever happened.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, bail};
use futures_util::future::join_all;
use kube::Client;
use tokio::time::sleep;
use tokio_util::io::SyncIoBridge;
use tracer_model::filter::{Filter, UsageError};
use tracer_terminal::{console, top::Top};
use viptrace::cli::{Exit, recorder::Recorder};

use crate::{
    access,
    args::Args,
    binary::Binaries,
    launcher::{Launcher, TracerPod},
    names::ClusterNames,
    plan::{self, TracePlan},
    pod::remote,
    show::{self, NodeStream},
    shutdown::Shutdown,
};

/// How long the nodes get to send their last records.
const DRAIN_LIMIT: Duration = Duration::from_secs(20);

struct Session {
    args: Arc<Args>,
    filter: Filter,
    launcher: Launcher,
    names: ClusterNames,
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
    plan.left_out.iter().for_each(|(node, error)| session.launcher.missing.add(node, error));

    let exit = if session.args.pods.dry_run {
        session.launcher.print(plan.nodes.iter().map(|it| &it.name), &plan.arguments)?
    } else {
        session.launcher.check_permissions().await?;
        session.trace(&plan).await?
    };
    Ok(session.launcher.conclude(exit, plan.nodes.len() + plan.left_out.len()))
}

impl Session {
    fn new(args: Args, filter: &Filter, client: &Client) -> Self {
        Self {
            launcher: Launcher::new(
                client,
                &args.pods,
                args.trace.filter.namespace(),
                args.duration(),
            ),
            names: ClusterNames::start(&args.trace.cluster, &filter.subjects()),
            args: Arc::new(args),
            filter: filter.clone(),
        }
    }

    async fn trace(&self, plan: &TracePlan) -> Result<Exit> {
        let binaries = Binaries::load(&self.args.pods.binary)?;
        let launcher = &self.launcher;
        let able = plan.nodes.iter().filter(|node| launcher.has_binary_for(node, &binaries));
        let pods = able
            .map(|node| launcher.plan(&node.name, &plan.arguments))
            .collect::<Result<Vec<_>>>()?;

        let shutdown = Shutdown::on_signals()?;
        let (ready, ()) =
            tokio::join!(launcher.start(&pods, &binaries, &shutdown), launcher.sweep());
        let shown = self.stream(ready.iter().map(|(pod, _)| *pod), plan, &shutdown).await;
        launcher.delete(&pods, &shutdown).await;
        drop(ready);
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
        launcher.check_deleted()?;
        exit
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
                &self.launcher.api,
                name,
                &plan.arguments,
                resolved_targets.clone(),
                shutdown.wanted.cancelled(),
                notify,
            );
            Some((node, self.launcher.unless_failed(node, started.await)?))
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
                self.launcher.unless_failed(node, outcome.and(is_due.then_some(()).ok_or(early)));
            });
        }
        if sources.is_empty() {
            return None;
        }
        let (absent, shutdown) = (self.launcher.missing.as_probes(), shutdown.clone());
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
