//! Packages from conda-forge, for what Debian and rustup do not have.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::apt;
use crate::paths;
use crate::process::Run;

const CHANNEL: &str = "conda-forge";

/// The conda project's own installer library. Debian has no conda client, and this one is on PyPI.
const RATTLER: &str = "py-rattler==0.30.0";

const INSTALL: &str = "
import asyncio, sys, rattler
channel, prefix, *packages = sys.argv[1:]
async def main():
    records = await rattler.solve([channel], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)
asyncio.run(main())
";

/// Installs `packages` into a new `prefix`. A machine that has micromamba has set it up for its network, so that
/// goes first.
pub(super) fn create(purpose: &str, prefix: &Path, packages: &[&str]) -> Result<()> {
    let names = packages.join(" ");
    eprintln!("setup: installing from {CHANNEL} into {}, for {purpose}: {names}", prefix.display());
    if paths::find_program("micromamba").is_none() {
        return create_with_rattler(prefix, packages);
    }
    Command::new("micromamba")
        .args(["create", "--yes", "--quiet", "--override-channels", "--channel", CHANNEL])
        .args(packages)
        .arg("--prefix")
        .arg(prefix)
        .run()
}

fn create_with_rattler(prefix: &Path, packages: &[&str]) -> Result<()> {
    apt::ensure_packages("reaching conda-forge", &["python3-pip"])?;
    let library = tempfile::tempdir()?;
    let python = || Command::new("/usr/bin/python3");
    python()
        .args(["-m", "pip", "install", "--quiet", RATTLER, "--target"])
        .arg(library.path())
        .run()?;
    python()
        .args(["-c", INSTALL, CHANNEL])
        .arg(prefix)
        .args(packages)
        .env("PYTHONPATH", library.path())
        .run()
}
