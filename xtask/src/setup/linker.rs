//! bpf-linker and the LLVM behind it. Their versions are fixed, as both shape the object's bytes.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::apt;
use crate::paths;
use crate::process::{Run, cargo};

const VERSION: &str = "0.13.0";
const LLVM: u32 = 22;

/// Returns the path of a working bpf-linker, building one into the cache if there is none.
pub(crate) fn ensure() -> Result<PathBuf> {
    if let Some(linker) = paths::find_program("bpf-linker").filter(|path| works(path)) {
        return Ok(linker);
    }
    let root = paths::cache()?.join(format!("bpf-linker-{VERSION}"));
    let linker = root.join("bin/bpf-linker");
    if works(&linker) {
        return Ok(linker);
    }
    let packages = [format!("llvm-{LLVM}-dev"), format!("libpolly-{LLVM}-dev")];
    apt::ensure_packages("the eBPF linker", &packages.each_ref().map(String::as_str))?;
    // A cached linker only lacked its LLVM.
    if works(&linker) {
        return Ok(linker);
    }
    eprintln!("setup: building bpf-linker {VERSION} into {}", root.display());
    cargo()
        .args(["install", "bpf-linker", "--version", VERSION, "--locked", "--force", "--quiet"])
        // The work is LLVM's, so an optimised build would only take longer to install.
        .args(["--debug", "--no-default-features", &format!("--features=llvm-{LLVM}"), "--root"])
        .arg(&root)
        .env("PATH", format!("{}:{}", llvm_bin().display(), paths::with_sbin().display()))
        .run()?;
    Ok(linker)
}

pub(crate) fn objcopy() -> Result<PathBuf> {
    let objcopy = llvm_bin().join("llvm-objcopy");
    if !objcopy.exists() {
        apt::ensure_packages("stripping the probes", &[&format!("llvm-{LLVM}")])?;
    }
    Ok(objcopy)
}

fn llvm_bin() -> PathBuf {
    format!("/usr/lib/llvm-{LLVM}/bin").into()
}

fn works(linker: &Path) -> bool {
    Command::new(linker).arg("--version").output().is_ok_and(|output| {
        String::from_utf8_lossy(&output.stdout).split_whitespace().any(|word| word == VERSION)
    })
}
