//! xtask as cargo's rustc wrapper, which makes the probes' object the same on every machine.
//!
//! Two things tie an object to the machine that built it. BTF line information holds source paths.
//! And symbol names hold a hash of `-C metadata`, which cargo derives from, among other things, the
//! place of the standard library's source and the host's architecture. No cargo option sets that
//! flag, so the wrapper replaces it with the package's name and version, and maps each package's
//! directory to the same.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};

use crate::paths;

/// The variable that tells xtask it was started in place of rustc.
pub(crate) const SWITCH: &str = "VIPTRACE_XTASK_WRAPS_RUSTC";

pub(crate) fn is_active() -> bool {
    env::var_os(SWITCH).is_some()
}

/// Becomes rustc, and so returns only on failure.
pub(crate) fn exec() -> Result<ExitCode> {
    let mut words = env::args().skip(1);
    let rustc = words.next().context("cargo named no compiler")?;
    let mut arguments: Vec<_> = words.collect();
    let for_probes = arguments.iter().any(|word| word == super::TARGET);
    let metadata = arguments.iter_mut().find(|word| word.starts_with("metadata="));
    if let Some(metadata) = metadata.filter(|_| for_probes) {
        let package = format!("{}-{}", env::var("CARGO_PKG_NAME")?, env::var("CARGO_PKG_VERSION")?);
        *metadata = format!("metadata={package}");
        arguments.extend(remappings(&package)?);
    }
    Err(Command::new(&rustc).args(arguments).exec()).with_context(|| format!("cannot run {rustc}"))
}

/// rustc runs in the workspace for a member, and in the package's own directory for the rest.
fn remappings(package: &str) -> Result<Vec<String>> {
    let directory = env::current_dir()?;
    // A member's paths stay valid, so that LLVM finds the lines that the verifier's log quotes.
    let name = if directory == paths::workspace().canonicalize()? { "." } else { package };
    let mut maps = vec![(directory.display().to_string(), name.to_owned())];
    // The same directory as cargo spells it, should the way to it cross a symbolic link.
    if name == package {
        maps.push((env::var("CARGO_MANIFEST_DIR")?, package.to_owned()));
    }
    maps.extend(env::var("OUT_DIR").map(|generated| (generated, format!("{package}/out"))));
    Ok(maps.iter().map(|(from, to)| format!("--remap-path-prefix={from}={to}")).collect())
}
