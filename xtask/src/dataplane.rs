//! Compiles the lab's eBPF dataplane, and the benchmark's programs that do nothing.

use std::env::consts::ARCH;
use std::process::Command;

use anyhow::Result;

use crate::process::Run;
use crate::{paths, setup};

/// Returns the variable by which the end-to-end tests find it, as an argument for `env`.
pub(crate) fn compile() -> Result<String> {
    compile_file("dataplane")
}

/// The same for the benchmark's programs.
pub(crate) fn compile_floor() -> Result<String> {
    compile_file("floor")
}

fn compile_file(name: &str) -> Result<String> {
    setup::dataplane_tools()?;
    let object = paths::target().join(format!("{name}.o"));
    Command::new("clang")
        .args(["--target=bpf", "-O2", "-g", "-Wall", "-Werror", "-c"])
        .arg(format!("-I/usr/include/{ARCH}-linux-gnu"))
        .arg(paths::workspace().join(format!("tests/{name}.c")))
        .arg("-o")
        .arg(&object)
        .run()?;
    Ok(format!("VIPTRACE_{}={}", name.to_uppercase(), object.display()))
}
