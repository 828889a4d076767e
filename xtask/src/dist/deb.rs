//! The Debian package. It depends on nothing, and runs no script, so its unit is not started.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use super::VERSION;
use crate::paths;
use crate::process::Run;

const UNIT: &str = "viptrace-watch.service";
const COPYRIGHT: &str =
    "viptrace is under the MIT licence or the Apache License 2.0, at your choice.
Its probes are under the MIT licence or the GPL 2.0. The texts are beside this file.
The programs are linked statically with the GNU C Library, which is under the LGPL 2.1 or later,
and with libpcap, whose licence is beside this file too.
";

/// Packs the files of `prefix` as `/usr`, by way of the new directory `root`. Returns the file's name.
pub(super) fn pack(prefix: &Path, root: &Path, dist: &Path) -> Result<String> {
    let shell = |script| Command::new("sh").args(["-ec", script]).current_dir(root).read();
    fs::create_dir_all(root.join("DEBIAN"))?;
    fs::rename(prefix, root.join("usr"))?;
    fs::write(root.join("usr/share/doc/viptrace/copyright"), COPYRIGHT)?;
    let units = root.join("usr/lib/systemd/system");
    fs::create_dir_all(&units)?;
    fs::copy(paths::workspace().join("deploy").join(UNIT), units.join(UNIT))?;
    shell("gzip -9n usr/share/man/man1/*; find usr -type f -exec md5sum {} + >DEBIAN/md5sums")?;
    let size = shell("du -sk --apparent-size usr | cut -f1")?;
    let architecture =
        shell("dpkg --print-architecture").context("a .deb needs dpkg: install it")?;
    let control = format!(
        "Package: viptrace
Version: {VERSION}
Architecture: {architecture}
Maintainer: The viptrace project
Installed-Size: {size}
Section: net
Priority: optional
Description: eBPF packet tracer for a Kubernetes node's datapath
 Shows each packet's path through a node, and says why a connection fails.
 Includes the kubectl plugin, which traces several nodes at once.
"
    );
    fs::write(root.join("DEBIAN/control"), control)?;
    shell("chmod -R a+rX,go-w .")?;
    let name = format!("viptrace_{VERSION}_{architecture}.deb");
    let mut build = Command::new("dpkg-deb");
    build
        .args(["--root-owner-group", "-Zgzip", "--build"])
        .arg(root)
        .arg(dist.join(&name))
        .read()?;
    Ok(name)
}
