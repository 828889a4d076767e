//! The standard library's source: Rust ships no `core` for eBPF, so cargo builds one.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use super::conda;
use crate::paths;
use crate::process::Run;

/// Returns the `library` directory that matches the compiler.
pub(crate) fn ensure() -> Result<PathBuf> {
    let sysroot = PathBuf::from(rustc(&["--print", "sysroot"])?);
    let version = rustc(&["--version"])?;
    let version = version.split(' ').nth(1).context("rustc printed no version")?;
    let cached = paths::cache()?.join(format!("rust-src-{version}"));
    let installed = || library(&sysroot).or_else(|| library(&cached));
    if let Some(library) = installed() {
        return Ok(library);
    }

    eprintln!("setup: installing rust-src with rustup");
    let mut rustup = Command::new("rustup");
    if rustup.args(["component", "add", "rust-src"]).stderr(Stdio::null()).run().is_err() {
        eprintln!("setup: `rustup component add rust-src` failed");
        conda::create("building the probes", &cached, &[&format!("rust-src={version}")])?;
    }
    installed().context("rust-src was installed, but its library directory is missing")
}

fn library(prefix: &Path) -> Option<PathBuf> {
    Some(prefix.join("lib/rustlib/src/rust/library")).filter(|path| path.join("core").is_dir())
}

fn rustc(arguments: &[&str]) -> Result<String> {
    Command::new("rustc").args(arguments).current_dir(paths::workspace()).read()
}
