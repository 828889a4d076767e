//! Whether a trace keeps up with all that the lab's sender can offer.

use anyhow::Result;
use viptrace_tests::proxy::Proxy;
use viptrace_tests::traffic::Load;

use crate::meter::Processors;
use crate::table::Table;
use crate::tool::Tool;
use crate::{Options, node};

pub(crate) fn run(options: &Options) -> Result<Table> {
    let columns = [
        ("1,000 packets a second", 0),
        ("1,000 packets shown", 0),
        ("events lost", 0),
        ("processor, %", 0),
        ("peak memory with maps, MB", 1),
    ];
    let mut table =
        Table::new("UDP packets of one flow, as fast as they go.", "traced by", &columns);
    let lab = node(Proxy::IptablesNft)?;
    let (load, processors) = (Load::new(&lab)?, Processors::split()?);
    let tools = [Tool::viptrace("viptrace, to text", "{shop}"), Tool::busy()];
    for _ in 0..options.rounds() {
        for tool in tools.iter().filter(|tool| options.wants(&tool.name)) {
            let mut running = tool.start(&lab)?;
            let process = running.process();
            processors.keep_off(process)?;
            // Long enough to fill every buffer, were the tracer not keeping up.
            let time = 3 * options.time();
            let reading =
                processors.measure(time, [Some(process), None], |it| load.packet_rate(it))?;
            let memory = process.peak_memory()?.total() as f64 / 1e6;
            running.stop()?;
            let (totals, busy) = (running.totals()?, reading.tool_time * reading.rate / 1e7);
            table.add(
                &tool.name,
                [reading.rate / 1e3, totals.packets / 1e3, totals.lost, busy, memory],
            );
        }
    }
    Ok(table)
}
