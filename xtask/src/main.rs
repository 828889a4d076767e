//! `cargo xtask`: sets up the toolchain, builds the probes, and runs the tests and the demo.

mod ebpf;
mod paths;
mod process;
mod setup;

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
}

fn run() -> Result<()> {
    if ebpf::wrapper::is_active() {
        return ebpf::wrapper::exec();
    }
    match Task::parse() {
        Task::Setup => setup::everything(),
        Task::BuildEbpf { check: false } => ebpf::write(),
        Task::BuildEbpf { check: true } => ebpf::check(),
        Task::ClippyEbpf => ebpf::clippy(),
    }
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
