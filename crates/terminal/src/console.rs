//! Standard output and standard error, with a status line that stays below what they write.

use std::{
    io::{self, IsTerminal},
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use signal_hook::consts::TERM_SIGNALS;
use tracer_model::text::printable;

use crate::lock;
use crate::stream_writer::{StdStream, StreamWriter, are_streams_same_file};

/// The longest that a line for the user is waited for.
const NOTICE_TIMEOUT: Duration = Duration::from_millis(200);
/// The last output of a trace that has to end waits this long.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(4);
/// Further lines for the user are lost while their reader is this far behind.
const MAX_BACKLOG: usize = 32 << 20;

/// For standard output and standard error, from the moment that a live trace needs them.
static WRITERS: OnceLock<[StreamWriter; 2]> = OnceLock::new();

static STATUS_SHOWN: AtomicBool = AtomicBool::new(false);

pub(crate) type NoticeHandler = Box<dyn Fn(&str) + Send>;

static NOTICE_HANDLER: Mutex<Option<NoticeHandler>> = Mutex::new(None);

/// Has the lines for the user go elsewhere, while a whole screen is in use.
pub(crate) fn redirect_notices(handler: Option<NoticeHandler>) {
    *lock(&NOTICE_HANDLER) = handler;
}

pub(crate) fn writer(stream: StdStream) -> &'static StreamWriter {
    let writers = WRITERS.get_or_init(|| {
        let output = StreamWriter::start();
        let error = if are_streams_same_file() { output.clone() } else { StreamWriter::start() };
        [output, error]
    });
    &writers[stream as usize]
}

/// What went wrong with a live trace's standard output.
pub fn failure() -> io::Result<()> {
    WRITERS.get().map_or(Ok(()), |[output, _]| output.failure())
}

/// Whether output is waiting, and its reader has taken some within this time.
pub fn is_reader_active(within: Duration) -> bool {
    let mut writers = WRITERS.get().into_iter().flatten();
    writers.any(|writer| matches!(writer.stalled_for(), Some(it) if it < within))
}

/// Waits for a live trace's last output to be read, or for a signal. Unless `waits_for_pager`, a reader who stalls is
/// given up on.
pub fn drain(waits_for_pager: bool) -> io::Result<()> {
    let Some(writers) = WRITERS.get() else { return Ok(()) };
    let is_signalled = Arc::<AtomicBool>::default();
    for &signal in TERM_SIGNALS {
        signal_hook::flag::register(signal, is_signalled.clone())?;
    }
    let gives_up = |stalled| {
        is_signalled.load(Ordering::Relaxed) || (!waits_for_pager && stalled >= DRAIN_TIMEOUT)
    };
    if !writers.iter().all(|writer| writer.wait(0, gives_up)) {
        return Err(io::Error::other(
            "stopped before all output was written, since nothing read it",
        ));
    }
    failure()
}

/// It is lost if standard error is closed.
fn write_error(bytes: &[u8]) {
    match WRITERS.get() {
        Some([_, error]) if error.backlog() < MAX_BACKLOG => error.send(StdStream::Stderr, bytes),
        Some(_) => {}
        None => drop(StdStream::Stderr.write(bytes)),
    }
}

/// Takes the status line off the screen, until it is next shown.
pub fn clear_status() {
    if STATUS_SHOWN.swap(false, Ordering::Relaxed) {
        write_error(b"\r\x1b[K");
    }
}

pub fn show_status(line: &str) {
    let is_able =
        io::stderr().is_terminal() && std::env::var_os("TERM").is_some_and(|term| term != "dumb");
    if is_able && lock(&NOTICE_HANDLER).is_none() {
        STATUS_SHOWN.store(true, Ordering::Relaxed);
        write_error(format!("\r{line}\x1b[K").as_bytes());
    }
}

/// A line for the user that is no result.
pub fn tell(line: &str) {
    if let Some(handler) = &*lock(&NOTICE_HANDLER) {
        return handler(line);
    }
    clear_status();
    write_error(format!("{}\n", printable(line)).as_bytes());
    // The program may be about to end.
    if let Some([_, error]) = WRITERS.get() {
        let sent = Instant::now();
        error.wait(0, |stalled| stalled.max(sent.elapsed()) >= NOTICE_TIMEOUT);
    }
}

/// Whether whatever read standard output has gone. Writing would tell too, but there may be nothing to
/// write for a long time.
#[cfg(unix)]
pub fn is_stdout_closed() -> bool {
    let mut poll = libc::pollfd { fd: libc::STDOUT_FILENO, events: 0, revents: 0 };
    // SAFETY: the pointer is to one live `pollfd`.
    unsafe { libc::poll(&mut poll, 1, 0) == 1 && poll.revents & libc::POLLERR != 0 }
}
