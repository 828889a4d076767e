//! The share of a node's work that is left while a tool traces it.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use nix::unistd::getppid;
use viptrace_tests::lab::Lab;
use viptrace_tests::traffic::{Load, rate};
use viptrace_tests::usage::Process;

use crate::floor::{Floor, Work};
use crate::meter::{Processors, Reading};
use crate::table::Table;
use crate::tool::Tool;
use crate::{Options, is_guest};

/// The kernel turns nftables' trace calls off a moment after viptrace has ended. QEMU can crash a guest that runs
/// code while that is being patched.
const AFTERMATH: Duration = Duration::from_millis(400);
/// QEMU translates code when it first runs, and again once it has been patched. This keeps that out of a measurement.
const RETRANSLATION: Duration = Duration::from_millis(800);

#[derive(Clone, Copy)]
pub(crate) enum Traffic {
    Packets,
    Connections,
    Throughput,
    /// No traffic at all.
    SystemCalls,
}

impl Traffic {
    fn run(self, load: &Load, time: Duration) -> Result<f64> {
        match self {
            Self::Packets => load.packet_rate(time),
            Self::Connections => load.connection_rate(time),
            Self::Throughput => Ok(load.throughput(time)? / 1e3),
            Self::SystemCalls => system_call_rate(time),
        }
    }

    fn unit(self) -> &'static str {
        match self {
            Self::Packets => "1,000 packets a second",
            Self::Connections => "1,000 connections a second",
            Self::Throughput => "1,000 kB a second",
            Self::SystemCalls => "1,000 calls a second",
        }
    }
}

fn system_call_rate(time: Duration) -> Result<f64> {
    const BATCH: usize = 1000;
    rate(time, || {
        for _ in 0..BATCH {
            getppid();
        }
        Ok(BATCH)
    })
}

pub(crate) struct Comparison<'a> {
    pub caption: &'a str,
    pub traffic: Traffic,
    pub lab: &'a Lab,
    pub load: &'a Load<'a>,
    pub tools: Vec<Tool>,
    pub has_floor: bool,
    /// A process of the dataplane's, whose time is counted too.
    pub daemon: Option<Process>,
    /// What happens after each tool has started, and before it is measured.
    pub prelude: &'a dyn Fn() -> Result<()>,
}

impl<'a> Comparison<'a> {
    pub(crate) fn new(caption: &'a str, traffic: Traffic, lab: &'a Lab, load: &'a Load) -> Self {
        let tools = Tool::all();
        Self {
            caption,
            traffic,
            lab,
            load,
            tools,
            has_floor: false,
            daemon: None,
            prelude: &|| Ok(()),
        }
    }

    /// Each round measures every tool, with an untraced run before and after, so that drift in the machine cancels out.
    pub(crate) fn run(&self, options: &Options) -> Result<Table> {
        let mut columns = vec![
            (self.traffic.unit(), 1),
            ("rate left", 3),
            ("ns added to each", 0),
            ("the tool's own ns for each", 0),
            ("events or packets lost", 0),
            ("seconds to ready", 2),
        ];
        columns.extend(self.daemon.map(|_| ("the daemon's ns for each", 0)));
        let mut table = Table::new(self.caption, "traced by", &columns);
        let processors = Processors::split()?;
        self.daemon.map(|daemon| processors.keep_off(daemon)).transpose()?;
        let works =
            Work::ALL.into_iter().filter(|work| self.has_floor && options.wants(work.row()));
        let floors: Vec<_> = works.map(|work| Floor::new(self.lab, work)).collect::<Result<_>>()?;
        let measure = |warm_up, tool| -> Result<Reading> {
            let run = |time| self.traffic.run(self.load, time);
            processors.measure(warm_up, [None; 2], run)?;
            processors.measure(options.short_time(), [tool, self.daemon], run)
        };
        let warm_up = if is_guest() { RETRANSLATION } else { options.short_time() / 4 };
        let untraced = || measure(warm_up, None);
        let mut before = untraced()?;
        for _ in 0..options.many_rounds() {
            table.add("nothing", [before.rate / 1e3, 1.0, 0.0, 0.0, 0.0, 0.0, before.daemon_time]);
            let mut add = |name: &str, traced: Reading, lost: f64, ready: Duration| -> Result<()> {
                let after = untraced()?;
                let samples = [
                    traced.rate / 1e3,
                    traced.rate / before.rate.midpoint(after.rate),
                    traced.load_time - before.load_time.midpoint(after.load_time),
                    traced.tool_time,
                    lost,
                    ready.as_secs_f64(),
                    traced.daemon_time,
                ];
                table.add(name, samples);
                before = after;
                Ok(())
            };
            for floor in &floors {
                let attached = floor.attach(self.lab)?;
                let traced = measure(warm_up, None)?;
                drop(attached);
                add(floor.work.row(), traced, 0.0, Duration::ZERO)?;
            }
            let wanted = self.tools.iter().filter(|tool| options.wants(&tool.name));
            for tool in wanted.flat_map(|tool| tool.in_each(options.builds())) {
                let mut running = tool.start(self.lab)?;
                processors.keep_off(running.process())?;
                (self.prelude)()?;
                let traced = measure(warm_up.max(tool.warm_up), Some(running.process()))?;
                running.stop()?;
                if is_guest() {
                    thread::sleep(AFTERMATH);
                }
                add(&tool.name, traced, running.lost()?, running.ready_after)?;
            }
        }
        Ok(table)
    }
}
