//! The packages' static build, with the profile `dist`.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::process::{Run, cargo};
use crate::{paths, setup};

pub(crate) const PROGRAMS: [&str; 2] = ["viptrace", "kubectl-viptrace"];
pub(crate) const ARCHITECTURE: &str = std::env::consts::ARCH;

/// Builds for this machine's architecture, and returns the directory that holds [`PROGRAMS`].
pub(crate) fn build() -> Result<PathBuf> {
    setup::libpcap()?;
    // Naming the target keeps the flag from build scripts and macros, which cannot be static.
    let triple = format!("{ARCHITECTURE}-unknown-linux-gnu");
    let target = paths::target().join("static");
    cargo()
        .args(["build", "--locked", "--profile=dist", "--bins", "--target", &triple])
        .args(PROGRAMS.map(|name| format!("--package={name}")))
        .arg("--target-dir")
        .arg(&target)
        .env_remove("CARGO_ENCODED_RUSTFLAGS")
        .env("RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .run()?;
    let directory = target.join(triple).join("dist");
    for name in PROGRAMS {
        check_static(&directory.join(name))?;
    }
    Ok(directory)
}

fn check_static(program: &Path) -> Result<()> {
    let headers = Command::new("readelf").arg("--program-headers").arg(program).read()?;
    ensure!(!headers.contains("INTERP"), "{} needs a dynamic loader", program.display());
    Ok(())
}

/// The architecture as images and krew name it.
pub(super) fn go_architecture() -> &'static str {
    if ARCHITECTURE == "aarch64" { "arm64" } else { "amd64" }
}
