//! Finds out whether the CFS bandwidth controller holds a server back while its calls go unanswered.
//!
//! `cpu.stat` has only totals, so it is read when a namespace is inspected, and again for a few seconds.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use tracer_model::{
    record::{CpuThrottling, Namespace, Process, Sockets},
    time::Time,
};

use crate::cgroup;

const SAMPLE_EVERY: Duration = Duration::from_millis(300);
const SAMPLE_FOR: Duration = Duration::from_secs(3);
const MAX_SAMPLED: usize = 16;

#[derive(Clone, Copy)]
struct Periods {
    all: u64,
    throttled: u64,
}

struct SampledCgroup {
    namespace: Namespace,
    process: Process,
    folder: PathBuf,
    since: Time,
    first: Periods,
    last_read: Time,
}

#[derive(Default)]
pub(super) struct ThrottlingSampler(Vec<SampledCgroup>);

impl ThrottlingSampler {
    pub(super) fn begin(&mut self, sockets: &Sockets, now: Time) {
        let namespace = sockets.namespace;
        for process in sockets
            .listeners
            .iter()
            .filter(|_| namespace.pod().is_some())
            .filter_map(|it| it.process.as_ref())
        {
            if self.0.len() < MAX_SAMPLED
                && self.0.iter().all(|it| it.process.pid != process.pid)
                && let Some(own) = cgroup::of(Path::new(&format!("/proc/{}", process.pid)))
                && let Some(folder) = cgroup::folder(&own, process.pid)
                && let Some(first) = read(&folder).filter(|it| it.all > 0)
            {
                self.0.push(SampledCgroup {
                    namespace,
                    process: process.clone(),
                    folder,
                    since: now,
                    first,
                    last_read: now,
                });
            }
        }
    }

    /// Those that have been throttled in most periods since they were first read. A burst now and then harms no call.
    pub(super) fn tick(&mut self, now: Time) -> Vec<CpuThrottling> {
        self.0.retain(|it| now.since(it.since) < SAMPLE_FOR);
        let due = self.0.iter_mut().filter(|it| now.since(it.last_read) >= SAMPLE_EVERY);
        let throttling = due.filter_map(|it| {
            it.last_read = now;
            let latest = read(&it.folder)?;
            let periods = latest.all.checked_sub(it.first.all)?;
            let throttled_periods = latest.throttled.checked_sub(it.first.throttled)?;
            (throttled_periods >= 2 && 2 * throttled_periods > periods).then(|| CpuThrottling {
                namespace: it.namespace,
                process: it.process.clone(),
                throttled_periods,
                periods,
                span: now.since(it.since),
                until: now,
            })
        });
        throttling.collect()
    }
}

fn read(folder: &Path) -> Option<Periods> {
    let stat = fs::read_to_string(folder.join("cpu.stat")).ok()?;
    let field = |name| stat.lines().find_map(|line| line.strip_prefix(name)?.parse().ok());
    Some(Periods { all: field("nr_periods ")?, throttled: field("nr_throttled ")? })
}
