//! The manifest with which krew installs the kubectl plugin from the tarball.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::VERSION;
use super::binaries::go_architecture;
use crate::paths;
use crate::process::Run;

pub(super) const FILE: &str = "krew.yaml";

/// `name` is the tarball's, without its ending. With no place of publication, krew needs `--archive`.
pub(super) fn write(dist: &Path, name: &str, published_at: Option<&str>) -> Result<()> {
    let tarball = format!("{name}.tar.gz");
    let sum = Command::new("sha256sum").arg(&tarball).current_dir(dist).read()?;
    let uri = match published_at {
        Some(folder) => format!("{}/{tarball}", folder.trim_end_matches('/')),
        None => tarball,
    };
    let values = [
        ("@VERSION@", VERSION),
        ("@ARCHITECTURE@", go_architecture()),
        ("@URI@", &uri),
        ("@SHA256@", sum.split(' ').next().unwrap_or_default()),
        ("@NAME@", name),
    ];
    let template = fs::read_to_string(paths::workspace().join("deploy").join(FILE))?;
    let manifest = values.iter().fold(template, |text, (mark, value)| text.replace(mark, value));
    Ok(fs::write(dist.join(FILE), manifest)?)
}
