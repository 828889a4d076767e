//! `kubectl viptrace check`: works through the nodes a few at a time, and then holds their snapshots against each other.
//!
//! Each node has one pod, for as long as its snapshot and its calls take.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    io,
};

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, stream};
use tokio::sync::watch;
use tracer_capture::{Limit, TraceId};
use tracer_model::{filter::UsageError, record::OwnCall};
use tracer_reach::{
    Audit, ClusterAudit, EchoTargets, KnownNode, KnownNodes, NodeOutline, NodePair, PairEchoes,
    partners,
};
use tracer_terminal::{
    StdStream, console,
    results::{self, OutputFormat},
};
use viptrace::cli::{Exit, recorder::Recorder};

use crate::{
    access,
    args::CheckArgs,
    binary::Binaries,
    launcher::{Launcher, SHORT_VISIT, SNAPSHOT, TracerPod},
    names::ClusterNames,
    plan,
    shutdown::Shutdown,
};

/// With neither `--node` nor `--all-nodes`.
const USUAL_NODES: usize = 5;

struct ClusterCheck<'a> {
    args: &'a CheckArgs,
    launcher: Launcher,
    binaries: Binaries,
    names: ClusterNames,
    shutdown: Shutdown,
    nodes: &'a [String],
    /// What each node answers on. It is `None` until that node has been read, or has failed.
    targets: Vec<watch::Sender<Option<EchoTargets>>>,
    recorder: RefCell<io::Result<Option<Recorder<'a>>>>,
    done: Cell<usize>,
}

pub(crate) async fn run(args: &CheckArgs) -> Result<Exit> {
    let capture = args.snapshot.capture();
    let recorder = Recorder::new(&capture)?;
    let client = access::connect(&args.cluster).await?;
    let nodes = pick_nodes(args, &client).await?;
    let most = Limit::Traces.value();
    ensure!(
        recorder.is_none() || nodes.len() <= most,
        UsageError(format!(
            "a capture holds up to {most} nodes; leave -w out, or choose some with --node"
        ))
    );
    let mut launcher = Launcher::new(&client, &args.pods, None, SHORT_VISIT);
    if args.pods.dry_run {
        return launcher.print(&nodes, &noted(args));
    }
    launcher.check_permissions().await?;
    launcher.is_quiet = true;
    let stream = recorder.as_ref().map_or(StdStream::Stdout, |it| it.target().stream_for_results());
    let names = ClusterNames::start(&args.cluster, &Audit::services());
    names.settled(&[]).await;
    nodes.iter().take(USUAL_NODES).for_each(|node| names.cluster.follow_pods_on(node));
    let check = ClusterCheck {
        args,
        launcher,
        binaries: Binaries::load(&args.pods.binary)?,
        names,
        shutdown: Shutdown::on_signals()?,
        nodes: &nodes,
        targets: nodes.iter().map(|_| watch::Sender::new(None)).collect(),
        recorder: RefCell::new(Ok(recorder)),
        done: Cell::new(0),
    };
    console::tell(&format!(
        "Checking {} of the cluster's nodes, {} at a time.",
        nodes.len(),
        args.parallel
    ));
    // They begin in order, so a node's partners have always begun before it.
    let visits = stream::iter(0..nodes.len())
        .map(|position| check.visit(position))
        .buffer_unordered(args.parallel.into());
    let (visited, ()) = tokio::join!(visits.collect::<Vec<_>>(), check.launcher.sweep());
    let (outlines, echoes): (Vec<_>, Vec<_>) = visited.into_iter().flatten().unzip();

    let mut exit = Exit::Finished;
    if !outlines.is_empty() {
        let (audit, out) = (
            ClusterAudit::of(outlines, &Vec::from_iter(echoes.into_iter().flatten())),
            results::writer(stream),
        );
        match args.output {
            OutputFormat::Text => {
                tracer_output::write_cluster_audit(out, &audit, results::has_colour(stream))?
            }
            OutputFormat::Json => tracer_output::write_cluster_audit_json(out, &audit)?,
        }
        if args.fail_on_finding && audit.has_warning() {
            exit = Exit::Finding;
        }
    }
    check.launcher.check_deleted()?;
    check.recorder.into_inner()?;
    ensure!(
        !check.shutdown.wanted.is_cancelled(),
        "stopped after {} of {} nodes",
        check.done.get(),
        nodes.len()
    );
    Ok(check.launcher.conclude(exit, nodes.len()))
}

fn noted(args: &CheckArgs) -> [String; 1] {
    [if args.call { "check --call" } else { "check" }.to_owned()]
}

