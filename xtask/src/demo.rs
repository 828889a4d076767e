//! Builds the demo and viptrace, and runs the one on the other as root.

use anyhow::Result;

use crate::artifacts::Artifacts;
use crate::process::{Run, root_env};
use crate::setup;

pub(crate) fn run(fault: Option<&str>) -> Result<()> {
    setup::lab_tools()?;
    let built = Artifacts::build(false)?;
    root_env()
        .arg(format!("VIPTRACE_BIN={}", built.viptrace()?.display()))
        .arg(built.find("demo", false)?)
        .args(fault)
        .run()
}
