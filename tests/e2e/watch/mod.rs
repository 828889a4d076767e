//! `viptrace watch`.

mod busy;
mod clock;
mod faults;
mod loopback;
mod outlets;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use viptrace_tests::capture::Folder;
use viptrace_tests::lab::Lab;
use viptrace_tests::trace::Trace;
use viptrace_tests::tracer::Tracer;

pub(crate) use self::outlets::metrics_with;
use crate::Test;

pub(crate) fn tests() -> Vec<Test> {
    [faults::tests(), busy::tests(), clock::tests(), loopback::tests(), outlets::tests()]
        .into_iter()
        .flatten()
        .collect()
}

/// A watch that keeps its captures in `kept`, within the folder.
pub(crate) fn start(lab: &Lab, folder: &Folder, arguments: &str) -> Result<Tracer> {
    Tracer::start(lab, &format!("watch --dir {} {arguments}", folder.path("kept").display()))
}

/// Checks that a finding's capture gives its code, and blames nothing that the watch did not.
pub(crate) fn replay(folder: &Folder, watch: &Trace, finding: &Value) -> Result<Trace> {
    let capture =
        finding["capture"].as_str().with_context(|| format!("no capture in {finding}"))?;
    let replay = folder.read(capture)?;
    replay.has_exit_code(0)?;
    replay.has(
        json!({"type": "summary", "ending": "finished", "findings": [{"code": finding["code"]}]}),
    )?;
    for alarm in replay.alarms() {
        let is_known = watch.alarms().iter().any(|live| live["code"] == alarm["code"]);
        replay.check(is_known, format_args!("the capture also blames {}", alarm["code"]))?;
    }
    Ok(replay)
}
