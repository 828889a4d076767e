//! Whether time grows with the number of flows and no faster, and memory not at all.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use viptrace_tests::proxy::Proxy;
use viptrace_tests::traffic::Load;
use viptrace_tests::usage::Process;

use crate::rates::PACED_RATE;
use crate::table::Table;
use crate::tool::Tool;
use crate::{Options, node};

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
    for _ in 0..options.rounds {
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
