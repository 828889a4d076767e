//! The thread that copies events out of the ring buffer.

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
    probe::{Batch, Reader},
};

/// How long it sleeps when the ring buffer is empty: while events are coming, and while none are.
const BUSY_POLL: Duration = Duration::from_millis(10);
const IDLE_POLL: Duration = Duration::from_millis(25);
const BUSY_POLL_FOR: Duration = Duration::from_millis(250);
/// The time between ticks: while a recent packet may still time out, and after that.
const BUSY_TICK: Duration = Duration::from_millis(50);
const IDLE_TICK: Duration = Duration::from_millis(250);
const BUSY_TICK_FOR: Duration = Duration::from_secs(6);
/// How long it waits for the events of probes that were running as the trace ended.
const LATE_EVENT_WAIT: Duration = Duration::from_millis(200);
/// So much can wait for the consumer. Light traffic gives a small batch or a tick every few milliseconds.
const QUEUED_BYTES: usize = 6 << 20;
const QUEUED_MESSAGES: usize = 4096;

pub(super) enum RingMessage {
    Events(Batch),
    Lost(LostEvents),
    /// With the time up to which the ring buffer has been read, if it has been read to its end.
    Tick(Option<Time>),
    End {
        offered: u64,
    },
    Failed(anyhow::Error),
}

impl RingMessage {
    fn size(&self) -> usize {
        if let Self::Events(batch) = self { batch.size() } else { 0 }
    }
}

pub(super) struct RingSender {
    sender: SyncSender<RingMessage>,
    /// The bytes that wait. It is gone with the consumer's end.
    waiting: Weak<AtomicUsize>,
}

impl RingSender {
    /// With the consumer's end.
    pub(super) fn new() -> (Self, impl Iterator<Item = RingMessage>) {
        let (sender, receiver) = mpsc::sync_channel(QUEUED_MESSAGES);
        let waiting = Arc::default();
        let queue = Self { sender, waiting: Arc::downgrade(&waiting) };
        let taken = receiver.into_iter().inspect(move |message| {
            waiting.fetch_sub(message.size(), Ordering::Relaxed);
        });
        (queue, taken)
    }

    /// Waits for room.
    fn send(&self, message: RingMessage) -> Result<()> {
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

pub(super) fn run(
    mut reader: Reader,
    logger: Option<Logger>,
    clock: TraceClock,
    ended: &OnceLock<Time>,
    out: &RingSender,
    handle: &TraceHandle,
) {
    let message = match read_until_end(&mut reader, logger, clock, ended, out, handle) {
        Ok(()) => RingMessage::End { offered: reader.offered },
        Err(error) => RingMessage::Failed(error),
    };
    let _ = out.send(message);
}

fn read_until_end(
    reader: &mut Reader,
    mut logger: Option<Logger>,
    clock: TraceClock,
    ended: &OnceLock<Time>,
    out: &RingSender,
    handle: &TraceHandle,
) -> Result<()> {
    let (mut last_event, mut last_tick, mut last_check) =
        (Time::default(), clock.now(), clock.now());
    let mut ended_at = None;
    // No loss that is yet to be announced is older than this.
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
        if is_last || now.since(last_tick) >= if busy { BUSY_TICK } else { IDLE_TICK } {
            let with_missed = is_last || now.since(last_check) >= MISSED_PROBES_READ_EVERY;
            let (before, losses, time) = (clock.now(), reader.losses(with_missed)?, clock.now());
            for (cause, count) in losses {
                out.send(RingMessage::Lost(LostEvents {
                    time,
                    within: Some(time.since(counted)),
                    count,
                    cause,
                }))?;
            }
            counted = before;
            handle.set_watch_counters(reader.tally);
            // Silence after the probes have stopped proves nothing, however long the rest takes to read.
            out.send(RingMessage::Tick(drained.then_some(stopped.unwrap_or(now))))?;
            logger.iter_mut().for_each(Logger::flush);
            last_tick = now;
            last_check = if with_missed { now } else { last_check };
        }

        if is_last
            && (reader.is_balanced() || now.since(*ended_at.get_or_insert(now)) >= LATE_EVENT_WAIT)
        {
            return Ok(());
        }
        if drained {
            thread::sleep(if now.since(last_event) < BUSY_POLL_FOR {
                BUSY_POLL
            } else {
                IDLE_POLL
            });
        }
    }
}
