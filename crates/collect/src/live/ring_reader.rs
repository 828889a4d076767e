//! The thread that drains the BPF ring buffer.
//!
//! It only copies events into batches, so that the ring buffer has room again even while the main
//! thread is busy reading rules. It polls, because a wake-up would cost a probe more than all its
//! other work. It also reads the probes' loss counters, and sends the ticks that drive every
//! time-out of the analysis.

use std::{
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicUsize, Ordering},
        mpsc::{self, SyncSender},
    },
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use tracer_model::{
    record::{LostEvents, MISSED_PROBES_READ_EVERY},
    time::Time,
};

use super::handle::TraceHandle;
use crate::{
    clock::TraceClock,
    probe::{Batch, EventRing},
};

/// The sleep when the ring buffer is empty: short for `BUSY_POLL_FOR` after an event, then longer.
const BUSY_POLL: Duration = Duration::from_millis(10);
const IDLE_POLL: Duration = Duration::from_millis(25);
const BUSY_POLL_FOR: Duration = Duration::from_millis(250);
/// The time between ticks: short for `BUSY_TICK_FOR` after an event, while a packet may still time
/// out, and then longer.
const BUSY_TICK: Duration = Duration::from_millis(50);
const IDLE_TICK: Duration = Duration::from_millis(250);
const BUSY_TICK_FOR: Duration = Duration::from_secs(6);
/// How long to wait for the events of probes that were still running when the trace ended.
const LATE_EVENT_WAIT: Duration = Duration::from_millis(200);
/// The limits of the queue to the main thread. Heavy traffic reaches the first. Light traffic gives
/// a small batch or a tick every few milliseconds, and reaches the second.
const QUEUED_BYTES: usize = 6 << 20;
const QUEUED_MESSAGES: usize = 4096;

pub(super) enum RingMessage {
    Events(Batch),
    Lost(LostEvents),
    /// Holds the time up to which all events have been read, or `None` if the ring buffer has more.
    Tick(Option<Time>),
    /// Holds the number of events that the probes tried to write, lost ones included.
    End(Result<u64>),
}

impl RingMessage {
    fn size(&self) -> usize {
        if let Self::Events(batch) = self { batch.size() } else { 0 }
    }
}

pub(super) struct RingSender {
    sender: SyncSender<RingMessage>,
    /// The bytes in the queue. The receiver owns the counter, so a blocked sender notices when the
    /// receiver is dropped.
    waiting: Weak<AtomicUsize>,
}

impl RingSender {
    /// Returns the sender and the receiving iterator.
    pub(super) fn new() -> (Self, impl Iterator<Item = RingMessage>) {
        let (sender, receiver) = mpsc::sync_channel(QUEUED_MESSAGES);
        let waiting = Arc::default();
        let queue = Self { sender, waiting: Arc::downgrade(&waiting) };
        let taken = receiver.into_iter().inspect(move |message| {
            waiting.fetch_sub(message.size(), Ordering::Relaxed);
        });
        (queue, taken)
    }

    /// Blocks while the queue is full.
    pub(super) fn send(&self, message: RingMessage) -> Result<()> {
        const ENDED: &str = "the trace has ended";
        let waiting = || self.waiting.upgrade().context(ENDED);
        while waiting()?.load(Ordering::Relaxed) >= QUEUED_BYTES {
            thread::sleep(BUSY_POLL);
        }
        waiting()?.fetch_add(message.size(), Ordering::Relaxed);
        self.sender.send(message).ok().context(ENDED)
    }
}

pub(super) type Logger = aya_log::EbpfLogger<&'static dyn log::Log>;

/// Returns what goes into [`RingMessage::End`].
pub(super) fn run(
    reader: &mut EventRing,
    mut logger: Option<Logger>,
    clock: TraceClock,
    ended: &OnceLock<Time>,
    out: &RingSender,
    handle: &TraceHandle,
) -> Result<u64> {
    let (mut last_event, mut last_tick, mut last_check) =
        (Time::default(), clock.now(), clock.now());
    let mut ended_at = None;
    // When the loss counters were last read. Any loss found next happened after this.
    let mut counted = clock.now();
    loop {
        let (now, stopped) = (clock.now(), ended.get().copied());
        let batch = reader.read();
        let drained = !batch.is_full();
        if !batch.is_empty() {
            last_event = now;
            out.send(RingMessage::Events(batch))?;
        }
        let busy = now.since(last_event) < BUSY_TICK_FOR;
        let is_last = stopped.is_some() && drained;
        let tick_interval = if busy { BUSY_TICK } else { IDLE_TICK };
        if is_last || now.since(last_tick) >= tick_interval {
            let with_missed = is_last || now.since(last_check) >= MISSED_PROBES_READ_EVERY;
            let (before, losses, time) = (clock.now(), reader.losses(with_missed)?, clock.now());
            let within = Some(time.since(counted));
            for (cause, count) in losses {
                out.send(RingMessage::Lost(LostEvents { time, within, count, cause }))?;
            }
            counted = before;
            handle.set_watch_counters(reader.watch_counters);
            if let Some(requests) = reader.requests.as_mut().filter(|_| with_missed) {
                handle.add_counted_requests(
                    requests.read().context("cannot read the counts of requests")?,
                );
            }
            // Trace time ends when the probes stop. A later tick would time out requests whose
            // answers could no longer be seen.
            out.send(RingMessage::Tick(drained.then_some(stopped.unwrap_or(now))))?;
            logger.iter_mut().for_each(Logger::flush);
            last_tick = now;
            last_check = if with_missed { now } else { last_check };
        }

        if is_last {
            let waited = now.since(*ended_at.get_or_insert(now));
            if reader.is_balanced() || waited >= LATE_EVENT_WAIT {
                return Ok(reader.offered);
            }
        }
        if drained {
            let is_recent = now.since(last_event) < BUSY_POLL_FOR;
            thread::sleep(if is_recent { BUSY_POLL } else { IDLE_POLL });
        }
    }
}
