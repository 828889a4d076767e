//! The command line and its subcommands.

use std::path::PathBuf;

use clap::{Parser, Subcommand};

use super::args::TraceArgs;

const EXAMPLES: &str = "\
Examples:
  viptrace why pod/cart svc/web    Say whether a pod can reach a service, and if not, why
  viptrace check                   Prove that this node works
  viptrace 10.96.0.10:53           Trace a service by its address
  viptrace svc/web -n shop         Trace a service by its name
  viptrace pod/db-0 --port 5432    Trace a pod's traffic on one port
  viptrace tcp port 80             Trace what tcpdump would show
  viptrace --drops --duration 30s  Show every drop on the node for half a minute
  viptrace top                     See which services fail or are slow
  viptrace watch --dir faults      Wait for a fault, and keep its evidence

Exit status: 0 finished, 1 could not do its job, 2 usage, 3 an error finding under --fail-on-finding, or a \
failing call under why, 4 why cannot tell.";

/// Shows each packet's path through a Kubernetes node, and says why a connection fails.
#[derive(Debug, Parser)]
#[command(name = "viptrace", version, args_conflicts_with_subcommands = true, after_help = EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    pub(super) command: Option<CliCommand>,
    #[command(flatten)]
    pub(super) trace: TraceArgs,
    /// Replay this capture, as `viptrace read` does
    #[arg(short, long, value_name = "FILE", help_heading = "Capture")]
    #[arg(conflicts_with_all = ["duration", "no_rules", "stack", "probe", "btf", "stop_on_finding", "max_size"])]
    pub(super) read: Vec<PathBuf>,
}

#[derive(Debug, Subcommand)]
pub(super) enum CliCommand {
    /// Say whether FROM can reach TO, and if not, why
    Why(Box<super::why::Args>),
    /// Show services, backends and findings on a screen that keeps up to date
    Top(super::top::Args),
    /// Wait for faults on all of the node's traffic, for as long as it takes, and keep their evidence
    #[cfg(live)]
    Watch(super::watch::Args),
    /// List the findings that a watch has kept in its folder
    Findings(super::findings::Args),
    /// Replay captures, viptrace's or tcpdump's, joining those of several nodes
    Read(super::read::Args),
    /// Write a report on captures, for an issue or a browser
    Report(super::report::Args),
    /// Copy a capture with its addresses and names replaced
    Anonymize(super::anonymize::Args),
    /// Say what this node is, and simulate the calls that must work on any node
    #[cfg(live)]
    Check(super::check::Args),
    /// The calls of `kubectl viptrace check --call`. No service or pod can have this name
    #[cfg(live)]
    #[command(name = "_echo", hide = true)]
    Echo(super::echo::Args),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_arguments_are_consistent() {
        <Cli as clap::CommandFactory>::command().debug_assert();
    }
}
