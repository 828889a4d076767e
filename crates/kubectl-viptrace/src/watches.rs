//! `kubectl viptrace findings` and `fetch`: what the nodes' watches have kept.
//!
//! Both run `viptrace findings` in the watches' pods, through the API server. So whoever may not run a command
//! there gets no packet.

use std::{
    io::{self, Cursor},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, ResourceExt,
    api::{AttachParams, ListParams},
};
use tokio::{io::AsyncReadExt, time::timeout};
use tracer_analysis::DriverOptions;
use tracer_capture::{Reader, TraceId};
use tracer_model::{filter::UsageError, record::Record};
use tracer_replay::{RecordSource, ReplayMessage, ReplayObserver};
use tracer_terminal::{
    console,
    results::{self, OutputStyle},
};
use tracer_watch::index::IndexEntry;
use viptrace::cli::{Exit, args::CaptureArgs, findings, recorder::Recorder};

use crate::{
    access::{self, ask, cause},
    args::{FetchArgs, FindingsArgs, WatchArgs},
    pod::remote::outcome,
};

const SELECTOR: &str = "app.kubernetes.io/name=viptrace-watch";
const AT_ONCE: usize = 16;
const ANSWER_LIMIT: Duration = Duration::from_secs(60);
const MAX_BYTES: u64 = 64 << 20;
/// Findings on two nodes can be of one fault if no more than this lies between them.
const SAME_TIME: Duration = Duration::from_secs(10);
const MAX_JOINED: usize = 8;

struct Watches {
    api: Api<Pod>,
    /// Each node that has answered, with its pod.
    pods: Vec<(String, String)>,
    entries: Vec<IndexEntry>,
    is_complete: bool,
}

pub(crate) async fn list(args: &FindingsArgs) -> Result<Exit> {
    let watches = Watches::ask(&args.watches, &args.node).await?;
    findings::list(&watches.entries, args.watches.output, |entry| handle(entry, &watches.entries))?;
    Ok(if watches.is_complete { Exit::Finished } else { Exit::Failed })
}

pub(crate) async fn fetch(args: FetchArgs) -> Result<Exit> {
    let Some((node, id)) = args.finding.trim().trim_start_matches("node/").split_once('/') else {
        bail!(UsageError(
            "name a finding as NODE/ID, as `kubectl viptrace findings` lists it".to_owned()
        ));
    };
    let usual = || PathBuf::from(format!("{node}-{}.pcapng", id.trim_end_matches(".pcapng")));
    let path = args.write.clone().unwrap_or_else(usual);
    let capture = CaptureArgs {
        write: Some(path.clone()),
        force: args.force,
        snaplen: None,
        max_size: None,
        max_files: 0,
    };
    let recorder = Recorder::new(&capture)?.context("no file is named")?;

    let watches = Watches::ask(&args.watches, &[]).await?;
    let is_named =
        |it: &&IndexEntry| it.node == node && (it.capture == id || it.id.to_string() == id);
    let wanted = watches.entries.iter().rfind(is_named);
    let wanted = wanted.with_context(|| {
        format!("{node} has no finding {id}; `kubectl viptrace findings` lists those that are kept")
    })?;
    let mut sources = vec![watches.capture(wanted).await?];
    let mut is_complete = watches.is_complete;
    for other in related(wanted, &watches.entries) {
        match watches.capture(other).await {
            Ok(source) => sources.push(source),
            Err(error) => {
                console::tell(&format!("error: {error:#}"));
                is_complete = false;
            }
        }
    }

    let style = OutputStyle { format: args.watches.output, verbose: false, quiet: false };
    let mut output = results::open(style, recorder.target().stream_for_results());
    let mut observer = FetchObserver(recorder);
    let replayed =
        tracer_replay::run(sources, DriverOptions::default(), output.as_mut(), &mut observer)?;
    let nodes = replayed.status.nodes;
    let plural = if nodes == 1 { "" } else { "s" };
    console::tell(&format!("Saved {}, from {nodes} node{plural}.", path.display()));
    Ok(if is_complete && replayed.failed == 0 { Exit::Finished } else { Exit::Failed })
}

/// Numbers begin again with each run of a watch, so an older finding goes by its file's name.
fn handle(entry: &IndexEntry, all: &[IndexEntry]) -> String {
    match all.iter().rfind(|other| other.node == entry.node && other.id == entry.id) {
        Some(latest) if latest == entry => format!("{}/{}", entry.node, entry.id),
        _ => format!("{}/{}", entry.node, entry.capture),
    }
}

/// For each other node, the finding that is about one of the same addresses and began closest in time.
fn related<'a>(wanted: &IndexEntry, all: &'a [IndexEntry]) -> Vec<&'a IndexEntry> {
    let is_before = |one: &IndexEntry, other: &IndexEntry| {
        other.first_seen.duration_since(one.last_seen).as_secs_f64() > SAME_TIME.as_secs_f64()
    };
    let mut related: Vec<_> = all
        .iter()
        .filter(|it| it.node != wanted.node && !is_before(it, wanted) && !is_before(wanted, it))
        .filter(|it| it.addresses.iter().any(|address| wanted.addresses.contains(address)))
        .collect();
    let distance = |it: &IndexEntry| it.first_seen.duration_since(wanted.first_seen).abs();
    related.sort_by_key(|it| (&it.node, distance(it)));
    related.dedup_by_key(|it| &it.node);
    related.sort_by_key(|it| distance(it));
    related.truncate(MAX_JOINED - 1);
    related
}

