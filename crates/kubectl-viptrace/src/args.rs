//! The command line: viptrace's own, and where and how to run it.

use std::{path::PathBuf, time::Duration};

use clap::Parser;
use tracer_terminal::results::OutputFormat;
use viptrace::cli::{
    args::{ClusterArgs, SnapshotArgs, TraceArgs, duration},
    why::{self, QuestionArgs},
};

const EXAMPLES: &str = "\
Examples:
  kubectl viptrace why pod/cart svc/web -n shop    Say whether a pod can reach a service, and if not, why
  kubectl viptrace check --all-nodes               Prove that the nodes work, and agree with each other
  kubectl viptrace svc/web -n shop                 Trace a service on the nodes of its pods
  kubectl viptrace svc/web pod/cart-0 -n shop      Trace on a client's node too
  kubectl viptrace deploy/cart -n shop             Trace a workload's pods, as they come and go
  kubectl viptrace --drops --node worker-3         Show every drop on one node
  kubectl viptrace svc/web -n shop -w web.pcapng   Save one capture of all the nodes
  kubectl viptrace top svc/web -n shop             See which backends fail or are slow
  kubectl viptrace findings                        List what the nodes' watches have found

Exit status: 0 finished, 1 could not do its job or a node is missing, 2 usage, 3 an error finding under \
--fail-on-finding, or a failing call under why, 4 why cannot tell.";

const KUBECONFIG_HELP: &str = "The kubeconfig [default: $KUBECONFIG or ~/.kube/config]";

const NOT_FOR_TOP: [&str; 3] = ["output", "verbose", "quiet"];

/// A privileged pod should not outlive a forgotten terminal.
const USUAL_DURATION: Duration = Duration::from_secs(3600);

/// Traces packets on a cluster's nodes from short-lived privileged pods, and shows one merged trace.
#[derive(Debug, Parser)]
#[command(name = "kubectl-viptrace", bin_name = "kubectl viptrace", version, after_help = EXAMPLES)]
#[command(args_conflicts_with_subcommands = true)]
pub struct PluginCli {
    #[command(subcommand)]
    pub(crate) command: Option<PluginCommand>,
    #[command(flatten)]
    pub(crate) args: Args,
}

#[derive(Debug, clap::Subcommand)]
pub(crate) enum PluginCommand {
    /// Say whether FROM can reach TO, and if not, why, from the nodes of both ends
    Why(Box<WhyArgs>),
    /// Simulate the calls that must work on each node, and hold the nodes against each other
    Check(Box<CheckArgs>),
    /// Show the nodes' services, backends and findings on a screen that keeps up to date
    #[command(mut_args(|arg| if NOT_FOR_TOP.contains(&arg.get_id().as_str()) { arg.hide(true) } else { arg }))]
    Top(Box<Args>),
    /// List the findings of the nodes' watches
    Findings(FindingsArgs),
    /// Save a watch's finding, with what the other nodes' watches have of it, as one capture
    Fetch(FetchArgs),
}

#[derive(Debug, clap::Args)]
#[command(after_help = why::EXAMPLES)]
#[command(mut_arg("kubeconfig", |arg| arg.help(KUBECONFIG_HELP)))]
pub(crate) struct WhyArgs {
    #[command(flatten)]
    pub question: QuestionArgs,
    /// The most nodes to read: the client's, and those with the most backends
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    pub max_nodes: u16,
    #[command(flatten)]
    pub cluster: ClusterArgs,
    #[command(flatten)]
    pub pods: PodArgs,
}

#[derive(Debug, clap::Args)]
#[command(mut_arg("kubeconfig", |arg| arg.help(KUBECONFIG_HELP)))]
pub(crate) struct CheckArgs {
    /// Check these nodes [default: the first five]
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = object_name)]
    pub node: Vec<String>,
    /// Check every Linux node
    #[arg(long, conflicts_with = "node")]
    pub all_nodes: bool,
    /// How many nodes to work on at a time
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..))]
    pub parallel: u16,
    /// Have each node send a few others a small echo request and a full-size one
    #[arg(long)]
    pub call: bool,
    /// The format of the results
    #[arg(short, long, value_name = "FORMAT", default_value = "text", ignore_case = true)]
    pub output: OutputFormat,
    /// Exit with status 3 if there is a warning
    #[arg(long)]
    pub fail_on_finding: bool,
    #[command(flatten)]
    pub snapshot: SnapshotArgs,
    #[command(flatten)]
    pub cluster: ClusterArgs,
    #[command(flatten)]
    pub pods: PodArgs,
}

