//! The test of the packaged plugin against real kubelets, each in a guest.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::guest::{Guest, Series};
use crate::process::root_env;
use crate::{dist, setup};

/// The test boots a guest for each node, and gives it a script's path as its serial number.
const JOB: &str = r#"sh "$(cat /sys/class/dmi/id/product_serial)""#;

/// Returns the test's command, and the guest whose files it needs until it ends.
pub(crate) fn prepare(test: &Path) -> Result<(Command, Guest)> {
    let kubernetes = setup::kubernetes::ensure()?;
    let binaries = dist::binaries::build()?;

    dist::image::pack(&binaries, &binaries.join("viptrace.oci.tar"))?;
    setup::prometheus()?;
    let guest = Guest::prepare(Series::Linux6_12, &["sh", "-c", JOB].map(String::from))?;
    let words = [guest.qemu.get_program()].into_iter().chain(guest.qemu.get_args());
    let words: Option<Vec<_>> = words.map(|word| word.to_str()).collect();
    let words = serde_json::to_string(&words.context("a path of the guest is not UTF-8")?)?;

    let mut command = root_env();
    command.arg(format!("VIPTRACE_GUEST={words}"));
    command.arg(format!("VIPTRACE_K8S={}", kubernetes.display()));
    command.arg(format!("VIPTRACE_DIST={}", binaries.display()));
    command.arg(test);
    Ok((command, guest))
}
