//! The time that `why` and `check` take.

use std::fs;
use std::time::Instant;

use anyhow::{Result, ensure};
use viptrace_tests::capture::Folder;
use viptrace_tests::lab::Lab;
use viptrace_tests::proxy::Proxy;
use viptrace_tests::tracer::Tracer;

use crate::culprits::{DROPPED, break_shop, large_node, small_node};
use crate::table::Table;
use crate::{Options, PODS, PROXY_MODES};

const QUESTION: &str = "why {client} svc/retail/shop:443";

pub(crate) fn run(options: &Options) -> Result<Table> {
    let columns = [
        ("seconds for `why`, reachable", 2),
        ("blocked, with its culprit", 2),
        ("the same with `-r`", 2),
        ("seconds for `check -w`", 2),
        ("its capture, MB", 1),
    ];
    let mut table =
        Table::new("A pod's call to a service, which an `ip rule` then drops.", "node", &columns);
    let mut measure = |lab: Lab, name: &str| {
        let folder = Folder::new(&lab)?;
        let (capture, write) = (folder.path("node"), folder.write("node"));
        for _ in 0..options.rounds() {
            break_shop(&lab, ("healthy", "lookup main"))?;
            let (reachable, check) =
                (time(&lab, QUESTION, 0)?, time(&lab, &format!("check {write} --force"), 0)?);
            break_shop(&lab, DROPPED)?;
            let blocked = time(&lab, QUESTION, 3)?;
            time(&lab, &format!("check {write} --force"), 0)?;
            let from_file = time(&lab, &format!("{QUESTION} -r {}", capture.display()), 3)?;
            table.add(
                name,
                [reachable, blocked, from_file, check, fs::metadata(&capture)?.len() as f64 / 1e6],
            );
        }
        anyhow::Ok(())
    };
    if options.wants("3 pods") {
        measure(small_node(Proxy::IptablesNft)?, "3 pods")?;
    }
    for (proxy, mode) in PROXY_MODES.into_iter().filter(|(_, mode)| options.wants(mode)) {
        measure(
            large_node(proxy, options)?,
            &format!("{PODS} pods, {} services, {mode}", options.services),
        )?;
    }
    Ok(table)
}

/// In seconds. The exit status shows that it was the intended answer that was timed.
fn time(lab: &Lab, arguments: &str, status: i32) -> Result<f64> {
    let mut command = Tracer::subcommand(lab.family, arguments)?;
    lab.node().enter(|| {
        let (start, output) = (Instant::now(), command.output()?);
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.code() == Some(status),
            "`{arguments}` ended with {}: {said}",
            output.status
        );
        Ok(start.elapsed().as_secs_f64())
    })
}
