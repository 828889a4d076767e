//! Compiles the lab's eBPF dataplane.

use std::env::consts::ARCH;
use std::process::Command;

use anyhow::Result;

use crate::process::Run;
use crate::{paths, setup};

/// Returns the variable by which the end-to-end tests find it, as an argument for `env`.
pub(crate) fn compile() -> Result<String> {
    setup::dataplane_tools()?;
    let object = paths::target().join("dataplane.o");
    Command::new("clang")
        .args(["--target=bpf", "-O2", "-g", "-Wall", "-Werror", "-c"])
        .arg(format!("-I/usr/include/{ARCH}-linux-gnu"))
        .arg(paths::workspace().join("tests/dataplane.c"))
        .arg("-o")
        .arg(&object)
        .run()?;
    Ok(format!("VIPTRACE_DATAPLANE={}", object.display()))
}
