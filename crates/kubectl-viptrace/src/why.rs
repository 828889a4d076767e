//! `kubectl viptrace why`: takes snapshots on the nodes of both ends, and answers here from all of them.
//!
//! With `--call`, the client's node makes the calls and traces them, while the others trace the backends.

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::future::join_all;
use tokio::sync::{oneshot, watch};
use tokio_util::{io::SyncIoBridge, sync::CancellationToken};
use tracer_capture::Reader;
use tracer_model::{
    cluster::{Directory, Target},
    filter::{Filter, UsageError},
    net::Endpoint,
    record::Record,
};
use tracer_reach::{ClientPlace, End, Question, QuestionError};
use tracer_terminal::{StdStream, console};
use viptrace::cli::{
    Exit,
    recorder::Recorder,
    why::{self, Evidence, objects, usage},
};

use crate::{
    access,
    args::WhyArgs,
    binary::Binaries,
    launcher::{Launcher, SHORT_VISIT, SNAPSHOT, TracerPod},
    names::ClusterNames,
    plan::TargetScope,
    pod::remote,
    shutdown::Shutdown,
};

pub(crate) async fn run(args: &WhyArgs) -> Result<Exit> {
    let (question, capture) = (args.question.parse()?, args.question.snapshot.capture());
    let recorder = Recorder::new(&capture)?;
    let client = access::connect(&args.cluster).await?;
    let names = ClusterNames::start(&args.cluster, &question.targets());
    if let Some(port) = question.node_port() {
        names.cluster.settle().await;
        names.cluster.follow_node_port(port);
    }
    if !args.question.objects.is_empty() {
        return by_objects(args, &question, &names).await;
    }
    let (directory, unresolved) = names.settled(&question.targets()).await;
    let preferred_namespace = directory.preferred_namespace().map(str::to_owned);
    let mut evidence = Evidence { preferred_namespace, unresolved, ..Evidence::default() };
    let client_node = question.client_node(&directory).map_err(|error| evidence.explain(error))?;
    let nodes = pick_nodes(args, &question, client_node.clone(), &directory, &evidence)?;

    let namespace = args.question.namespace.as_deref().map(Target::namespace).transpose()?;
    let launcher = Launcher::new(&client, &args.pods, namespace, SHORT_VISIT);
    let noted = [format!("why {question}{}", if args.question.call { " --call" } else { "" })];
    if args.pods.dry_run {
        return launcher.print(&nodes, &noted);
    }
    launcher.check_permissions().await?;
    let binaries = Binaries::load(&args.pods.binary)?;
    let pods =
        join_all(nodes.iter().map(|node| launcher.plan_if_able(node, &noted, &binaries))).await;
    let pods: Vec<_> = pods.into_iter().flatten().collect();

    let shutdown = Shutdown::on_signals()?;
    let (ready, ()) = tokio::join!(launcher.start(&pods, &binaries, &shutdown), launcher.sweep());
    let gathered = shutdown.wanted.run_until_cancelled(async {
        let arguments = SNAPSHOT.map(str::to_owned);
        let snapshots = ready.iter().map(async |(pod, _)| {
            Some((
                *pod,
                launcher
                    .unless_failed(&pod.node, launcher.records(pod, &arguments, &names).await)?,
            ))
        });
        let read;
        (read, evidence.traces) =
            join_all(snapshots).await.into_iter().flatten().unzip::<_, _, Vec<_>, _>();
        if let Some(node) = client_node.filter(|node| read.iter().all(|pod| pod.node != *node)) {
            bail!("there is no answer without the client's node, {node}");
        }
        if args.question.call {
            call(&launcher, &read, &question, &names, &mut evidence).await
        } else {
            Ok(())
        }
    });
    let gathered = gathered.await;
    launcher.delete(&pods, &shutdown).await;
    drop(ready);
    gathered.context("stopped before there was an answer")??;
    let stream = Recorder::write_all(recorder, &evidence.traces)?;
    let exit = why::show(&question, evidence, args.question.style(), stream)?;
    launcher.check_deleted()?;
    Ok(launcher.conclude(exit, nodes.len()))
}

