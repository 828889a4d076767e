//! `viptrace why`: what it predicts is what a real call does, and `--call` makes that call as the pod would.

mod calls;
mod input;
mod pods;
mod predictions;
mod snapshots;

use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use viptrace_tests::lab::{Lab, Role};
use viptrace_tests::trace::Trace;
use viptrace_tests::tracer::Tracer;
use viptrace_tests::traffic::Symptom;

use crate::Test;

const SHOP: &str = "{client} {shop}:443";

pub(crate) fn tests() -> Vec<Test> {
    [predictions::tests(), snapshots::tests(), input::tests(), calls::tests(), pods::tests()]
        .into_iter()
        .flatten()
        .collect()
}

fn run(lab: &Lab, arguments: &str) -> Result<Trace> {
    Tracer::spawn(lab, Tracer::subcommand(lab.family, &format!("why {arguments}"))?)?.finish()
}

fn why(lab: &Lab, arguments: &str) -> Result<Trace> {
    run(lab, &format!("{arguments} -o json"))
}

/// The last record is this verdict, the exit status is its own, and only a failure has an error.
pub(crate) fn has_verdict(trace: &Trace, verdict: &str, basis: &str) -> Result<()> {
    let last = trace.has(json!({"type": "verdict", "verdict": verdict, "basis": basis}))?;
    trace.check(trace.records().next_back() == Some(last), "the verdict is not the last record")?;
    match verdict {
        "blocked" | "partial" => trace.has_exit_code(3),
        "unknown" => trace.has_no_alarm().and(trace.has_exit_code(4)),
        _ => trace.has_no_alarm().and(trace.has_exit_code(0)),
    }
}

/// It has one error, with this code.
fn blames(trace: &Trace, code: &str) -> Result<()> {
    let codes = Vec::from_iter(trace.alarms().into_iter().map(|it| (&it["code"], &it["severity"])));
    trace
        .check(codes == [(&json!(code), &json!("error"))], format_args!("wanted one error, {code}"))
}

/// Whether a real call with a few full segments works, without a long wait if it does not.
fn works(lab: &Lab, from: Role, to: &str) -> Result<bool> {
    let patience = lab.patience.replace(Duration::from_millis(1200));
    let symptom = Symptom::of(lab.from(from).transfer(to, 5000));
    lab.patience.set(patience);
    Ok(symptom? == Symptom::Works)
}
