//! The values of a command line's options.

#![no_main]

use jiff::tz::TimeZone;
use tracer_model::{
    cluster::LabelSelector,
    filter::{Host, Ports},
    time::Time,
};
use tracer_replay::TimeSpec;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(selector) = text.parse::<LabelSelector>() {
        assert_eq!(selector.to_string().parse(), Ok(selector));
    }
    if let Ok(ports) = text.parse::<Ports>() {
        assert_eq!(ports.to_string().parse(), Ok(ports));
    }
    let _ = Host::parse(text, None);
    if let Ok(time) = text.parse::<TimeSpec>() {
        let _ = time.in_capture(&(Time(1 << 60)..=Time(1 << 60 | 1 << 40)), &TimeZone::UTC);
    }
});
