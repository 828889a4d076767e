//! `cargo xtask bench`: what tracing costs, as Markdown tables. It measures, and judges nothing.

mod culprits;
mod floor;
mod lifecycle;
mod loss;
mod meter;
mod nodes;
mod pods;
mod probes;
mod rates;
mod replay;
mod scale;
mod table;
mod tool;
mod why;

use std::path::PathBuf;
use std::time::Duration;
use std::{fs, iter, thread};

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};
use viptrace_tests::environment::Environment;
use viptrace_tests::lab::{Family, Lab};
use viptrace_tests::proxy::Proxy;

use self::rates::Traffic;
use self::table::Table;
use self::tool::{Build, Tool};

/// Packets a second, where a part does not go as fast as it can.
const PACED_RATE: f64 = 50_000.0;
/// On a large node.
const PODS: u8 = 250;
const PROXY_MODES: [(Proxy, &str); 3] = [
    (Proxy::IptablesNft, "iptables-nft"),
    (Proxy::IptablesLegacy, "iptables-legacy"),
    (Proxy::Nftables, "nftables"),
];

#[derive(Parser)]
#[command(bin_name = "cargo xtask bench [--guest SERIES]")]
struct Options {
    /// The parts to run [default: all]
    parts: Vec<Part>,
    /// How many times each figure is measured [default: 31 for rates, and otherwise 6]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=999))]
    rounds: Option<u32>,
    /// The length of one measurement [default: 100 for rates, and otherwise 1000]
    #[arg(long, value_parser = clap::value_parser!(u64).range(10..=10_000))]
    millis: Option<u64>,
    /// Only the rows whose name holds this; it can be repeated
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
    /// Another build of viptrace, which takes its turn in each round of rates, starts and replays; it can be repeated
    #[arg(long, value_name = "BINARY")]
    against: Vec<PathBuf>,
    /// The smaller number of flows in the part `flows`
    #[arg(long, default_value_t = 100_000, value_parser = clap::value_parser!(u32).range(1..=500_000))]
    flows: u32,
    /// The number of services in the parts `services`, `culprit`, `why` and `failures`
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
    /// Packets that match nothing, beside ten followed flows and beside 50,000
    Followed,
    /// System calls that have nothing to do with the network
    Calls,
    /// Packets and connections through Open vSwitch; in a guest only
    Switch,
    /// Packets and connections through an eBPF dataplane
    Programs,
    /// Events lost at the sender's full rate
    Loss,
    /// The kernel's time in each probe; in a guest only
    Probes,
    /// Time to ready, to exit and for `check`, idle processor time and memory, also with 250 pods
    Lifecycle,
    /// The time that a new pod takes, while a trace of 250 pods starts and stops
    Pods,
    /// Like `lifecycle`, with thousands of services
    Services,
    /// The time to a warning and to its culprit, and the cost of the snapshot, also on a large node
    Culprit,
    /// The time that `why` and `check` take on a large node, and the size of its whole snapshot
    Why,
    /// What snapshots and searches cost on a large node where calls keep failing
    Failures,
    /// Processor time and memory for many flows, and ten times as many
    Flows,
    /// The memory of a watch, over a million flows and a thousand pods
    Watch,
    /// Events a second that `viptrace read` turns into text
    Read,
}

impl Options {
    fn rounds(&self) -> u32 {
        self.rounds.unwrap_or(6)
    }

    fn time(&self) -> Duration {
        Duration::from_millis(self.millis.unwrap_or(1000))
    }

    fn many_rounds(&self) -> u32 {
        self.rounds.unwrap_or(31)
    }

    fn short_time(&self) -> Duration {
        Duration::from_millis(self.millis.unwrap_or(100))
    }

    /// The build under test, and then those that it is compared with.
    fn builds(&self) -> impl Iterator<Item = Build> {
        iter::once(Build::UnderTest).chain(self.against.iter().cloned().map(Build::Other))
    }

    fn wants(&self, row: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|part| row.contains(part))
    }
}

fn is_guest() -> bool {
    Environment::current() != Environment::Host
}

/// Two pods on a bridge, and kube-proxy's rules.
fn node(proxy: Proxy) -> Result<Lab> {
    Lab::build(Family::V4, proxy, Lab::kubenet)
}

fn describe_machine() -> Result<()> {
    let processors = fs::read_to_string("/proc/cpuinfo")?;
    let model =
        processors.lines().find_map(|line| line.strip_prefix("model name")?.split(": ").nth(1));
    println!(
        "Linux {}, {} × {}. {}.\n\nEach figure is the median of its rounds, with that median's 95% confidence \
         interval. Fewer than six rounds give only their range.",
        fs::read_to_string("/proc/sys/kernel/osrelease")?.trim(),
        thread::available_parallelism()?,
        model.unwrap_or("unknown processor"),
        Tool::versions()?.join(", "),
    );
    Ok(())
}

fn main() -> Result<()> {
    let options = Options::parse();
    describe_machine()?;
    let parts = if options.parts.is_empty() { Part::value_variants() } else { &options.parts };
    for part in parts {
        for table in measure(*part, &options).with_context(|| format!("cannot measure {part:?}"))? {
            println!("\n{table}");
        }
    }
    Ok(())
}

fn measure(part: Part, options: &Options) -> Result<Vec<Table>> {
    let table = match part {
        Part::Packets => {
            nodes::on_bridge("64-byte UDP packets of one flow", Traffic::Packets, options)
        }
        Part::Connections => nodes::on_bridge("New TCP connections", Traffic::Connections, options),
        Part::Throughput => nodes::on_bridge("One TCP connection", Traffic::Throughput, options),
        Part::Followed => nodes::beside_followed(options),
        Part::Calls => return nodes::system_calls(options),
        Part::Switch => return nodes::on_switch(options),
        Part::Programs => return nodes::on_programs(options),
        Part::Loss => loss::run(options),
        Part::Probes => probes::run(options),
        Part::Lifecycle => lifecycle::with_pods(options),
        Part::Pods => pods::run(options),
        Part::Services => lifecycle::with_services(options),
        Part::Culprit => culprits::one_call(options),
        Part::Why => why::run(options),
        Part::Failures => culprits::steady_failures(options),
        Part::Flows => scale::run(options),
        Part::Watch => scale::watch(options),
        Part::Read => replay::run(options),
    };
    Ok(vec![table?])
}