/// It makes no pod.
async fn by_objects(args: &WhyArgs, question: &Question, names: &ClusterNames) -> Result<Exit> {
    let files = args.question.manifest_files()?;
    let (directory, _) = names.settled(&[]).await;
    let manifests = args.question.manifests(&files, directory.preferred_namespace())?;
    for namespace in manifests.namespaces_of(&question.targets()) {
        names.cluster.fetch_namespace(&namespace).await;
    }
    let (directory, _) = names.settled(&[]).await;
    ensure!(
        directory.cluster_policies().is_some(),
        "the API server has not listed the cluster's policies; see that `kubectl get networkpolicies` works"
    );
    objects::show(
        &objects::answer(question, &manifests, directory)?,
        args.question.style(),
        StdStream::Stdout,
    )
}

/// The client's first. What is wrong with TO is found here, before any pod is made.
fn pick_nodes(
    args: &WhyArgs,
    question: &Question,
    client_node: Option<String>,
    directory: &Directory,
    evidence: &Evidence,
) -> Result<Vec<String>> {
    if args.question.call && client_node.is_none() {
        return Err(usage(QuestionError::CannotCallFrom(question.from.to_string())));
    }
    let mut nodes = Vec::from_iter(client_node);
    let theirs = match (&question.to, &question.host) {
        (End::Node(name, _), _) => Vec::from_iter(name.clone()),
        (End::Target(target), host) => match (directory.select(target), host) {
            (Ok(_), _) => TargetScope::of(
                &Filter { targets: vec![target.clone()], ..Filter::default() },
                directory,
            )?
            .nodes(),
            (Err(_), Some(_)) if args.question.call => Vec::new(),
            (Err(error), _) => return Err(evidence.explain(question.unresolved(error))),
        },
        (End::Host, _) if args.question.call => Vec::new(),
        (End::Host, _) => return Err(usage(QuestionError::NeedsLookup(question.to_text()))),
    };
    nodes.extend(Vec::from_iter(theirs.into_iter().filter(|it| !nodes.contains(it))));
    if nodes.is_empty() {
        bail!(UsageError(format!(
            "neither {} nor {} is a pod, a node or a service that the API server knows; give one, as in pod/NAME",
            question.from,
            question.to_text()
        )));
    }
    let (found, cap) = (nodes.len(), usize::from(args.max_nodes));
    if found > cap {
        nodes.truncate(cap);
        console::tell(&format!(
            "Reading {cap} of {found} nodes; a call to the others is followed until it leaves. Raise --max-nodes."
        ));
    }
    Ok(nodes)
}

/// `pods` are those of `evidence`'s traces, which it replaces.
async fn call(
    launcher: &Launcher,
    pods: &[&TracerPod],
    question: &Question,
    names: &ClusterNames,
    evidence: &mut Evidence,
) -> Result<()> {
    let (position, arguments, ends) = plan_call(question, evidence)?;
    let stop = CancellationToken::new();
    let others = pods.iter().enumerate().filter(|(at, _)| *at != position && !ends.is_empty());
    let (tracers, starts): (Vec<_>, Vec<_>) = others
        .map(|(at, pod)| {
            let (started, has_started) = oneshot::channel();
            let traced = trace(launcher, pod, &ends, started, &stop);
            (async move { (at, launcher.unless_failed(&pod.node, traced.await)) }, has_started)
        })
        .unzip();
    let calling = async {
        // A tracer that fails drops its sender, and is not waited for.
        join_all(starts).await;
        let _stops_the_others = stop.clone().drop_guard();
        launcher.records(pods[position], &arguments, names).await
    };
    let (called, traced) = tokio::join!(calling, join_all(tracers));
    evidence.traces[position] =
        called.map_err(|error| anyhow!("{}: {error:#}", pods[position].node))?;
    for (at, records) in traced.into_iter().filter_map(|(at, records)| Some((at, records?))) {
        evidence.traces[at] = why::join(std::mem::take(&mut evidence.traces[at]), records, &[]);
    }
    evidence.has_calls = true;
    Ok(())
}

