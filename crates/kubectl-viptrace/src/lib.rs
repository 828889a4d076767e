//! `kubectl viptrace`: runs viptrace in a short-lived pod on each node, and shows one merged trace.
//!
//! `plan` turns the arguments into nodes and addresses, `pod` runs the tracer on one node, `show` merges
//! what the nodes send, and `session` takes them through that in order. Only this side talks to the API
//! server, so the pods hold no token. `why` and `check` have the same pods, from `launcher`, send snapshots. `watches` is
//! apart from that: it asks the pods of `viptrace watch`.
#![doc(hidden)]

mod access;
mod args;
mod binary;
mod check;
mod launcher;
mod missing;
mod names;
mod plan;
mod pod;
mod session;
mod show;
mod shutdown;
mod watches;
mod why;

use std::process::ExitCode;

pub use args::PluginCli;
use args::{Args, PluginCommand};
use clap::Parser;

pub fn main() -> ExitCode {
    viptrace::cli::prepare();
    viptrace::cli::conclude(run(PluginCli::parse()))
}

fn run(cli: PluginCli) -> anyhow::Result<viptrace::cli::Exit> {
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(async {
        match cli.command {
            None => session::run(cli.args).await,
            Some(PluginCommand::Why(args)) => why::run(&args).await,
            Some(PluginCommand::Check(args)) => check::run(&args).await,
            Some(PluginCommand::Top(args)) => session::run(Args { is_top: true, ..*args }).await,
            Some(PluginCommand::Findings(args)) => watches::list(&args).await,
            Some(PluginCommand::Fetch(args)) => watches::fetch(args).await,
        }
    });
    // Output that nobody reads must not hold up the exit.
    runtime.shutdown_background();
    outcome
}
