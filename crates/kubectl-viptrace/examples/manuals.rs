//! Writes the man pages of both programs into a directory, for `cargo xtask dist`.

use anyhow::{Context, Result};
use clap::CommandFactory;

fn main() -> Result<()> {
    let directory = std::env::args_os().nth(1).context("usage: manuals DIRECTORY")?;
    std::fs::create_dir_all(&directory)?;
    for command in [viptrace::cli::Cli::command(), kubectl_viptrace::PluginCli::command()] {
        clap_mangen::generate_to(command, &directory)?;
    }
    Ok(())
}