struct FetchObserver<'a>(Recorder<'a>);

impl ReplayObserver for FetchObserver<'_> {
    fn message(&mut self, message: ReplayMessage) {
        console::tell(&message.to_string());
    }

    fn record(&mut self, node: TraceId, record: &Record) -> io::Result<()> {
        self.0.write(node, record)
    }
}

impl Watches {
    /// Asks these nodes or, with none, all. The user is told of each that does not answer.
    async fn ask(args: &WatchArgs, nodes: &[String]) -> Result<Self> {
        let WatchArgs { namespace, cluster, .. } = args;
        let api = Api::<Pod>::namespaced(access::connect(cluster).await?, namespace);
        let listed = ask(api.list(&ListParams::default().labels(SELECTOR))).await;
        let listed = listed.map_err(|error| cause(&error)).map_err(|cause| {
            anyhow!("cannot list the watches' pods: {cause}; ask for that right, or check -n")
        })?;
        let node_of = |pod: &Pod| pod.spec.as_ref()?.node_name.clone();
        let mut pods: Vec<_> =
            listed.iter().filter_map(|pod| Some((node_of(pod)?, pod.name_any()))).collect();
        ensure!(
            !pods.is_empty(),
            "no watch runs in namespace {namespace}; apply deploy/viptrace.yaml, or name its namespace with -n"
        );
        if let Some(absent) = nodes.iter().find(|node| !pods.iter().any(|(own, _)| own == *node)) {
            bail!("no watch runs on {absent}; see `kubectl get pods -n {namespace} -o wide`");
        }
        pods.retain(|(node, _)| nodes.is_empty() || nodes.contains(node));

        let mut watches = Self { api, pods: Vec::new(), entries: Vec::new(), is_complete: true };
        let answers = stream::iter(&pods).map(|(_, pod)| watches.entries_in(pod)).buffered(AT_ONCE);
        let answers: Vec<_> = answers.collect().await;
        for ((node, pod), answer) in pods.into_iter().zip(answers) {
            match answer {
                Ok(entries) => {
                    watches.entries.extend(
                        entries.into_iter().map(|it| IndexEntry { node: node.clone(), ..it }),
                    );
                    watches.pods.push((node, pod));
                }
                Err(error) => {
                    console::tell(&format!("error: the findings of {node} are missing: {error:#}"));
                    watches.is_complete = false;
                }
            }
        }
        watches.entries.sort_by_key(|entry| entry.first_seen);
        Ok(watches)
    }

    async fn entries_in(&self, pod: &str) -> Result<Vec<IndexEntry>> {
        let lines = self.run(pod, "--output=json").await?;
        let entries =
            serde_json::Deserializer::from_slice(&lines).into_iter().collect::<Result<_, _>>();
        entries.context("its list cannot be read; use a plugin that is as new as its viptrace")
    }

    async fn capture(&self, entry: &IndexEntry) -> Result<RecordSource> {
        let name = format!("{}/{}", entry.node, entry.id);
        let pod = self.pods.iter().find(|(node, _)| *node == entry.node);
        let (_, pod) = pod.context("its node has no watch")?;
        let bytes = self.run(pod, &format!("--capture={}", entry.capture)).await;
        let bytes = bytes.with_context(|| format!("cannot fetch {name}"))?;
        Ok(RecordSource::file(name, Reader::new(Box::new(Cursor::new(bytes)))))
    }

    /// The output of `viptrace findings` in a pod.
    async fn run(&self, pod: &str, option: &str) -> Result<Vec<u8>> {
        let (command, streams) = (["viptrace", "findings", option], AttachParams::default());
        let mut process = ask(self.api.exec(pod, command, &streams)).await.map_err(|error| {
            let cause = cause(&error);
            anyhow!("cannot run a command in {pod}: {cause}; check that `kubectl exec` works there")
        })?;
        let (stdout, stderr) =
            process.stdout().zip(process.stderr()).context("the connection lacks a stream")?;
        let (mut stdout, mut stderr) = (stdout.take(MAX_BYTES), stderr.take(MAX_BYTES));
        let (mut output, mut errors) = (Vec::new(), Vec::new());
        let ended = async {
            tokio::join!(
                outcome(&mut process),
                stdout.read_to_end(&mut output),
                stderr.read_to_end(&mut errors)
            )
            .0
        };
        match timeout(ANSWER_LIMIT, ended).await {
            Ok(Some(Ok(()))) => Ok(output),
            Ok(Some(Err(status))) => {
                bail!("{}", String::from_utf8_lossy(&errors).lines().next().unwrap_or(&status))
            }
            Ok(None) | Err(_) => bail!("the connection to {pod} broke; try again"),
        }
    }
}
