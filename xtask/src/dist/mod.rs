//! The packages: a tarball and a `.deb` of the same files, a container image, and their checksums.

pub(crate) mod binaries;
mod deb;
pub(crate) mod image;
mod krew;

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use self::binaries::{ARCHITECTURE, PROGRAMS};
use crate::artifacts::cargo_for_tests;
use crate::paths;
use crate::process::Run;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const LICENCES: [&str; 3] = ["LICENSE-APACHE", "LICENSE-MIT", "tracer-ebpf/LICENSE-GPL2"];
/// It asks that its text go with every binary.
const LIBPCAP_LICENCE: &str = "/usr/share/doc/libpcap0.8-dev/copyright";

/// Where each shell looks, under `share`.
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "bash-completion/completions/viptrace"),
    ("fish", "fish/vendor_completions.d/viptrace.fish"),
    ("zsh", "zsh/vendor-completions/_viptrace"),
];

/// `published_at` is the URL of the folder that the packages will be fetched from.
pub(crate) fn run(published_at: Option<&str>) -> Result<()> {
    let built = binaries::build()?;
    let scratch = tempfile::tempdir()?;
    let name = format!("viptrace-{VERSION}-{ARCHITECTURE}-linux");
    let prefix = scratch.path().join(&name);
    install(&built, &prefix)?;

    let dist = paths::target().join("dist");
    if dist.exists() {
        fs::remove_dir_all(&dist)?;
    }
    fs::create_dir_all(&dist)?;
    let tarball = format!("{name}.tar.gz");
    Command::new("tar")
        .args(["--create", "--gzip", "--sort=name", "--owner=0", "--group=0", "--numeric-owner"])
        .arg("--file")
        .arg(dist.join(&tarball))
        .arg(&name)
        .current_dir(&scratch)
        .run()?;
    let package = deb::pack(&prefix, &scratch.path().join("deb"), &dist)?;
    let image = format!("{name}.oci.tar");
    image::pack(&built, &dist.join(&image))?;

    let sums = File::create(dist.join("SHA256SUMS"))?;
    Command::new("sha256sum")
        .args([&tarball, &package, &image])
        .current_dir(&dist)
        .stdout(sums)
        .run()?;
    krew::write(&dist, &name, published_at)?;
    for file in [&tarball, &package, &image, "SHA256SUMS", krew::FILE] {
        println!("{}", dist.join(file).display());
    }
    Ok(())
}

/// Lays the files out as they belong under `/usr` or `/usr/local`.
fn install(built: &Path, prefix: &Path) -> Result<()> {
    let copy = |from: &Path, directory: &str| {
        Command::new("install").arg("-Dt").arg(prefix.join(directory)).arg(from).run()
    };
    for name in PROGRAMS {
        copy(&built.join(name), "bin")?;
    }
    for licence in LICENCES {
        copy(&paths::workspace().join(licence), "share/doc/viptrace")?;
    }
    fs::copy(LIBPCAP_LICENCE, prefix.join("share/doc/viptrace/LICENSE-libpcap"))?;
    for file in ["viptrace.yaml", "alerts.yaml", "viptrace.lua"] {
        copy(&paths::workspace().join("deploy").join(file), "share/viptrace")?;
    }
    for (shell, place) in COMPLETIONS {
        let script = Command::new(built.join("viptrace")).args(["completions", shell]).read()?;
        let file = prefix.join("share").join(place);
        file.parent().map(fs::create_dir_all).transpose()?;
        fs::write(file, script + "\n")?;
    }
    cargo_for_tests("build").args(["--quiet", "--example=manuals"]).run()?;
    let manuals = paths::target().join("debug/examples/manuals");
    Command::new(manuals).arg(prefix.join("share/man/man1")).run()?;
    // Whatever the umask was.
    let modes = "chmod -R a-x+rX,u+w,go-w . && chmod 755 bin/*";
    Command::new("sh").args(["-c", modes]).current_dir(prefix).run()
}
