//! What is deleted from the node during a trace explains nothing afterwards.

use anyhow::{Result, ensure};
use serde_json::json;
use viptrace_tests::capture::Folder;
use viptrace_tests::environment::Need;
use viptrace_tests::lab::{Family, Lab, Role};
use viptrace_tests::proxy::{Proxy, Rules};

use crate::{Test, case, fetch};

pub(crate) fn tests() -> Vec<Test> {
    vec![case!(a_deleted_ipvs_service_is_not_blamed).needs(&[Need::Ipvs])]
}

/// The node keeps the address, so the second call meets a closed port.
fn a_deleted_ipvs_service_is_not_blamed() -> Result<()> {
    let lab = Lab::build(Family::V4, Proxy::Ipvs, |lab| {
        lab.routed()?;
        lab.sync(Rules::to(&[]))
    })?;
    let folder = Folder::new(&lab)?;
    let mut tracer = folder.record(&lab, Role::Node, "trace", "{shop}")?;
    ensure!(fetch(&lab).is_err(), "the empty service answered");
    tracer.wait_for(&json!({"type": "finding", "code": "no-endpoints", "severity": "error"}))?;
    lab.node().run("ipvsadm --delete-service --tcp-service {shop}:443")?;
    ensure!(fetch(&lab).is_err(), "the deleted service answered");
    let trace = tracer.stop()?;
    let findings = &trace.has(json!({"type": "summary"}))?["findings"];
    let flows: Vec<_> = findings
        .as_array()
        .into_iter()
        .flatten()
        .map(|it| (it["code"] == "no-endpoints", &it["flows"]))
        .collect();
    trace
        .check(flows == [(true, &json!(1)), (false, &json!(1))], "wanted a cause for each call")?;
    folder.replays_as("trace.pcapng", &trace)
}