#[derive(Debug, clap::Args)]
pub(crate) struct WatchArgs {
    /// The namespace of the watches' DaemonSet
    #[arg(short, long, default_value = "viptrace", value_parser = object_name)]
    pub namespace: String,
    /// The format of the results
    #[arg(short, long, value_name = "FORMAT", default_value = "text", ignore_case = true)]
    pub output: OutputFormat,
    #[command(flatten)]
    pub cluster: ClusterArgs,
}

#[derive(Debug, clap::Args)]
pub(crate) struct FindingsArgs {
    /// Only those of these nodes
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = object_name)]
    pub node: Vec<String>,
    #[command(flatten)]
    pub watches: WatchArgs,
}

#[derive(Debug, clap::Args)]
pub(crate) struct FetchArgs {
    /// As `kubectl viptrace findings` lists it, such as worker-3/12
    #[arg(value_name = "NODE/ID")]
    pub finding: String,
    /// The capture's file [default: NODE-ID.pcapng]
    #[arg(short, long, value_name = "FILE")]
    pub write: Option<PathBuf>,
    /// Overwrite that file if it exists
    #[arg(long)]
    pub force: bool,
    #[command(flatten)]
    pub watches: WatchArgs,
}

#[derive(Debug, clap::Args)]
#[command(mut_arg("duration", |arg| arg.help("Stop after this long, such as 10s or 5m [default: 1h]")))]
#[command(mut_arg("btf", |arg| arg.hide(true)))]
#[command(mut_arg("kubeconfig", |arg| arg.help(KUBECONFIG_HELP)))]
pub(crate) struct Args {
    /// The trace is shown by `top`.
    #[arg(skip)]
    pub(crate) is_top: bool,
    #[command(flatten)]
    pub(crate) trace: TraceArgs,
    #[command(flatten)]
    pub(crate) nodes: NodeArgs,
    #[command(flatten)]
    pub(crate) pods: PodArgs,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Nodes")]
pub(crate) struct NodeArgs {
    /// Trace on these nodes [default: those of the targets' pods]
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = object_name)]
    pub node: Vec<String>,
    /// Trace on every Linux node, up to --max-nodes
    #[arg(long, conflicts_with = "node")]
    pub all_nodes: bool,
    /// The most nodes to pick; --node is not limited
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    pub max_nodes: u16,
}

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Pods")]
pub(crate) struct PodArgs {
    /// Where the tracing pods run [default: that of -n, or the context's]
    #[arg(long, value_name = "NAMESPACE", value_parser = object_name)]
    pub pod_namespace: Option<String>,
    /// The image that viptrace is copied into; it needs sh, gzip and the basic utilities
    #[arg(long, default_value = "docker.io/library/busybox:1.37")]
    pub image: String,
    /// A static Linux viptrace, once for each architecture [default: the one beside this program or on PATH]
    #[arg(long, value_name = "FILE")]
    pub binary: Vec<PathBuf>,
    /// Run in spite of a NoExecute taint with this key
    #[arg(long, value_name = "KEY", value_delimiter = ',')]
    pub tolerate: Vec<String>,
    /// How long a pod may take to start and to receive viptrace
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = duration)]
    pub start_timeout: Duration,
    /// Print the pods' manifests, and create nothing
    #[arg(long)]
    pub dry_run: bool,
}

impl Args {
    pub(crate) fn duration(&self) -> Duration {
        self.trace.duration.unwrap_or(USUAL_DURATION)
    }
}

/// It goes into URLs. `node/NAME` is how kubectl prints a node.
fn object_name(text: &str) -> Result<String, String> {
    let text = text.trim().to_ascii_lowercase();
    let name = text.strip_prefix("node/").unwrap_or(&text);
    let is_valid = name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(|it| it.is_ascii_alphanumeric() || "-.".contains(it));
    if is_valid {
        Ok(name.to_owned())
    } else {
        Err("not the name of a Kubernetes object".to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_arguments_are_consistent() {
        <PluginCli as clap::CommandFactory>::command().debug_assert();
    }

    #[test]
    fn a_node_is_named_as_kubectl_prints_it() {
        assert_eq!(object_name("node/Worker-1.lan").as_deref(), Ok("worker-1.lan"));
        for text in ["", "..", "a/b", "a?b"] {
            assert!(object_name(text).is_err(), "{text}");
        }
    }
}
