//! A capture, through to the text on the screen.
#![no_main]

use std::io::Cursor;

use tracer_analysis::DriverOptions;
use tracer_capture::Reader;
use tracer_model::text::printable;
use tracer_output::Text;
use tracer_replay::RecordSource;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let source = RecordSource::file("input", Reader::new(Cursor::new(bytes.to_vec())));
    let mut screen = Vec::new();
    let mut out = Text::new(&mut screen, false, true, jiff::tz::TimeZone::UTC);
    tracer_replay::run(vec![source], DriverOptions::default(), &mut out, &mut |_| ())
        .expect("memory has room");
    assert!(String::from_utf8_lossy(&screen).lines().all(|line| printable(line) == line));
});
