//! Creates the pods of one run, and deletes them whatever happened.

use std::{
    cell::RefCell,
    io::{self, Write},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use futures_util::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, ResourceExt, api::PostParams};
use tracer_capture::Reader;
use tracer_model::record::{Fact, Record};
use tracer_terminal::console;
use viptrace::cli::Exit;

use crate::{
    access::{self, ask},
    args::PodArgs,
    binary::Binaries,
    missing::MissingNodes,
    names::ClusterNames,
    plan::{self, PlannedNode},
    pod::{self, remote},
    shutdown::Shutdown,
};

/// For a pod that only reads its node and makes a few calls.
pub(crate) const SHORT_VISIT: Duration = Duration::from_secs(600);
pub(crate) const SNAPSHOT: [&str; 3] = ["check", "--snapshot-only", "--write=-"];

pub(crate) struct Launcher {
    pub api: Api<Pod>,
    pub missing: MissingNodes,
    /// The steps of each pod's start are not told.
    pub is_quiet: bool,
    client: Client,
    namespace: String,
    args: PodArgs,
    /// How long a pod is needed, once it runs.
    duration: Duration,
    undeleted: RefCell<Vec<String>>,
}

/// A pod that is planned or exists.
pub(crate) struct TracerPod {
    pub node: String,
    pub name: String,
    manifest: Pod,
}

impl Launcher {
    /// `namespace` is that of `-n`.
    pub(crate) fn new(
        client: &Client,
        args: &PodArgs,
        namespace: Option<String>,
        duration: Duration,
    ) -> Self {
        let namespace = args
            .pod_namespace
            .clone()
            .or(namespace)
            .unwrap_or_else(|| client.default_namespace().to_owned());
        Self {
            api: Api::namespaced(client.clone(), &namespace),
            missing: MissingNodes::default(),
            is_quiet: false,
            client: client.clone(),
            namespace,
            args: args.clone(),
            duration,
            undeleted: RefCell::default(),
        }
    }

    pub(crate) async fn check_permissions(&self) -> Result<()> {
        access::check_permissions(&self.client, &self.namespace).await
    }

    /// `arguments` are only noted, for whoever audits the pod.
    pub(crate) fn plan(&self, node: &str, arguments: &[String]) -> Result<TracerPod> {
        let manifest = pod::manifest(&self.args, self.duration, &self.namespace, node, arguments)?;
        Ok(TracerPod { node: node.to_owned(), name: manifest.name_any(), manifest })
    }

    /// The same, if the node exists and can run it.
    pub(crate) async fn plan_if_able(
        &self,
        node: &str,
        arguments: &[String],
        binaries: &Binaries,
    ) -> Option<TracerPod> {
        let found = self
            .unless_failed(node, plan::find_node(&self.client, node, &self.args.tolerate).await)?;
        self.has_binary_for(&found, binaries)
            .then(|| self.unless_failed(node, self.plan(node, arguments)))?
    }

    pub(crate) fn has_binary_for(&self, node: &PlannedNode, binaries: &Binaries) -> bool {
        let fitting = node.architecture.as_deref().map(|it| binaries.for_architecture(it));
        self.unless_failed(&node.name, fitting.transpose()).is_some()
    }

