//! The share of a node's traffic that is left while a tool traces it.

use std::time::Duration;

use anyhow::Result;
use viptrace_tests::proxy::Proxy;
use viptrace_tests::traffic::Load;

use crate::table::Table;
use crate::tool::Tool;
use crate::{Options, node};

pub(crate) const PACED_RATE: f64 = 50_000.0;

#[derive(Clone, Copy)]
pub(crate) enum Traffic {
    Packets,
    Connections,
    Throughput,
}

impl Traffic {
    fn measure(self, load: &Load, time: Duration) -> Result<f64> {
        Ok(match self {
            Self::Packets => load.packet_rate(time)? / 1e3,
            Self::Connections => load.connection_rate(time)? / 1e3,
            Self::Throughput => load.throughput(time)? * 8.0 / 1e9,
        })
    }

    fn caption_and_unit(self) -> (&'static str, (&'static str, usize)) {
        match self {
            Self::Packets => ("64-byte UDP packets of one flow", ("1,000 packets a second", 1)),
            Self::Connections => ("New TCP connections", ("1,000 connections a second", 2)),
            Self::Throughput => ("One TCP connection", ("Gbit/s", 2)),
        }
    }
}

/// An untraced run goes before and after each traced one, so that drift in the machine cancels out.
pub(crate) fn compare(traffic: Traffic, options: &Options) -> Result<Table> {
    let (caption, unit) = traffic.caption_and_unit();
    let caption = format!("{caption}, from a pod through a service to a pod on the same bridge.");
    let columns = [unit, ("rate left", 2), ("seconds to ready", 2), ("events lost", 0)];
    let mut table = Table::new(&caption, "traced by", &columns);
    let lab = node(Proxy::IptablesNft)?;
    let load = Load::new(&lab)?;
    let measure = || traffic.measure(&load, options.time());
    // The first run fills caches and tables.
    measure()?;
    let mut before = measure()?;
    for _ in 0..options.rounds {
        table.add("nothing", [before]);
        for tool in Tool::all().iter().filter(|tool| options.wants(&tool.name)) {
            let mut running = tool.start(&lab)?;
            let traced = measure()?;
            running.stop()?;
            let lost = tool.is_viptrace().then(|| running.totals()).transpose()?.map(|it| it.lost);
            let ready = running.ready_after.as_secs_f64();
            drop(running);
            let after = measure()?;
            table.add(
                &tool.name,
                [traced, traced / before.midpoint(after), ready].into_iter().chain(lost),
            );
            before = after;
        }
    }
    Ok(table)
}

pub(crate) fn loss(options: &Options) -> Result<Table> {
    let columns = [
        ("packets sent", 0),
        ("a second, in fact", 0),
        ("packets shown", 0),
        ("events lost", 0),
        ("processor, %", 0),
        ("peak memory with maps, MB", 1),
    ];
    let mut table = Table::new("UDP packets, paced at 50,000 a second.", "traced by", &columns);
    let lab = node(Proxy::IptablesNft)?;
    let (load, tool) = (Load::new(&lab)?, Tool::busy());
    // Long enough to fill every buffer, were the tracer not keeping up.
    let count = PACED_RATE * 5.0 * options.time().as_secs_f64();
    for _ in 0..options.rounds {
        let mut running = tool.start(&lab)?;
        let process = running.process();
        let before = process.processor_time()?;
        let rate = load.packets(count as usize, PACED_RATE)?;
        let busy = (process.processor_time()? - before).as_secs_f64() * rate / count;
        let memory = process.peak_memory()?.total() as f64 / 1e6;
        running.stop()?;
        let totals = running.totals()?;
        table.add(&tool.name, [count, rate, totals.packets, totals.lost, 100.0 * busy, memory]);
    }
    Ok(table)
}
