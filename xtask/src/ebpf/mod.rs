//! Compiles the probes into the objects that the repository keeps and the binary embeds.

pub(crate) mod wrapper;

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::paths;
use crate::process::{Run, cargo};
use crate::setup::{linker, rust_src};

const TARGET: &str = "bpfel-unknown-none";
const OBJECTS: &str = "crates/collect/src/probe/object";

/// A kprobe reads its arguments from registers, so each architecture has its own object.
#[derive(Clone, Copy)]
enum Arch {
    X86_64,
    Aarch64,
}

impl Arch {
    const ALL: [Self; 2] = [Self::X86_64, Self::Aarch64];

    fn name(self) -> &'static str {
        match self {
            Self::X86_64 => "x86_64",
            Self::Aarch64 => "aarch64",
        }
    }

    /// The kept object, relative to the workspace.
    fn object(self) -> PathBuf {
        Path::new(OBJECTS).join(format!("{}.bpf.o", self.name()))
    }

    fn is_kept_as(self, object: &[u8]) -> bool {
        fs::read(paths::workspace().join(self.object())).is_ok_and(|kept| kept == object)
    }
}

pub(crate) fn write() -> Result<()> {
    fs::create_dir_all(paths::workspace().join(OBJECTS))?;
    for arch in Arch::ALL {
        let object = compile(arch)?;
        // Rewriting equal bytes would make cargo rebuild the binary.
        if !arch.is_kept_as(&object) {
            fs::write(paths::workspace().join(arch.object()), &object)?;
        }
        eprintln!("{}: {} bytes", arch.object().display(), object.len());
    }
    Ok(())
}

pub(crate) fn check() -> Result<()> {
    for arch in Arch::ALL {
        ensure!(
            arch.is_kept_as(&compile(arch)?),
            "{} differs from what its source gives: run `cargo xtask build-ebpf` and commit it",
            arch.object().display()
        );
        eprintln!("{}: matches its source", arch.object().display());
    }
    Ok(())
}

pub(crate) fn clippy() -> Result<()> {
    cargo_for_probes("clippy", Arch::X86_64)?.args(["--", "--deny=warnings"]).run()
}

fn compile(arch: Arch) -> Result<Vec<u8>> {
    cargo_for_probes("build", arch)?.run()?;
    let linked = build_directory().join(TARGET).join("ebpf/probes");
    let stripped = linked.with_extension("bpf.o");
    // BTF is made from the DWARF at link time, and is not a debug section to objcopy. Only a linker reads
    // the relocations of its lines.
    Command::new(linker::objcopy()?)
        .args(["--strip-debug", "--remove-section=.rel.BTF.ext"])
        .args([&linked, &stripped])
        .run()?;
    fs::read(&stripped).with_context(|| format!("cannot read {}", stripped.display()))
}

fn build_directory() -> PathBuf {
    paths::target().join("probes")
}

fn cargo_for_probes(subcommand: &str, arch: Arch) -> Result<Command> {
    let flags = [
        &format!("--cfg=bpf_target_arch=\"{}\"", arch.name()),
        "-Cdebuginfo=2",
        "-Clink-arg=--btf",
        // Otherwise every struct is cleared by a loop over its bytes, which is slow to verify and to run.
        "-Clink-arg=--disable-expand-memcpy-in-order",
    ];
    let mut command = cargo();
    command
        .args([subcommand, "--package=tracer-ebpf", "--bin=probes", "--features=probes"])
        .args(["--profile=ebpf", "--target", TARGET, "-Zbuild-std=core", "--target-dir"])
        .arg(build_directory())
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", rust_src::ensure()?)
        .env("CARGO_TARGET_BPFEL_UNKNOWN_NONE_LINKER", linker::ensure()?)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env("CARGO_INCREMENTAL", "0")
        .env("RUSTC_WRAPPER", env::current_exe()?)
        .env(wrapper::SWITCH, "1");
    Ok(command)
}
