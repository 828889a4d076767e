//! `cargo xtask`: sets up the toolchain, builds the probes, and runs the tests and the demo.

mod artifacts;
mod bench;
mod cluster;
mod dataplane;
mod demo;
mod dist;
mod ebpf;
mod guest;
mod paths;
mod process;
mod record;
mod setup;
mod test;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// viptrace's development commands. Each one first installs what it lacks, and says so.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install everything that the other commands need
    Setup,
    /// Compile the probes into the objects that the binary embeds
    BuildEbpf {
        /// Write nothing, and fail if an object differs from what its source gives
        #[arg(long)]
        check: bool,
    },
    /// Run clippy on the probes, for their real target
    ClippyEbpf,
    /// Run every test, or those of one stage
    Test(test::Options),
    /// Record the scenarios that have no recording, and write every snapshot again
    Record {
        /// Record nothing, which needs no root
        #[arg(long)]
        snapshots_only: bool,
    },
    /// Run a command as root in a throw-away guest that sees this machine's files
    Guest {
        series: guest::Series,
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<String>,
    },
    /// Trace a fault on a small node made of network namespaces, repair it, and trace again
    Demo {
        /// same-node (the default), replicas, dns, not-ready, node-address or flap
        fault: Option<String>,
    },
    /// Build the static programs, and pack them into target/dist
    Dist {
        /// The folder that they will be fetched from, for the krew manifest
        #[arg(long, value_name = "URL")]
        published_at: Option<String>,
    },
    /// Measure what tracing costs, as ratios to an untraced node
    Bench(bench::Options),
}

fn run() -> Result<ExitCode> {
    if ebpf::wrapper::is_active() {
        return ebpf::wrapper::exec();
    }
    match Task::parse() {
        Task::Setup => setup::everything()?,
        Task::BuildEbpf { check: false } => ebpf::write()?,
        Task::BuildEbpf { check: true } => ebpf::check()?,
        Task::ClippyEbpf => ebpf::clippy()?,
        Task::Test(options) => return test::run(options),
        Task::Record { snapshots_only } => record::run(snapshots_only)?,
        Task::Guest { series, command } => guest::run(series, &command)?,
        Task::Bench(options) => bench::run(&options)?,
        Task::Demo { fault } => demo::run(fault.as_deref())?,
        Task::Dist { published_at } => dist::run(published_at.as_deref())?,
    }
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
