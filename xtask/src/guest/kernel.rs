//! Debian's kernels, unpacked into the cache and never installed.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::Series;
use crate::process::Run;
use crate::{paths, setup};

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

pub(crate) struct Kernel {
    root: PathBuf,
    release: String,
}

impl Kernel {
    pub(crate) fn ensure(series: Series) -> Result<Self> {
        let root = paths::cache()?.join(format!("linux-{}", series.name()));
        if !root.exists() {
            eprintln!("setup: unpacking Debian's Linux {} into {}", series.name(), root.display());
            // Only a complete tree gets the final name.
            let scratch = TempDir::with_prefix_in("download-", paths::cache()?)?;
            let tree = unpack(&download(series, scratch.path())?, scratch.path())?;
            if let (Err(error), false) = (fs::rename(tree, &root), root.exists()) {
                return Err(error.into());
            }
        }
        Self::at(root)
    }

    fn at(root: PathBuf) -> Result<Self> {
        let entry =
            fs::read_dir(root.join("lib/modules"))?.next().context("it has no modules")??;
        Ok(Self { release: entry.file_name().to_string_lossy().into_owned(), root })
    }

    pub(crate) fn image(&self) -> PathBuf {
        self.root.join(format!("boot/vmlinuz-{}", self.release))
    }

    pub(crate) fn modules(&self) -> PathBuf {
        self.root.join("lib/modules")
    }

    /// The files of `modules` and of what they depend on, dependencies first.
    pub(crate) fn load_order(&self, modules: &[&str]) -> Result<Vec<PathBuf>> {
        let steps = kmod("modprobe")
            .args(["--all", "--show-depends", "--config=/dev/null", "--set-version", &self.release])
            .arg("--dirname")
            .arg(&self.root)
            .args(modules)
            .read()?;
        let mut files = Vec::new();
        for file in steps.lines().filter_map(|step| step.trim().strip_prefix("insmod ")) {
            if !files.contains(&PathBuf::from(file)) {
                files.push(file.into());
            }
        }
        Ok(files)
    }
}

/// Fetches the newest image of a series from the Debian release that carries it.
///
/// apt works on package lists of its own in `scratch`, so the machine's sources stay as they are.
fn download(series: Series, scratch: &Path) -> Result<PathBuf> {
    let suites: &[_] = match series {
        Series::Linux6_12 | Series::Linux6_1 => {
            &[("Debian", "bookworm"), ("Debian-Security", "bookworm-security")]
        }
        Series::Linux5_10 => &[("Debian", "bullseye")],
    };
    let mut sources = String::new();
    for (archive, suite) in suites {
        let mirror = mirror(archive)?;
        sources += &format!("deb [arch=amd64 signed-by={KEYRING}] {mirror} {suite} main\n");
    }
    fs::write(scratch.join("sources.list"), sources)?;
    fs::create_dir_all(scratch.join("lists/partial"))?;
    let apt = |program: &str| {
        let mut apt = Command::new(program);
        let here = scratch.display();
        apt.current_dir(scratch).arg("-qq").args([
            format!("-oDir::Etc::SourceList={here}/sources.list"),
            format!("-oDir::State::Lists={here}/lists"),
            format!("-oDir::Cache={here}"),
        ]);
        apt.args(["-oDir::Etc::SourceParts=-", "-oDir::State::status=/dev/null"]);
        apt.args(["-oAcquire::Languages=none", "-oAPT::Sandbox::User=root"]);
        apt
    };
    apt("apt-get").arg("update").run()?;

    let prefix = format!("linux-image-{}.", series.name());
    let names = apt("apt-cache").args(["pkgnames", &prefix]).read()?;
    let is_plain = |name: &&str| !name.contains("-cloud-") && !name.contains("-rt-");
    let images = names.lines().filter(|name| name.ends_with("-amd64-unsigned")).filter(is_plain);
    let numbers = |name: &&str| -> Vec<u32> {
        name.split(|c: char| !c.is_ascii_digit()).filter_map(|part| part.parse().ok()).collect()
    };
    let newest = images.max_by_key(numbers).with_context(|| format!("Debian has no {prefix}*"))?;
    apt("apt-get").args(["download", newest]).run()?;
    let mut files = fs::read_dir(scratch)?.filter_map(|entry| Some(entry.ok()?.path()));
    files.find(|file| file.extension() == Some("deb".as_ref())).context("apt fetched no package")
}

/// This machine's mirror of one of Debian's archives.
fn mirror(archive: &str) -> Result<String> {
    let listed = || -> Result<Option<String>> {
        let query = ["indextargets", "--format", "$(REPO_URI)", &format!("Label: {archive}")];
        Ok(Command::new("apt-get").args(query).read()?.lines().next().map(String::from))
    };
    if listed()?.is_none() {
        setup::apt::update();
    }
    listed()?.with_context(|| format!("the guests' kernels need {archive} among apt's sources"))
}

fn unpack(package: &Path, scratch: &Path) -> Result<PathBuf> {
    let root = scratch.join("tree");
    Command::new("dpkg-deb").arg("--extract").args([package, &root]).run()?;
    if !root.join("lib").exists() {
        symlink("usr/lib", root.join("lib"))?;
    }
    let kernel = Kernel::at(root)?;
    // Most of the modules are for hardware, and would only make depmod slow.
    let modules = kernel.modules().join(&kernel.release).join("kernel");
    for hardware in ["sound", "drivers/gpu", "drivers/media", "drivers/net/wireless"] {
        fs::remove_dir_all(modules.join(hardware))?;
    }
    kmod("depmod").arg("--basedir").arg(&kernel.root).arg(&kernel.release).run()?;
    Ok(kernel.root)
}

fn kmod(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env("PATH", paths::with_sbin());
    command
}
