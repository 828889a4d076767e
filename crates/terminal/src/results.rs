//! Results as text or JSON on a standard stream.

use std::io::{self, BufWriter, Write};

use tracer_analysis::Output;
use tracer_output::{Quiet, json_stream, text_stream};

use crate::{console::clear_status, stream_writer::StdStream};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum OutputFormat {
    Text,
    Json,
}

#[derive(Clone, Copy)]
pub struct OutputStyle {
    pub format: OutputFormat,
    pub verbose: bool,
    pub quiet: bool,
}

struct StatusLineWriter<W>(W);

impl<W: Write> Write for StatusLineWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        clear_status();
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// A replay's results, in the format asked for.
pub fn open(style: OutputStyle, stream: StdStream) -> Box<dyn Output> {
    match stream {
        StdStream::Stdout => open_with(style, stream, io::stdout()),
        StdStream::Stderr => open_with(style, stream, io::stderr()),
    }
}

/// `out` leads to the stream.
pub(crate) fn open_with(
    style: OutputStyle,
    stream: StdStream,
    out: impl Write + 'static,
) -> Box<dyn Output> {
    let colour = has_colour(stream);
    let out = Box::new(StatusLineWriter(out));
    let output = match style.format {
        OutputFormat::Text => text_stream(out, colour, style.verbose, jiff::tz::TimeZone::system()),
        OutputFormat::Json => json_stream(out),
    };
    if style.quiet { Box::new(Quiet(output)) } else { output }
}

pub fn has_colour(stream: StdStream) -> bool {
    let choice = match stream {
        StdStream::Stdout => anstream::AutoStream::choice(&io::stdout()),
        StdStream::Stderr => anstream::AutoStream::choice(&io::stderr()),
    };
    choice != anstream::ColorChoice::Never
}

/// For results that are written once, at the end.
pub fn writer(stream: StdStream) -> Box<dyn Write> {
    match stream {
        StdStream::Stdout => Box::new(BufWriter::new(io::stdout())),
        StdStream::Stderr => Box::new(BufWriter::new(io::stderr())),
    }
}
