//! Text or JSON on a buffered stream.
//!
//! Generic code is compiled with the crate that gives it its types. These functions are not generic, so that the
//! formatting of each event is compiled once, and with this crate's optimisation.

use std::io::{BufWriter, Write};

use jiff::tz::TimeZone;
use tracer_analysis::Output;

use crate::{json::Json, text::Text};

const BUFFER: usize = 64 << 10;

pub fn text_stream(
    out: Box<dyn Write>,
    colour: bool,
    verbose: bool,
    zone: TimeZone,
) -> Box<dyn Output> {
    Box::new(Text::new(BufWriter::with_capacity(BUFFER, out), colour, verbose, zone))
}

pub fn json_stream(out: Box<dyn Write>) -> Box<dyn Output> {
    Box::new(Json::new(BufWriter::with_capacity(BUFFER, out)))
}