    /// `--dry-run`
    pub(crate) fn print<'a>(
        &self,
        nodes: impl IntoIterator<Item = &'a String>,
        arguments: &[String],
    ) -> Result<Exit> {
        for node in nodes {
            write!(
                io::stdout(),
                "---\n{}",
                serde_saphyr::to_string(&self.plan(node, arguments)?.manifest)?
            )?;
        }
        Ok(Exit::Finished)
    }

    /// `None`, after telling the user, for a node that failed.
    pub(crate) fn unless_failed<T>(&self, node: &str, outcome: Result<T>) -> Option<T> {
        outcome.inspect_err(|error| self.missing.add(node, error)).ok()
    }

    /// Gives the pods that run and have viptrace. From here on all have to be [deleted](Self::delete). No creation is
    /// abandoned half-way, or its pod could appear after its deletion.
    pub(crate) async fn start<'a>(
        &self,
        pods: &'a [TracerPod],
        binaries: &Binaries,
        shutdown: &Shutdown,
    ) -> Vec<(&'a TracerPod, remote::PodKeepalive)> {
        let created = join_all(pods.iter().map(|it| self.create(it))).await;
        let prepared =
            join_all(created.into_iter().flatten().map(|pod| self.prepare(pod, binaries)));
        shutdown
            .wanted
            .run_until_cancelled(prepared)
            .await
            .into_iter()
            .flatten()
            .flatten()
            .collect()
    }

    /// Deletes what earlier runs have left.
    pub(crate) async fn sweep(&self) {
        pod::sweep(&self.api).await;
    }

    async fn create<'a>(&self, pod: &'a TracerPod) -> Option<&'a TracerPod> {
        let created = ask(self.api.create(&PostParams::default(), &pod.manifest)).await;
        let created = created.map_err(|error| access::explain_creation(&error, &self.namespace));
        self.unless_failed(&pod.node, created)?;
        self.report(pod, &format!("created pod {}/{}", self.namespace, pod.name));
        Some(pod)
    }

    async fn prepare<'a>(
        &self,
        pod: &'a TracerPod,
        binaries: &Binaries,
    ) -> Option<(&'a TracerPod, remote::PodKeepalive)> {
        let prepared =
            pod::prepare(&self.api, &pod.name, &self.args, binaries, |step| self.report(pod, step))
                .await;
        let hold = self.unless_failed(&pod.node, prepared);
        if hold.is_none() {
            // It might yet start while the others work. A failure is met again at the end.
            pod::delete(&self.api, std::slice::from_ref(&pod.name)).await;
        }
        Some((pod, hold?))
    }

    fn report(&self, pod: &TracerPod, step: &str) {
        if !self.is_quiet {
            console::tell(&format!("{}: {step}", pod.node));
        }
    }

    /// The output of a command of viptrace's that ends by itself.
    pub(crate) async fn run(&self, pod: &TracerPod, arguments: &[String]) -> Result<Vec<u8>> {
        let notify = |line: &str| console::tell(&format!("{}: {line}", pod.node));
        let ran = tokio::time::timeout(
            self.duration,
            remote::run(&self.api, &pod.name, arguments, notify),
        )
        .await;
        ran.context("viptrace did not end there; see if the node is overloaded")?
    }

    /// The records of such a command's capture, with what the API server says of the cluster ahead of them.
    pub(crate) async fn records(
        &self,
        pod: &TracerPod,
        arguments: &[String],
        names: &ClusterNames,
    ) -> Result<Vec<Record>> {
        let records = Reader::new(io::Cursor::new(self.run(pod, arguments).await?));
        let mut records =
            records.collect::<Result<Vec<_>, _>>().context("cannot read its snapshot")?;
        let time = records.first().map(Record::time).unwrap_or_default();
        // The objects are taken after the snapshot, so that a node that is ahead of them cannot look stale.
        records.splice(
            ..0,
            names.cluster.directory().facts().map(|fact| Record::Fact(time, Fact::Cluster(fact))),
        );
        let stale = tracer_reach::KnownNode::read(&records).and_then(|it| it.stale_services());
        records.splice(..0, stale.map(|it| Record::Fact(time, Fact::StaleServices(it))));
        Ok(records)
    }

    pub(crate) async fn delete(&self, pods: &[TracerPod], shutdown: &Shutdown) {
        let names: Vec<_> = pods.iter().map(|pod| pod.name.clone()).collect();
        let left = shutdown.at_once.run_until_cancelled(pod::delete(&self.api, &names)).await;
        self.undeleted.borrow_mut().extend(left.unwrap_or(names));
    }

    pub(crate) fn check_deleted(&self) -> Result<()> {
        let left = self.undeleted.borrow().join(" ");
        if !left.is_empty() {
            bail!(
                "not every pod could be deleted. They end by themselves; to remove them, run:\n  \
                 kubectl delete pod -n {} --ignore-not-found {left}",
                self.namespace
            );
        }
        Ok(())
    }

    /// A run that lacks some of its `planned` nodes has failed, unless it has found a fault anyway.
    pub(crate) fn conclude(&self, exit: Exit, planned: usize) -> Exit {
        let Some(verdict) = self.missing.verdict(planned) else { return exit };
        console::tell(&format!("error: {verdict}"));
        if exit == Exit::Finding { exit } else { Exit::Failed }
    }
}
