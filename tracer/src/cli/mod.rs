//! Arguments, and the wiring of sources, analysis and output.

mod anonymize;
pub mod args;
#[cfg(live)]
mod check;
mod command;
#[cfg(live)]
mod echo;
mod exit;
mod files;
mod filter;
pub mod findings;
mod read;
pub mod recorder;
mod report;
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
mod resolver;
mod selection;
mod tcpdump;
mod top;
#[cfg(live)]
mod trace;
#[cfg(live)]
mod watch;
pub mod why;

use std::{io, process::ExitCode};

use clap::{CommandFactory, Parser};
pub use command::Cli;
use command::CliCommand;
pub use exit::{Exit, conclude};

pub fn main() -> ExitCode {
    env_logger::Builder::from_env(
        env_logger::Env::default().default_filter_or("off,viptrace=warn,tracer_collect=warn"),
    )
    .init();
    prepare();
    conclude(run(Cli::parse()))
}

/// To be called before anything else.
pub fn prepare() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    resolver::use_built_in_sources();
}

fn run(cli: Cli) -> anyhow::Result<Exit> {
    match cli.command {
        Some(CliCommand::Why(args)) => why::run(&args),
        #[cfg(live)]
        Some(CliCommand::Echo(args)) => echo::run(&args),
        Some(CliCommand::Top(args)) => top::run(&args),
        #[cfg(live)]
        Some(CliCommand::Watch(args)) => watch::run(&args),
        Some(CliCommand::Findings(args)) => findings::run(&args),
        Some(CliCommand::Read(args)) => read::run(&args),
        Some(CliCommand::Report(args)) => report::run(&args),
        Some(CliCommand::Anonymize(args)) => anonymize::run(&args),
        #[cfg(live)]
        Some(CliCommand::Check(args)) => check::run(&args),
        Some(CliCommand::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "viptrace", &mut script);
            io::Write::write_all(&mut io::stdout(), &script)?;
            Ok(Exit::Finished)
        }
        None if !cli.read.is_empty() => read::run(&read::Args::of_trace(cli.read, cli.trace)),
        #[cfg(live)]
        None => trace::run(&cli.trace),
        #[cfg(not(live))]
        None => anyhow::bail!("this build of viptrace cannot trace; run it on a Linux node"),
    }
}
