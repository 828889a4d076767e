//! Container images built on the spot, in the format of `docker save`.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::json;

use crate::process::run;

/// Writes an image whose files are those that the shell script `fill` puts in its directory.
pub(crate) fn build(archive: &Path, tags: &[&str], fill: &str, command: &[&str]) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let shell = |script: &str| {
        run(Command::new("sh").current_dir(&scratch).args(["-ec", script, "sh"]).arg(archive), "")
    };
    shell(&format!("mkdir root; cd root; {fill}"))?;
    let sum = shell("tar cf layer.tar -C root .; sha256sum layer.tar")?;
    let digest = sum.split(' ').next().context("sha256sum printed nothing")?;
    let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    let image = json!({
        "os": "linux", "architecture": architecture,
        "config": {"Cmd": command, "Env": ["PATH=/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{digest}")]},
    });
    let manifest = json!([{"Config": "image.json", "RepoTags": tags, "Layers": ["layer.tar"]}]);
    fs::write(scratch.path().join("image.json"), image.to_string())?;
    fs::write(scratch.path().join("manifest.json"), manifest.to_string())?;
    shell(r#"tar cf "$1" manifest.json image.json layer.tar"#).map(drop)
}
