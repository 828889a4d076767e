//! Standard output and standard error, with a status line that stays below what they write.

use std::{
    io::{self, BufWriter, IsTerminal, Write},
    sync::atomic::{AtomicBool, Ordering},
};

use tracer_analysis::Output;
use tracer_model::text::printable;
use tracer_output::{Json, Text};

use super::args::{Format, OutputArgs};

static STATUS_SHOWN: AtomicBool = AtomicBool::new(false);

/// Takes the status line off the screen, until it is next shown.
pub fn clear_status() {
    if STATUS_SHOWN.swap(false, Ordering::Relaxed) {
        let _ = io::stderr().write_all(b"\r\x1b[K");
    }
}

pub fn show_status(line: &str) {
    let is_able =
        io::stderr().is_terminal() && std::env::var_os("TERM").is_some_and(|term| term != "dumb");
    if is_able {
        STATUS_SHOWN.store(true, Ordering::Relaxed);
        let _ = io::stderr().write_all(format!("\r{line}\x1b[K").as_bytes());
    }
}

/// A line for the user that is no result. It is lost if standard error is closed.
pub fn tell(line: &str) {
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
    match args.output {
        Format::Text => {
            Box::new(Text::new(out, colour, args.verbose, jiff::tz::TimeZone::system()))
        }
        Format::Json => Box::new(Json::new(out)),
    }
}
