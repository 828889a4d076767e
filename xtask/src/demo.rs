//! Builds the demo and viptrace, and runs the one on the other as root.

use anyhow::Result;

use crate::artifacts::Artifacts;
use crate::guest::{self, Series};
use crate::process::{Run, root_env};
use crate::setup;

/// It loads Open vSwitch's module, which is never done to this machine.
const IN_A_GUEST: &str = "flap";

pub(crate) fn run(fault: Option<&str>) -> Result<()> {
    setup::lab_tools()?;
    let built = Artifacts::build(false)?;
    let mut words = vec![
        format!("VIPTRACE_BIN={}", built.viptrace()?.display()),
        built.find("demo", false)?.display().to_string(),
    ];
    words.extend(fault.map(str::to_owned));
    match fault {
        Some(IN_A_GUEST) => guest::run(Series::Linux6_12, &guest::as_node(words)),
        _ => root_env().args(words).run(),
    }
}
