//! Reads the ring buffer and the probes' counters.

use std::{
    ops::Range,
    os::fd::AsFd,
    sync::{Arc, Mutex, PoisonError},
};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{MapData, PerCpuArray, RingBuf},
    programs::ProgramFd,
};
use bytes::Bytes;
use tracer_common::ProbeCounters;
use tracer_model::record::{LossCause, WatchCounters};
use zerocopy::transmute;

use super::{foreign::recursion_misses, programs::take_map, request_counters::RequestCounters};

const BATCH_BYTES: usize = 128 << 10;

/// Events as the probes wrote them, copied out so that the ring buffer has room again.
#[derive(Default)]
pub(crate) struct Batch {
    bytes: Bytes,
    events: Vec<Range<usize>>,
}

impl Batch {
    pub(crate) fn events(&self) -> impl Iterator<Item = Bytes> {
        self.events.iter().map(|range| self.bytes.slice(range.clone()))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    pub(crate) fn size(&self) -> usize {
        self.bytes.len()
    }

    /// Whether the ring buffer may have more.
    pub(crate) fn is_full(&self) -> bool {
        self.bytes.len() >= BATCH_BYTES
    }
}

/// The loaded programs, kept for their `recursion_misses`. The kernel skips a tracepoint's or a kprobe's program while
/// another runs on the same CPU.
#[derive(Clone, Default)]
pub(super) struct LoadedPrograms(Arc<Mutex<Vec<ProgramFd>>>);

impl LoadedPrograms {
    pub(super) fn update(&self, ebpf: &Ebpf) {
        let loaded = ebpf.programs().filter_map(|(_, program)| program.fd().ok()?.try_clone().ok());
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = loaded.collect();
    }

    fn misses(&self) -> u64 {
        let programs = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        programs.iter().map(|it| recursion_misses(it.as_fd())).sum()
    }
}

pub(crate) struct EventRing {
    ring: RingBuf<MapData>,
    counters: PerCpuArray<MapData, [u8; size_of::<ProbeCounters>()]>,
    programs: LoadedPrograms,
    reported: [u64; 3],
    pub offered: u64,
    delivered: u64,
    /// As of the last call of [`Self::losses`].
    pub watch_counters: WatchCounters,
    /// Only a watch has them.
    pub requests: Option<RequestCounters>,
}

impl EventRing {
    pub(super) fn new(ebpf: &mut Ebpf, programs: LoadedPrograms, is_watch: bool) -> Result<Self> {
        programs.update(ebpf);
        let requests = is_watch.then(|| RequestCounters::new(ebpf)).transpose()?;
        let mut map = |name| take_map(ebpf, name);
        let (ring, counters) = (map("EVENTS")?.try_into()?, map("COUNTERS")?.try_into()?);
        let (reported, offered, delivered, watch_counters) = Default::default();
        Ok(Self {
            ring,
            counters,
            programs,
            reported,
            offered,
            delivered,
            watch_counters,
            requests,
        })
    }

    pub(crate) fn read(&mut self) -> Batch {
        let (mut bytes, mut events) = (Vec::new(), Vec::new());
        while bytes.len() < BATCH_BYTES
            && let Some(event) = self.ring.next()
        {
            if bytes.is_empty() {
                bytes.reserve(BATCH_BYTES + 2 * tracer_common::LARGE_DATA);
            }
            events.push(bytes.len()..bytes.len() + event.len());
            bytes.extend_from_slice(&event);
        }
        self.delivered += events.len() as u64;
        // Thousands of small batches may have to wait in a queue.
        bytes.shrink_to_fit();
        Batch { bytes: bytes.into(), events }
    }

    /// Whether every event that [`Self::losses`] last found offered has been read or counted as lost.
    pub(crate) fn is_balanced(&self) -> bool {
        self.offered == self.delivered + self.reported[0]
    }

    /// What has been lost since the last call. Counting missed probes takes a system call for each program.
    pub(crate) fn losses(&mut self, with_missed: bool) -> Result<Vec<(LossCause, u64)>> {
        let cpus = self.counters.get(&0, 0).context("cannot read the probes' counters")?;
        let cpus: Vec<ProbeCounters> = cpus.iter().map(|&bytes| transmute!(bytes)).collect();
        let total = |part: fn(&ProbeCounters) -> u64| cpus.iter().map(part).sum::<u64>();
        self.offered = total(|cpu| cpu.offered.iter().sum());
        self.watch_counters = WatchCounters {
            packets: total(|cpu| cpu.packets),
            calls: total(|cpu| cpu.calls),
            uncounted: total(|cpu| cpu.uncounted),
            passed_over: total(|cpu| cpu.passed_over),
        };
        let missed = with_missed.then(|| self.programs.misses());
        let totals = [
            (LossCause::RingBuffer, total(|cpu| cpu.lost.iter().sum())),
            (LossCause::ProbeTable, total(|cpu| cpu.evicted)),
            (LossCause::MissedProbe, missed.unwrap_or(0)),
        ];
        let news = totals
            .into_iter()
            .zip(&mut self.reported)
            .filter(|((_, total), reported)| *total > **reported);
        Ok(news
            .map(|((cause, total), reported)| (cause, total - std::mem::replace(reported, total)))
            .collect())
    }
}
