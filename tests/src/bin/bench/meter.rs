//! One short measurement of a load, on a processor that the load has to itself.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use viptrace_tests::usage::Process;

const THIS_THREAD: Pid = Pid::from_raw(0);

#[derive(Clone, Copy)]
pub(crate) struct Reading {
    /// Packets, connections or calls a second.
    pub rate: f64,
    /// Nanoseconds of processor time for each. The load's include the kernel's work, and so the probes'.
    pub load_time: f64,
    pub tool_time: f64,
    pub daemon_time: f64,
}

/// The processors that this process may use: the last for the load, and the others for the rest.
pub(crate) struct Processors {
    all: CpuSet,
    for_load: CpuSet,
    for_others: CpuSet,
}

impl Processors {
    pub(crate) fn split() -> Result<Self> {
        let all = sched_getaffinity(THIS_THREAD)?;
        let usable: Vec<_> =
            (0..CpuSet::count()).filter(|&it| all.is_set(it) == Ok(true)).collect();
        let [_, .., last] = usable[..] else { anyhow::bail!("the benchmark needs two processors") };
        let (mut for_load, mut for_others) = (CpuSet::new(), all);
        for_load.set(last)?;
        for_others.unset(last)?;
        Ok(Self { all, for_load, for_others })
    }

    /// Takes every thread of a process off the load's processor.
    pub(crate) fn keep_off(&self, process: Process) -> Result<()> {
        for thread in fs::read_dir(format!("/proc/{}/task", process.0))? {
            let id = thread?.file_name().to_str().context("no number")?.parse()?;
            match sched_setaffinity(Pid::from_raw(id), &self.for_others) {
                Ok(()) | Err(Errno::ESRCH) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// `load` runs for the time that it is given, and returns its rate.
    pub(crate) fn measure(
        &self,
        time: Duration,
        [tool, daemon]: [Option<Process>; 2],
        load: impl FnOnce(Duration) -> Result<f64>,
    ) -> Result<Reading> {
        let times = || -> Result<[Duration; 3]> {
            let of = |it: Option<Process>| it.map_or(Ok(Duration::ZERO), Process::processor_time);
            Ok([Process(Pid::this()).processor_time()?, of(tool)?, of(daemon)?])
        };
        sched_setaffinity(THIS_THREAD, &self.for_load)?;
        let (before, rate, after) = (times()?, load(time)?, times()?);
        sched_setaffinity(THIS_THREAD, &self.all)?;
        let [load_time, tool_time, daemon_time] = std::array::from_fn(|index| {
            (after[index] - before[index]).as_nanos() as f64 / (rate * time.as_secs_f64())
        });
        Ok(Reading { rate, load_time, tool_time, daemon_time })
    }
}
