//! Builds the demo and viptrace, and runs the one on the other as root.

use anyhow::Result;

use crate::artifacts::Artifacts;
use crate::guest::{self, Series};
use crate::process::{Run, cargo, root_env};
use crate::setup;

/// It loads Open vSwitch's module, which is never done to this machine.
const IN_A_GUEST: &str = "flap";

pub(crate) fn run(fault: Option<&str>) -> Result<()> {
    setup::lab_tools()?;
    let is_in_guest = fault == Some(IN_A_GUEST);
    // Only an emulated guest needs the tests' optimised build, which takes much longer.
    let built = if is_in_guest {
        Artifacts::build(false)?
    } else {
        let mut build = cargo();
        build.args(["build", "--package=viptrace", "--package=viptrace-tests"]);
        build.args(["--bin=viptrace", "--bin=demo"]);
        // These slow a first build, which is the only one for most who run the demo.
        for setting in ["incremental", "debug-assertions", "overflow-checks"] {
            build.arg(format!("--config=profile.dev.{setting}=false"));
        }
        Artifacts::of(&mut build)?
    };
    let mut words = vec![
        format!("VIPTRACE_BIN={}", built.viptrace()?.display()),
        built.find("demo", false)?.display().to_string(),
    ];
    words.extend(fault.map(str::to_owned));
    if is_in_guest {
        guest::run(Series::Linux6_12, &guest::as_node(words))
    } else {
        root_env().args(words).run()
    }
}
