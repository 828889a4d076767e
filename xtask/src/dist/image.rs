//! The container image, as an archive in the OCI image layout. It holds the static `viptrace` and its licences.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::binaries::go_architecture;
use super::{LIBPCAP_LICENCE, LICENCES, VERSION};
use crate::paths;
use crate::process::Run;

/// With these, the same files always give the same archive.
const TAR: &str =
    "tar --create --sort=name --owner=0 --group=0 --numeric-owner --mtime=@0 --mode=a+rX,go-w";
const MEDIA: &str = "application/vnd.oci.image";

/// `built` is the directory of the static programs.
pub(crate) fn pack(built: &Path, archive: &Path) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let root = scratch.path();
    let shell = |script: &str| {
        Command::new("sh").args(["-ec", script, "sh"]).arg(archive).current_dir(root).read()
    };
    let digest = |file: &str| shell(&format!("sha256sum {file} | cut -c-64"));
    let blob = |file: &str, kind: &str| -> Result<Value> {
        let (digest, size) = (digest(file)?, fs::metadata(root.join(file))?.len());
        fs::rename(root.join(file), root.join("layout/blobs/sha256").join(&digest))?;
        Ok(
            json!({"mediaType": format!("{MEDIA}.{kind}"), "digest": format!("sha256:{digest}"), "size": size}),
        )
    };

    shell("mkdir -p layout/blobs/sha256 files/usr/bin files/usr/share/doc/viptrace")?;
    fs::copy(built.join("viptrace"), root.join("files/usr/bin/viptrace"))?;
    for licence in LICENCES.map(|name| paths::workspace().join(name)) {
        let name = licence.file_name().context("a licence has a name")?;
        fs::copy(&licence, root.join("files/usr/share/doc/viptrace").join(name))?;
    }
    fs::copy(LIBPCAP_LICENCE, root.join("files/usr/share/doc/viptrace/LICENSE-libpcap"))?;
    shell(&format!("{TAR} --file layer -C files usr; gzip -9nk layer"))?;
    let architecture = go_architecture();
    let config = json!({
        "os": "linux",
        "architecture": architecture,
        "config": {"Entrypoint": ["viptrace"], "Cmd": ["--help"], "Env": ["PATH=/usr/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", digest("layer")?)]},
    });
    fs::write(root.join("config"), config.to_string())?;
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": format!("{MEDIA}.manifest.v1+json"),
        "config": blob("config", "config.v1+json")?,
        "layers": [blob("layer.gz", "layer.v1.tar+gzip")?],
    });
    fs::write(root.join("manifest"), manifest.to_string())?;

    let mut image = blob("manifest", "manifest.v1+json")?;
    image["platform"] = json!({"os": "linux", "architecture": architecture});
    image["annotations"] =
        json!({"io.containerd.image.name": name(), "org.opencontainers.image.ref.name": name()});
    fs::write(
        root.join("layout/index.json"),
        json!({"schemaVersion": 2, "manifests": [image]}).to_string(),
    )?;
    fs::write(root.join("layout/oci-layout"), json!({"imageLayoutVersion": "1.0.0"}).to_string())?;
    shell(&format!(r#"{TAR} --file "$1" -C layout blobs index.json oci-layout"#)).map(drop)
}

/// No runtime looks for this name on another machine.
fn name() -> String {
    format!("localhost/viptrace:{VERSION}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manifest_runs_this_version() {
        let manifest = fs::read_to_string(paths::workspace().join("deploy/viptrace.yaml")).unwrap();
        assert!(manifest.contains(&format!("image: {}\n", name())));
    }
}
