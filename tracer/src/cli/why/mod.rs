//! `viptrace why`.
//!
//! The traces that it answers from come from `files`, from this node (`live`), or from the kubectl plugin's pods. `show`
//! takes any of them to the answer, and `objects` adds manifests.

#[cfg(live)]
mod calls;
mod files;
#[cfg(live)]
mod live;
pub mod objects;
mod show;

use std::{net::SocketAddr, path::PathBuf};

use anyhow::Result;
pub use show::{Evidence, join, show};
use tracer_model::{
    cluster::{Directory, Unresolved},
    filter::UsageError,
    net::Proto,
};
use tracer_reach::{Question, QuestionError};
use tracer_terminal::{
    StdStream,
    results::{OutputFormat, OutputStyle},
};

use super::{
    args::{ClusterArgs, KernelArgs, SnapshotArgs},
    exit::Exit,
    recorder::Recorder,
};

pub const EXAMPLES: &str = "\
Examples:
  why pod/cart svc/web -n shop                    Simulate the call; nothing is sent
  why deploy/cart https://pay.example.com --call  Look the name up and call it, as the pod would
  why 203.0.113.7 node/worker-3:30080             From outside to a NodePort
  why deploy/cart svc/web --objects k8s/          Would these manifests allow it?

Exit status: 0 reachable or leaves, 1 could not do its job, 2 usage, 3 blocked or partial, 4 unknown.";

/// What the kubectl plugin takes too.
#[derive(Debug, clap::Args)]
pub struct QuestionArgs {
    /// pod/NAME, deploy/NAME, sts/NAME, ds/NAME, node/NAME or an address
    #[arg(value_name = "FROM")]
    from: String,
    /// svc/NAME, pod/NAME, an address, a host name or a URL, with :PORT unless it has only one
    #[arg(value_name = "TO")]
    to: String,
    /// The namespace of the names
    #[arg(short, long)]
    pub namespace: Option<String>,
    /// tcp, udp or icmp [default: that of the port]
    #[arg(long)]
    proto: Option<Proto>,
    /// Make the call and trace it: a handshake or a DNS query, to TO and to each of its backends
    #[arg(long)]
    pub call: bool,
    /// Answer as if these manifests were applied: a file, a folder, or - for standard input. It needs no cluster and no root
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with_all = ["call", "write"])]
    pub objects: Vec<PathBuf>,
    /// The format of the results
    #[arg(short, long, value_name = "FORMAT", default_value = "text", ignore_case = true)]
    output: OutputFormat,
    /// Show every backend's path, and each rule's text
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    pub snapshot: SnapshotArgs,
}

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    question: QuestionArgs,
    /// Answer from a snapshot that `viptrace check -w` wrote; give it once for each node. It needs no root
    #[arg(short, long, value_name = "FILE", conflicts_with_all = ["call", "btf", "kubeconfig", "context"])]
    read: Vec<PathBuf>,
    /// Take the manifests for all that there is, and read no API server and no node
    #[arg(long, requires = "objects", conflicts_with_all = ["read", "kubeconfig", "context"])]
    no_cluster: bool,
    /// What the kubectl plugin has found TO to stand for, and that service's backends
    #[arg(long, value_name = "ADDRESS:PORT", requires_all = ["call", "proto"], hide = true)]
    destination: Vec<SocketAddr>,
    #[arg(long, value_name = "ADDRESS:PORT", requires = "call", hide = true)]
    backend: Vec<SocketAddr>,
    /// Only write the capture, for the kubectl plugin
    #[arg(long, requires = "write", hide = true)]
    capture_only: bool,
    #[command(flatten)]
    kernel: KernelArgs,
    #[command(flatten)]
    cluster: ClusterArgs,
}

impl QuestionArgs {
    pub fn parse(&self) -> Result<Question> {
        Question::parse(&self.from, &self.to, self.namespace.as_deref(), self.proto).map_err(usage)
    }

    pub fn style(&self) -> OutputStyle {
        OutputStyle { format: self.output, verbose: self.verbose, quiet: false }
    }
}

/// A question that cannot be answered is a usage error, unless the API server failed to answer.
pub fn usage(error: QuestionError) -> anyhow::Error {
    match error {
        QuestionError::Unresolved(Unresolved::Unanswered { .. }) => error.into(),
        _ => UsageError(error.to_string()).into(),
    }
}

pub(super) fn run(args: &Args) -> Result<Exit> {
    let (question, capture) = (args.question.parse()?, args.question.snapshot.capture());
    if !args.question.objects.is_empty() {
        return run_with_objects(args, &question);
    }
    if let Some(path) = &capture.write {
        super::files::check_output(path, &args.read, capture.force)?;
    }
    let recorder = Recorder::new(&capture)?;
    let evidence = match &args.read[..] {
        #[cfg(live)]
        [] => live::gather(args, &question)?,
        #[cfg(not(live))]
        [] => anyhow::bail!(UsageError(
            "this build of viptrace cannot read a node; give a snapshot with -r".to_owned()
        )),
        paths => files::read(paths)?,
    };
    let stream = Recorder::write_all(recorder, &evidence.traces)?;
    if args.capture_only {
        return Ok(Exit::Finished);
    }
    show(&question, evidence, args.question.style(), stream)
}

fn run_with_objects(args: &Args, question: &Question) -> Result<Exit> {
    let (files, style) = (args.question.manifest_files()?, args.question.style());
    // A mistake in the files is told before any server is waited for.
    let manifests = args.question.manifests(&files, None)?;
    let (evidence, directory): (Option<Evidence>, _) = match &args.read[..] {
        #[cfg(live)]
        [] if !args.no_cluster => live::surroundings(args, question, &manifests)?,
        [] => (None, Directory::default()),
        paths => (Some(files::read(paths)?), Directory::default()),
    };
    let preferred = evidence
        .as_ref()
        .map_or(directory.preferred_namespace(), |it| it.preferred_namespace.as_deref());
    let manifests =
        if preferred.is_some() { args.question.manifests(&files, preferred)? } else { manifests };
    match evidence {
        Some(evidence) => {
            show::show_with_objects(question, &evidence, &manifests, style, StdStream::Stdout)
        }
        None => objects::show(
            &objects::answer(question, &manifests, directory)?,
            style,
            StdStream::Stdout,
        ),
    }
}
