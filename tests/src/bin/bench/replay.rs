//! How fast `viptrace read` turns a capture into text.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use viptrace_tests::proxy::Proxy;
use viptrace_tests::traffic::Load;

use crate::table::Table;
use crate::tool::{Build, Tool};
use crate::{Options, PACED_RATE, node};

pub(crate) fn run(options: &Options) -> Result<Table> {
    let columns = [
        ("MB", 0),
        ("probes' events", 0),
        ("million a second", 2),
        ("million steps a second", 2),
        ("the same with no steps shown", 2),
        ("the same when the file is only decoded", 2),
    ];
    let caption = "`viptrace read` to text. A step is what JSON output calls an event.";
    let mut table = Table::new(caption, "capture", &columns);
    let lab = node(Proxy::IptablesNft)?;
    let load = Load::new(&lab)?;
    let time = 5 * options.time();
    let traffic: [(_, &dyn Fn() -> Result<f64>); 2] = [
        ("one UDP flow", &|| load.packets((PACED_RATE * time.as_secs_f64()) as usize, PACED_RATE)),
        ("short TCP connections", &|| load.connection_rate(time / 2)),
    ];
    for (name, make) in traffic.into_iter().filter(|(name, _)| options.wants(name)) {
        let mut running = Tool::busy().start(&lab)?;
        make()?;
        running.stop()?;
        let capture = running.file("capture");
        let summary = summary(&capture)?;
        let count = |field: &str| summary[field].as_f64().context("the summary lacks a count");
        let (events, steps) = (count("delivered")?, count("events")?);
        let megabytes = capture.metadata()?.len() as f64 / 1e6;
        for _ in 0..options.rounds() {
            for build in options.builds() {
                let whole = microseconds(&build, &capture, &[])?;
                let quiet = microseconds(&build, &capture, &["--quiet"])?;
                let decoded = microseconds(&build, &capture, &[&lab.family.expand("{resolver}")])?;
                let rates = [events / whole, steps / whole, steps / quiet, steps / decoded];
                table.add(&build.row(name), [megabytes, events].into_iter().chain(rates));
            }
        }
    }
    Ok(table)
}

fn microseconds(build: &Build, capture: &Path, arguments: &[&str]) -> Result<f64> {
    let start = Instant::now();
    let status = read(build, capture)?.args(arguments).stdout(Stdio::null()).status()?;
    ensure!(status.success(), "viptrace read ended with {status}");
    Ok(start.elapsed().as_micros() as f64)
}

fn read(build: &Build, capture: &Path) -> Result<Command> {
    let mut command = Command::new(build.binary()?);
    command.arg("read").arg(capture).stderr(Stdio::null());
    Ok(command)
}

fn summary(capture: &Path) -> Result<Value> {
    let mut child =
        read(&Build::UnderTest, capture)?.args(["-o", "json"]).stdout(Stdio::piped()).spawn()?;
    let last = BufReader::new(child.stdout.take().context("no pipe")?).lines().last();
    child.wait()?;
    Ok(serde_json::from_str(&last.context("viptrace read printed nothing")??)?)
}
