//! What a running process costs: processor time, memory, and time in its eBPF programs.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

#[derive(Clone, Copy)]
pub struct Process(pub Pid);

/// In bytes.
#[derive(Clone, Copy)]
pub struct Memory {
    /// The most that was ever resident, without the maps' pages that the process has mapped.
    pub own: u64,
    pub maps: u64,
    /// The part of `own` that is the page cache's, such as the executable.
    pub files: u64,
}

impl Memory {
    pub fn total(self) -> u64 {
        self.own + self.maps
    }

    /// What the kernel cannot take back.
    pub fn without_files(self) -> u64 {
        self.total().saturating_sub(self.files)
    }
}

/// The number in a line of `/proc` such as `VmHWM:  1024 kB`.
fn field(text: &str, name: &str) -> Option<u64> {
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    value.split_whitespace().next()?.parse().ok()
}

impl Process {
    pub fn processor_time(self) -> Result<Duration> {
        Ok(clock_getcpuclockid(self.0)?.now()?.into())
    }

    /// The part of its processor time that was the kernel's.
    pub fn kernel_time(self) -> Result<Duration> {
        /// The place of `stime` among the fields that follow the name, and its unit.
        const SYSTEM_TIME: usize = 12;
        const TICK: Duration = Duration::from_millis(10);
        let status = self.read("stat")?;
        let fields = status.rsplit(") ").next().unwrap_or_default();
        Ok(TICK * fields.split(' ').nth(SYSTEM_TIME).context("no time")?.parse()?)
    }

    pub fn peak_memory(self) -> Result<Memory> {
        let status = self.read("status")?;
        let (peak, files) = field(&status, "VmHWM")
            .zip(field(&status, "RssFile"))
            .context("the process has ended")?;
        // A ring buffer is mapped twice over, and the maps' own figure has it already.
        let smaps = self.read("smaps")?;
        let mapped: u64 = smaps.split("bpf-map").skip(1).filter_map(|it| field(it, "Rss")).sum();
        let maps = self.objects("map_id")?.values().filter_map(|it| field(it, "memlock")).sum();
        let [own, files] = [peak, files].map(|it| it.saturating_sub(mapped) << 10);
        Ok(Memory { own, maps, files })
    }

    /// Each program's runs and their total time, by its id. They count only while statistics are on.
    pub fn program_runs(self) -> Result<BTreeMap<u64, (u64, Duration)>> {
        let runs = |(id, info): (u64, String)| {
            Some((
                id,
                (field(&info, "run_cnt")?, Duration::from_nanos(field(&info, "run_time_ns")?)),
            ))
        };
        Ok(self.objects("prog_id")?.into_iter().filter_map(runs).collect())
    }

    /// Whether it holds a link that keeps a program attached.
    pub fn has_links(self) -> Result<bool> {
        Ok(self.descriptors()?.any(|info| field(&info, "link_id").is_some()))
    }

    /// What the kernel says of each map or program that the process holds.
    fn objects(self, id: &str) -> Result<BTreeMap<u64, String>> {
        // A link gives its program's id too.
        let objects = self.descriptors()?.filter(|info| field(info, "link_id").is_none());
        Ok(objects.filter_map(|info| Some((field(&info, id)?, info))).collect())
    }

    fn descriptors(self) -> Result<impl Iterator<Item = String>> {
        let entries = fs::read_dir(format!("/proc/{}/fdinfo", self.0))?.flatten();
        Ok(entries.filter_map(|entry| fs::read_to_string(entry.path()).ok()))
    }

    fn read(self, file: &str) -> Result<String> {
        Ok(fs::read_to_string(format!("/proc/{}/{file}", self.0))?)
    }
}
