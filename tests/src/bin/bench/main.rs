//! `cargo xtask bench`: what tracing costs, as Markdown tables. It measures, and judges nothing.

mod lifecycle;
mod probes;
mod rates;
mod replay;
mod scale;
mod table;
mod tool;

use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};
use viptrace_tests::lab::{Family, Lab};
use viptrace_tests::proxy::Proxy;

use self::rates::Traffic;
use self::tool::Tool;

#[derive(Parser)]
#[command(bin_name = "cargo xtask bench [--guest SERIES]")]
struct Options {
    /// The parts to run [default: all]
    parts: Vec<Part>,
    /// How many times each figure is measured
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..=99))]
    rounds: u32,
    /// The length of one measurement of a rate
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u64).range(10..=10_000))]
    millis: u64,
    /// Only the rows whose name holds this
    #[arg(long, value_name = "TEXT", default_value = "")]
    only: String,
    /// The smaller number of flows in the part `flows`
    #[arg(long, default_value_t = 100_000, value_parser = clap::value_parser!(u32).range(1..=500_000))]
    flows: u32,
    /// The number of services in the part `services`
    #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u32).range(1..=16_000))]
    services: u32,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Part {
    /// Small UDP packets a second, with each tool
    Packets,
    /// New TCP connections a second, with each tool
    Connections,
    /// TCP throughput, with each tool
    Throughput,
    /// Events lost at 50,000 packets a second
    Loss,
    /// The kernel's time in each probe; in a guest only
    Probes,
    /// Time to ready, to exit and for `check`, idle processor time and memory, also with 250 pods
    Lifecycle,
    /// The same with thousands of services
    Services,
    /// Processor time and memory for many flows, and ten times as many
    Flows,
    /// The memory of a watch, over a million flows and a thousand pods
    Watch,
    /// Events a second that `viptrace read` turns into text
    Read,
}

impl Options {
    fn time(&self) -> Duration {
        Duration::from_millis(self.millis)
    }

    fn wants(&self, row: &str) -> bool {
        row.contains(&self.only)
    }
}

/// Two pods on a bridge, and kube-proxy's rules.
fn node(proxy: Proxy) -> Result<Lab> {
    Lab::build(Family::V4, proxy, Lab::kubenet)
}

fn describe_machine(options: &Options) -> Result<()> {
    let processors = fs::read_to_string("/proc/cpuinfo")?;
    let model =
        processors.lines().find_map(|line| line.strip_prefix("model name")?.split(": ").nth(1));
    println!(
        "Linux {}, {} × {}. {}.\n\nRounds: {}. Each figure is their median, with the lowest and highest.",
        fs::read_to_string("/proc/sys/kernel/osrelease")?.trim(),
        thread::available_parallelism()?,
        model.unwrap_or("unknown processor"),
        Tool::versions()?.join(", "),
        options.rounds,
    );
    Ok(())
}

fn main() -> Result<()> {
    let options = Options::parse();
    describe_machine(&options)?;
    let parts = if options.parts.is_empty() { Part::value_variants() } else { &options.parts };
    for part in parts {
        let measured = match part {
            Part::Packets => rates::compare(Traffic::Packets, &options),
            Part::Connections => rates::compare(Traffic::Connections, &options),
            Part::Throughput => rates::compare(Traffic::Throughput, &options),
            Part::Loss => rates::loss(&options),
            Part::Probes => probes::run(&options),
            Part::Lifecycle => lifecycle::with_pods(&options),
            Part::Services => lifecycle::with_services(&options),
            Part::Flows => scale::run(&options),
            Part::Watch => scale::watch(&options),
            Part::Read => replay::run(&options),
        };
        println!("\n{}", measured.with_context(|| format!("cannot measure {part:?}"))?);
    }
    Ok(())
}
