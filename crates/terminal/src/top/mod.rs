//! Runs the screens of `top` in a terminal, beside whatever feeds them records.

mod event_loop;

use std::{
    io::{self, IsTerminal},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use event_loop::TopState;
use jiff::tz::TimeZone;
use tracer_capture::{History, TraceId};
use tracer_model::{filter::UsageError, record::Record};
use tracer_output::top::{Board, BoardUpdater};

const SUMMARY_EVERY: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
pub enum TopMode {
    Live,
    Captures,
}

/// Dropping it closes the screen.
pub struct Top {
    shared: TopState,
    /// The screen opens with the first trace, so that a failure to start is told as usual.
    screen: Option<JoinHandle<io::Result<()>>>,
    last_summary: Option<Instant>,
}

impl Top {
    pub fn check_terminal() -> Result<()> {
        if !io::stdout().is_terminal()
            || std::env::var_os("TERM").is_some_and(|term| term == "dumb")
        {
            bail!(UsageError(
                "top needs a terminal: give ssh or kubectl exec -t. For a pipe or a file, trace with -q"
                    .to_owned()
            ));
        }
        Ok(())
    }

    pub fn new(source: TopMode) -> Result<Self> {
        Self::check_terminal()?;
        // These are the records that a capture can be saved from.
        let kept = match source {
            TopMode::Live => 100_000,
            TopMode::Captures => 1_000_000,
        };
        let shared = TopState {
            board: Arc::new(Mutex::new(Board::new(TimeZone::system()))),
            history: Arc::new(Mutex::new(History::new(kept))),
            is_closing: Arc::new(AtomicBool::new(false)),
        };
        Ok(Self { shared, screen: None, last_summary: None })
    }

    pub fn output(&self) -> BoardUpdater {
        BoardUpdater::new(self.shared.board.clone())
    }

    /// Takes each record before the analysis does.
    pub fn record(&mut self, trace: TraceId, record: &Record) -> io::Result<()> {
        crate::lock(&self.shared.history).push(trace, record);
        if matches!(record, Record::Start(_)) && self.screen.is_none() {
            event_loop::close_on_signals(&self.shared.is_closing)?;
            let shared = self.shared.clone();
            self.screen = Some(thread::spawn(move || event_loop::run(&shared)));
        }
        Ok(())
    }

    pub fn wants_summary(&mut self) -> bool {
        if matches!(self.last_summary, Some(last) if last.elapsed() < SUMMARY_EVERY) {
            return false;
        }
        self.last_summary = Some(Instant::now());
        true
    }

    pub fn is_closed(&self) -> bool {
        matches!(&self.screen, Some(screen) if screen.is_finished())
    }

    /// Leaves the screen to the user for as long as they want it.
    pub fn wait(&mut self) -> io::Result<()> {
        match self.screen.take().map(JoinHandle::join) {
            Some(Err(panic)) => std::panic::resume_unwind(panic),
            Some(Ok(outcome)) => outcome,
            None => Ok(()),
        }
    }
}

impl Drop for Top {
    fn drop(&mut self) {
        self.shared.is_closing.store(true, Ordering::Relaxed);
        if let Some(screen) = self.screen.take() {
            // Whatever ends the program early has its own error to tell.
            let _ = screen.join();
        }
    }
}
