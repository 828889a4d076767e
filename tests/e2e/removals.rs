//! What is deleted from the node during a trace explains nothing afterwards.

use anyhow::{Result, ensure};
use serde_json::json;
use viptrace_tests::capture::Folder;
use viptrace_tests::environment::Need;
use viptrace_tests::lab::{Family, Lab, Role};
use viptrace_tests::proxy::{Proxy, Rules};

use crate::{Test, case, fetch};

pub(crate) fn tests() -> Vec<Test> {
    let tests = [
        case!(a_deleted_ipvs_service_is_not_blamed, 0),
        // A large table is slow to read, and so is read seldom.
        case!(a_deleted_ipvs_service_is_not_blamed, 3000),
    ];
    tests.map(|test| test.needs(&[Need::Ipvs])).into()
}

/// The node keeps the address, so the second call meets a closed port.
fn a_deleted_ipvs_service_is_not_blamed(other_services: u16) -> Result<()> {
    let lab = Lab::build(Family::V4, Proxy::Ipvs, |lab| {
        lab.routed()?;
        lab.sync(Rules::to(&[]))
    })?;
    let others = (1..=other_services).map(|port| format!("-A -t 192.0.2.1:{port} -s rr\n"));
    lab.node().feed("ipvsadm --restore", &others.collect::<String>())?;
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
        .map(|it| (it["code"].as_str(), it["flows"].as_u64()))
        .collect();
    trace.check(
        matches!(flows[..], [(Some("no-endpoints"), Some(1)), (Some("port-closed"), Some(1))]),
        format_args!("wanted a cause for each call, and got {flows:?}"),
    )?;
    folder.replays_as("trace.pcapng", &trace)
}
