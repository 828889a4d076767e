//! Results as text or JSON on a standard stream.

use std::io::{self, BufWriter, Write};

use tracer_analysis::Output;
use tracer_output::{Json, Quiet, Text};

use crate::{console::clear_status, outlet::Stream};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

#[derive(Clone, Copy)]
pub struct OutputStyle {
    pub format: Format,
    pub verbose: bool,
    pub quiet: bool,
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

/// A replay's results, in the format asked for.
pub fn open(style: OutputStyle, stream: Stream) -> Box<dyn Output> {
    match stream {
        Stream::Output => open_with(style, stream, io::stdout()),
        Stream::Error => open_with(style, stream, io::stderr()),
    }
}

/// `out` leads to the stream.
pub(crate) fn open_with(
    style: OutputStyle,
    stream: Stream,
    out: impl Write + 'static,
) -> Box<dyn Output> {
    let choice = match stream {
        Stream::Output => anstream::AutoStream::choice(&io::stdout()),
        Stream::Error => anstream::AutoStream::choice(&io::stderr()),
    };
    let colour = choice != anstream::ColorChoice::Never;
    let out = BufWriter::with_capacity(64 << 10, AboveStatus(out));
    let output: Box<dyn Output> = match style.format {
        Format::Text => {
            Box::new(Text::new(out, colour, style.verbose, jiff::tz::TimeZone::system()))
        }
        Format::Json => Box::new(Json::new(out)),
    };
    if style.quiet { Box::new(Quiet(output)) } else { output }
}
