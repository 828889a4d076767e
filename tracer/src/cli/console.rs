//! Standard output and standard error, with a status line that stays below what they write.

use std::{
    io::{self, BufWriter, IsTerminal, Write},
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
};

use tracer_analysis::Output;
use tracer_model::text::printable;
use tracer_output::{Json, Quiet, Text};

use super::args::{Format, OutputArgs};

static STATUS_SHOWN: AtomicBool = AtomicBool::new(false);

pub(crate) type Diversion = Box<dyn Fn(&str) + Send>;

static DIVERSION: Mutex<Option<Diversion>> = Mutex::new(None);

/// Has the lines for the user go elsewhere, while a whole screen is in use.
pub(crate) fn divert(diversion: Option<Diversion>) {
    *DIVERSION.lock().unwrap_or_else(PoisonError::into_inner) = diversion;
}

fn is_diverted() -> bool {
    DIVERSION.lock().unwrap_or_else(PoisonError::into_inner).is_some()
}

/// Takes the status line off the screen, until it is next shown.
pub fn clear_status() {
    if STATUS_SHOWN.swap(false, Ordering::Relaxed) {
        let _ = io::stderr().write_all(b"\r\x1b[K");
    }
}

pub fn show_status(line: &str) {
    let is_able =
        io::stderr().is_terminal() && std::env::var_os("TERM").is_some_and(|term| term != "dumb");
    if is_able && !is_diverted() {
        STATUS_SHOWN.store(true, Ordering::Relaxed);
        let _ = io::stderr().write_all(format!("\r{line}\x1b[K").as_bytes());
    }
}

/// A line for the user that is no result. It is lost if standard error is closed.
pub fn tell(line: &str) {
    if let Some(diversion) = &*DIVERSION.lock().unwrap_or_else(PoisonError::into_inner) {
        return diversion(line);
    }
    clear_status();
    let _ = io::stderr().write_all(format!("{}\n", printable(line)).as_bytes());
}

/// Whether whatever read standard output has gone. Writing would tell too, but there may be nothing to
/// write for a long time.
#[cfg(unix)]
pub fn is_stdout_closed() -> bool {
    let mut poll = libc::pollfd { fd: libc::STDOUT_FILENO, events: 0, revents: 0 };
    // SAFETY: the pointer is to one live `pollfd`.
    unsafe { libc::poll(&mut poll, 1, 0) == 1 && poll.revents & libc::POLLERR != 0 }
}

struct AboveStatus<W>(W);

impl<W: Write> Write for AboveStatus<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        clear_status();
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Results, in the format asked for, on one of the standard streams.
pub fn output<W>(args: &OutputArgs, stream: W) -> Box<dyn Output>
where
    W: anstream::stream::RawStream + 'static,
{
    output_through(args, stream, |stream| stream)
}

/// As [`output`], writing to what `wrap` makes of the stream.
pub fn output_through<W, V>(
    args: &OutputArgs,
    stream: W,
    wrap: impl FnOnce(W) -> V,
) -> Box<dyn Output>
where
    W: anstream::stream::RawStream,
    V: Write + 'static,
{
    let colour = anstream::AutoStream::choice(&stream) != anstream::ColorChoice::Never;
    let out = BufWriter::with_capacity(64 << 10, AboveStatus(wrap(stream)));
    let output: Box<dyn Output> = match args.output {
        Format::Text => {
            Box::new(Text::new(out, colour, args.verbose, jiff::tz::TimeZone::system()))
        }
        Format::Json => Box::new(Json::new(out)),
    };
    if args.quiet { Box::new(Quiet(output)) } else { output }
}
