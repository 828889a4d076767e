//! A watch with no target says of each scenario what a trace of its target does.

use std::time::Duration;

use anyhow::Result;
use viptrace_tests::capture::Folder;
use viptrace_tests::environment::{Environment, Need};
use viptrace_tests::scenario::{self, Expected, Scenario};

use crate::Test;

/// Guests are slow, so of the scenarios that need one, only these are watched unless all are asked for.
const IN_GUESTS: [&str; 3] = ["no_real_server_ipvs", "socket_program_refuses", "ovn_default_deny"];
const IN_EVERY_GUEST: [&str; 1] = ["same_node_reply"];

/// A query that never leaves its pod is seen from the second on.
const POKED_TWICE: [&str; 1] = ["sidecar_captures_dns_and_does_not_serve_it"];
/// Beside its target's, it has a fault with other traffic.
const NARROWED: [&str; 1] = ["silence_behind_an_xdp_program"];

pub(super) fn tests() -> Vec<Test> {
    let is_asked_for = std::env::var_os("VIPTRACE_WATCH_ALL").is_some();
    let rows = scenario::all()
        .filter(|row| row.needs.is_empty() || IN_GUESTS.contains(&row.name) || is_asked_for);
    let test = |row: &'static Scenario| {
        let also = if IN_EVERY_GUEST.contains(&row.name) { Environment::EVERY_GUEST } else { &[] };
        let needs: &[Need] = row.needs;
        Test::new(format!("watch::faults::{}", row.name), || same_cause(row))
            .needs(needs)
            .also(also)
    };
    rows.map(test).collect()
}

fn same_cause(scenario: &Scenario) -> Result<()> {
    let lab = scenario.lab()?;
    let folder = Folder::new(&lab)?;
    let target = if NARROWED.contains(&scenario.name) { scenario.target } else { "" };
    let mut watch = super::start(&lab, &folder, target)?;
    scenario.provoke(&lab)?;
    if POKED_TWICE.contains(&scenario.name) {
        scenario.provoke(&lab)?;
    }
    watch.read_until(Duration::from_millis(1300), |_| false);
    let trace = watch.stop()?;
    let (Expected::Alarm(code) | Expected::Remark(code)) = scenario.expected else {
        return trace.has_no_alarm();
    };
    for alarm in trace.alarms() {
        trace.check(alarm["code"] == code, format_args!("also blames {}", alarm["code"]))?;
    }
    let right = trace.findings().into_iter().find(|finding| finding["code"] == code);
    let Some(right) = right else { return trace.check(false, format_args!("wanted {code}")) };
    super::replay(&folder, &trace, right).map(drop)
}
