//! Whether time grows with the number of flows and no faster, and memory not at all.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use viptrace_tests::proxy::Proxy;
use viptrace_tests::traffic::Load;
use viptrace_tests::usage::Process;

use crate::table::Table;
use crate::tool::Tool;
use crate::{Options, PACED_RATE, node};

pub(crate) fn run(options: &Options) -> Result<Table> {
    let columns = [
        ("flows shown", 0),
        ("events lost", 0),
        ("processor seconds", 2),
        ("µs for each flow shown", 1),
        ("peak memory with maps, MB", 1),
    ];
    let caption =
        "UDP flows of one packet, 50,000 a second, traced to text on a node with 250 pods.";
    let mut table = Table::new(caption, "flows", &columns);
    let lab = node(Proxy::IptablesNft)?;
    lab.add_idle_pods(2..250)?;
    let load = Load::new(&lab)?;
    for _ in 0..options.rounds() {
        for count in [options.flows, 10 * options.flows] {
            let mut running = Tool::viptrace("viptrace", "{shop}").start(&lab)?;
            let process = running.process();
            let before = process.processor_time()?;
            load.flows(count as usize, PACED_RATE)?;
            let busy = (time_once_quiet(process)? - before).as_secs_f64();
            let memory = process.peak_memory()?.total() as f64 / 1e6;
            running.stop()?;
            let totals = running.totals()?;
            let each = 1e6 * busy / totals.flows;
            table.add(&count.to_string(), [totals.flows, totals.lost, busy, each, memory]);
        }
    }
    Ok(table)
}

/// A hundred thousand flows and a hundred pods come and go, ten times over.
pub(crate) fn watch(options: &Options) -> Result<Table> {
    const PODS: u8 = 100;
    let columns = [("pods so far", 0), ("processor seconds", 2), ("peak memory with maps, MB", 1)];
    let mut table = Table::new(
        "One `viptrace watch --dir`, while flows and pods come and go.",
        "flows so far",
        &columns,
    );
    let lab = node(Proxy::IptablesNft)?;
    let load = Load::new(&lab)?;
    let mut running = Tool::watch().start(&lab)?;
    let process = running.process();
    for step in 1..=10 {
        lab.add_idle_pods(0..PODS)?;
        load.flows(options.flows as usize, PACED_RATE)?;
        lab.remove_idle_pods(0..PODS)?;
        if [1, 2, 5, 10].contains(&step) {
            let (busy, memory) =
                (time_once_quiet(process)?, process.peak_memory()?.total() as f64 / 1e6);
            table.add(
                &(step * options.flows).to_string(),
                [f64::from(step * u32::from(PODS)), busy.as_secs_f64(), memory],
            );
        }
    }
    running.stop()?;
    Ok(table)
}

/// The processor time of a process that has worked off its backlog, or has had a minute to.
fn time_once_quiet(process: Process) -> Result<Duration> {
    const STEP: Duration = Duration::from_millis(250);
    let mut time = process.processor_time()?;
    for _ in 0..240 {
        thread::sleep(STEP);
        let earlier = std::mem::replace(&mut time, process.processor_time()?);
        if time - earlier < STEP / 10 {
            break;
        }
    }
    Ok(time)
}