/// In the order of their names.
async fn pick_nodes(args: &CheckArgs, client: &kube::Client) -> Result<Vec<String>> {
    let names =
        if args.node.is_empty() { plan::linux_nodes(client).await? } else { args.node.clone() };
    let mut names = Vec::from_iter(BTreeSet::from_iter(names));
    ensure!(!names.is_empty(), "the cluster has no Linux node; see `kubectl get nodes`");
    if args.node.is_empty() && !args.all_nodes && names.len() > USUAL_NODES {
        console::tell(&format!(
            "The cluster has {} nodes; give --all-nodes, or choose with --node.",
            names.len()
        ));
        names.truncate(USUAL_NODES);
    }
    Ok(names)
}

impl ClusterCheck<'_> {
    async fn visit(&self, position: usize) -> Option<(NodeOutline, Vec<PairEchoes>)> {
        let (node, wanted) = (&self.nodes[position], &self.shutdown.wanted);
        let planned = wanted
            .run_until_cancelled(self.launcher.plan_if_able(
                node,
                &noted(self.args),
                &self.binaries,
            ))
            .await;
        let pods = Vec::from_iter(planned.flatten());
        let visited = match self.launcher.start(&pods, &self.binaries, &self.shutdown).await.first()
        {
            Some((pod, _keepalive)) => {
                wanted.run_until_cancelled(self.examine(position, pod)).await.flatten()
            }
            None => None,
        };
        // Those that wait for a node which has failed go on without it.
        self.targets[position].send_modify(|targets| _ = targets.get_or_insert_default());
        self.launcher.delete(&pods, &self.shutdown).await;
        if !wanted.is_cancelled() {
            self.done.set(self.done.get() + 1);
            let result = visited.as_ref().map_or("failed", |(it, _)| {
                if it.has_warning() { "has a warning" } else { "read" }
            });
            console::tell(&format!("[{}/{}] {node}: {result}", self.done.get(), self.nodes.len()));
        }
        visited
    }

    async fn examine(
        &self,
        position: usize,
        pod: &TracerPod,
    ) -> Option<(NodeOutline, Vec<PairEchoes>)> {
        let outline = self.launcher.unless_failed(&pod.node, self.read(position, pod).await)?;
        self.targets[position].send_replace(Some(outline.echo_targets));
        let echoes = if self.args.call { self.call(position, pod).await } else { Ok(Vec::new()) };
        Some((outline, self.launcher.unless_failed(&pod.node, echoes).unwrap_or_default()))
    }

    async fn read(&self, position: usize, pod: &TracerPod) -> Result<NodeOutline> {
        let records = self.launcher.records(pod, &SNAPSHOT.map(str::to_owned), &self.names).await?;
        let mut recorder = self.recorder.borrow_mut();
        if let Ok(Some(open)) = &mut *recorder
            && let Err(error) =
                records.iter().try_for_each(|it| open.write(TraceId(position as u32), it))
        {
            *recorder = Err(error);
        }
        let nodes = KnownNodes::new(Vec::from_iter(KnownNode::read(&records)), None);
        Ok(NodeOutline::of(
            nodes.context("it sent no snapshot; check that --binary is of this release")?,
        ))
    }

    async fn call(&self, position: usize, pod: &TracerPod) -> Result<Vec<PairEchoes>> {
        let (mut arguments, mut called) =
            (vec!["_echo".to_owned(), "--call".to_owned()], Vec::new());
        for partner in partners(position) {
            let targets = *self.targets[partner].subscribe().wait_for(Option::is_some).await?;
            let Some(EchoTargets { in_pod_network: Some(address), own }) = targets else {
                continue;
            };
            arguments.extend([address].into_iter().chain(own).map(|it| format!("--small={it}")));
            arguments.push(format!("--full-size={address}"));
            called.push((NodePair::of(&pod.node, &self.nodes[partner]), address, own));
        }
        if called.is_empty() {
            return Ok(Vec::new());
        }
        let calls: Vec<OwnCall> =
            serde_json::from_slice(&self.launcher.run(pod, &arguments).await?)?;
        // The small ones come first. A call that could not be sent has no length to tell it by.
        let (small, full_size) = calls.split_at(calls.len().saturating_sub(called.len()));
        let to = |all: &[OwnCall], address| all.iter().find(|it| it.tuple.dst == address).copied();
        let echoes = called.into_iter().map(|(pair, address, own)| {
            Some(PairEchoes {
                pair,
                small: to(small, address)?,
                full_size: to(full_size, address)?,
                underlay: own.and_then(|it| to(small, it)),
            })
        });
        echoes
            .collect::<Option<_>>()
            .context("it did not make every call; check that --binary is of this release")
    }
}
