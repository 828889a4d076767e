//! The kernel's own figure for the time in each probe, which a noisy machine disturbs less than a rate.

use anyhow::{Context, Result};
use viptrace_tests::environment::{Environment, Need};
use viptrace_tests::programs;
use viptrace_tests::proxy::Proxy;
use viptrace_tests::traffic::Load;

use crate::table::Table;
use crate::tool::Tool;
use crate::{Options, node};

pub(crate) fn run(options: &Options) -> Result<Table> {
    let columns = [("runs for each", 2), ("ns a run", 0)];
    if !Environment::current().offers(Need::WholeMachine) {
        let why = "Timing probes slows every eBPF program on the machine, so it takes --guest.";
        return Ok(Table::new(why, "", &columns));
    }
    let caption =
        "Time in each probe, with the kernel's clock readings but not the cost of entering it.";
    let mut table = Table::new(caption, "traffic and probe", &columns);
    let lab = node(Proxy::IptablesNft)?;
    let load = Load::new(&lab)?;
    let _statistics = programs::keep_statistics().context("cannot turn on eBPF statistics")?;
    let kinds =
        [("packet", Load::packet_rate as fn(_, _) -> _), ("connection", Load::connection_rate)];
    for tool in [Tool::idle(), Tool::busy()].iter().filter(|tool| options.wants(&tool.name)) {
        let running = tool.start(&lab)?;
        for (unit, traffic) in kinds.iter().cycle().take(kinds.len() * options.rounds() as usize) {
            let before = running.process().program_runs()?;
            let units = traffic(&load, options.time())? * options.time().as_secs_f64();
            for (id, (runs, time)) in running.process().program_runs()? {
                let (earlier_runs, earlier_time) = before.get(&id).copied().unwrap_or_default();
                let (runs, time) = ((runs - earlier_runs) as f64, time - earlier_time);
                if runs > units / 100.0 {
                    let row = format!("{}: {unit}, `{}`", tool.name, programs::name(id)?);
                    table.add(&row, [runs / units, time.as_nanos() as f64 / runs]);
                }
            }
        }
    }
    Ok(table)
}
