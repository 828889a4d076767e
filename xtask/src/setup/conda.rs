//! Packages from conda-forge, for what Debian and rustup do not have.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::paths;
use crate::process::Run;

/// Installs `packages` into a new `prefix`.
pub(super) fn create(purpose: &str, prefix: &Path, packages: &[&str]) -> Result<()> {
    let names = packages.join(" ");
    ensure!(
        paths::find_program("micromamba").is_some(),
        "{purpose} needs {names} from conda-forge: install micromamba, and run this again"
    );
    eprintln!("setup: installing from conda-forge into {}: {names}", prefix.display());
    Command::new("micromamba")
        .args(["create", "--yes", "--quiet", "--override-channels", "--channel=conda-forge"])
        .args(packages)
        .arg("--prefix")
        .arg(prefix)
        .run()
}