/// The position of the client's node, its arguments, and the addresses that the others are to trace. The node has no
/// credentials, so it is given addresses for all but a host name, which the pod has to look up.
fn plan_call(
    question: &Question,
    evidence: &Evidence,
) -> Result<(usize, Vec<String>, Vec<Endpoint>)> {
    let nodes = evidence.nodes()?;
    let client = nodes.client(question).map_err(|error| evidence.explain(error))?;
    let (position, from) = match (client.place, client.addresses.first()) {
        (ClientPlace::Inside(ns), _) if ns.is_node() => (ns.node, "node".to_owned()),
        (ClientPlace::Inside(ns), address) => {
            (ns.node, address.map_or(question.from.to_string(), ToString::to_string))
        }
        (ClientPlace::Outside, _) => {
            return Err(usage(QuestionError::CannotCallFrom(question.from.to_string())));
        }
    };
    let destinations = match nodes.destinations(question, &client) {
        Err(_) if question.host.is_some() => Vec::new(),
        found => found.map_err(|error| evidence.explain(error))?,
    };
    let backends: Vec<_> = destinations.iter().flat_map(|it| nodes.backends_at(*it)).collect();
    let mut arguments =
        Vec::from(["why", "--call", "--capture-only", "--write=-", &from].map(str::to_owned));
    arguments.push(match (&question.host, destinations.first()) {
        // A URL's scheme is what makes a word with no dot a host name.
        (Some(host), first) => {
            let port = host.port.or(first.map(|it| it.port)).filter(|it| *it != 0);
            format!("dns://{}{}", host.name, port.map(|it| format!(":{it}")).unwrap_or_default())
        }
        (None, first) => first.map(ToString::to_string).unwrap_or_default(),
    });
    arguments.extend(
        destinations
            .first()
            .map(|it| it.proto)
            .or(question.proto)
            .map(|it| format!("--proto={it}")),
    );
    if question.host.is_none() {
        arguments.extend(destinations.iter().map(|it| format!("--destination={}", it.socket())));
    }
    arguments.extend(backends.iter().map(|it| format!("--backend={}", it.socket())));
    Ok((position, arguments, destinations.into_iter().chain(backends).collect()))
}

/// A node's trace of the packets to `ends`, until `stop`.
async fn trace(
    launcher: &Launcher,
    pod: &TracerPod,
    ends: &[Endpoint],
    started: oneshot::Sender<()>,
    stop: &CancellationToken,
) -> Result<Vec<Record>> {
    // A backend's other clients may be many, and only the first moments are needed.
    const MAX_RECORDS: usize = 500_000;
    let mut arguments: Vec<_> = ends.iter().map(ToString::to_string).collect();
    arguments.push(format!("--duration={}", SHORT_VISIT.as_secs()));
    let (_unchanging, no_names) = watch::channel("[]".to_owned());
    let notify = |line: &str| console::tell(&format!("{}: {line}", pod.node));
    let enough = stop.child_token();
    let (output, running) = remote::trace(
        &launcher.api,
        &pod.name,
        &arguments,
        no_names,
        enough.clone().cancelled_owned(),
        notify,
    )
    .await?;
    let output = SyncIoBridge::new(output);
    let reading = tokio::task::spawn_blocking(move || {
        let (mut records, mut started) = (Vec::new(), Some(started));
        for record in Reader::new(output) {
            let record = record?;
            if let Some(started) = started.take_if(|_| matches!(record, Record::Start(_))) {
                let _ = started.send(());
            }
            records.push(record);
            if records.len() == MAX_RECORDS {
                enough.cancel();
            }
        }
        Ok::<_, tracer_capture::Error>(records)
    });
    let (ended, records) = tokio::join!(running, reading);
    ended?;
    records?.context("cannot read its trace")
}
