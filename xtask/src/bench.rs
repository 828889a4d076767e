//! Builds the benchmark and a release viptrace, and runs the one on the other as root.

use std::{env, path};

use anyhow::Result;

use crate::artifacts::Artifacts;
use crate::guest::{self, Series};
use crate::process::{Run, cargo, root_env};
use crate::{dataplane, paths, setup};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Measure in an emulated guest, whose kernel takes every probe; give this first
    #[arg(long, value_name = "SERIES")]
    guest: Option<Series>,
    /// The benchmark's parts and options, which `cargo xtask bench -- --help` lists
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<String>,
}

pub(crate) fn run(Options { guest, arguments }: &Options) -> Result<()> {
    setup::lab_tools()?;
    setup::apt::ensure_programs("the benchmark", &[("tcpdump", "tcpdump")])?;
    let viptrace = match env::var_os("VIPTRACE_BIN") {
        Some(given) => path::absolute(given)?,
        None => Artifacts::of(cargo().args(["build", "--release", "--package=viptrace"]))?
            .find("viptrace", false)?,
    };
    // Its loops are system calls, which optimising would not shorten.
    let bench = Artifacts::of(cargo().args(["build", "--package=viptrace-tests", "--bin=bench"]))?;
    let mut words = vec![
        format!("PATH={}", paths::with_sbin().display()),
        format!("VIPTRACE_BIN={}", viptrace.display()),
        dataplane::compile()?,
        dataplane::compile_floor()?,
        bench.find("bench", false)?.display().to_string(),
    ];
    words.extend_from_slice(arguments);
    let Some(series) = guest else { return root_env().args(words).run() };
    guest::run(*series, &guest::as_node(words))
}
